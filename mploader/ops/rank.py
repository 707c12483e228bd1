"""One rank's share of a dataset."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mploader.core import trail
from mploader.core.chunk import Chunk
from mploader.core.cursor import Chunks
from mploader.core.kernel import Elementwise
from mploader.core.node import Node, limit_of
from mploader.core.scope import Request, Scope
from mploader.core.trail import Position
from mploader.ops.zip import Zip


def for_rank(node: Node, rank: int, world_size: int, keep: bool) -> Node:
    """Picks the rank's elements as early as possible, so that later ops see only those."""
    if world_size == 1:
        return node
    if not node.indexed and isinstance(node, (Elementwise, Zip)):
        return node.over(*(for_rank(child, rank, world_size, keep) for child in node.inputs))
    return Rank(inputs=(node,), rank=rank, world_size=world_size, keep=keep)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Rank(Node):
    """Takes one element from each round of `world_size`.

    Its position is the input's, between rounds. So it is the same on all ranks, and any number of
    ranks can go on from it.
    """

    kind = "rank"
    shown = ("rank", "world_size")

    rank: int
    world_size: int
    keep: bool

    @cached_property
    def indexed(self) -> bool:
        return self.input.indexed

    @property
    def _needed(self) -> int:
        """How much of a round must exist for this rank to have an element in it."""
        return self.rank + 1 if self.keep else self.world_size

    @cached_property
    def cardinality(self) -> int:
        count = self.input.cardinality
        return count if count < 0 else len(range(0, self.end, self.world_size))

    @property
    def stride(self) -> int:
        return self.world_size

    @property
    def end(self) -> int:
        return limit_of(self.input.cardinality) - self._needed + 1

    def get(self, request: Request, scope: Scope) -> Chunk:
        return self.input.fetch(request.at(request.indices + self.rank), scope)

    def stream(self, scope: Scope, position: Position) -> Chunks:
        size = self.world_size
        with self.input.read(scope, position) as reader:
            while available := (yield from reader.fill(size)):
                chunk = reader.take(available // size * size or available)
                firsts = np.arange(0, len(chunk), size)
                rows: Any = firsts + self.rank
                # No rank may take a stream that has failed for one that has ended.
                short = len(chunk) < self._needed
                failed = [
                    row
                    for row, f in chunk.failures().items()
                    if f.fatal or (short and not self.keep)
                ]
                if failed:
                    rows = np.append(rows[: failed[0] // size], failed[0])
                elif short:
                    return
                lasts = np.minimum(firsts + size, len(chunk)) - 1
                yield chunk.take(rows).along(trail.spanning(chunk.trail, firsts, lasts))
