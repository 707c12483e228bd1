"""Runs a pipeline's epochs, inline or on a pool, and moves between the two when resized."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial

from mploader.coordinator.consumer import ConsumerRecord
from mploader.coordinator.delivery import Delivery
from mploader.coordinator.driver import Driver
from mploader.coordinator.ledger import Ledger
from mploader.coordinator.pools import Settings, cluster_cores, open_pool
from mploader.coordinator.sizing import Sizing
from mploader.coordinator.streams import InlineStream, Stream
from mploader.core.errors import Error
from mploader.core.node import Node
from mploader.core.scope import Run, Scope
from mploader.core.trail import Position


class Engine:
    """It holds no reference to its loader, so that dropping the loader can close it."""

    def __init__(self, root: Node, workers: int | None, settings: Settings) -> None:
        self.root, self.settings = root, settings
        self.ledger = Ledger(root, remote=settings.backend != "local")
        self.consumer = ConsumerRecord()
        self.sizing = Sizing(settings.memory, self.ledger, self.consumer, cluster_cores(settings))
        self.sizing.set(workers)
        self.on_close: list[Callable[[], None]] = []
        self.last_epoch: int | None = None
        self.closed = False
        self._driver: Driver | None = None
        self._stream: Stream | None = None
        self._lock = threading.RLock()
        _engines.add(self)

    def deliver(self, epoch: int, position: Position) -> Delivery:
        return Delivery(partial(self._open, epoch), position, self.consumer, self.settings.output)

    def _open(self, epoch: int, position: Position) -> Stream:
        with self._lock:
            driver, settings = self._start(), self.settings
            if driver is None:
                run = Run(careful=settings.lazy_inline)
                scope = Scope.of_epoch(settings.seed, epoch, self.ledger.ops, run)
                self._stream = InlineStream(self.root, scope, position, settings.output)
            else:
                driver.last_epoch = self.last_epoch
                self._stream = driver.open(epoch, position)
            return self._stream

    def _start(self) -> Driver | None:
        if self.closed:
            raise Error("the loader is closed")
        if self._driver is not None and self._driver.error is not None:
            self._stop()
        if self.sizing.workers and self._driver is None:
            pool = open_pool(self.root, self.settings)
            self._driver = Driver(self.root, pool, self.ledger, self.sizing, self.settings)
        return self._driver

    def check_resizable(self) -> None:
        if not self.settings.resizable:
            raise Error(
                "this loader's order depends on its number of workers, so that cannot change"
            )

    def resize(self, workers: int | None) -> None:
        self.check_resizable()
        with self._lock:
            was_inline = not self.sizing.workers
            self.sizing.set(workers)
            if was_inline and self._stream is not None:
                try:
                    self._start()
                except BaseException:
                    self.sizing.set(0)  # A running job must survive a resize that cannot be done.
                    raise
            if not (was_inline or self.sizing.workers):
                self._stop()
            elif was_inline and self.sizing.workers and self._stream is not None:
                self._stream.close()
            elif self._driver is not None:
                self._driver.pool.wake()

    def pids(self) -> list[int]:
        """Starts the workers, and waits until they are there."""
        with self._lock:
            driver = None if self.closed else self._start()
        return [] if driver is None else driver.pids()

    def _stop(self) -> None:
        stream, driver, self._stream, self._driver = self._stream, self._driver, None, None
        if stream is not None:
            stream.close()
        if driver is not None:
            driver.close()

    def close(self) -> None:
        self.closed = True
        while self.on_close:
            self.on_close.pop()()
        with self._lock:
            self._stop()
        if self.settings.output is not None:
            self.settings.output.close()

    def disown(self) -> None:
        """In a forked child: the pool is the parent's, and the child will start its own."""
        self._lock = threading.RLock()
        if self._driver is not None:
            self._driver.disown()
        self._driver = self._stream = None
        self.on_close = []


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _disown_all() -> None:
    for engine in _engines:
        engine.disown()


os.register_at_fork(after_in_child=_disown_all)
