"""One rank's share of a dataset."""

from functools import cached_property
from typing import Any

import numpy as np

from mploader.graph import Chunk, Chunks, Context, Position, Request, positions
from mploader.graph.node import Indexed, Stream, Traits, limit_of


class RankShare(Indexed, Stream):
    """Takes one element from each round of `world_size`.

    Its position is the input's, between rounds. So it is the same on all ranks, and any number of
    ranks can go on from it.
    """

    kind = "rank"
    shown = ("rank", "world_size")

    rank: int
    world_size: int
    keep: bool

    @property
    def _needed(self) -> int:
        """How much of a round must exist for this rank to have an element in it."""
        return self.rank + 1 if self.keep else self.world_size

    @cached_property
    def cardinality(self) -> int:
        count = self.input.cardinality
        return count if count < 0 else len(self._rounds)

    @property
    def _rounds(self) -> range:
        return range(0, limit_of(self.input.cardinality) - self._needed + 1, self.world_size)

    @property
    def traits(self) -> Traits:
        return Traits(indices=self._rounds if self.indexed else None)

    def get(self, request: Request, context: Context) -> Chunk:
        return context.fetch(self.input, request.at(request.indices + self.rank))

    def stream(self, context: Context, position: Position) -> Chunks:
        size = self.world_size
        with context.read(self.input, position) as reader:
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
                yield chunk.take(rows).at(positions.spanning(chunk.positions, firsts, lasts))
