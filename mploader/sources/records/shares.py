"""Which parts of a source's files a lane reads in one pass, and which of their rows it keeps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Indices, offsets_of
from mploader.graph.lane import Lane
from mploader.graph.positions import Positions
from mploader.order import hashing
from mploader.order.shares import WHOLE, Columns, Interval, Portion, Spacing, Weights, interval_of


class BlockPart(NamedTuple):
    """What a lane gets of one block of a file."""

    file: int
    block: int
    portion: Portion = WHOLE


class Blocks(NamedTuple):
    """The blocks of some of a source's files, numbered in a row."""

    files: Indices
    firsts: Indices
    """The number of each file's first block, and then of all blocks."""

    @classmethod
    def of(cls, files: Sequence[int], counts: Sequence[int]) -> "Blocks":
        """`counts` has the number of blocks of every file of the source."""
        indices = np.array(files, np.int64)
        return cls(indices, offsets_of(np.array(counts, np.int64)[indices]))

    @property
    def total(self) -> int:
        return int(self.firsts[-1])

    def part(self, number: int, portion: Portion = WHOLE) -> BlockPart:
        index = self.firsts.searchsorted(number, "right") - 1
        return BlockPart(int(self.files[index]), int(number - self.firsts[index]), portion)


class Group(NamedTuple):
    """Blocks whose weights can be compared. Each lane gets an equal share of each group."""

    blocks: Blocks
    weights: Weights


class RowSharder:
    """Picks a lane's rows out of a block, as they go by. Its position is the number that have."""

    def __init__(self, spacings: tuple[Spacing, ...], position: int = 0) -> None:
        self.spacings, self._seen = spacings, position
        self._given = self._own_before(position)

    def _own_before(self, row: int) -> int:
        for times, plus, over in reversed(self.spacings):
            row = -((plus - row * over) // times)
        return row

    def own_rows(self, count: int) -> slice | Indices:
        """Its own among the next `count`."""
        if not self.spacings:
            return slice(None)
        start, self._seen = self._seen, self._seen + count
        own = np.arange(self._own_before(start), self._own_before(self._seen))
        rows: Indices = _picked(self.spacings, own) - start
        return rows

    def positions(self) -> list[Positions]:
        """Those of the rows that it has picked since the last call. It has none if it keeps all."""
        first, self._given = self._given, self._own_before(self._seen)
        return [partial(_rows_before, self.spacings, first, self._seen)] if self.spacings else []


def _picked(spacings: tuple[Spacing, ...], numbers: Any) -> Any:
    for times, plus, over in spacings:
        numbers = (numbers * times + plus) // over
    return numbers


def _rows_before(
    spacings: tuple[Spacing, ...], first: int, seen: int, row: int, after: bool
) -> int:
    # A failure to read on is not one of the rows, and stands after all that have gone by.
    return min(int(_picked(spacings, first + row)) + after, seen)


class BlockShare:
    """A lane's `count` parts of blocks in one pass. With a `seed`, it reads them in random order."""

    def __init__(self, count: int, part: Callable[[int], BlockPart], seed: int | None) -> None:
        self.count, self._part, self._seed = count, part, seed

    def parts(self, start: int, count: int) -> list[BlockPart]:
        """In the order of reading, and fewer than `count` at the end."""
        numbers: Sequence[int] = range(start, min(self.count, start + count))
        if numbers and self._seed is not None:
            numbers = hashing.permute(np.array(numbers), self.count, self._seed).tolist()
        return list(map(self._part, numbers))

    def mixing_seed(self, start: int) -> int:
        """For `shuffle_blocks`, to mix the rows of the parts from `start` on."""
        return int(hashing.digest(self._seed, start, 0))

    def sharder(self, part: BlockPart, position: int | None) -> RowSharder:
        return RowSharder(part.portion.spacings, position or 0)


class Shares:
    """Gives each lane an equal share of each group of a source's blocks."""

    def __init__(self, blocks: Blocks) -> None:
        self.blocks = blocks
        self._columns: dict[tuple[int, bool], list[tuple[Blocks, Columns]]] = {}

    def of(self, lane: Lane, seed: int | None, groups: Callable[[], list[Group]]) -> BlockShare:
        if lane.total == 1:
            return BlockShare(self.blocks.total, self.blocks.part, seed)
        if (key := (lane.total, seed is not None)) not in self._columns:
            self._columns[key] = [(b, Columns(weights, *key)) for b, weights in groups()]
        number = interval_of(*lane, shuffled=seed is not None)
        intervals = [
            (blocks, Interval(columns, number, seed)) for blocks, columns in self._columns[key]
        ]
        count = sum(len(interval) for _, interval in intervals)
        own_seed = None if seed is None else int(hashing.digest(seed, number))
        return BlockShare(count, partial(_part_of, intervals), own_seed)


def _part_of(intervals: list[tuple[Blocks, Interval]], number: int) -> BlockPart:
    for blocks, interval in intervals:
        if number < len(interval):
            return blocks.part(*interval[number])
        number -= len(interval)
    raise IndexError(number)
