"""`cache`."""

import copy
import threading
from bisect import bisect_right
from dataclasses import field
from typing import Any

import numpy as np

from mploader.columns.convert import to_columns
from mploader.columns.copying import own_objects
from mploader.determinism import hashing
from mploader.graph import Chunk, Chunks, Context, Position, positions
from mploader.graph.node import Stream, Traits
from mploader.graph.saving.position_shapes import COUNT


class _Prefix:
    """The first elements of a stream, or all of them if `complete`."""

    def __init__(self) -> None:
        self.complete = False
        self._chunks: list[Chunk] = []
        self._ends: list[int] = []
        self._lock = threading.Lock()

    @property
    def count(self) -> int:
        return self._ends[-1] if self._ends else 0

    def offer(self, chunk: Chunk, start: int) -> None:
        """Keeps the chunk if it is the next. A failure is not kept, since it may not recur."""
        with self._lock:
            if start == self.count and not chunk.failures():
                self._chunks.append(_copied(chunk).at(copy.deepcopy(chunk.positions)))
                self._ends.append(start + len(chunk))

    def starting_at(self, start: int) -> Chunk:
        index = bisect_right(self._ends, start)
        chunk = self._chunks[index]
        return _copied(chunk.slice(len(chunk) - (self._ends[index] - start), len(chunk)))


def _copied(chunk: Chunk) -> Chunk:
    column = to_columns(chunk.column).take(np.arange(len(chunk))).placed(np.empty)
    return Chunk(own_objects(column), chunk.keys.copy(), chunk.origins.copy(), chunk.positions)


class _Prefixes(dict[Any, _Prefix]):
    """By all that the input's first epoch depends on. Each process has its own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Prefixes, ()


class Cache(Stream):
    """Its position is the input's position, and the number of elements before it."""

    kind = "cache"
    traits = Traits(keeps_elements=True, keeps_length=True)

    prefixes: _Prefixes = field(default_factory=_Prefixes)

    def position_shape(self, position: Position) -> Any:
        return [self.input, COUNT]

    def stream(self, context: Context, position: Position) -> Chunks:
        inner, count = position or (None, 0)
        key = context.seed, context.op(self).place, context.lane.number, context.lane.total
        prefix = self.prefixes.setdefault(key, _Prefix())
        salt = hashing.digest(context.pass_key, context.branch)

        def placed(chunk: Chunk) -> Chunk:
            # Random ops after the cache must still draw anew in each epoch.
            located = positions.listed(chunk.positions, positions.counted(count))
            return Chunk(
                chunk.column, hashing.derive(chunk.keys, salt), chunk.origins, located, chunk.failed
            )

        while count < prefix.count:
            chunk = prefix.starting_at(count)
            yield placed(chunk)
            count += len(chunk)
            if count == prefix.count and not prefix.complete:
                inner = chunk.positions(len(chunk) - 1, True)
                break
        else:
            if prefix.complete:
                return
        with context.at_first_epoch().read(self.input, inner) as reader:
            while chunk := (yield from reader.read()):
                prefix.offer(chunk, count)
                yield placed(chunk)
                count += len(chunk)
        prefix.complete = prefix.complete or count == prefix.count
