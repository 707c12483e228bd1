"""One rank's share of a dataset."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from mploader.graph import (
    Chunk,
    Chunks,
    Context,
    Failure,
    Position,
    Reader,
    Request,
    Started,
    positions,
    then,
)
from mploader.graph.chunk import EMPTY, join
from mploader.graph.cursor import Pause, Reading
from mploader.graph.failure import Severity
from mploader.graph.node import Indexed, Stream, limit_of
from mploader.graph.positions import Positions
from mploader.plan.nodes.remainder import MayDrop, gap, short_round


class RankShare(Indexed, Stream):
    """Takes one element from each round of `world_size`.

    Its position is the input's, between rounds. So it is the same on all ranks, and any number of
    ranks can go on from it. A short round that may not be dropped is a failure on every rank. That
    is not fatal, since a `zip` above may end before it.
    """

    kind = "rank"
    shown = ("rank", "world_size")
    rank: int
    world_size: int
    remainder: str
    may_drop: MayDrop

    @property
    def _needed(self) -> int:
        """How much of a round must exist for this rank to have a step in it."""
        return {"drop": self.world_size, "keep": self.rank + 1, "pad": 1}[self.remainder]

    @cached_property
    def cardinality(self) -> int:
        count = self.input.cardinality
        return count if count < 0 else len(self.indices())

    def indices(self, start: int = 0) -> range:
        count = limit_of(self.input.cardinality)
        is_refused = self.input.cardinality > 0 and self.may_drop.refuses(count < self.world_size)
        return range(start, count if is_refused else count - self._needed + 1, self.world_size)

    def get(self, request: Request, context: Context) -> Started:
        indices, count = request.indices + self.rank, limit_of(self.input.cardinality)
        left = count - int(request.indices[-1])
        if left > self.rank and left >= self._needed:
            return context.start(self.input, request.at(indices))
        rows = np.arange(len(indices) - 1)
        own = context.start(self.input, request.select(rows, indices[rows])) if len(rows) else EMPTY
        return then(lambda chunk: self._with_last_round(chunk, left, count), own)

    def _with_last_round(self, own: Chunk, left: int, count: int) -> Chunk:
        if left < self._needed:
            return join([own, self._refusal(left, left == count, own.positions)])
        return join([own, gap(own.positions)])

    def _refusal(self, count: int, is_first: bool, located: Positions) -> Chunk:
        error = short_round(count, self.world_size, is_first)
        return Chunk.of_failure(Failure(error, Severity.UNSKIPPABLE), None).at(located)

    def stream(self, context: Context, position: Position) -> Chunks:
        size, is_first = self.world_size, position is None
        with context.read(self.input, position) as reader:
            while available := (yield from reader.fill()):
                if available >= size:
                    yield self._of_whole_rounds(reader.take(available // size * size))
                else:
                    yield (yield from self._of_one_round(reader, is_first))
                is_first = False

    def _of_whole_rounds(self, chunk: Chunk) -> Chunk:
        firsts = np.arange(0, len(chunk), self.world_size)
        rows: Any = firsts + self.rank
        # No rank may take a stream that has failed for one that has ended.
        if (fatal := chunk.fatal_row()) is not None:
            rows = np.append(rows[: fatal // self.world_size], fatal)
        lasts = firsts + self.world_size - 1
        return chunk.take(rows).at(positions.spanning(chunk.positions, firsts, lasts))

    def _of_one_round(self, reader: Reader, is_first: bool) -> Reading[Chunk]:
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
        if self.may_drop.refuses(is_first) and not failed:
            return self._refusal(seen, is_first, located)
        return failed.at(located) if self.remainder == "drop" else EMPTY
