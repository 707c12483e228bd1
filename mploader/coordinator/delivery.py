"""Handing one epoch's elements to the consumer, one at a time, and knowing where it stands."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from mploader.coordinator.consumer import ConsumerRecord
from mploader.coordinator.streams import Portion, Reopen, Stream
from mploader.core import trail
from mploader.core.errors import Error
from mploader.core.output import Output
from mploader.core.trail import Mark, Position

log = logging.getLogger("mploader")

_SKIPS_LOGGED = 20


class Delivery:
    """Any number of threads may take from `rows`, and call `refill` when it is empty."""

    def __init__(
        self,
        open_stream: Callable[[Position], Stream],
        position: Position,
        record: ConsumerRecord,
        output: Output | None = None,
    ) -> None:
        self._output = output
        self.rows: deque[Any] = deque()
        self.finished = False
        """Whether the consumer has seen the end."""
        self._open = open_stream
        self._record = record
        self._stream = open_stream(position)
        self._position: Mark = trail.marked(position)
        self._after_failure: Mark | None = None
        self._ending: Callable[[], BaseException] | None = None
        self._skips = 0
        self._lock = threading.Lock()

    def position(self) -> Position:
        """After the last element handed over."""
        return self._position()

    def refill(self) -> Any:
        """The next element, waiting for it if need be."""
        with self._lock:
            began = self._record.waiting_since = perf_counter()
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
                self._record.waited(began, perf_counter())

    def _fetch(self) -> None:
        if self._after_failure is not None:
            # The consumer has caught the error and reads on.
            self._position, self._after_failure = self._after_failure, None
        try:
            portion = self._stream.get()
            if portion is None:
                self.finished, self._ending = True, StopIteration
                if self._skips > _SKIPS_LOGGED:
                    log.warning("ignore_errors skipped %d elements in this epoch", self._skips)
                return
            if self._ending is None:
                self._accept(portion)
        except Reopen:
            if self._ending is None:
                self._stream = self._open(self.position())
            return
        except BaseException:
            # Ctrl-C may have struck with a portion in hand. The next call starts from our position.
            self._stream.close()
            raise
        if (failure := portion.failure) is not None:
            if failure.fatal:
                self._ending = failure.exception
                self._stream.close()
            else:
                self._after_failure = partial(portion.trail, 0, True)
            raise failure.exception()

    def _accept(self, portion: Portion) -> None:
        for text in portion.skipped:
            self._skips += 1
            self._record.skipped += 1
            level = logging.WARNING if self._skips <= _SKIPS_LOGGED else logging.DEBUG
            log.log(level, "ignore_errors skipped an element: %s", text)
        if rows := portion.rows:
            if self._output is not None:
                rows = deque(map(self._output.claim, rows))
            # The chunk's own start would do for the position before it, but would depend on where
            # chunks happen to be cut.
            before = self._position
            before = before.frozen() if isinstance(before, _Progress) else before
            self._position = _Progress(portion.trail, before, rows)
            self._record.offered(rows, portion.nbytes)
            self.rows = rows

    def end(self, reason: str | None) -> None:
        """Makes further calls raise an error with `reason`, or else find the end."""
        if self._ending is None:
            self._ending = StopIteration if reason is None else partial(Error, reason)
        rows, self.rows = self.rows, deque()
        self._position = trail.marked(self.position())
        self._record.withdrawn(rows)
        self._stream.close()


class _Progress:
    """The position within a portion, which follows from how many of its rows are left."""

    def __init__(self, positions: trail.Trail, before: Mark, rows: deque[Any]) -> None:
        self._trail, self._count = positions, len(rows)
        self._before, self._rows = before, rows

    def frozen(self) -> Mark:
        taken = self._count - len(self._rows)
        return partial(self._trail, taken - 1, True) if taken else self._before

    def __call__(self) -> Position:
        return self.frozen()()


class Elements:
    """The iterator that users hold. It keeps `owner`, and so the workers, alive."""

    __slots__ = ("_delivery", "_owner")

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
