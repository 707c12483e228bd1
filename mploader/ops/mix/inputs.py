"""Taking runs of elements from many inputs, in an order that something else has chosen.

A step costs something for each input that it takes from, and nothing for the others. Steps are longer
where there are more inputs, so the cost of an element does not grow with their number.
"""

import heapq
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from time import perf_counter, process_time
from typing import Generic, TypeVar

import numpy as np

from mploader.data.columns.types import Indices
from mploader.graph import Chunk, Context, Position, Reader
from mploader.graph.cursor import Pause, Reading
from mploader.graph.measuring.chunk_sizing import (
    CHUNK_ELEMENTS,
    ELEMENTS_AN_INPUT,
    ramped_size,
    seconds_for_inputs,
)
from mploader.graph.positions import LazyPosition, Positions

T = TypeVar("T")

_FIRST_CHOICES, _LEAST_CHOICES = 16, 64
_FIRST_CHOICES_AN_INPUT = 2
_RADIX_SORTED = 1 << 16


def rows_by_input(choices: Indices) -> list[tuple[int, Indices]]:
    """Each input that is chosen, in rising order, and the rows that choose it."""
    if not len(choices):
        return []
    narrow = choices.astype(np.uint16) if choices.max() < _RADIX_SORTED else choices
    order = narrow.argsort(kind="stable")
    ordered = narrow[order]
    starts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist()]
    spans = zip(ordered[starts].tolist(), pairwise([*starts, len(order)]), strict=True)
    return [(index, order[start:stop]) for index, (start, stop) in spans]


def step_clock() -> float:
    """Waiting counts for less than computing, so that a busy machine does not shorten steps."""
    return process_time() + perf_counter() / 4


class Journal(Generic[T]):
    """A list that is changed in a few places at a time, and remembered without a copy."""

    def __init__(self, values: list[T]) -> None:
        self._base, self._changes = values, list[tuple[int, T]]()

    def update(self, changes: Mapping[int, T]) -> None:
        count = len(self._changes) + len(changes)
        if count < len(self._base):
            self._changes += changes.items()
        else:
            self._base = _applied(self._base, [*self._changes, *changes.items()], count)
            self._changes = []

    def remembered(self) -> Callable[[], list[T]]:
        """A function that gives the list as it is now."""
        return partial(_applied, self._base, self._changes, len(self._changes))


def _applied(base: list[T], changes: list[tuple[int, T]], count: int) -> list[T]:
    values = base.copy()
    for index, value in changes[:count]:
        values[index] = value
    return values


class Inputs:
    """Streams that are open side by side. A choice is the number of one; any higher one needs none."""

    def __init__(self, readers: list[Reader], context: Context) -> None:
        self.readers, self._context = readers, context
        self._marks = Journal([reader.position for reader in readers])
        self._followed, self._latest = 0, len(readers)

    def replace(self, index: int, reader: Reader) -> None:
        self.readers[index] = reader
        self._marks.update({index: reader.position})

    @property
    def wanted(self) -> int:
        """How many choices are worth making now. An idle lane should not open inputs ahead."""
        count, context = len(self.readers), self._context
        first = max(_FIRST_CHOICES, 0 if context.ramps_up else _FIRST_CHOICES_AN_INPUT * count)
        most = CHUNK_ELEMENTS + ELEMENTS_AN_INPUT * count
        return context.execution.limits.elements(min(most, ramped_size(self._followed, first)))

    @property
    def likely(self) -> int:
        """How many are worth looking at in one step, given where the last step had to stop."""
        return min(self.wanted, _LEAST_CHOICES + 4 * self._latest)

    def ready(self, choices: Indices, passes_over_ended: bool) -> Reading[tuple[Indices, int]]:
        """Reads the inputs as they come due. Returns the rows that have an element, and where they stop.

        It waits only for the first choice, and stops before that only if its input has ended.
        """
        readers, room = self.readers, self._context.chunk_bytes
        deadline = step_clock() + seconds_for_inputs(len(readers))
        due = [
            (int(rows[readers[index].available]), index, rows)
            for index, rows in rows_by_input(choices)
            if index < len(readers) and readers[index].available < len(rows)
        ]
        heapq.heapify(due)

        def counted(chunk: Chunk) -> Chunk:
            nonlocal room
            room -= chunk.nbytes
            return chunk

        present = np.ones(len(choices), bool)
        while due:
            row, index, rows = due[0]
            reader = readers[index]
            if reader.drained:
                if not passes_over_ended:
                    break
                present[rows[reader.available :]] = False
                heapq.heappop(due)
            elif row and (room <= 0 or step_clock() > deadline):
                break
            elif (pause := reader.poll(counted)) is not None:
                if row and pause is Pause.WAITING:
                    break
                yield pause
            elif reader.available < len(rows):
                heapq.heapreplace(due, (int(rows[reader.available]), index, rows))
            else:
                heapq.heappop(due)
        stop = self._latest = due[0][0] if due else len(choices)
        self._followed += stop
        return np.flatnonzero(present[:stop]), stop

    def take(self, choices: Indices) -> tuple[list[Chunk], Callable[[int], list[Position]]]:
        """Elements that are ready, to `merge`. The function gives all positions after so many."""
        readers, before = self.readers, self._marks.remembered()
        parts = {
            index: readers[index].take(len(rows))
            for index, rows in rows_by_input(choices)
            if index < len(readers)
        }
        self._marks.update({index: readers[index].position for index in parts})
        taken = {index: part.positions for index, part in parts.items()}
        return list(parts.values()), partial(_positions, before, choices, taken)


def _positions(
    before: Callable[[], list[LazyPosition]],
    choices: Indices,
    taken: dict[int, Positions],
    rows: int,
) -> list[Position]:
    marks = before()
    counts = np.bincount(choices[:rows], minlength=len(marks)).tolist()
    return [
        taken[index](counts[index] - 1, True) if counts[index] else mark()
        for index, mark in enumerate(marks)
    ]
