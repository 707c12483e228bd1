"""The first half of `pack`: checking sequences, ending them with a separator, and cutting them."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.convert import to_columns
from mploader.data.columns.dtypes import is_untyped, to_array
from mploader.data.columns.types import (
    ARRAYS,
    Array,
    Column,
    Dense,
    Indices,
    RaggedColumn,
    Record,
    Rows,
    as_ragged,
    offsets_of,
)
from mploader.data.elements.structure import Layout
from mploader.errors import ElementError, ElementTypeError
from mploader.functions.expansion import Expansion
from mploader.graph import Chunk, Context, Position, Reader
from mploader.graph.cursor import only
from mploader.graph.failure import preview
from mploader.graph.kernel import Transformed, expanded
from mploader.graph.node import Node
from mploader.ops.sequences.overflow import reason_not_to_split, too_long
from mploader.ops.sequences.separators import Separator, Sequences, called

_NUMERIC = "biuf"
_UNCUT = 1 << 62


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

    def piece_counts(self, sequences: Sequences) -> Indices:
        """For each sequence. Raises if one is refused."""
        first, *others = sequences.values()
        if self.end_to_end and not all(np.array_equal(first.offsets, f.offsets) for f in others):
            lengths = {key: int(field.offsets[-1]) for key, field in sequences.items()}
            raise ElementError(
                'mode="concatenate" cuts all fields at the same places, but their lengths are '
                f"{lengths}"
            )
        sizes = longest(sequences)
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
    separator = cutting.separator.given
    op, cut = _Pieces if separator is None else _SeparatedPieces, partial(_cut, cutting)
    return op(inputs=(node,), fn=cut, cutting=cutting, separator=separator, name=name)


class _Pieces(Expansion):
    kind = "pack pieces"
    is_seeded = False
    runs_in_lanes = True

    cutting: Cutting
    separator: Any

    def call(self, element: Any) -> Any:
        return self.fn(element)

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        while chunk := (yield from reader.read()):
            if inner is None and (sound := self._sound(chunk.column)) is not None:
                yield self._cut_all(chunk, *sound)
            else:
                yield from super().transform(Reader(only(chunk)), context, inner)
            inner = None
        return None

    def _sound(self, column: Column) -> tuple[Sequences, Indices] | None:
        """The rows field by field, and their numbers of pieces, if all are sound and alike."""
        separator = self.cutting.separator
        try:
            sequences = ragged_fields(to_columns(column))
            if sequences is None or any(map(_has_untyped_row, sequences.values())):
                rows = [_arrays(row, separator) for row in column.rows()]
                sequences = ragged_fields(to_columns(Rows(rows)))
            if sequences is None or (sequences := separator.appended(sequences)) is None:
                return None
            return sequences, self.cutting.piece_counts(sequences)
        except Exception:
            return None  # Row by row, the one at fault is found.

    def _cut_all(self, chunk: Chunk, sequences: Sequences, counts: Indices) -> Chunk:
        """Unless some are left out, the values stay where they are, and only get more offsets."""
        most, rows = self.cutting.longest_piece, np.arange(len(chunk))
        parents = np.repeat(rows, counts)
        starts = (np.arange(len(parents)) - offsets_of(counts)[parents]) * most
        fields = []
        for field in sequences.values():
            lengths = np.clip(np.diff(field.offsets)[parents] - starts, 0, most)
            values, offsets = field.values, offsets_of(lengths)
            if offsets[-1] < field.offsets[-1]:
                shifts = np.repeat(field.offsets[parents] + starts - offsets[:-1], lengths)
                values = values.take(shifts + np.arange(offsets[-1]))
            fields.append(RaggedColumn(values, offsets))
        pieces = Record(Layout(dict, tuple(sequences)), fields, len(parents))
        return expanded(chunk, pieces, rows, counts)


class _SeparatedPieces(_Pieces):
    shown = ("separator",)


def _has_untyped_row(field: RaggedColumn) -> bool:
    return field.dense.dtype == float and not np.diff(field.offsets).all()


def longest(sequences: Sequences) -> Indices:
    """For each row, the length of its longest field."""
    lengths: Indices = np.max([np.diff(field.offsets) for field in sequences.values()], axis=0)
    return lengths


def _arrays(element: Any, separator: Separator) -> dict[Any, Array]:
    """A sequence as a dict of arrays. A bare one has the key None."""
    fields = element if isinstance(element, Mapping) else {None: element}
    arrays = {}
    for key, value in fields.items():
        array = to_array(value) if type(value) is list else None
        if array is None and not isinstance(value, tuple):
            array = np.asarray(value)
        if array is None or not array.ndim or array.dtype.kind not in _NUMERIC:
            raise ElementTypeError(
                "pack needs numeric sequences or dicts of them, "
                f"but {called(key)} is {preview(value)}"
            )
        is_blank = array.ndim == 1 and is_untyped(array)
        arrays[key] = np.empty(0, separator.dtype_of_empty(key)) if is_blank else array
    return arrays


def as_sequences(arrays: dict[Any, Array]) -> Sequences:
    """Of one row."""
    return {k: RaggedColumn(Dense(a, ARRAYS), np.array([0, len(a)])) for k, a in arrays.items()}


def _cut(cutting: Cutting, element: Any) -> list[dict[Any, Array]]:
    sequences = cutting.separator.appended(as_sequences(_arrays(element, cutting.separator)))
    if not sequences:
        return []
    most = cutting.longest_piece
    starts = range(0, int(cutting.piece_counts(sequences)[0]) * most, most)
    return [{key: f.dense.array[i : i + most] for key, f in sequences.items()} for i in starts]


def ragged_fields(column: Column) -> Sequences | None:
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


def sequences_in(chunk: Chunk) -> Sequences | None:
    """Its pieces field by field, if none has failed and all have the same fields and dtypes."""
    return None if chunk.failed else ragged_fields(to_columns(chunk.column))
