"""Finds the workers that have stopped moving, and the pools that cannot start."""

import logging
import math
import time
from collections.abc import Collection

from mploader.errors import Error
from mploader.graph.measuring.heartbeat import Activity, Heartbeat
from mploader.runtime.pool import faults
from mploader.runtime.pool.worker import Worker
from mploader.runtime.scheduler import Scheduler
from mploader_workers.protocol import Pool

log = logging.getLogger("mploader")

STALL_WARNING_SECONDS = 30.0
NO_WORKERS_SECONDS = 60.0
WATCH_SECONDS = 0.1
_ABANDONED_SECONDS = 1.0
_TRUSTED_SECONDS = 0.5
"""A worker that replied this recently is not asked what it does: on Ray, asking costs a message."""


class Watchdog:
    def __init__(self, pool: Pool, scheduler: Scheduler, timeout: float | None) -> None:
        self.interval = min(WATCH_SECONDS, (timeout or 1) / 4)
        self._pool, self._scheduler, self._timeout = pool, scheduler, timeout
        self._watched = time.monotonic()

    def watch(self, workers: Collection[Worker], now: float, delay: str) -> list[Worker]:
        """Reads every busy worker's heartbeat. Returns those stuck on work that nobody wants."""
        if now < self._watched + self.interval:
            return []
        # If this process was suspended, workers may have been too, through no fault of theirs.
        suspended, self._watched = now - self._watched > 20 * WATCH_SECONDS, now
        trusted = min(_TRUSTED_SECONDS, (self._timeout or math.inf) / 4)
        some_have_room = not all(worker.lacks_room for worker in workers)
        abandoned = []
        for worker in workers:
            started = worker.pid is not None
            if worker.lacks_room:
                worker.note_activity(None, now, excused=some_have_room)
                if worker.stalled_seconds(now) > NO_WORKERS_SECONDS:
                    raise Error(f"no worker could start in {NO_WORKERS_SECONDS:g} s: {delay}")
                continue
            idle = started and not worker.turns
            if worker.timed_out or worker.dismissed or idle or now - worker.replied_at < trusted:
                continue
            activity = self._activity(worker) if started else None
            worker.note_activity(activity, now, excused=suspended)
            stalled = worker.stalled_seconds(now)
            if started and not self._scheduler.is_live(worker.turns[0]):
                if stalled > _ABANDONED_SECONDS and self._scheduler.has_work:
                    abandoned.append(worker)
            elif started and self._timeout is not None:
                if stalled > self._timeout:
                    worker.timed_out = True
                    self._pool.trace(worker.number)
            elif worker.is_due_a_warning(now, STALL_WARNING_SECONDS):
                self._pool.trace(worker.number)
        return abandoned

    def _activity(self, worker: Worker) -> Activity:
        return Heartbeat(bytearray(self._pool.heartbeat(worker.number))).read()

    def on_trace(self, worker: Worker, stack: str) -> None:
        worker.stack = stack
        if worker.timed_out:
            self._pool.kill(worker.number)
            return
        log.warning(
            "Worker %d (pid %s) has spent %.0f s %s. Pass timeout= to make this an error.\n%s",
            worker.index,
            worker.pid,
            worker.stalled_seconds(time.monotonic()),
            "starting" if worker.pid is None else worker.activity or "on one split",
            faults.stack(stack),
        )
