"""The first half of `pack`: checking sequences, ending them with a separator, and cutting them.

It may cut plain text in two unasked, but no prompt with its answer.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mploader.checkpoint.position_shapes import COUNT, optional
from mploader.checkpoint.replay.checks import Check
from mploader.checkpoint.replay.expanded import Runs, compare_first, expanded
from mploader.checkpoint.replay.members import words_of
from mploader.checkpoint.replay.record import PIECES
from mploader.data.columns.convert import as_ragged, concat, to_columns
from mploader.data.columns.dtypes import concatenated, is_untyped, to_array
from mploader.data.columns.stack import no_common_dtype
from mploader.data.columns.types import (
    ARRAYS,
    Array,
    Column,
    Dense,
    Indices,
    RaggedColumn,
    Record,
    Rows,
    offsets_of,
)
from mploader.data.elements.padding_roles import MASKS_NOT_OF_LOSS, Role, role_of
from mploader.data.elements.structure import Layout
from mploader.errors import ChoiceNeeded, ElementError, ElementTypeError
from mploader.functions.calls import call_each, failure_at
from mploader.graph import Chunk, Context, Failure, Position, Reader, positions
from mploader.graph.failure import preview
from mploader.graph.kernel import Kernel, Transformed
from mploader.graph.node import Node, Traits
from mploader.ops.sequences.separators import Separator, Sequences, called, is_ignored

_NUMERIC = "biuf"
_UNCUT = 1 << 62
OVERFLOWS = ("split", "truncate", "drop", "error")


class Alike(NamedTuple):
    """The rows of a chunk that have the same fields and dtypes, field by field."""

    rows: Indices
    sequences: Sequences


def alike_in(chunk: Chunk) -> list[Alike]:
    """A chunk of dicts of arrays, as all of `pack` works on it. A failure is in no group."""
    if not chunk.failures() and (sequences := sequences_in(chunk.column)):
        return [Alike(np.arange(len(chunk)), sequences)]
    elements, groups = chunk.column.rows(), defaultdict(list)
    for row, element in enumerate(elements):
        if type(element) is not Failure:
            kind = tuple((key, type(key), a.dtype, a.shape[1:]) for key, a in element.items())
            groups[kind].append(row)
    return [
        Alike(np.array(rows), joined([elements[row] for row in rows])) for rows in groups.values()
    ]


def joined(pieces: list[dict[Any, Array]]) -> Sequences:
    """Pieces with the same fields, each field in a dtype that holds all of its values."""
    sequences = {}
    for key in pieces[0]:
        parts = [piece[key] for piece in pieces]
        if len(shapes := {part.shape[1:] for part in parts if len(part)}) > 1:
            raise ElementError(
                f"pack joins sequences along their first axis, but their other axes differ: "
                f"{sorted(shapes)}. "
                "If these are batches, pack before batching; if they are tensors of shape (1, n), "
                "leave out the tokenizer's return_tensors."
            )
        values = concatenated([part for part in parts if len(part)] or parts)
        if values.dtype.hasobject:
            raise no_common_dtype(called(key), parts)
        sequences[key] = RaggedColumn(Dense(values, ARRAYS), offsets_of(list(map(len, parts))))
    return sequences


def cut(groups: list[Alike], parents: Indices, starts: Indices, stops: Indices) -> Column:
    """A piece of each of the rows `parents`, from its start to its stop or to a field's end."""
    if len(groups) == 1:
        rows, sequences = groups[0]
        # A row's index is its number in the chunk, unless failures come between.
        indices = parents if rows[-1] < len(rows) else np.searchsorted(rows, parents)
        fields = [_cut_field(field, indices, starts, stops) for field in sequences.values()]
        return Record(Layout(dict, tuple(sequences)), fields, len(parents))
    picks = [np.flatnonzero(np.isin(parents, group.rows)) for group in groups]
    parts = [
        cut([group], parents[own], starts[own], stops[own])
        for group, own in zip(groups, picks, strict=True)
    ]
    return concat(parts).take(np.argsort(np.concatenate(picks)))


def _cut_field(field: RaggedColumn, rows: Indices, starts: Indices, stops: Indices) -> Column:
    """Unless some are left out, the values stay where they are, and only get other offsets."""
    begins, ends = field.offsets[rows], field.offsets[rows + 1]
    firsts, lasts = np.minimum(begins + starts, ends), np.minimum(begins + stops, ends)
    offsets = offsets_of(lasts - firsts)
    if len(rows) and lasts[-1] - firsts[0] == offsets[-1]:
        return RaggedColumn(field.values.slice(int(firsts[0]), int(lasts[-1])), offsets)
    picks = np.repeat(firsts - offsets[:-1], lasts - firsts) + np.arange(offsets[-1])
    return RaggedColumn(field.values.take(picks), offsets)


class Cutting(NamedTuple):
    """The arguments of `pack` that decide the pieces."""

    length: int
    end_to_end: bool
    """Rows are cut later, so a sequence is one piece, and its fields must be equally long."""
    separator: Separator
    overflow: str | None

    @property
    def longest_piece(self) -> int:
        return _UNCUT if self.end_to_end and self.overflow != "truncate" else self.length

    def piece_counts(self, sequences: Sequences, sizes: Indices) -> Indices:
        """For each sequence, whose longest fields have these `sizes`. Raises if one is refused."""
        first, *others = sequences.values()
        if self.end_to_end and not all(np.array_equal(first.offsets, f.offsets) for f in others):
            lengths = {key: int(field.offsets[-1]) for key, field in sequences.items()}
            raise ElementError(
                'mode="concatenate" cuts all fields at the same places, but their lengths are '
                f"{lengths}"
            )
        counts = -(-sizes // self.longest_piece)
        if self.overflow == "split" or not len(long := np.flatnonzero(sizes > self.length)):
            return counts
        if self.overflow in ("truncate", "drop"):
            counts[long] = self.overflow == "truncate"
            return counts
        reason = None if self.overflow else reason_not_to_split(sequences, long)
        if reason or self.overflow:
            raise too_long(int(sizes.max()), self.length, self.separator.given is not None, reason)
        return counts


def pieces_of(node: Node, cutting: Cutting, name: str) -> Node:
    separator, fn = cutting.separator.given, partial(_arrays, separator=cutting.separator)
    op = _Pieces if separator is None else _SeparatedPieces
    return op(inputs=(node,), fn=fn, cutting=cutting, separator=separator, name=name)


class _Pieces(Kernel):
    """Its `fn` makes a dict of arrays of an element. Its inner position is a count of pieces."""

    kind = "pack pieces"
    runs_in_lanes = replays = True
    traits = Traits(expands=True, unbounded=True)

    cutting: Cutting
    separator: Any

    def position_shape(self, position: Position) -> Any:
        return [self.input, optional(COUNT)]

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        check = Check(self.label, inner)
        return check.guarding(self._transform(reader, context, check))

    def _transform(self, reader: Reader, context: Context, check: Check) -> Transformed:
        done = check.own or 0
        while given := (yield from reader.read()):
            chunk = self._normalised(given, context)
            edges = {0, len(chunk), *(row + i for row in chunk.failures() for i in (0, 1))}
            for span in pairwise(sorted(edges)):
                yield from self._pieces(
                    chunk.slice(*span), given.slice(*span), context, check, done
                )
                done = 0
        return None

    def _normalised(self, chunk: Chunk, context: Context) -> Chunk:
        """With arrays of numbers for all sequences, and failures for all else."""
        column = to_columns(chunk.column)
        sequences = _ragged_fields(column)
        if sequences is None or any(map(_has_untyped_row, sequences.values())):
            return call_each(self, context, chunk, self.fn, unpack=False)
        return chunk.holding(column)

    def _pieces(
        self, chunk: Chunk, given: Chunk, context: Context, check: Check, done: int
    ) -> Iterator[Chunk]:
        """Of one failure, or of sequences, which are halved until those that are refused stand alone."""
        if not chunk.failures():
            try:
                made = self._cut(chunk, context, check, done)
            except ElementError as error:
                made = None
                if len(chunk) == 1:
                    failure = failure_at(
                        self, context, error, chunk.origins[0], *given.column.rows()
                    )
                    chunk = chunk.failing({0: failure})
            if made is not None:
                yield made
                return
        if half := len(chunk) // 2:
            for span, skipped in ((0, half), done), ((half, len(chunk)), 0):
                yield from self._pieces(
                    chunk.slice(*span), given.slice(*span), context, check, skipped
                )
        else:
            yield chunk.at(positions.listed(chunk.positions, positions.fixed(None)))

    def _cut(self, chunk: Chunk, context: Context, check: Check, done: int) -> Chunk | None:
        """The pieces, but for the first row's first `done`. None if the rows need different separators."""
        groups, (counts, lengths) = [], np.zeros((2, len(chunk)), np.int64)
        for rows, sequences in alike_in(chunk):
            if (separated := self.cutting.separator.appended(sequences)) is None:
                return None
            if separated:  # An empty dict gives nothing.
                groups.append(Alike(rows, separated))
                lengths[rows] = longest(separated)
                counts[rows] = self.cutting.piece_counts(separated, lengths[rows])
        compare_first(check, chunk, lengths[0])
        most, rows = self.cutting.longest_piece, np.arange(len(chunk))
        parents = np.repeat(rows, counts)
        starts = (np.arange(len(parents)) - offsets_of(counts)[parents]) * most
        pieces = cut(groups, parents, starts, starts + most) if groups else Rows([])
        runs = Runs.whole(counts, lengths)
        made = expanded(PIECES, chunk, words_of(chunk), pieces, runs, context.op(self).is_replayed)
        return made.after_replay(min(done, int(counts[0])))


class _SeparatedPieces(_Pieces):
    shown = ("separator",)


def _has_untyped_row(field: RaggedColumn) -> bool:
    return field.dense.dtype == float and not np.diff(field.offsets).all()


def longest(sequences: Sequences) -> Indices:
    """For each row, the length of its longest field."""
    return reduce(np.maximum, [f.offsets[1:] - f.offsets[:-1] for f in sequences.values()])


def _arrays(element: Any, separator: Separator) -> dict[Any, Array]:
    """A sequence as a dict of arrays. A bare one has the key None."""
    fields = element if isinstance(element, Mapping) else {None: element}
    arrays = {}
    for key, value in fields.items():
        array = to_array(value) if type(value) is list else None
        if array is None and not isinstance(value, tuple):
            array = np.asarray(value)
        if array is None or not array.ndim or array.dtype.kind not in _NUMERIC:
            advice = ". To pack bytes as tokens, give list(data) or np.frombuffer(data, np.uint8)"
            raise ElementTypeError(
                "pack needs numeric sequences or dicts of them, "
                f"but {called(key)} is {preview(value)}{advice * isinstance(value, bytes)}"
            )
        is_blank = array.ndim == 1 and is_untyped(array)
        arrays[key] = np.empty(0, separator.dtype_of_empty(key)) if is_blank else array
    return arrays


def sequences_in(column: Column) -> Sequences | None:
    return _ragged_fields(column) or _ragged_fields(to_columns(column))


def _ragged_fields(column: Column) -> Sequences | None:
    fields: dict[Any, Column] = {None: column}
    if isinstance(column, Record) and column.layout.kind is dict:
        fields = dict(zip(column.layout.keys, column.fields, strict=True))
    sequences = {}
    for key, field in fields.items():
        ragged = as_ragged(field)
        if ragged is None or ragged.dense.dtype.kind not in _NUMERIC:
            return None
        sequences[key] = ragged
    return sequences or None


def reason_not_to_split(sequences: Sequences, rows: Indices) -> str | None:
    """Why one of these rows is not plain text, if one is not."""
    return next((reason for reason, applies in _reasons(sequences, rows) if applies.any()), None)


def must_stay_whole(sequences: Sequences, rows: Indices) -> Array:
    """For each of these rows, whether it is more than plain text."""
    found = np.zeros(len(rows), bool)
    for _, applies in _reasons(sequences, rows):
        found |= applies
    return found


def _reasons(sequences: Sequences, rows: Indices) -> Iterator[tuple[str, Array]]:
    lengths = [field.offsets[rows + 1] - field.offsets[rows] for field in sequences.values()]
    for (key, field), own in zip(sequences.items(), lengths, strict=True):
        if own is not lengths[0]:
            yield "its fields are not equally long", own != lengths[0]
        role = role_of(key)
        is_of_loss = role in (Role.MASK, Role.WEIGHTS) and not key.endswith(MASKS_NOT_OF_LOSS)
        if role is Role.LABELS or is_of_loss:
            values = field.dense.array
            masked = np.nonzero(values == 0 if is_of_loss else is_ignored(values))[0]
            firsts, stops = np.searchsorted(masked, [field.offsets[rows], field.offsets[rows + 1]])
            yield f"its {called(key)} masks some tokens", stops > firsts


def too_long(size: int, length: int, has_separator: bool, reason: str | None) -> ChoiceNeeded:
    cause = (
        f"and {reason}, so cutting it may part an answer from its prompt"
        if reason
        else 'and overflow is "error"'
    )
    return ChoiceNeeded(
        f"a sequence of length {size:,}{' with its separator' * has_separator} does not fit a row "
        f'of {length:,}, {cause}. Use longer rows, or pass overflow="truncate" to keep its start, '
        '"drop" to leave it out, or "split" to go on in another row'
    )


def cut_at_end_of_row() -> ChoiceNeeded:
    return ChoiceNeeded(
        'mode="concatenate" would cut a sequence with masked tokens where a row is full, which may '
        'part an answer from its prompt. Use mode="best_fit" or "next_fit", which keep a sequence '
        'whole, or pass overflow="split" to cut it'
    )
