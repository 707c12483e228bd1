"""A rank's steps through its lanes: counting them, and ending when the other ranks do."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

from mploader.errors import Error
from mploader.graph import Chunk, Chunks, Context, Failure, Position, Reader, positions
from mploader.graph.blame.failure import Severity
from mploader.graph.chunk import EMPTY
from mploader.graph.cursor import Pause
from mploader.graph.lane import LanesPosition
from mploader.graph.node import INFINITE, MAX_LENGTH, UNKNOWN, Stream, Traits
from mploader.graph.positions import LazyPosition, Positions
from mploader.ops.pad import gap
from mploader.ops.rank_share import too_few_message

_LEAST_AHEAD = 4
_TOLERATED_LOSS = 0.01


class LaneSteps(Stream):
    """Counts steps, and ends at a `take` that follows the lanes. Its position is a `LanesPosition`."""

    kind = "steps"
    shown = ("stop",)
    traits = Traits(keeps_elements=True)
    rank: int
    world_size: int
    groups: int
    """Into how many sets the lanes are divided."""
    remainder: str
    stop: int | None

    def _limits(self, taken: int) -> tuple[int, int]:
        """For how many more steps `take` has an element for this rank, and how many it is to take."""
        if self.stop is None:
            return MAX_LENGTH, MAX_LENGTH
        left, size = max(0, self.stop - taken), self.world_size
        # A step holds the next elements of the global stream, but rotated if it resumed elsewhere.
        place = (self.rank - taken) % self.groups + self.rank // self.groups * self.groups
        own = len(range(place, left, size))
        return own, {"drop": left // size, "keep": own, "pad": -(-left // size)}[self.remainder]

    @cached_property
    def cardinality(self) -> int:
        if self.input.cardinality != INFINITE:
            return UNKNOWN
        return INFINITE if self.stop is None else self._limits(0)[1]

    def stream(self, context: Context, position: Position) -> Chunks:
        marks, taken, resumed_at = position or LanesPosition()
        own, steps = self._limits(taken)
        if self.stop and not (steps or taken) and self.remainder == "drop":
            context.warn("empty epoch", too_few_message(self.stop, self.world_size))
        with context.read(self.input, marks) as reader:
            while steps and (chunk := (yield from reader.read(min(steps, own) or 1))):
                counts = positions.counted(taken, self.world_size)
                located = partial(_position, chunk.positions, counts, resumed_at)
                yield chunk.at(located) if own else gap(located)
                own, steps = max(0, own - len(chunk)), steps - len(chunk)
                taken += len(chunk) * self.world_size


def _position(
    marks: Positions, taken: Positions, resumed_at: int, row: int, after: bool
) -> Position:
    return LanesPosition(marks(row, after), taken(row, after), resumed_at)


class Standing(NamedTuple):
    """What all ranks have said of one epoch. Steps are counted as in `LanesPosition.taken`."""

    least: int = 0
    """How far every rank can go."""
    most: int = 0
    """How far some rank can go."""
    least_is_final: bool = False
    most_is_final: bool = False
    trouble: str | None = None
    """Why nothing more will be heard."""


class Peers(Protocol):
    def report(
        self, epoch: tuple[int, int], reach: int, ended: bool, wake: Callable[[], None] | None
    ) -> Standing:
        """Says how far this rank can go, without waiting. `wake` is called when there is news."""


class AgreedSteps(Stream):
    """Holds a step back until all ranks have it or, with `pads`, adds gaps until none has more."""

    kind = "agreed steps"
    traits = Traits(keeps_elements=True)
    world_size: int
    pads: bool
    peers: Peers

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"peers": None}  # Workers never run this node.

    def stream(self, context: Context, position: Position) -> Chunks:
        start, workers = position or LanesPosition(), context.execution.workers
        epoch, wake = (context.pass_key, start.resumed_at), workers.wake if workers else None
        with context.read(self.input, start) as reader:
            ahead = _Ahead(reader, start, self.world_size)
            while True:
                pause = ahead.read()
                standing = self.peers.report(epoch, ahead.reach, ahead.ended, wake)
                allowed = (ahead.reach if self.pads else standing.least) - ahead.taken
                if pause is Pause.BUSY:
                    yield pause
                elif allowed > 0 and ahead.held:
                    yield ahead.release(allowed // self.world_size)
                elif standing.least_is_final and not self.pads and (allowed <= 0 or ahead.ended):
                    # In an epoch that is run again, the end is known before anything is read.
                    yield from self._warn_of_loss(ahead, standing, context)
                    return
                elif ahead.fatal and not ahead.held:
                    yield ahead.fatal
                    return
                elif self.pads and ahead.ended and standing.most > ahead.taken:
                    yield ahead.gap()
                elif self.pads and standing.most_is_final and ahead.ended:
                    return
                elif standing.trouble and (ahead.held or ahead.ended):
                    yield Chunk.of_failure(Failure(Error(standing.trouble), Severity.FATAL), None)
                    return
                else:
                    yield Pause.WAITING

    def _warn_of_loss(self, ahead: _Ahead, standing: Standing, context: Context) -> Chunks:
        """Once, reads a little past the end, which is the only way to tell how much is left."""
        memo, steps = context.op(self).memo, ahead.taken // self.world_size
        if "checked" in memo:
            return
        tolerated, left = max(1, int(steps * _TOLERATED_LOSS)), ahead.held
        while left <= tolerated and (chunk := (yield from ahead.reader.read())):
            left += len(chunk)
        memo["checked"] = True
        if not steps and standing.most:
            message = 'the epoch is empty: some rank\'s lanes have no element. Use remainder="pad".'
            context.warn("empty epoch", message)
        elif left > tolerated:
            context.warn(
                "uneven lanes",
                f'another rank\'s lanes ended after {steps:,} steps, so remainder="drop" leaves out '
                f"over {_TOLERATED_LOSS:.0%} of this rank's data. Use more lanes than ranks, more "
                'or more even files, repeat() before lanes(), or remainder="pad".',
            )


class _Ahead:
    """The steps that a rank has read, and told the others of, but not yet passed on."""

    def __init__(self, reader: Reader, start: LanesPosition, world_size: int) -> None:
        self.reader, self._size = reader, world_size
        self.taken = self.reach = start.taken
        self.held = 0
        self.fatal = EMPTY
        self._chunks: deque[Chunk] = deque()
        self._mark = positions.lazy(start)
        self._wanted = _LEAST_AHEAD

    @property
    def ended(self) -> bool:
        """A stream that has failed has not ended: it may go on when it is opened again."""
        return self.reader.ended and not self.fatal

    def read(self) -> Pause | None:
        """Returns BUSY for as long as more should be read, and can be, before any is passed on."""
        if self.held >= self._wanted or self.reader.ended or self.fatal:
            return None
        pause = self.reader.poll()
        chunk = self.reader.take(self.reader.available)
        if (row := chunk.fatal_row()) is not None:
            chunk, self.fatal = chunk.slice(0, row), chunk.slice(row, row + 1)
        if chunk:
            self._chunks.append(chunk)
            self._wanted = max(_LEAST_AHEAD, 2 * len(chunk))
            self.held, self.reach = self.held + len(chunk), self.reach + len(chunk) * self._size
        return pause or Pause.BUSY

    def release(self, most: int) -> Chunk:
        first = self._chunks.popleft()
        if most < len(first):
            self._chunks.appendleft(first.slice(most, len(first)))
            first = first.slice(0, most)
        self.held, self.taken = self.held - len(first), self.taken + len(first) * self._size
        self._mark = first.end()
        return first

    def gap(self) -> Chunk:
        before, self.taken = self.taken, self.taken + self._size
        return gap(partial(_after_lanes, self._mark, positions.counted(before, self._size)))


def _after_lanes(end: LazyPosition, taken: Positions, row: int, after: bool) -> Position:
    return end()._replace(taken=taken(row, after))
