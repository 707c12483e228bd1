"""Runs a pipeline's epochs, inline or on a pool, and moves between the two when resized."""

import logging
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from mploader.errors import Error
from mploader.graph import Context, Position
from mploader.graph.context import Execution
from mploader.graph.measuring.chunk_sizing import Limits
from mploader.graph.node import Node
from mploader.graph.numbering import with_bare_ops
from mploader.plan.skipping import bare
from mploader.runtime.counters import Counters
from mploader.runtime.delivery.feed import NO_SKIPPING, Feed, Skipping
from mploader.runtime.delivery.inline import InlineFeed
from mploader.runtime.delivery.iterator import ConsumerCounters, Delivery
from mploader.runtime.driver import Driver
from mploader.runtime.interrupts import interrupts_deferred
from mploader.runtime.pool.autoscaler import PoolSize
from mploader.runtime.pool.break_even import may_go_without_workers
from mploader.runtime.pool.starting import SentValues, Settings, cluster_cores, open_pool

log = logging.getLogger("mploader")


class Engine:
    """It holds no reference to its owner or its iterators, so that dropping those can close it."""

    def __init__(self, root: Node, workers: int | None, settings: Settings) -> None:
        self.settings, self.consumer = settings, ConsumerCounters()
        self._set_up(root, workers)
        self.on_close: list[Callable[[], None]] = []
        self.last_epoch: int | None = None
        """The workers do not start early on the epoch after this one."""
        self.mixtures: Callable[[], list[dict[str, Any]]] = list
        """For statistics, from the owner, which knows where the consumer stands."""
        self._closed = False
        self._driver: Driver | None = None
        self._feed: Feed | None = None
        self._lock = threading.RLock()
        _engines.add(self)

    def _set_up(self, root: Node, workers: int | None) -> None:
        self.root, settings = root, self.settings
        self.counters = Counters(root, settings.backend != "local", settings.access)
        self.size = PoolSize(settings.memory, self.counters, self.consumer, cluster_cores(settings))
        self.size.set(workers)
        self._may_go_inline = may_go_without_workers(root, settings)
        self._sent = SentValues(root, settings, self.counters.ops)

    def replace_root(self, root: Node) -> None:
        """Workers hold a copy of the pipeline, so they end, and the statistics start afresh."""
        with self._lock:
            if root is not self.root:
                self._stop()
                self._set_up(root, self.size.choice)

    def begin_epoch(self) -> None:
        """Follows what the program has changed since the last."""
        with self._lock:
            if self._driver is not None and self._sent.have_changed():
                self._stop()  # With any epoch that it has started early.
        if self.settings.output is not None:
            self.settings.output.begin_epoch()

    def deliver(self, epoch: int, position: Position, starts: bool = True) -> Delivery:
        """Unless it `starts`, nothing runs until it is read or skipped in."""
        self.begin_epoch()
        review = self._review if self._may_go_inline else None
        output, opening = self.settings.output, partial(self._open, epoch)
        return Delivery(opening, position, self.consumer, output, review, starts)

    def _review(self) -> None:
        """Follows "auto" to and from the consumer's own thread."""
        with self._lock:
            was_inline = self.size.is_inline
            if not self._closed and self.size.review_mode():
                log.info('workers="auto" runs the pipeline %s', self.size.mode.value)
                self._follow_size(was_inline)

    def _open(self, epoch: int, position: Position, skipping: Skipping = NO_SKIPPING) -> Feed:
        with self._lock:
            driver, settings = self._start(), self.settings
            if driver is None or self.size.is_inline:
                self.counters.thaw()
                self._sent.note_no_workers()
                plain = settings.torch_like_inline
                limits = Limits(one_at_a_time=plain, budget=self.size.budget)
                execution = Execution(limits=limits, copies_objects=not plain)
                stripped = bare(self.root) if skipping.is_bare else None
                ops, root = with_bare_ops(self.counters.ops, stripped), stripped or self.root
                context = Context.of_epoch(settings.seed, epoch, ops, execution)
                self._feed = InlineFeed(
                    root, context, position, settings.output, settings.access, skipping
                )
            else:
                driver.last_epoch = self.last_epoch
                self._feed = driver.open(epoch, position, skipping)
            return self._feed

    def _start(self) -> Driver | None:
        if self._closed:
            raise Error("the loader is closed")
        if self._driver is not None and self._driver.error is not None:
            self._stop()
        if self.size.workers and self._driver is None:
            program = self._sent.program()
            with interrupts_deferred():
                pool = open_pool(program, self.settings)
                self._driver = Driver(self.root, pool, self.counters, self.size, self.settings)
            self._sent.note_sent()
            self.size.meter.restart()
        return self._driver

    def check_resizable(self) -> None:
        if not self.settings.resizable:
            raise Error(
                "this loader's order depends on its number of workers, so that cannot change"
            )

    def resize(self, workers: int | None) -> None:
        self.check_resizable()
        with self._lock:
            was_inline = self.size.is_inline
            self.size.set(workers)
            self._follow_size(was_inline)

    def _follow_size(self, was_inline: bool) -> None:
        """Starts or ends the pool. Closing the feed has the consumer open the other kind."""
        if was_inline and self._feed is not None:
            try:
                self._start()
            except BaseException:
                self.size.set(0)  # A running job must survive a resize that cannot be done.
                raise
        if was_inline != self.size.is_inline and self._feed is not None:
            self.size.meter.restart()
            self._feed.close()
        if self._driver is not None and self.size.workers:
            self._driver.pool.wake()
        elif self._driver is not None:
            driver, self._driver = self._driver, None
            driver.close()
            self.counters.thaw()
            self.size.meter.restart()

    def start_workers(self) -> list[int]:
        """Waits until they are there, and gives their process ids."""
        with self._lock:
            driver = None if self._closed else self._start()
        return [] if driver is None else driver.pids()

    def _stop(self) -> None:
        feed, driver, self._feed, self._driver = self._feed, self._driver, None, None
        if feed is not None:
            feed.close()
        if driver is not None:
            driver.close()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        while self.on_close:
            self.on_close.pop()()
        with self._lock:
            self._stop()
        self.settings.access.close()
        if self.settings.output is not None:
            self.settings.output.close()

    def disown(self) -> None:
        """In a forked child: the pool is the parent's, and the child will start its own."""
        self._lock = threading.RLock()
        if self._driver is not None:
            self._driver.disown()
        self._driver = self._feed = None
        self.on_close = []


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _disown_all() -> None:
    for engine in _engines:
        engine.disown()


os.register_at_fork(after_in_child=_disown_all)
