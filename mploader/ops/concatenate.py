"""`concatenate`."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from mploader.core import trail
from mploader.core.chunk import Chunk, weave
from mploader.core.cursor import Chunks
from mploader.core.node import INFINITE, MAX_LENGTH, UNKNOWN, Node, SpecOf, limit_of
from mploader.core.scope import Request, Scope
from mploader.core.spec import common
from mploader.core.trail import Position


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Concatenate(Node):
    """As a stream, its position is the number of the input being read, and the position in it."""

    kind = "concatenate"

    @classmethod
    def of(cls, first: Node, second: Node, name: str | None) -> Concatenate:
        """Joins a chain of calls into one node, so that a loop over many datasets stays shallow."""
        chained = isinstance(first, cls) and first.name is None
        return cls(inputs=(*(first.inputs if chained else [first]), second), name=name)

    @cached_property
    def indexed(self) -> bool:
        return all(node.indexed for node in self.inputs)

    @cached_property
    def cardinality(self) -> int:
        counts = [node.cardinality for node in self.inputs]
        return INFINITE if INFINITE in counts else UNKNOWN if UNKNOWN in counts else sum(counts)

    def spec(self, of: SpecOf) -> Any:
        return common([of(node) for node in self.inputs if node.cardinality] or [of(self.input)])

    @cached_property
    def _starts(self) -> Any:
        totals = accumulate(limit_of(node.cardinality) for node in self.inputs[:-1])
        return np.array([0, *(min(total, MAX_LENGTH) for total in totals)])

    def get(self, request: Request, scope: Scope) -> Chunk:
        choices = np.searchsorted(self._starts, request.indices, side="right") - 1
        parts = []
        for index in np.unique(choices).tolist():
            rows = np.flatnonzero(choices == index)
            wanted = request.select(rows, request.indices[rows] - self._starts[index])
            parts.append(self.inputs[index].fetch(wanted, scope.on_branch(index)))
        return weave(parts, choices)

    def stream(self, scope: Scope, position: Position) -> Chunks:
        first, inner = position or (0, None)
        for index in range(first, len(self.inputs)):
            with closing(self.inputs[index].open(scope.on_branch(index), inner)) as cursor:
                for chunk in cursor:
                    yield chunk and chunk.along(trail.listed(trail.fixed(index), chunk.trail))
            inner = None
