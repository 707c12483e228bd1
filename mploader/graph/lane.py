"""Which lane a cursor runs in, and where the lanes of a rank stand."""

from typing import NamedTuple

from mploader.graph.positions import Position


class Lane(NamedTuple):
    """Lane `number` of `total`. A pipeline without lanes runs as the only one."""

    number: int = 0
    total: int = 1
    passes: int = 0
    """How many passes of `repeat` have gone before. Each moves a file's blocks on by one lane."""


ONLY_LANE = Lane()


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
