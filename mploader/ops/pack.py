"""`pack`."""

from functools import partial
from typing import Any

import numpy as np

from mploader.columns.stack import to_array
from mploader.columns.types import Array, Column, Rows
from mploader.errors import ElementError, ElementTypeError
from mploader.graph import Chunk, Chunks, Context, Failure, Position, positions
from mploader.graph.expansion import Expansion
from mploader.graph.failure import preview
from mploader.graph.node import Node, Stream
from mploader.ops.batch import batch_of


def pack(node: Node, length: int, name: str | None) -> Node:
    pieces = _Pieces(inputs=(node,), fn=partial(_cut, length), name=name or "pack")
    return Pack(inputs=(pieces,), length=length)


class _Pieces(Expansion):
    kind = "pack pieces"

    def call(self, element: Any) -> Any:
        return self.fn(element)


def _cut(length: int, element: Any) -> list[dict[Any, Array]]:
    """A sequence as dicts of arrays of at most `length`. A bare one has the key None."""
    fields = element if isinstance(element, dict) else {None: element}
    arrays = {}
    for key, value in fields.items():
        array = to_array(value) if type(value) is list else None
        if array is None and not isinstance(value, tuple):
            array = np.asarray(value)
        if array is None or not array.ndim or array.dtype.kind not in "biuf":
            what = "the element" if key is None else f"field {key!r}"
            raise ElementTypeError(
                f"pack needs numeric sequences or dicts of them, but {what} is {preview(value)}"
            )
        arrays[key] = array
    starts = range(0, max(map(len, arrays.values()), default=0), length)
    return [{key: array[i : i + length] for key, array in arrays.items()} for i in starts]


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
                ends = self._row_ends(chunk.column.rows())
                if reader.drained:
                    ends.append(len(chunk))
                if ends:
                    yield self._rows(reader.take(ends[-1]), np.array(ends), context)
                wanted = reader.available + 1

    def _row_ends(self, pieces: list[Any]) -> list[int]:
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
        parts = map(chunk.slice, firsts.tolist(), ends.tolist())
        rows = [batch_of(self, context, part, self._row) for part in parts]
        failed = any(type(row) is Failure for row in rows)
        located = positions.spanning(chunk.positions, firsts, ends - 1)
        return Chunk(Rows(rows), chunk.keys[firsts], chunk.origins[firsts], located, failed)

    def _row(self, column: Column) -> dict[Any, Array]:
        pieces, row = column.rows(), {}
        for key in pieces[0]:
            parts = [piece[key] for piece in pieces]
            lengths = np.array(list(map(len, parts)))
            values = np.concatenate([part for part in parts if len(part)] or parts)
            segments = np.repeat(np.arange(1, len(parts) + 1, dtype=np.int32), lengths)
            positions = np.arange(len(values)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
            names = ("tokens", "segment_ids", "positions")
            if key is not None:
                names = (key, f"{key}_segment_ids", f"{key}_positions")
            for name, array in zip(
                names, (values, segments, positions.astype(np.int32)), strict=True
            ):
                if name in row:
                    raise ElementError(f"pack would make two fields called {name!r}; rename one")
                row[name] = np.zeros((self.length, *array.shape[1:]), array.dtype)
                row[name][: len(array)] = array
        return row
