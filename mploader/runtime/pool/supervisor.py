"""Keeps the pool at its size, carries the scheduler's turns to it, and takes in its replies."""

import itertools
import logging
import time

from mploader.errors import PicklingError
from mploader.graph import Chunk, Failure
from mploader.graph.failure import Severity
from mploader.graph.measuring.heartbeat import Heartbeat
from mploader.graph.node import Node
from mploader.graph.origins import remember_locations
from mploader.plan.skipping import nodes_to_run
from mploader.runtime.counters import Counters
from mploader.runtime.pool import faults
from mploader.runtime.pool.watchdog import WATCH_SECONDS, Watchdog
from mploader.runtime.pool.worker import Worker
from mploader.runtime.scheduler import Scheduler
from mploader.runtime.task import Task
from mploader.runtime.worker_program import Reply, maker_of
from mploader_workers.protocol import Delayed, Died, Pool, Replied, Started

log = logging.getLogger("mploader")


class Supervisor:
    def __init__(
        self,
        root: Node,
        pool: Pool,
        scheduler: Scheduler,
        counters: Counters,
        timeout: float | None,
    ) -> None:
        self._root = root
        self._pool, self._scheduler, self._counters = pool, scheduler, counters
        self._timeout = timeout
        self._watchdog = Watchdog(pool, scheduler, timeout)
        self._workers: dict[int, Worker] = {}
        self._numbers = itertools.count()
        self._failed_starts: dict[int, int] = {}
        self._listened = time.monotonic()
        self._changed = True
        self._delay = ""
        self.pids: list[int] = []
        self.settled_at: int | None = None
        """The size that was asked for, while the pool has exactly that."""

    def least(self) -> int:
        """The fewest workers that can be left without having to run a generator again."""
        needed = [w for w in self._workers.values() if any(t.stage.runs_once for t in w.tasks)]
        return max((worker.index + 1 for worker in needed), default=1)

    def resize(self, wanted: int) -> None:
        if wanted == self._scheduler.pool_size and not self._changed:
            return
        for index in sorted(set(range(wanted)) - {w.index for w in self._workers.values()}):
            number = next(self._numbers)
            self._pool.spawn(number, index)
            self._workers[number] = Worker(number, index, time.monotonic())
        workers = sorted(self._workers.values(), key=lambda worker: worker.index)
        for worker in workers:
            if worker.index >= wanted and not worker.turns:
                self._dismiss(worker)
        self.pids = [w.pid for w in workers if w.pid is not None and not w.dismissed]
        accounted_for = len(self.pids) + sum(worker.lacks_room for worker in workers)
        settled = accounted_for == len(workers) == wanted and bool(self.pids)
        self.settled_at, self._changed = wanted if settled else None, not settled
        self._scheduler.resize(wanted, starting=accounted_for < wanted)

    def _dismiss(self, worker: Worker) -> None:
        """Ends a worker that has done nothing wrong."""
        if not worker.dismissed:
            worker.dismissed = self._changed = True
            end = self._pool.kill if worker.turns or worker.pid is None else self._pool.retire
            end(worker.number)

    def dispatch(self) -> bool:
        """Sends the turns that are due. Returns whether a task has failed in doing so."""
        failed = False
        self._scheduler.move_lanes()
        for worker in self._workers.values():
            for number in worker.take_cancelled():
                self._pool.cancel(worker.number, number)
        for worker, task, opens in self._scheduler.assign():
            opening = task.remainder().payload if opens else None
            try:
                self._pool.advance(worker.number, task.number, opening)
            except OSError:
                raise
            except Exception as error:
                self._scheduler.end_turn(worker, task)
                self._abort_in_transit(task, error, is_input=True)
                failed = True
        return failed

    def listen(self, wait: bool) -> None:
        """Handles what the workers have to say, after waiting a moment for it if told to."""
        scheduler, counters = self._scheduler, self._counters
        idle = [worker.index for worker in scheduler.workers.values() if not worker.turns]
        watching = len(idle) < len(scheduler.workers) or self._changed
        timeout = self._watchdog.interval if watching else 5 * WATCH_SECONDS
        began = time.monotonic()
        events = self._pool.wait(timeout if wait else 0)
        now = time.monotonic()
        scheduler.elapse(now - began)
        counters.note_occupied(len(scheduler.workers) - len(idle), now - self._listened)
        if scheduler.has_held_back():
            counters.note_held_back(idle, now - began)
        self._listened = now
        for event in events:
            if isinstance(event, Replied):
                self._on_reply(self._workers[event.worker], event)
            elif isinstance(event, Started):
                self._on_start(self._workers[event.worker], event.pid)
            elif isinstance(event, Delayed):
                self._on_delay(self._workers[event.worker], event.reason)
            elif isinstance(event, Died):
                self._on_death(self._workers.pop(event.worker), event)
            elif event.worker in self._workers:
                self._watchdog.on_trace(self._workers[event.worker], event.stack)
        for worker in self._watchdog.watch(self._workers.values(), now, self._delay):
            self._dismiss(worker)

    def _on_start(self, worker: Worker, pid: int) -> None:
        worker.start(pid)
        self._changed = True
        self._failed_starts.pop(worker.index, None)
        self._counters.started(worker.index, pid)
        self._scheduler.add(worker)

    def _on_delay(self, worker: Worker, reason: str) -> None:
        if not any(other.lacks_room for other in self._workers.values()):
            log.warning("Not all %d workers can start: %s", self._scheduler.pool_size, reason)
        worker.lacks_room = worker.pid is None
        self._changed, self._delay = True, reason

    def _on_reply(self, worker: Worker, event: Replied) -> None:
        if worker.timed_out:
            return  # The signal that asks for its stack has cut its wait short.
        task = worker.turns[0]
        self._scheduler.end_turn(worker, task)
        self._counters.worked(worker.index, event)
        worker.note_reply(self._listened)
        if not self._scheduler.is_live(task):
            return
        size = len(event.result.body) + sum(map(len, event.result.buffers))
        try:
            reply = Reply(*event.result.open())
        except Exception as error:
            self._abort_in_transit(task, error, is_input=False)
            return
        if reply.unopened is not None:
            self._abort_in_transit(task, reply.unopened, is_input=True)
            return
        remember_locations(reply.locations)
        self._counters.replied(worker.index, event, reply, size)
        self._accept(task, reply, size, event.seconds)

    def _accept(self, task: Task, reply: Reply, size: int, seconds: float) -> None:
        self._scheduler.deliver(task, reply, size, seconds)
        if task.note_reply(reply, size, seconds):
            self._scheduler.finish(task, cancel=not reply.finished)

    def _abort(self, task: Task, failure: Failure) -> None:
        """Ends a task, and its stream, with a fatal failure after what it has delivered."""
        self._accept(
            task, Reply(Chunk.of_failure(failure, None), False, True, [], [], {}, {}), 0, 0.0
        )

    def _abort_in_transit(self, task: Task, reason: Exception | str, is_input: bool) -> None:
        nodes = nodes_to_run(self._root)
        ops = [nodes[number] for number in task.split.kernels or (task.split.base or 0,)]
        what = (
            f"for the op {ops[0].label} could not be sent to"
            if is_input
            else f"of the op {maker_of(ops[-1])} could not be received from"
        )
        cause = None if isinstance(reason, str) else reason
        error = PicklingError(
            f"an element {what} a worker: {f'{type(cause).__name__}: ' if cause else ''}{reason}. "
            "Use values that pickle and unpickle, or workers=0."
        )
        error.__cause__ = cause
        self._abort(task, Failure(error, Severity.FATAL))

    def _on_death(self, worker: Worker, event: Died) -> None:
        self._changed = True
        if worker.pid is None:
            if not worker.dismissed:
                self._on_failed_start(worker.index, event)
            return
        activity = (worker.timed_out and worker.activity) or Heartbeat(
            bytearray(event.heartbeat)
        ).read()
        suspect = (
            worker.turns[0] if worker.turns and worker.turns[0].number == activity.task else None
        )
        # Their calls were going on in threads, and any of those may be the culprit.
        in_threads = [
            task for task in worker.tasks if task.stage.has_threads and task is not suspect
        ]
        self._scheduler.remove(worker)
        self._counters.stopped(worker.index)
        if worker.dismissed:
            return
        self._counters.restarted(worker.index)
        for task in in_threads:
            if task.note_death(None)[1] > 1:
                task.go_one_at_a_time()
        who = f"{worker.index} (pid {worker.pid})"
        how = f"took over {self._timeout:g} s" if worker.timed_out else faults.cause(event)
        log.warning("Worker %s %s%s; replacing it", who, how, f" {activity}" if suspect else "")
        if suspect is not None and self._scheduler.is_live(suspect):
            if worker.timed_out:
                failure = faults.judge_timeout(suspect, activity, self._timeout, worker.stack)
            else:
                failure = faults.judge_crash(suspect, activity, event)
            if failure is not None:
                self._abort(suspect, failure)

    def _on_failed_start(self, index: int, event: Died) -> None:
        tries = self._failed_starts[index] = self._failed_starts.get(index, 0) + 1
        faults.judge_start(event, index, tries)
        self._counters.restarted(index)
        log.warning("Worker %d %s while starting; replacing it", index, faults.cause(event))
