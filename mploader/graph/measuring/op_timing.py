"""How long a process has worked on each op."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import TypeVar

from mploader.data.columns.types import Indices
from mploader.graph.chunk import Chunk
from mploader.graph.cursor import Cursor, Pause
from mploader.graph.look_ahead import Pending, Started
from mploader.graph.measuring.chunk_sizing import ChunkSizer
from mploader.graph.measuring.heartbeat import Heartbeat, page_label

T = TypeVar("T")

_SLOWEST_KEPT = 5
_WORTH_TIMING = 50e-6


@dataclass
class OpTotals:
    """An op's own time, its output, and its slowest calls as (seconds, source element)."""

    seconds: float = 0.0
    elements: int = 0
    slowest: list[tuple[float, int]] = field(default_factory=list)
    tokens: int = 0
    padding: int = 0
    taken: int = 0
    """Its input so far, if it works in steps. What the op before it gave may still be in a queue."""

    def add(
        self,
        seconds: float,
        elements: int,
        slowest: Iterable[tuple[float, int]],
        tokens: int = 0,
        padding: int = 0,
        taken: int = 0,
    ) -> None:
        self.taken += taken
        self.tokens += tokens
        self.padding += padding
        self.seconds += seconds
        self.elements += elements
        if slowest:
            self.slowest = heapq.nlargest(_SLOWEST_KEPT, [*self.slowest, *slowest])


@dataclass
class Habits:
    """What an op's function has been seen to do. It decides how calls are made, not their results."""

    is_known: bool = False
    """Whether it has been called at all."""
    draws_from: set[str] = field(default_factory=set)
    returns_held: bool = False
    """Whether it has returned an array or a container that it still holds."""


class OpTimer:
    """What one process knows about one op. Ops of inner datasets bill their time to `payer`."""

    def __init__(self, label: str, payer: OpTimer | None = None) -> None:
        self.label = label
        self.page_label = page_label(label)
        self.payer: OpTimer = payer.payer if payer else self
        self.totals = OpTotals()
        self.sizer = ChunkSizer()
        self.seconds_per_call = _WORTH_TIMING
        self.habits = Habits()
        self.inner: dict[tuple[int, str], OpTimer] = {}

    def take_totals(self) -> OpTotals:
        totals, self.totals = self.totals, OpTotals()
        return totals

    def timed(self, items: Iterable[T], origins: Indices) -> Iterable[T]:
        """`items`, noting how long the loop spends on each, unless that would slow the loop."""
        return self._timed(items, origins) if self.seconds_per_call >= _WORTH_TIMING else items

    def _timed(self, items: Iterable[T], origins: Indices) -> Iterator[T]:
        calls = []
        for item, origin in zip(items, origins.tolist(), strict=True):
            start = perf_counter()
            yield item
            calls.append((perf_counter() - start, origin))
        self.payer.totals.add(0.0, 0, calls)


class OpClock:
    """Bills every moment to the op that is running, and shows that op on the heartbeat page."""

    def __init__(self, heartbeat: Heartbeat | None = None) -> None:
        self.heartbeat = heartbeat or Heartbeat()
        self._current: OpTimer | None = None
        self._since = 0.0

    def switch(self, timer: OpTimer | None) -> OpTimer | None:
        """Makes `timer`'s op the running one, and returns the timer of the one that was."""
        previous, now = self._current, perf_counter()
        if previous is not None:
            previous.payer.totals.seconds += now - self._since
        self._current, self._since = timer, now
        self.heartbeat.enter(None if timer is None else timer.page_label)
        return previous


class TimedCursor:
    """A cursor whose time and output are billed to its op."""

    __slots__ = ("_clock", "_cursor", "_timer", "close")

    def __init__(self, cursor: Cursor, timer: OpTimer, clock: OpClock) -> None:
        self._cursor, self._timer, self._clock = cursor, timer, clock
        self.close = cursor.close

    def __iter__(self) -> TimedCursor:
        return self

    def __next__(self) -> Chunk | Pause:
        previous = self._clock.switch(self._timer)
        try:
            item = next(self._cursor)
        finally:
            self._clock.switch(previous)
        if isinstance(item, Chunk):
            self._timer.totals.elements += len(item)
        return item


class TimedPending(Pending):
    """The same for a chunk that is pending."""

    def __init__(self, pending: Pending, timer: OpTimer, clock: OpClock) -> None:
        self._pending, self._timer, self._clock = pending, timer, clock

    def poll(self, seconds: float) -> Started:
        previous = self._clock.switch(self._timer)
        try:
            started = self._pending.poll(seconds)
        finally:
            self._clock.switch(previous)
        if isinstance(started, Pending):
            self._pending = started
            return self
        self._timer.totals.elements += len(started)
        return started

    def cancel(self) -> None:
        self._pending.cancel()
