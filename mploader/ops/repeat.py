"""`repeat`."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mploader.core import keys, trail
from mploader.core.chunk import EMPTY, Chunk
from mploader.core.cursor import Chunks
from mploader.core.node import INFINITE, MAX_LENGTH, Node, SpecOf
from mploader.core.scope import Request, Scope
from mploader.core.trail import Position


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Repeat(Node):
    """As a stream, its position is the pass and the input's position."""

    kind = "repeat"
    shown = ("count",)

    count: int

    @cached_property
    def indexed(self) -> bool:
        return self.input.indexed

    @cached_property
    def cardinality(self) -> int:
        length = self.input.cardinality
        if length == 0 or self.count == 0:
            return 0
        if self.count == INFINITE:
            return INFINITE
        return length if length < 0 else length * self.count

    def spec(self, of: SpecOf) -> Any:
        return of(self.input)

    def check(self) -> None:
        if self.cardinality > MAX_LENGTH:
            raise ValueError("a dataset holds at most 2**63 - 1 elements; repeat() is endless")

    @cached_property
    def _depth(self) -> int:
        return len({node.identity for node in self.walk() if isinstance(node, Repeat)})

    def _turn(self, turn: Any, number: Any) -> Any:
        """The first pass keeps its turn, so that adding a `repeat` leaves that pass as it was."""
        later = keys.digest(turn, self._depth, number)
        if isinstance(number, int):
            return later if number else turn
        return np.where(number > 0, later, np.asarray(turn, np.uint64))

    def get(self, request: Request, scope: Scope) -> Chunk:
        length = self.input.cardinality
        if length == INFINITE:
            return self.input.fetch(request, scope)
        passes, indices = np.divmod(request.indices, length)
        first = int(passes[0])
        turns = self._turn(request.turns, first if (passes == first).all() else passes)
        return self.input.fetch(Request(indices, turns), scope)

    def stream(self, scope: Scope, position: Position) -> Chunks:
        number, inner = position or (0, None)
        while self.count == INFINITE or number < self.count:
            empty = inner is None
            turn = self._turn(scope.turn, number)
            with closing(self.input.open(scope._replace(turn=turn), inner)) as cursor:
                for chunk in cursor:
                    if len(chunk):
                        empty = False
                        chunk = chunk.along(trail.listed(trail.fixed(number), chunk.trail))
                    yield chunk
            if empty and self.count == INFINITE:
                return
            number, inner = number + 1, None
            yield EMPTY
