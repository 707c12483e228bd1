"""Which lane a cursor runs in, what it may hold there, and where the lanes of a rank stand."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from mploader.graph.positions import Position


class Lane(NamedTuple):
    """Lane `number` of `total`. A pipeline without lanes runs as the only one."""

    number: int = 0
    total: int = 1
    passes: int = 0
    """How many passes of `repeat` have gone before. Each moves a file source's shares on by one lane."""


ONLY_LANE = Lane()


class Need(NamedTuple):
    """A use of memory that smaller chunks do not shrink, and what the user can do about it."""

    what: str
    advice: str


class Held(NamedTuple):
    need: Need
    nbytes: int
    reopening: float = math.inf
    """How many bytes a source would read to get back to where it is, were it closed."""
    element: int = 0
    """The size of one of that source's elements, which is the least that an opening gives."""


@dataclass(eq=False)
class Room:
    """The part of the memory `budget` that one stream may hold, in one of a rank's `lanes`."""

    nbytes: int
    budget: int
    lanes: int
    held: dict[Room, Held] = field(default_factory=dict)
    """What each of the lane's streams says that it holds."""

    def divided(self, count: int) -> Room:
        """That of each of so many streams in the same lane."""
        return Room(self.nbytes // count, self.budget, self.lanes, self.held)

    def without(self, nbytes: int) -> Room:
        """What is left for an op's inputs once it has taken so much, but a quarter in any case."""
        left = max(self.nbytes - nbytes, self.nbytes // 4)
        return Room(left, self.budget, self.lanes, self.held)

    def unused(self) -> Room:
        """The same, for another lane or process."""
        return Room(self.nbytes, self.budget, self.lanes)

    @property
    def own(self) -> Held | None:
        return self.held.get(self)

    def note(self, held: Held) -> None:
        self.held[self] = held

    def close(self) -> None:
        self.held.pop(self, None)


class LaneMark(NamedTuple):
    """How many elements a lane has given in this epoch, and its position after them."""

    elements: int = 0
    position: Position = None
    ended: bool = False
    """Whether it is known to have no more."""


LaneMarks = dict[int, LaneMark]


class LanesPosition(NamedTuple):
    """Where one rank stands in a pipeline with lanes."""

    marks: LaneMarks | None = None
    taken: int = 0
    """The steps so far, summed over all ranks as if each had taken as many as this one."""
    resumed_at: int = 0
    """What `taken` was in the state that these ranks went on from."""
