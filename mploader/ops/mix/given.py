"""What a mixture by size has given so far, which is its own part of a position."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mploader.checkpoint.position_shapes import COUNT, is_number, list_of, optional
from mploader.data.columns.types import Array, Indices
from mploader.graph import Position


class Given(NamedTuple):
    """What a mixture has given. It is saved as a list of these fields, or as None at the start."""

    size: float
    """As the schedule counts it."""
    phase: int
    without_size: int
    """How many of the latest elements had none."""
    elements: Indices
    sizes: Array
    bases: Array
    """The size of each input at which its times in this phase start, or NaN if it has not begun."""

    @classmethod
    def of(cls, saved: Position, count: int) -> Given:
        """A state from another schedule may have more or fewer inputs that have not begun."""
        size, phase, without_size, elements, sizes, bases = saved or (0, -1, 0, [], [], [])
        arrays = (
            np.array([*elements, *[0] * count][:count], np.int64),
            np.array([*sizes, *[0] * count][:count], float),
            np.array([*bases, *[None] * count][:count], float),
        )
        return cls(size, phase, without_size, *arrays)

    def saved(self) -> Position:
        if self.phase < 0:
            return None
        lists = (list(map(_plain, each.tolist())) for each in (self.sizes, self.bases))
        return [_plain(self.size), self.phase, self.without_size, self.elements.tolist(), *lists]

    def after(self, choices: Indices, sizes: Array) -> Given:
        """Sizes are added one by one, so that their rounding does not depend on where runs are cut."""
        own, sized = self.sizes.copy(), np.flatnonzero(sizes)
        np.add.at(own, choices, sizes)
        return self._replace(
            size=float(running_sums(self.size, sizes)[-1]),
            without_size=len(sizes) + (-1 - int(sized[-1]) if len(sized) else self.without_size),
            elements=self.elements + np.bincount(choices, minlength=len(own)),
            sizes=own,
        )


def _plain(value: float) -> float | None:
    return None if math.isnan(value) else int(value) if value == int(value) else value


def running_sums(start: float, sizes: Array) -> Array:
    """The sum before each size, and after them all."""
    return np.concatenate([[start], sizes]).cumsum()


GIVEN_SHAPE = [
    is_number,
    COUNT,
    COUNT,
    list_of(COUNT),
    list_of(is_number),
    list_of(optional(is_number)),
]
