"""`pack`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mploader.core import trail
from mploader.core.chunk import Chunk
from mploader.core.columns import Array, Column, Rows
from mploader.core.cursor import Chunks
from mploader.core.errors import ElementError, ElementTypeError
from mploader.core.failure import Failure, preview
from mploader.core.node import Node
from mploader.core.scope import Scope
from mploader.core.stacking import to_array
from mploader.core.trail import Position
from mploader.ops.batch import batch_of
from mploader.ops.flat_map import FlatMap


def pack(node: Node, length: int, name: str | None) -> Node:
    pieces = _Pieces(inputs=(node,), fn=partial(_cut, length), name=name or "pack")
    return Pack(inputs=(pieces,), length=length)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class _Pieces(FlatMap):
    kind = "pack pieces"

    def call(self, element: Any) -> Any:
        return self.fn(element)


def _cut(length: int, element: Any) -> list[dict[Any, Array]]:
    """A sequence as dicts of arrays of at most `length`. A bare one has the key None."""
    fields = element if isinstance(element, dict) else {None: element}
    arrays = {}
    for key, value in fields.items():
        array = (
            None
            if isinstance(value, tuple)
            else to_array(value)
            if type(value) is list
            else np.asarray(value)
        )
        if array is None or not array.ndim or array.dtype.kind not in "biuf":
            what = "the element" if key is None else f"field {key!r}"
            raise ElementTypeError(
                f"pack needs numeric sequences or dicts of them, but {what} is {preview(value)}"
            )
        arrays[key] = array
    starts = range(0, max(map(len, arrays.values()), default=0), length)
    return [{key: array[i : i + length] for key, array in arrays.items()} for i in starts]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Pack(Node):
    """Fills a row with pieces in order, until the next does not fit. A failure ends a row too."""

    kind = "pack rows"
    shown = ("length",)

    length: int

    def stream(self, scope: Scope, position: Position) -> Chunks:
        with self.input.read(scope, position) as reader:
            wanted = 1
            while (yield from reader.fill(wanted)):
                chunk = reader.peek()
                ends = self._row_ends(chunk.column.rows()) + [len(chunk)] * reader.drained
                if ends:
                    yield self._rows(reader.take(ends[-1]), np.array(ends), scope)
                wanted = reader.available + 1

    def _row_ends(self, pieces: list[Any]) -> list[int]:
        ends, used = [], dict[Any, int]()
        for index, piece in enumerate(pieces):
            sizes = (
                {None: self.length}
                if type(piece) is Failure
                else {k: len(v) for k, v in piece.items()}
            )
            fits = sizes.keys() == used.keys() and all(
                used[k] + n <= self.length for k, n in sizes.items()
            )
            if index and not (fits and type(piece) is not Failure):
                ends.append(index)
            used = {k: used[k] + n for k, n in sizes.items()} if fits else sizes
        return ends

    def _rows(self, chunk: Chunk, ends: Any, scope: Scope) -> Chunk:
        firsts = np.concatenate([[0], ends[:-1]])
        parts = map(chunk.slice, firsts.tolist(), ends.tolist())
        rows = [batch_of(self, scope, part, self._row) for part in parts]
        failed = any(type(row) is Failure for row in rows)
        positions = trail.spanning(chunk.trail, firsts, ends - 1)
        return Chunk(Rows(rows), chunk.keys[firsts], chunk.origins[firsts], positions, failed)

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
