"""`take`, `skip` and `shard`: every so many elements of a range."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mploader.core import trail
from mploader.core.chunk import Chunk
from mploader.core.cursor import Chunks
from mploader.core.node import INFINITE, MAX_LENGTH, UNKNOWN, Node, SpecOf, limit_of
from mploader.core.scope import Request, Scope
from mploader.core.trail import Position


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Slice(Node):
    """As a stream, its position is the input's position and the number of elements read.

    A stream passes on the failures among the elements that it leaves out, since a failure may
    stand for many elements or for the rest of a file.
    """

    start: int = 0
    stop: int | None = None
    step: int = 1

    @cached_property
    def indexed(self) -> bool:
        return self.input.indexed

    @cached_property
    def cardinality(self) -> int:
        length = self.input.cardinality if self.stop is None else self.input.count_up_to(self.stop)
        if self.stop == 0:
            return 0
        if length == UNKNOWN or (length == INFINITE and self.stop is None):
            return length
        stop = min(limit_of(length), MAX_LENGTH if self.stop is None else self.stop)
        return len(range(self.start, stop, self.step))

    def spec(self, of: SpecOf) -> Any:
        return of(self.input)

    def get(self, request: Request, scope: Scope) -> Chunk:
        return self.input.fetch(request.at(request.indices * self.step + self.start), scope)

    def stream(self, scope: Scope, position: Position) -> Chunks:
        inner, seen = position or (None, 0)
        stop = MAX_LENGTH if self.stop is None else self.stop
        if seen >= stop:
            return
        with self.input.read(scope, inner) as reader:
            while seen < stop and (chunk := (yield from reader.read(stop - seen))):
                chunk = chunk.along(trail.listed(chunk.trail, trail.counted(seen)))
                first = max(self.start - seen, (self.start - seen) % self.step)
                seen += len(chunk)
                if first or self.step > 1:
                    rows = np.arange(min(first, len(chunk)), len(chunk), self.step)
                    if failures := chunk.failures():
                        rows = np.union1d(rows, list(failures))
                    chunk = chunk.take(rows)
                yield chunk


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Take(Slice):
    kind = "take"
    shown = ("stop",)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Skip(Slice):
    kind = "skip"
    shown = ("start", "stop")


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Shard(Slice):
    kind = "shard"
    shown = ("start", "step")
