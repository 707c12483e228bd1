"""`cache`."""

from __future__ import annotations

import copy
import threading
from bisect import bisect_right
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mploader.core import keys, trail
from mploader.core.chunk import Chunk
from mploader.core.cursor import Chunks
from mploader.core.node import Node, SpecOf
from mploader.core.ownership import own_objects
from mploader.core.packing import pack
from mploader.core.scope import Scope
from mploader.core.trail import Position


class _Store:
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
                self._chunks.append(_copied(chunk).along(copy.deepcopy(chunk.trail)))
                self._ends.append(start + len(chunk))

    def starting_at(self, start: int) -> Chunk:
        index = bisect_right(self._ends, start)
        chunk = self._chunks[index]
        return _copied(chunk.slice(len(chunk) - (self._ends[index] - start), len(chunk)))


def _copied(chunk: Chunk) -> Chunk:
    column = pack(chunk.column).take(np.arange(len(chunk))).placed(np.empty)
    return Chunk(own_objects(column), chunk.keys.copy(), chunk.origins.copy(), chunk.trail)


class _Stores(dict[Any, _Store]):
    """By all that the input's first epoch depends on. Each process has its own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Stores, ()


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Cache(Node):
    """Its position is the input's position, and the number of elements before it."""

    kind = "cache"

    stores: _Stores = field(default_factory=_Stores)

    @cached_property
    def cardinality(self) -> int:
        return self.input.cardinality

    def spec(self, of: SpecOf) -> Any:
        return of(self.input)

    @cached_property
    def addressable(self) -> Node:
        node = self.input.addressable
        return self if node is self.input else Cache(inputs=(node,), name=self.name)

    def stream(self, scope: Scope, position: Position) -> Chunks:
        inner, count = position or (None, 0)
        store = self.stores.setdefault((scope.seed, scope.op(self).place), _Store())
        salt = keys.digest(scope.turn, scope.branch)

        def placed(chunk: Chunk) -> Chunk:
            # Random ops after the cache must still draw anew in each epoch.
            positions = trail.listed(chunk.trail, trail.counted(count))
            return Chunk(
                chunk.column, keys.derive(chunk.keys, salt), chunk.origins, positions, chunk.failed
            )

        while count < store.count:
            chunk = store.starting_at(count)
            yield placed(chunk)
            count += len(chunk)
            if count == store.count and not store.complete:
                inner = chunk.trail(len(chunk) - 1, True)
                break
        else:
            if store.complete:
                return
        with closing(self.input.open(scope.at_first_epoch(), inner)) as cursor:
            for chunk in cursor:
                if len(chunk):
                    store.offer(chunk, count)
                yield chunk and placed(chunk)
                count += len(chunk)
        store.complete = store.complete or count == store.count
