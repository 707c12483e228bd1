"""The thread that runs a planned pipeline while the consumer is busy with its training step.

Cursors, the scheduler and the pool belong to this thread alone. So they need no locks, and Ctrl-C,
which goes to the main thread, never finds them in the middle of a change.
"""

from __future__ import annotations

import threading
from collections import deque
from time import perf_counter

from mploader.errors import Error
from mploader.graph import Context, Position, Reader
from mploader.graph.context import Execution
from mploader.graph.cursor import Pause
from mploader.graph.failure import SHORTAGES
from mploader.graph.measuring.chunk_sizing import Limits
from mploader.graph.node import Node, walk
from mploader.graph.numbering import Op, with_bare_ops
from mploader.plan.nodes.exchange import EXCHANGES
from mploader.plan.planner import plan
from mploader.plan.skipping import bare
from mploader.runtime.counters import Counters
from mploader.runtime.delivery.feed import Handover, ReadyChunk, Reopen, Skipping
from mploader.runtime.exchange import Exchanges
from mploader.runtime.pool.autoscaler import PoolSize
from mploader.runtime.pool.starting import Settings
from mploader.runtime.pool.supervisor import Supervisor
from mploader.runtime.scheduler import Scheduler
from mploader_workers.protocol import ClusterGone, Pool

_QUEUE_FRACTION = 0.25
_LISTEN_EVERY_SECONDS = 0.002

# Collecting these would run the clean-up of cursors that a fork has caught in any state.
_disowned: list[Driver] = []


class EpochQueue:
    """The queue through which the driver hands one epoch to its consumer. It is a `Feed`."""

    def __init__(self, driver: Driver, number: int, position: Position, handover: Handover) -> None:
        self.number, self.position, self.handover = number, position, handover
        self.claimed = False
        self.queue: deque[ReadyChunk] = deque()
        self.nbytes = 0
        self.complete = False
        self.has_failed = False
        """Whether it ends in an error, which the next epoch would most likely run into as well."""
        self.closed = False
        self._driver = driver

    def get(self) -> ReadyChunk | None:
        driver = self._driver
        with driver.changed:
            while not (self.queue or self.complete or self.closed):
                if driver.error is not None:
                    raise driver.error
                if driver.is_idle:  # It may be waiting for a source that this thread feeds.
                    driver.pool.wake()
                driver.changed.wait()
            if self.closed:
                raise Reopen
            if not self.queue:
                return None
            ready = self.queue.popleft()
            self.nbytes -= ready.nbytes
            was_full, driver.full = driver.full, False
        if was_full:
            driver.pool.wake()
        return ready

    def close(self) -> None:
        with self._driver.changed:
            self.closed, self.nbytes = True, 0
            self.queue.clear()
            self._driver.changed.notify_all()
        self._driver.pool.wake()


class Driver:
    def __init__(
        self,
        root: Node,
        pool: Pool,
        counters: Counters,
        size: PoolSize,
        settings: Settings,
    ) -> None:
        self.pool = pool
        self.changed = threading.Condition()
        self.error: BaseException | None = None
        self.full = False
        self.last_epoch: int | None = None
        """Epochs after this one are not started early."""
        self._counters, self._size, self._settings = counters, size, settings
        self._scheduler = Scheduler(0, size.cores, pool.turn_cost)
        self._queue_bytes = 0
        self._supervisor = Supervisor(root, pool, self._scheduler, counters, settings.timeout)
        self._plan, self._exchanges = plan(root), Exchanges(root, self._scheduler, pool.wake)
        self._bare_plan = plan(stripped) if (stripped := bare(root)) else self._plan
        self._ops = with_bare_ops(counters.ops, stripped) | {
            EXCHANGES: Op(-1, 0, counters.exchanges)
        }
        self._may_run_early = all(node.traits.may_run_early for node in walk(root))
        self._wanted: EpochQueue | None = None
        self._previous: EpochQueue | None = None
        self._running: tuple[EpochQueue, Reader, Context] | None = None
        self._closing = self._has_news = False
        self._thread = threading.Thread(target=self._main, name="mploader", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # The system has no room for another thread.
            pool.close()
            raise

    @property
    def is_idle(self) -> bool:
        return not self._scheduler.has_work

    def open(self, number: int, position: Position, skipping: Skipping) -> EpochQueue:
        with self.changed:
            epoch = None if skipping.steps else self._wanted
            if epoch is None or epoch.claimed or (epoch.number, position) != (number, None):
                handover = Handover(self._settings.output, skipping)
                epoch = self._wanted = EpochQueue(self, number, position, handover)
            epoch.claimed = True
            self._counters.thaw()
        self.pool.wake()
        return epoch

    def pids(self) -> list[int]:
        """The workers' ids, once all that can start have done so."""
        self.pool.wake()
        with self.changed:
            while self.error is None and self._size.workers not in (0, self._supervisor.settled_at):
                self.changed.wait(0.005)
        if self.error is not None and not isinstance(self.error, Reopen):
            raise self.error
        return self._supervisor.pids if self.error is None else []

    def close(self) -> None:
        self._closing = True
        self.pool.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def disown(self) -> None:
        """In a forked child, where the thread is gone: has consumers open their feeds again."""
        self.changed, self.error = threading.Condition(), Reopen()
        _disowned.append(self)

    def _main(self) -> None:
        self._settings.access.claim_thread()
        try:
            if self._settings.output is not None:
                self._settings.output.claim_thread()
            while not self._closing:
                self._run_once()
        except BaseException as error:
            self.error = error
            if isinstance(error, ClusterGone):
                self.error = Error(str(error))
            if isinstance(error, OSError) and error.errno in SHORTAGES:
                self.error = Error(f"the workers cannot be run: {SHORTAGES[error.errno]}")
        finally:
            try:
                self.pool.close()
                self._stop_running()
            finally:
                for index in list(self._counters.workers):
                    self._counters.stopped(index)
                with self.changed:
                    self.error = self.error or Reopen()
                    self._wanted = self._previous = None
                    self.changed.notify_all()

    def _run_once(self) -> None:
        workers, budget = self._size.review(self._supervisor)
        self.pool.hold_bytes = 2 * budget
        self._queue_bytes = int(budget * _QUEUE_FRACTION)
        self._scheduler.budget = budget - self._queue_bytes
        self._supervisor.resize(max(1, workers))
        blocked = self._produce()
        if self._has_news:  # Once for several chunks, since the consumer takes the GIL as it wakes.
            with self.changed:
                self._has_news = False
                self.changed.notify_all()
        failed = self._supervisor.dispatch()
        self._supervisor.listen(wait=blocked and not failed)

    def _produce(self) -> bool:
        """Moves chunks to the consumer's queue. Returns whether it cannot go on for now."""
        deadline = perf_counter() + _LISTEN_EVERY_SECONDS
        while (epoch := self._choose_epoch()) is not None and self._has_room(epoch):
            if self._running is None:
                limits = Limits(self._scheduler.chunk_bytes, budget=self._size.budget)
                execution = Execution(limits=limits, workers=self._exchanges)
                context = Context.of_epoch(self._settings.seed, epoch.number, self._ops, execution)
                root = self._bare_plan if epoch.handover.is_bare else self._plan
                self._running = epoch, context.read(root, epoch.position), context
            _, reader, context = self._running
            if not reader.available and reader.poll() is Pause.WAITING:
                return True
            ready = list(epoch.handover.take(reader, context))
            if reader.drained:
                self._stop_running()
            if ready or reader.drained:
                self._hand_over(epoch, ready, complete=reader.drained)
            if perf_counter() > deadline:
                return False
        return True

    def _choose_epoch(self) -> EpochQueue | None:
        """The epoch to work on: the one asked for or, once that is complete, the one after it."""
        epoch = self._wanted
        if self._running is not None and (self._running[0] is not epoch or self._running[0].closed):
            self._stop_running()
        if epoch is None or not epoch.complete:
            return None if epoch is None or epoch.closed else epoch
        is_last = epoch.handover.is_bare or epoch.number == self.last_epoch
        if is_last or epoch.has_failed or not (epoch.claimed and self._may_run_early):
            return None
        with self.changed:
            if self._wanted is epoch:
                self._counters.freeze()
                self._previous, self._wanted = (
                    epoch,
                    EpochQueue(self, epoch.number + 1, None, Handover(self._settings.output)),
                )
            return self._wanted

    def _has_room(self, epoch: EpochQueue) -> bool:
        """One chunk per worker, and one more, lasts until the next epoch's first is ready."""
        with self.changed:
            nbytes = epoch.nbytes + (self._previous.nbytes if self._previous else 0)
            crowded = len(epoch.queue) > self._scheduler.pool_size or nbytes >= self._queue_bytes
            self.full = crowded and (bool(epoch.queue) or not epoch.claimed)
            return not self.full

    def _hand_over(self, epoch: EpochQueue, ready: list[ReadyChunk], complete: bool) -> None:
        with self.changed:
            if not epoch.closed:
                epoch.queue.extend(ready)
                epoch.nbytes += sum(chunk.nbytes for chunk in ready)
            epoch.has_failed |= any(chunk.failure and chunk.failure.fatal for chunk in ready)
            epoch.complete, self._has_news = complete, True

    def _stop_running(self) -> None:
        if self._running is not None:
            (_, reader, _), self._running = self._running, None
            reader.close()
