"""Where each element of a chunk stands in its stream.

A *position* is JSON data at which a node can be opened; None is the start. A chunk's `Positions`
map a row to the position just before it (`after=False`) or just after it (`after=True`). They are
built from the pieces below, cost nothing per element until they are asked, hold no elements, and
can be pickled.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mploader.data.columns.types import Indices

Position = Any
Positions = Callable[[int, bool], Position]
LazyPosition = Callable[[], Position]
"""One position, worked out when it is called."""


def counted(start: int, step: int = 1) -> Positions:
    """Row i lies between `start + i * step` and the next such number."""
    return partial(_counted, start, step)


def _counted(start: int, step: int, row: int, after: bool) -> int:
    return start + (row + after) * step


def numbered(numbers: Indices) -> Positions:
    """Row i lies between `numbers[i]` and that plus one."""
    return partial(_numbered, numbers)


def _numbered(numbers: Indices, row: int, after: bool) -> int:
    return int(numbers[row]) + after


def bounded(befores: Indices, afters: Indices) -> Positions:
    """Where each row ends at the start of the next, it holds one array and not two."""
    if len(befores) > 1 and (befores[1:] == afters[:-1]).all():
        return partial(_adjoining, befores, int(afters[-1]))
    return partial(_bounded, befores, afters)


def _adjoining(starts: Indices, end: int, row: int, after: bool) -> int:
    return int(starts[row + after]) if row + after < len(starts) else end


def _bounded(befores: Indices, afters: Indices, row: int, after: bool) -> int:
    return int((afters if after else befores)[row])


def fixed(position: Position) -> Positions:
    return partial(_fixed, position)


def _fixed(position: Position, row: int, after: bool) -> Position:
    return position


def lazy(position: Position) -> LazyPosition:
    return partial(_fixed, position, 0, False)


def between(before: LazyPosition, after: LazyPosition) -> Positions:
    """For a chunk of one row."""
    return partial(_between, before, after)


def _between(start: LazyPosition, end: LazyPosition, row: int, after: bool) -> Position:
    return end() if after else start()


def shifted(source: Positions, offset: int) -> Positions:
    """Without the first rows. What is cut and joined again and again must not keep its whole past."""
    if not offset:
        return source
    if parts := _parts_of(source, _shifted):
        return shifted(parts[0], parts[1] + offset)
    if parts := _parts_of(source, _joined):
        sources, starts = parts
        first = bisect_right(starts, offset) - 1
        return partial(_joined, sources[first:], [start - offset for start in starts[first:]])
    return partial(_shifted, source, offset)


def _parts_of(source: Positions, kind: Callable[..., Position]) -> tuple[Any, ...]:
    return source.args if type(source) is partial and source.func is kind else ()


def _shifted(source: Positions, offset: int, row: int, after: bool) -> Position:
    return source(row + offset, after)


def spanning(source: Positions, firsts: Indices, lasts: Indices) -> Positions:
    """Row i stands for the rows of `source` from `firsts[i]` to `lasts[i]`."""
    return partial(_spanning, source, firsts, lasts)


def _spanning(
    source: Positions, firsts: Indices, lasts: Indices, row: int, after: bool
) -> Position:
    return source(int(lasts[row] if after else firsts[row]), after)


def grouped(source: Positions, size: int) -> Positions:
    """Each row stands for `size` rows of `source`."""
    return partial(_grouped, source, size)


def _grouped(source: Positions, size: int, row: int, after: bool) -> Position:
    return source(row * size + (size - 1 if after else 0), after)


def within(source: Positions, rows: Indices | int) -> Positions:
    """Each row comes from the middle of a row of `source`, which must be read again on a resume."""
    return partial(_within, source, rows)


def _within(source: Positions, rows: Indices | int, row: int, after: bool) -> Position:
    return source(rows if isinstance(rows, int) else int(rows[row]), False)


def joined(sources: Sequence[Positions], starts: Sequence[int]) -> Positions:
    """One after another; `starts` has the first row of each."""
    if parts := _parts_of(sources[0], _joined):
        used = bisect_left(parts[1], starts[1])
        sources, starts = [*parts[0][:used], *sources[1:]], [*parts[1][:used], *starts[1:]]
    return partial(_joined, sources, starts)


def _joined(sources: Sequence[Positions], starts: Sequence[int], row: int, after: bool) -> Position:
    which = bisect_right(starts, row) - 1
    return sources[which](row - starts[which], after)


def listed(*sources: Positions) -> Positions:
    """Positions that are lists, with an item from each of `sources`."""
    return partial(_listed, sources)


def _listed(sources: Sequence[Positions], row: int, after: bool) -> Position:
    return [source(row, after) for source in sources]


def applied(fn: Callable[[Position], Position], source: Positions) -> Positions:
    return partial(_applied, fn, source)


def _applied(
    fn: Callable[[Position], Position], source: Positions, row: int, after: bool
) -> Position:
    return fn(source(row, after))


def stepped(state: Callable[[int], Position]) -> Positions:
    """From a function that gives the position once so many rows of the chunk have gone by."""
    return partial(_stepped, state)


def _stepped(state: Callable[[int], Position], row: int, after: bool) -> Position:
    return state(row + after)
