"""Handing one epoch's elements to the consumer, knowing where it stands, and counting its waits."""

from __future__ import annotations

import logging
import threading
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, Protocol

from mploader.errors import Error
from mploader.graph import Position, positions
from mploader.graph.context import Notice
from mploader.graph.failure import Severity
from mploader.graph.positions import LazyPosition, Positions
from mploader.runtime.delivery.feed import NO_SKIPPING, Feed, ReadyChunk, Reopen, Skipping
from mploader.runtime.delivery.output import Output
from mploader.terminal import printable

log = logging.getLogger("mploader")

_SKIPS_LOGGED = 20
_WAITS_KEPT = 4096


class Skip(Protocol):
    """One call of `skip` on a stream."""

    left: int
    has_bare: bool
    """Whether there is a bare pipeline to run in place of the whole."""

    def advance(self, steps: int) -> None: ...

    def is_worth_reopening(self) -> bool:
        """Whether to close an open feed for the bare one."""


class Delivery:
    """Any number of threads may take from `rows`, and call `refill` when it is empty."""

    def __init__(
        self,
        open_feed: Callable[..., Feed],
        position: Position,
        counters: ConsumerCounters,
        output: Output | None = None,
        before_fetch: Callable[[], None] | None = None,
        starts: bool = True,
    ) -> None:
        self._output, self._before_fetch = output, before_fetch
        self.rows: deque[Any] = deque()
        self.finished = False
        """Whether the consumer has seen the end."""
        self.is_filler = False
        """Whether the latest element is one that `remainder="pad"` has repeated."""
        self._open = open_feed
        self._counters = counters
        self._feed = open_feed(position) if starts else None
        self._fetched = 0
        """The elements that have come from that feed."""
        self._position: LazyPosition = positions.lazy(position)
        self._after_failure: LazyPosition | None = None
        self._ending: Callable[[], BaseException] | None = None
        self._skips = self._offered = 0
        self._lock = threading.Lock()

    def position(self, before_latest: bool = False) -> Position:
        """After the last element handed over, or else before it."""
        now = self._position
        return now.frozen(back=1)() if before_latest and isinstance(now, _Progress) else now()

    @property
    def progress(self) -> int:
        """Grows with each element handed over, and at the end."""
        return self._offered - len(self.rows) + self.finished

    def refill(self) -> Any:
        """The next element, waiting for it if need be."""
        with self._lock:
            began = self._counters.start_waiting()
            try:
                while True:
                    if self._ending is not None:
                        raise self._ending()
                    if self.rows:
                        try:
                            return self.rows.popleft()
                        except IndexError:
                            continue
                    self._fetch()
            finally:
                self._counters.waited(began, perf_counter())

    def jump(self, move: Callable[[Position], tuple[Position, int]]) -> int:
        """Goes on from where `move` leads. That also says how many elements it passes, which is returned."""
        with self._lock:
            if self._ending is not None:
                return 0
            self._pass_failure()
            self._withdraw()
            position, count = move(self.position())
            self._position, self._offered = positions.lazy(position), self._offered + count
            return count

    def skip(self, skip: Skip) -> None:
        """Passes over elements of a stream: all that are asked for, or none if anything is raised."""
        with self._lock:
            if self._has_ended():
                return
            self._pass_failure()
            start, offered = self.position(), self._offered - len(self.rows)
            try:
                self._skip_rows_at_hand(skip)
                while skip.left and not self._has_ended():
                    began = self._counters.start_waiting()  # So that "auto" adds workers.
                    try:
                        self._skip_chunk(skip)
                    finally:
                        self._counters.waited(began, perf_counter())
                if self._feed is not None and self._feed.handover.is_bare:
                    self._withdraw()
            except BaseException:
                self._withdraw()
                self._position, self._offered = positions.lazy(start), offered
                if self.finished:
                    self.finished, self._ending = False, None
                raise

    def _has_ended(self) -> bool:
        """Raises if that was by an error."""
        if self._ending is not None and self._ending is not StopIteration:
            raise self._ending()
        return self._ending is not None

    def _skip_rows_at_hand(self, skip: Skip) -> None:
        with suppress(IndexError):
            while skip.left:
                self.rows.popleft()
                self._counters.passed_over()
                skip.advance(1)

    def _skip_chunk(self, skip: Skip) -> None:
        feed = self._feed
        if feed is not None and not feed.handover.is_bare and skip.is_worth_reopening():
            self._withdraw()
        if (feed := self._feed) is None:
            feed = self._reopen(Skipping(skip.left, skip.has_bare))
        feed.handover.first_wanted = self._fetched + skip.left
        try:
            ready = feed.get()
        except Reopen:
            self._feed = None
            return None
        if ready is None:
            return self._finish()
        if ready.failure is not None:
            if feed.handover.is_bare or not skip.has_bare:
                raise ready.failure.exception()
            # It may be that of a map which need not run, and the result must not depend on that.
            return self._withdraw()
        count = min(skip.left, len(ready.rows))
        if count:
            self._position = partial(ready.positions, count - 1, True)
            self._offered, self._fetched = self._offered + count, self._fetched + count
            self.is_filler = ready.is_filler
        rest = deque(() if feed.handover.is_bare else islice(ready.rows, count, None))
        located = positions.shifted(ready.positions, count) if rest else ready.positions
        self._accept(ready._replace(rows=rest, positions=located))
        return skip.advance(count)

    def _reopen(self, skipping: Skipping = NO_SKIPPING) -> Feed:
        feed = self._feed = self._open(self.position(), skipping=skipping)
        self._fetched = 0
        return feed

    def _finish(self) -> None:
        self.finished, self._ending = True, StopIteration
        if self._skips > _SKIPS_LOGGED:
            log.warning("ignore_errors skipped %d elements in this epoch", self._skips)

    def _pass_failure(self) -> None:
        """The consumer has caught the error and reads on."""
        if self._after_failure is not None:
            self._position, self._after_failure = self._after_failure, None

    def _fetch(self) -> None:
        self._pass_failure()
        feed = self._feed or self._reopen()
        try:
            if self._before_fetch is not None:
                self._before_fetch()
            ready = feed.get()
            if ready is None:
                self._finish()
                return
            if self._ending is None:
                self._accept(ready)
        except Reopen:
            self._feed = None
            return
        except BaseException:
            # Ctrl-C may have struck with a chunk in hand. The next call starts from our position.
            self._close_feed()
            raise
        if (failure := ready.failure) is not None:
            if failure.severity is Severity.TRANSIENT:
                self._close_feed()  # So the next call opens another, at the same element.
            elif failure.fatal:
                self._ending = failure.exception
                self._close_feed()
            else:
                self._after_failure = partial(ready.positions, 0, True)
            raise failure.exception()

    def _accept(self, ready: ReadyChunk) -> None:
        for notice in ready.notices:
            self._tell(notice)
        if rows := ready.rows:
            if self._output is not None:
                rows = deque(map(self._output.claim, rows))
            # The chunk's own start would do for the position before it, but would depend on where
            # chunks happen to be cut.
            before = self._position
            before = before.frozen() if isinstance(before, _Progress) else before
            self._position = _Progress(ready.positions, before, rows)
            self._counters.offered(rows, ready.nbytes)
            self._offered, self._fetched = self._offered + len(rows), self._fetched + len(rows)
            self.rows, self.is_filler = rows, ready.is_filler

    def _tell(self, notice: Notice) -> None:
        if notice.topic is None:
            self._skips += 1
            self._counters.skipped += 1
            level = logging.WARNING if self._skips <= _SKIPS_LOGGED else logging.DEBUG
            log.log(level, "ignore_errors skipped an element: %s", printable(notice.text))
            if self._skips > _SKIPS_LOGGED and str(self._skips).rstrip("0") == "1":
                # An endless epoch in which everything fails would else look like a hang.
                log.warning(
                    "ignore_errors has skipped %d elements in this epoch, and %d have come through. "
                    "The latest: %s",
                    self._skips,
                    self._offered,
                    printable(notice.text),
                )
        elif self._counters.is_first_warning(notice.topic):
            warnings.warn(printable(notice.text), stacklevel=6)

    def end(self, reason: str | None) -> None:
        """Makes further calls raise an error with `reason`, or else find the end."""
        if self._ending is None:
            self._ending = StopIteration if reason is None else partial(Error, reason)
        self._withdraw()

    def _withdraw(self) -> None:
        """Takes back what has been read ahead. The next fetch opens a feed at the position."""
        rows, self.rows = self.rows, deque()
        self._position = positions.lazy(self.position())
        self._offered -= len(rows)
        self._counters.withdrawn(rows)
        self._close_feed()

    def _close_feed(self) -> None:
        feed, self._feed = self._feed, None
        if feed is not None:
            feed.close()


class _Progress:
    """The position within a chunk, which follows from how many of its rows are left."""

    def __init__(self, located: Positions, before: LazyPosition, rows: deque[Any]) -> None:
        self._positions, self._count = located, len(rows)
        self._before, self._rows = before, rows

    def frozen(self, back: int = 0) -> LazyPosition:
        taken = self._count - len(self._rows) - back
        return partial(self._positions, taken - 1, True) if taken > 0 else self._before

    def __call__(self) -> Position:
        return self.frozen()()


class Elements:
    """The iterator that users hold. It keeps `owner`, and so the workers, alive."""

    __slots__ = ("__weakref__", "_delivery", "_owner")

    def __init__(self, delivery: Delivery, owner: object) -> None:
        self._delivery = delivery
        self._owner = owner

    def __iter__(self) -> Elements:
        return self

    def __next__(self) -> Any:
        rows = self._delivery.rows
        if rows:
            try:
                return rows.popleft()
            except IndexError:  # Another thread was quicker.
                pass
        return self._delivery.refill()


class ConsumerCounters:
    """Only a call that finds no element at hand is timed. The others cost no more than a `pop`."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.skipped = 0
        self.wait_seconds = 0.0
        self.first_wait: float | None = None
        self.began: float | None = None
        self.latest = 0.0
        self.waiting_since: float | None = None
        self.waits: deque[tuple[float, int]] = deque(maxlen=_WAITS_KEPT)
        """Recent waits, each with the number of elements that it brought."""
        self._warned_of: set[str] = set()
        self._offered = 0
        self._brought = 0
        self._rows: deque[Any] = deque()

    @property
    def elements(self) -> int:
        return self._offered - len(self._rows)

    def waited_so_far(self) -> float:
        """With the wait that is going on."""
        since = self.waiting_since if self.began is not None else None
        return self.wait_seconds + (0.0 if since is None else perf_counter() - since)

    def offered(self, rows: deque[Any], nbytes: int) -> None:
        self._offered += len(rows)
        self._brought = len(rows)
        self._rows = rows
        self.nbytes += nbytes

    def passed_over(self) -> None:
        """One that had been offered."""
        self._offered -= 1

    def withdrawn(self, rows: deque[Any]) -> None:
        if rows is self._rows:
            self._offered -= len(rows)
            self._rows = deque()

    def is_first_warning(self, topic: str) -> bool:
        first = topic not in self._warned_of
        self._warned_of.add(topic)
        return first

    def start_waiting(self) -> float:
        self.waiting_since = perf_counter()
        return self.waiting_since

    def waited(self, began: float, ended: float) -> None:
        self.latest, self.waiting_since = ended, None
        if self.began is None:
            # The first wait is for the workers to start, which says nothing about their speed.
            self.began, self.first_wait = began, ended - began
        else:
            self.wait_seconds += ended - began
            self.waits.append((ended - began, max(1, self._brought)))
        self._brought = 0
