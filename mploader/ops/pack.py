"""`pack`."""

from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from mploader.columns.convert import to_columns
from mploader.columns.stack import to_array
from mploader.columns.types import (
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
from mploader.elements.structure import Layout
from mploader.errors import ElementError, ElementTypeError
from mploader.graph import Chunk, Chunks, Context, Failure, Position, Reader, positions
from mploader.graph.cursor import only
from mploader.graph.expansion import Expansion
from mploader.graph.failure import preview
from mploader.graph.kernel import Transformed, expanded
from mploader.graph.node import Node, Stream
from mploader.ops.batch import batch_of

Sequences = dict[Any, RaggedColumn]

_NUMERIC = "biuf"
_BARE_NAMES = ("tokens", "segment_ids", "positions")


def pack(node: Node, length: int, name: str | None) -> Node:
    pieces = _Pieces(inputs=(node,), fn=partial(_cut, length), length=length, name=name or "pack")
    return Pack(inputs=(pieces,), length=length)


class _Pieces(Expansion):
    kind = "pack pieces"
    length: int

    def call(self, element: Any) -> Any:
        return self.fn(element)

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        while chunk := (yield from reader.read()):
            if inner is None and (sequences := _as_sequences(chunk.column)) is not None:
                yield self._cut_all(chunk, sequences)
            else:
                yield from super().transform(Reader(only(chunk)), context, inner)
            inner = None
        return None

    def _cut_all(self, chunk: Chunk, sequences: Sequences) -> Chunk:
        """The values stay where they are, and only get more offsets."""
        longest = np.max([np.diff(field.offsets) for field in sequences.values()], axis=0)
        counts, rows = -(-longest // self.length), np.arange(len(chunk))
        parents = np.repeat(rows, counts)
        starts = (np.arange(len(parents)) - offsets_of(counts)[parents]) * self.length
        fields = []
        for field in sequences.values():
            lengths = np.clip(np.diff(field.offsets)[parents] - starts, 0, self.length)
            fields.append(RaggedColumn(field.values, offsets_of(lengths)))
        pieces = Record(Layout(dict, tuple(sequences)), fields, len(parents))
        return expanded(chunk, pieces, rows, counts)


def _arrays(element: Any) -> dict[Any, Array]:
    """A sequence as a dict of arrays. A bare one has the key None."""
    fields = element if isinstance(element, dict) else {None: element}
    arrays = {}
    for key, value in fields.items():
        array = to_array(value) if type(value) is list else None
        if array is None and not isinstance(value, tuple):
            array = np.asarray(value)
        if array is None or not array.ndim or array.dtype.kind not in _NUMERIC:
            what = "the element" if key is None else f"field {key!r}"
            raise ElementTypeError(
                f"pack needs numeric sequences or dicts of them, but {what} is {preview(value)}"
            )
        arrays[key] = array
    return arrays


def _cut(length: int, element: Any) -> list[dict[Any, Array]]:
    arrays = _arrays(element)
    starts = range(0, max(map(len, arrays.values()), default=0), length)
    return [{key: array[i : i + length] for key, array in arrays.items()} for i in starts]


def _as_sequences(column: Column) -> Sequences | None:
    """The rows field by field, if all are sound and have the same fields and dtypes."""
    if (sequences := _ragged_fields(to_columns(column))) is not None:
        return sequences
    try:
        return _ragged_fields(to_columns(Rows(list(map(_arrays, column.rows())))))
    except Exception:
        return None  # Row by row, the one at fault is found.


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


class Pack(Stream):
    """Fills a row with pieces in order, until the next does not fit. A failure ends a row too."""

    kind = "pack rows"
    shown = ("length",)

    length: int

    def stream(self, context: Context, position: Position) -> Chunks:
        with context.read(self.input, position) as reader:
            wanted = 1
            while (yield from reader.fill(wanted)):
                chunk = reader.peek()
                sequences = None if chunk.failed else _ragged_fields(to_columns(chunk.column))
                ends = self._row_ends(chunk.column, sequences)
                if reader.drained:
                    ends.append(len(chunk))
                if ends:
                    yield self._rows(reader.take(ends[-1]), np.array(ends), context)
                wanted = reader.available + 1

    def _row_ends(self, pieces: Column, sequences: Sequences | None) -> list[int]:
        if sequences is None:
            return self._ends_one_by_one(pieces.rows())
        # For each piece, the first that would not fit into a row which began with it.
        fitting = [
            np.searchsorted(f.offsets, f.offsets + self.length, "right") for f in sequences.values()
        ]
        after, ends = (np.min(fitting, axis=0) - 1).tolist(), [0]
        while after[ends[-1]] < len(pieces):
            ends.append(after[ends[-1]])
        return ends[1:]

    def _ends_one_by_one(self, pieces: list[Any]) -> list[int]:
        ends, used = [], dict[Any, int]()
        for index, piece in enumerate(pieces):
            failed = type(piece) is Failure
            sizes = {None: self.length} if failed else {k: len(v) for k, v in piece.items()}
            fits = sizes.keys() == used.keys() and all(
                used[k] + n <= self.length for k, n in sizes.items()
            )
            if index and (failed or not fits):
                ends.append(index)
            used = {k: used[k] + n for k, n in sizes.items()} if fits else sizes
        return ends

    def _rows(self, chunk: Chunk, ends: Any, context: Context) -> Chunk:
        firsts = np.concatenate([[0], ends[:-1]])
        sequences = None if chunk.failed else _ragged_fields(to_columns(chunk.column))
        column: Column
        if sequences is not None and len(set(_names(sequences))) == 3 * len(sequences):
            column, failed = self._laid_out(sequences, ends - firsts), False
        else:
            parts = map(chunk.slice, firsts.tolist(), ends.tolist())
            rows = [batch_of(self, context, part, self._row) for part in parts]
            column, failed = Rows(rows), any(type(row) is Failure for row in rows)
        located = positions.spanning(chunk.positions, firsts, ends - 1)
        return Chunk(column, chunk.keys[firsts], chunk.origins[firsts], located, failed)

    def _row(self, column: Column) -> Any:
        """Of pieces whose dtypes may differ."""
        pieces, sequences = column.rows(), {}
        names = _names(pieces[0])
        if twice := [name for name in names if names.count(name) > 1]:
            raise ElementError(f"pack would make two fields called {twice[0]!r}; rename one")
        for key in pieces[0]:
            parts = [piece[key] for piece in pieces]
            if len(shapes := {part.shape[1:] for part in parts if len(part)}) > 1:
                raise ElementError(
                    f"pack joins sequences along their first axis, but their other axes differ: "
                    f"{sorted(shapes)}. "
                    "If these are batches, pack before batching."
                )
            values = np.concatenate([part for part in parts if len(part)] or parts)
            sequences[key] = RaggedColumn(Dense(values, ARRAYS), offsets_of(list(map(len, parts))))
        return self._laid_out(sequences, np.array([len(pieces)])).rows()[0]

    def _laid_out(self, sequences: Sequences, counts: Indices) -> Record:
        """Rows of so many pieces each."""
        bounds, shape, fields = offsets_of(counts), (len(counts), self.length), list[Column]()
        numbers = np.arange(bounds[-1]) - np.repeat(bounds[:-1], counts) + 1
        # The padding of each row counts as one more piece, with the number 0.
        numbers = np.insert(numbers, bounds[1:], 0).astype(np.int32)
        for field in sequences.values():
            values, cuts = field.dense.array, field.offsets[bounds]
            rows = np.zeros((*shape, *values.shape[1:]), values.dtype)
            for row, (start, stop) in zip(rows, pairwise(cuts.tolist()), strict=True):
                row[: stop - start] = values[start:stop]
            lengths = np.insert(np.diff(field.offsets), bounds[1:], self.length - np.diff(cuts))
            segments = np.repeat(numbers, lengths).reshape(shape)
            starts = (offsets_of(lengths)[:-1] % self.length).astype(np.int32)
            places = np.arange(self.length, dtype=np.int32) - np.repeat(starts, lengths).reshape(
                shape
            )
            places *= segments > 0
            fields += [Dense(array, ARRAYS) for array in (rows, segments, places)]
        return Record(Layout(dict, tuple(_names(sequences))), fields, len(counts))


def _names(keys: Iterable[Any]) -> list[Any]:
    return [
        name
        for key in keys
        for name in (
            _BARE_NAMES if key is None else (key, f"{key}_segment_ids", f"{key}_positions")
        )
    ]
