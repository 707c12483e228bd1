"""Where each element of a chunk stands in its stream.

A *position* is JSON data at which a node can be opened; None is the start. A *trail* maps a row of
a chunk to the position just before it (`after=False`) or just after it (`after=True`). Trails are
built from the pieces below, cost nothing per element until they are asked, hold no elements, and
can be pickled.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mploader.core.keys import Indices

Position = Any
Trail = Callable[[int, bool], Position]
Mark = Callable[[], Position]
"""One position, worked out when it is called."""


def counted(start: int, step: int = 1) -> Trail:
    """Row i lies between `start + i * step` and the next such number."""
    return partial(_counted, start, step)


def _counted(start: int, step: int, row: int, after: bool) -> int:
    return start + (row + after) * step


def numbered(numbers: Indices) -> Trail:
    """Row i lies between `numbers[i]` and that plus one."""
    return partial(_numbered, numbers)


def _numbered(numbers: Indices, row: int, after: bool) -> int:
    return int(numbers[row]) + after


def bounded(befores: Indices, afters: Indices) -> Trail:
    return partial(_bounded, befores, afters)


def _bounded(befores: Indices, afters: Indices, row: int, after: bool) -> int:
    return int((afters if after else befores)[row])


def fixed(position: Position) -> Trail:
    return partial(_fixed, position)


def _fixed(position: Position, row: int, after: bool) -> Position:
    return position


def marked(position: Position) -> Mark:
    return partial(_fixed, position, 0, False)


def shifted(trail: Trail, offset: int) -> Trail:
    return partial(_shifted, trail, offset) if offset else trail


def _shifted(trail: Trail, offset: int, row: int, after: bool) -> Position:
    return trail(row + offset, after)


def spanning(trail: Trail, firsts: Indices, lasts: Indices) -> Trail:
    """Row i stands for the rows of `trail` from `firsts[i]` to `lasts[i]`."""
    return partial(_spanning, trail, firsts, lasts)


def _spanning(trail: Trail, firsts: Indices, lasts: Indices, row: int, after: bool) -> Position:
    return trail(int(lasts[row] if after else firsts[row]), after)


def within(trail: Trail, rows: Indices | int) -> Trail:
    """Each row comes from the middle of a row of `trail`, which must be read again on a resume."""
    return partial(_within, trail, rows)


def _within(trail: Trail, rows: Indices | int, row: int, after: bool) -> Position:
    return trail(rows if isinstance(rows, int) else int(rows[row]), False)


def joined(trails: Sequence[Trail], starts: Sequence[int]) -> Trail:
    """The trails one after another; `starts` has the first row of each."""
    return partial(_joined, trails, starts)


def _joined(trails: Sequence[Trail], starts: Sequence[int], row: int, after: bool) -> Position:
    which = bisect_right(starts, row) - 1
    return trails[which](row - starts[which], after)


def listed(*trails: Trail) -> Trail:
    """Positions that are lists, with an item from each trail."""
    return partial(_listed, trails)


def _listed(trails: Sequence[Trail], row: int, after: bool) -> Position:
    return [trail(row, after) for trail in trails]


def stepped(state: Callable[[int], Position]) -> Trail:
    """From a function that gives the position once so many rows of the chunk have gone by."""
    return partial(_stepped, state)


def _stepped(state: Callable[[int], Position], row: int, after: bool) -> Position:
    return state(row + after)


def past(trail: Trail, start: Mark, count: int) -> Position:
    """The position after `count` rows of a chunk that was read from `start`."""
    return trail(count - 1, True) if count else start()
