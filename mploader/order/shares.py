"""The rule by which lanes get equal shares of a source's blocks.

The blocks are laid end to end in the pass's order, and that line is cut into an equal interval for
each lane. So that no lane has to add up all of the blocks, they go into the line by *columns*: column
c of n holds blocks c, c + n and so on. Only the columns are permuted. A column runs through the whole
source, so lanes are also alike where the data drifts from its first file to its last.
"""

from bisect import bisect_right
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from mploader.data.columns.types import Indices, offsets_of
from mploader.order.constants import CUT_TOLERANCE, FINEST_FRACTION, SHUFFLED_COLUMNS
from mploader.order.hashing import permute
from mploader.order.shuffles import random_order


class Weights(NamedTuple):
    """Of `count` blocks. All weigh the `usual`, but for those with the `numbers`."""

    count: int  # type: ignore[assignment]
    usual: int
    numbers: Indices
    values: Indices
    can_enter: bool
    """Whether a block can be read from any point of its weight on."""


class Spacing(NamedTuple):
    """Picks evenly spaced rows. The k-th is `(k * times + plus) // over`."""

    times: int
    plus: int
    over: int = 1


class Portion(NamedTuple):
    """What one lane gets of a block: a range of its weight, or else some of its rows."""

    start: int = 0
    stop: int | None = None
    spacings: tuple[Spacing, ...] = ()
    """Each picks among the rows that the next has picked."""

    @property
    def density(self) -> Fraction:
        """The fraction of the rows that it keeps."""
        fraction = Fraction(1)
        for times, _, over in self.spacings:
            fraction *= Fraction(over, times)
        return fraction


WHOLE = Portion()


def _divide_rows(part: int, whole: int) -> tuple[Spacing, Spacing]:
    """That fraction of the rows, from the first on; and all the others."""
    fraction = Fraction(part, whole)
    some, rows = fraction.as_integer_ratio()
    if rows > FINEST_FRACTION:
        rows = FINEST_FRACTION
        some = min(max(1, int(fraction * rows)), rows - 1)
    return Spacing(rows, 0, some), Spacing(rows, rows - 1, rows - some)


class Columns:
    """Blocks in columns, for so many lanes. It takes memory only for those of unusual weight."""

    def __init__(self, weights: Weights, lanes: int, shuffled: bool) -> None:
        self.lanes, self.can_enter, self._usual = lanes, weights.can_enter, weights.usual
        self.count = min(weights.count, SHUFFLED_COLUMNS if shuffled else lanes)
        height, taller = divmod(weights.count, self.count)
        self.heights = height + (np.arange(self.count) < taller)
        self._tops = offsets_of(self.heights)
        rows, columns = np.divmod(weights.numbers, self.count)
        cells = self._tops[columns] + rows
        order = np.argsort(cells)
        self._unusual, self._excess = cells[order], offsets_of(weights.values[order] - self._usual)
        self.weights = np.diff(self._weight_before(self._tops))

    def _weight_before(self, cells: Indices) -> Indices:
        return cells * self._usual + self._excess[self._unusual.searchsorted(cells)]

    def find(self, column: int, point: int) -> tuple[int, int, int]:
        """The row of the block that holds a point of a column's weight, and where that starts and ends."""
        top = self._tops[column]
        above = self._weight_before(top)

        def start(row: int) -> int:
            return int(self._weight_before(top + row) - above)

        row = bisect_right(range(self.heights[column]), point, key=start) - 1
        return row, start(row), start(row + 1)


def interval_of(lane: int, lanes: int, passes: int, shuffled: bool) -> int:
    """The number of a lane's interval. It has each in turn, so that none stays empty or short.

    Neighbouring lanes make up a step, so a shuffle keeps them from reading neighbouring rows.
    """
    number = (lane - passes) % lanes
    return int(permute(np.array([number]), lanes, 0)[0]) if shuffled else number


class _Cell(NamedTuple):
    """A block on the line, and the points between which it lies."""

    column: int
    """Counted along the line."""
    row: int
    start: int
    end: int


class Interval:
    """One lane's interval of the line. With a `seed`, the columns are in random order.

    Points of the line are weights times the number of lanes, so that every cut is a whole number.
    """

    def __init__(self, columns: Columns, number: int, seed: int | None) -> None:
        self._columns, self._number, self._in_order = columns, number, seed is None
        count = columns.count
        self._order = np.arange(count) if seed is None else random_order(count, seed)
        self._starts = offsets_of(columns.weights[self._order])
        self._tops = offsets_of(columns.heights[self._order])
        self._length = int(self._starts[-1])
        self._tolerance = 0 if columns.can_enter else self._length // CUT_TOLERANCE
        self._first = self._cell_at(self._cut(number))
        self._last = self._cell_at(self._cut(number + 1) - 1)

    def __len__(self) -> int:
        first, last = self._first, self._last
        return int(self._tops[last.column] - self._tops[first.column]) + last.row - first.row + 1

    def __getitem__(self, index: int) -> tuple[int, Portion]:
        """The number of one of the lane's blocks, and what the lane gets of it."""
        column, row = self._by_rows(index) if self._in_order else self._by_columns(index)
        ends = (end for end in (self._first, self._last) if end[:2] == (column, row))
        block = int(self._order[column]) + row * self._columns.count
        return block, next(map(self._portion, ends), WHOLE)

    def _by_columns(self, index: int) -> tuple[int, int]:
        cell = self._tops[self._first.column] + self._first.row + index
        column = int(self._tops.searchsorted(cell, "right")) - 1
        return column, int(cell - self._tops[column])

    def _by_rows(self, index: int) -> tuple[int, int]:
        """That is the order of the files. The first column may lack its top, and the last its bottom."""
        first, last, top = self._first, self._last, 0
        for bottom in [*sorted([first.row, last.row + 1]), None]:
            columns = range(first.column + (top < first.row), last.column + (top <= last.row))
            if bottom is None or index < (bottom - top) * len(columns):
                break
            index, top = index - (bottom - top) * len(columns), bottom
        return columns[index % len(columns)], top + index // len(columns)

    def _cell_at(self, point: int) -> _Cell:
        lanes = self._columns.lanes
        column = int(self._starts.searchsorted(point // lanes, "right")) - 1
        before = int(self._starts[column])
        row, start, end = self._columns.find(self._order[column], point // lanes - before)
        return _Cell(column, row, (before + start) * lanes, (before + end) * lanes)

    def _cut(self, number: int) -> int:
        """Where an interval starts. A sliver of a block is not worth reading all of that for."""
        point = number * self._length
        if number == self._columns.lanes:
            return point
        edge = min(self._cell_at(point)[2:], key=lambda edge: abs(edge - point))
        return edge if abs(edge - point) <= self._tolerance else point

    def _portion(self, cell: _Cell) -> Portion:
        number, length, (_, _, start, end) = self._number, self._length, cell
        # The numbers of the first and the last cut that are inside the block.
        first, last = (start + self._tolerance) // length + 1, (end - self._tolerance - 1) // length
        if first > last:
            return WHOLE
        if self._columns.can_enter:
            begin, stop = (
                (n * length - start) // self._columns.lanes for n in (number, number + 1)
            )
            return Portion(max(0, begin), stop if number < last else None)
        head, rest = _divide_rows(first * length - start, end - start)
        if number < first:
            return Portion(spacings=(head,))
        if first == last:
            return Portion(spacings=(rest,))
        middle, tail = _divide_rows((last - first) * length, end - first * length)
        if number == last:
            return Portion(spacings=(tail, rest))
        return Portion(spacings=(Spacing(last - first, number - first), middle, rest))
