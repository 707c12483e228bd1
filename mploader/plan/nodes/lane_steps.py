"""A rank's steps through its lanes: counting them, and ending when the other ranks do."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

from mploader.errors import Error
from mploader.graph import Chunk, Chunks, Context, Failure, Position, Reader, positions
from mploader.graph.chunk import EMPTY
from mploader.graph.cursor import Pause
from mploader.graph.failure import Severity
from mploader.graph.lane import LanesPosition
from mploader.graph.node import INFINITE, MAX_LENGTH, UNKNOWN, Stream, Traits
from mploader.graph.positions import LazyPosition, Positions
from mploader.plan.nodes.remainder import CHOICES, MayDrop, gap, short_round

_LEAST_AHEAD = 4
_TOLERATED_LOSS = 0.01
"""Lanes seldom end in the same round, so this fraction of an epoch's steps counts as its last round."""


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
    may_drop: MayDrop
    stop: int | None

    def _limits(self, taken: int) -> tuple[int, int]:
        """For how many more steps `take` has an element for this rank, and how many it is to take."""
        if self.stop is None:
            return MAX_LENGTH, MAX_LENGTH
        left, size = max(0, self.stop - taken), self.world_size
        # A step holds the next elements of the global stream, but rotated if it resumed elsewhere.
        offset = (self.rank - taken) % self.groups + self.rank // self.groups * self.groups
        own = len(range(offset, left, size))
        return own, {"drop": left // size, "keep": own, "pad": -(-left // size)}[self.remainder]

    @cached_property
    def cardinality(self) -> int:
        if self.input.cardinality != INFINITE:
            return UNKNOWN
        return INFINITE if self.stop is None else self._limits(0)[1]

    def stream(self, context: Context, position: Position) -> Chunks:
        marks, taken, resumed_at = position or LanesPosition()
        own, steps = self._limits(taken)
        with context.read(self.input, marks) as reader:
            while steps and (chunk := (yield from reader.read(min(steps, own) or 1))):
                counts = positions.counted(taken, self.world_size)
                located = partial(_position, chunk.positions, counts, resumed_at)
                yield chunk.at(located) if own else gap(located)
                own, steps = max(0, own - len(chunk)), steps - len(chunk)
                taken += len(chunk) * self.world_size
        if (
            not steps
            and (left := (self.stop or 0) - taken) > 0
            and self.may_drop.refuses(not taken)
        ):
            yield _ending(short_round(left, self.world_size, not taken))


def _ending(error: Error) -> Chunk:
    return Chunk.of_failure(Failure(error, Severity.FATAL), None)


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
    """Holds a step back until all ranks have it or, with `fills`, adds gaps until none has more."""

    kind = "agreed steps"
    traits = Traits(keeps_elements=True)
    world_size: int
    fills: bool
    may_drop: MayDrop
    peers: Peers

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"peers": None}  # Workers never run this node.

    def stream(self, context: Context, position: Position) -> Chunks:
        start, workers = position or LanesPosition(), context.execution.workers
        epoch, wake = (context.pass_key, start.resumed_at), workers.wake if workers else None
        with context.read(self.input, start) as reader:
            ahead = _Ahead(reader, start, self.world_size)

            def report() -> Standing:
                return self.peers.report(epoch, ahead.reach, ahead.ended, wake)

            while True:
                pause = ahead.read()
                standing = report()
                allowed = (ahead.reach if self.fills else standing.least) - ahead.taken
                if pause is Pause.BUSY:
                    yield pause
                elif allowed > 0 and ahead.held:
                    yield ahead.release(allowed // self.world_size)
                elif standing.least_is_final and not self.fills and (allowed <= 0 or ahead.ended):
                    # In an epoch that is run again, the end is known before anything is read.
                    if self.may_drop is not MayDrop.ANYTHING:
                        yield from self._check_loss(ahead, report)
                    return
                elif ahead.fatal and not ahead.held:
                    yield ahead.fatal
                    return
                elif self.fills and ahead.ended and standing.most > ahead.taken:
                    yield ahead.gap()
                elif self.fills and standing.most_is_final and ahead.ended:
                    return
                elif standing.trouble and (ahead.held or ahead.ended):
                    yield _ending(Error(standing.trouble))
                    return
                else:
                    yield Pause.WAITING

    def _check_loss(self, ahead: _Ahead, report: Callable[[], Standing]) -> Chunks:
        """Each rank reads a little past the end and tells the others, so that all raise or none does."""
        steps = ahead.taken // self.world_size
        tolerated = 0 if self.may_drop.refuses(not steps) else max(1, int(steps * _TOLERATED_LOSS))
        limit = ahead.taken + tolerated * self.world_size
        while (standing := report()).most <= limit:
            if standing.most_is_final:
                return
            if ahead.fatal or standing.trouble:
                yield ahead.fatal or _ending(Error(standing.trouble))
                return
            ahead.discard()
            yield (ahead.read() if ahead.reach <= limit else None) or Pause.WAITING
        loss = f"over {_TOLERATED_LOSS:.0%} of another's data" if tolerated else "what others have"
        yield _ending(
            Error(
                f"the lanes are uneven: one rank's ended after {steps:,} steps, so equal steps would "
                f"leave out {loss}. {CHOICES} Or call repeat() before lanes()."
            )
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

    def discard(self) -> None:
        """Makes room to read on, where only the number of steps matters."""
        self._chunks.clear()
        self.held = 0

    def gap(self) -> Chunk:
        before, self.taken = self.taken, self.taken + self._size
        return gap(partial(_after_lanes, self._mark, positions.counted(before, self._size)))


def _after_lanes(end: LazyPosition, taken: Positions, row: int, after: bool) -> Position:
    return end()._replace(taken=taken(row, after))
