"""Gathering the items of iterables into chunks, and passing over those that a resume has had."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from time import perf_counter
from types import WrapperDescriptorType
from typing import Any

import numpy as np

from mploader.checkpoint.replay.expanded import UNKNOWN_TOTAL, Runs, expanded
from mploader.checkpoint.replay.members import words_of
from mploader.checkpoint.replay.record import unwrapped
from mploader.checkpoint.replay.sketches import sketches_of
from mploader.data.columns.types import Rows
from mploader.data.elements.copying import IMMUTABLE, own, own_rows
from mploader.data.elements.sizes import size_of
from mploader.errors import ElementTypeError
from mploader.functions.awaiting import awaited
from mploader.functions.read_faults import ReadFaults
from mploader.graph import lineage
from mploader.graph.chunk import Chunk
from mploader.graph.context import Context
from mploader.graph.cursor import Chunks, Pause, Reading
from mploader.graph.measuring.chunk_sizing import CHUNK_ELEMENTS, STEP_SECONDS
from mploader.graph.measuring.heartbeat import BEAT, ELEMENT, NEXT_ORIGIN, tags
from mploader.graph.node import MAX_LENGTH
from mploader.graph.positions import Position

_SIZED = (list, tuple, range, np.ndarray, str, bytes)
"""Those whose `len` can be trusted, and costs nothing."""


def iterate(result: Any) -> Iterator[Any]:
    try:
        iterator: Iterator[Any] = iter(result)
    except TypeError:
        if isinstance(result, Iterable) and not isinstance(result, np.ndarray):
            raise
        awaited(result)
        raise ElementTypeError(
            f"the function must return a Dataset or an iterable, not {type(result).__name__}"
        ) from None
    is_built_in = isinstance(getattr(type(iterator), "__iter__", None), WrapperDescriptorType)
    return iterator if is_built_in else only_next(iterator)


def _total_of(result: Any) -> int:
    is_sized = type(result) in _SIZED and not (type(result) is range and result[MAX_LENGTH:])
    return len(result) if is_sized else UNKNOWN_TOTAL


def only_next(iterator: Iterator[Any]) -> Iterator[Any]:
    """`for` and `islice` would call `iter` on it, which sends some iterators back to their start."""
    while True:
        try:
            item = next(iterator)
        except StopIteration:
            return
        yield item


class Seeds:
    """For a function that is suspended between its items. This one leaves the generators alone."""

    is_entered = False

    def enter(self, row: int) -> None:
        """To begin on a row, or to go on with it."""

    def leave(self) -> bool:
        """Returns whether what was made since the first `enter` must be made again."""
        return False


class DrewUnseeded(Exception):
    """The items that have not been delivered must be made again."""


class Collector:
    """Gathers the items of several elements' iterables into chunks of bounded time and size."""

    def __init__(
        self,
        node: Any,
        source: Chunk,
        context: Context,
        seeds: Seeds,
        can_repeat: bool,
    ) -> None:
        self.source, self.words = source, words_of(source)
        self.kind: str | None = node.replay_kind
        self.undelivered: tuple[int, Position] = 0, None
        """The row, and the position in its expansion, from which nothing has been given out."""
        self._seeds, self._can_repeat = seeds, can_repeat
        self._numbers_items, self._is_replayed = node.numbers_items, context.op(node).is_replayed
        self._limits, self._chunk_bytes = context.execution.limits, context.chunk_bytes
        self._words = context.execution.clock.heartbeat.words
        self._copies = context.execution.copies_objects
        self._tags, self._as_source = (
            tags(source.origins),
            partial(lineage.of_source, node, context),
        )
        self.faults, self._is_collecting = ReadFaults(), False
        """Those of the user's code since the last `flush`, by the item that it was making."""
        self._restart()

    def _restart(self) -> None:
        self.suspended = False
        self._items: list[Any] = []
        self._runs: list[tuple[int, int, int, int]] = []
        """Each has a row, the number of its first item here, the count of those, and its total."""
        self._room = self._limits.elements(CHUNK_ELEMENTS)
        self._deadline = perf_counter() + STEP_SECONDS

    def _allow_for(self, item: Any) -> None:
        self._room = min(self._room, max(1, self._chunk_bytes // size_of(item)))

    def begin(self, row: int, inner: Position, item: int = 0) -> None:
        """Before the user's code runs for a row, of which what precedes `inner` is not wanted."""
        if not self._seeds.is_entered:
            self.undelivered = self._runs[0][:2] if self._runs else (row, inner)
        self._seeds.enter(row)
        if not self._is_collecting:
            self.faults, self._is_collecting = ReadFaults(self._items.__len__).__enter__(), True
        self._words[ELEMENT] = item * NEXT_ORIGIN if self._numbers_items else self._tags[row]

    def due(self) -> bool:
        return len(self._items) >= self._room or perf_counter() > self._deadline

    def leave(self) -> bool:
        """Before other code than the user's runs. Returns as `Seeds.leave` does."""
        if self._is_collecting:
            self._is_collecting = False
            self.faults.__exit__()
        return self._seeds.leave()

    def flush(self) -> Chunks:
        self.faults.check()
        self.suspended = True
        if self.leave() and self._can_repeat:
            raise DrewUnseeded
        if self._items:
            yield self._take()
        elif self.due():
            yield Pause.BUSY
        self._restart()

    def _take(self) -> Chunk:
        rows, firsts, counts, totals = np.array(self._runs).T
        runs, sketches = Runs(rows, counts, firsts, totals, totals), None
        if self.kind is not None and (is_unsized := totals == UNKNOWN_TOTAL).any():
            sketches = sketches_of(self._items) * np.repeat(is_unsized, counts)
        column, self._items = Rows(self._items), []
        chunk = expanded(
            self.kind, self.source, self.words, column, runs, self._is_replayed, sketches
        )
        if self._numbers_items:
            chunk.origins = np.arange(firsts[0], firsts[0] + len(chunk))
            return self._as_source(chunk, chunk.origins)
        return chunk

    def add(self, row: int, result: Any) -> Chunks:
        if type(result) in (list, tuple):
            return self._add_list(row, result, 0)
        return self._add_iterator(row, iterate(result), 0, _total_of(result))

    def add_rest(
        self, row: int, result: Any, inner: Position, check: list[Any] | None
    ) -> Reading[bool]:
        """The items from `inner` on, unless they fail the `check` in a loaded position."""
        start, (_, length, sketch) = unwrapped(inner) or 0, check or (None, None, None)
        iterator = None if type(result) in (list, tuple) else iterate(result)
        total = _total_of(result)
        if iterator is not None and total == UNKNOWN_TOTAL and length is not None:
            # What stood here had a length, so as much of this fits in memory.
            result = [own(item) for item in islice(iterator, length + 1)]
            iterator, total = None, len(result)
        if iterator is None:
            latest = list(result[start - 1 : start]) if start else []
        else:
            latest = yield from self._skip(row, iterator, inner, start)
        self.faults.check()
        if length not in (None, total) or (check and start and not latest):
            return False
        if sketch is not None and sketches_of(latest).tolist() != [sketch]:
            return False
        if iterator is None:
            yield from self._add_list(row, result, start)
        else:
            yield from self._add_iterator(row, iterator, start, total)
        return True

    def _add_list(self, row: int, items: Any, start: int) -> Chunks:
        while start < len(items):
            self._allow_for(awaited(items[start]) if not self._items else items[start])
            piece = list(items[start : start + max(1, self._room - len(self._items))])
            self._items += own_rows(piece)
            self._runs.append((row, start, len(piece), len(items)))
            start += len(piece)
            if self.due():
                yield from self.flush()

    def _beat(self) -> tuple[int, int]:
        """The word of the heartbeat that moves with each item, and by how much."""
        return (ELEMENT, NEXT_ORIGIN) if self._numbers_items else (BEAT, 1)

    def _skip(
        self, row: int, iterator: Iterator[Any], inner: Position, count: int
    ) -> Reading[list[Any]]:
        """Returns the last of so many items, if there are as many."""
        (word, step), latest = self._beat(), []
        for skipped, item in enumerate(islice(iterator, count), 1):
            self._words[word] += step
            if skipped == count:
                latest = [own(item) if self._copies else item]
            if self.due():
                yield from self.flush()
                self.begin(row, inner, skipped)
        return latest

    def _add_iterator(self, row: int, iterator: Iterator[Any], start: int, total: int) -> Chunks:
        words, copies, (word, step) = self._words, self._copies, self._beat()
        while True:
            items, deadline = self._items, self._deadline
            before = len(items)
            try:
                for item in iterator:
                    # Generators often fill and yield the same array or dict again and again.
                    items.append(own(item) if copies and type(item) not in IMMUTABLE else item)
                    words[word] += step
                    if len(items) & 63 == 1:
                        self._allow_for(item)
                        if len(items) == 1:
                            items.append(awaited(items.pop()))
                    if len(items) >= self._room or perf_counter() > deadline:
                        break
                else:
                    self.faults.check()
                    return
            finally:
                if self.faults.noted:  # What was made after a failed read may be cut short.
                    del items[min(self.faults.by_row()) :]
                self._runs.append((row, start, len(items) - before, total))
            start += len(items) - before
            del items, item  # An idle lane would keep them.
            yield from self.flush()
            self.begin(row, start, start)
