"""One rank's share of a dataset."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from mploader.graph import Chunk, Chunks, Context, Position, Reader, Request, positions
from mploader.graph.chunk import EMPTY, join
from mploader.graph.cursor import Pause, Reading
from mploader.graph.node import Indexed, Stream, Traits, limit_of
from mploader.ops.pad import gap


def too_few_message(count: int, world_size: int) -> str:
    return (
        f"the epoch is empty: it has only {count:,} element(s) or batch(es) for {world_size:,} ranks. "
        'Use smaller batches, or remainder="pad".'
    )


class RankShare(Indexed, Stream):
    """Takes one element from each round of `world_size`.

    Its position is the input's, between rounds. So it is the same on all ranks, and any number of
    ranks can go on from it.
    """

    kind = "rank"
    shown = ("rank", "world_size")
    rank: int
    world_size: int
    remainder: str

    @property
    def _needed(self) -> int:
        """How much of a round must exist for this rank to have a step in it."""
        return {"drop": self.world_size, "keep": self.rank + 1, "pad": 1}[self.remainder]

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
        indices = request.indices + self.rank
        if indices[-1] < limit_of(self.input.cardinality):
            return context.fetch(self.input, request.at(indices))
        rows = np.arange(len(indices) - 1)
        own = context.fetch(self.input, request.select(rows, indices[rows])) if len(rows) else EMPTY
        return join([own, gap(own.positions)])

    def stream(self, context: Context, position: Position) -> Chunks:
        size, is_first = self.world_size, position is None
        with context.read(self.input, position) as reader:
            while available := (yield from reader.fill()):
                if available >= size:
                    yield self._of_whole_rounds(reader.take(available // size * size))
                else:
                    yield (yield from self._of_one_round(reader, is_first, context))
                is_first = False

    def _of_whole_rounds(self, chunk: Chunk) -> Chunk:
        firsts = np.arange(0, len(chunk), self.world_size)
        rows: Any = firsts + self.rank
        # No rank may take a stream that has failed for one that has ended.
        if (fatal := chunk.fatal_row()) is not None:
            rows = np.append(rows[: fatal // self.world_size], fatal)
        lasts = firsts + self.world_size - 1
        return chunk.take(rows).at(positions.spanning(chunk.positions, firsts, lasts))

    def _of_one_round(self, reader: Reader, is_first: bool, context: Context) -> Reading[Chunk]:
        """Lets the round go by piece by piece, since it may be far more than fits in memory."""
        start = partial(reader.peek().positions, 0, False)
        own, failed, seen = EMPTY, EMPTY, 0
        while seen < self.world_size and (
            chunk := (yield from reader.read(self.world_size - seen))
        ):
            if (fatal := chunk.fatal_row()) is not None:
                return chunk.slice(fatal, fatal + 1)
            if not failed and (failures := chunk.failures()):
                failed = chunk.take(np.array([min(failures)]))
            if 0 <= (row := self.rank - seen) < len(chunk):
                own = chunk.slice(row, row + 1)
            seen += len(chunk)
            yield Pause.BUSY
        located = positions.between(start, reader.position)
        if seen >= self._needed:
            return own.at(located) if own else gap(located)
        if self.remainder == "drop" and is_first and not failed:
            context.warn("empty epoch", too_few_message(seen, self.world_size))
        return failed.at(located) if self.remainder == "drop" else EMPTY
