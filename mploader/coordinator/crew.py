"""Keeps the pool at its size, carries the scheduler's orders to it, and takes in its replies."""

from __future__ import annotations

import logging
import math
import time
from dataclasses import dataclass
from itertools import count
from typing import Any

from mploader.coordinator import faults
from mploader.coordinator.ledger import Ledger
from mploader.coordinator.scheduler import Scheduler, Task
from mploader.coordinator.splits import Reply
from mploader.coordinator.work import Work, abort, accept
from mploader.core.errors import Error, PicklingError
from mploader.core.failure import Failure
from mploader.core.meter import Activity, Board
from mploader_workers.protocol import Delayed, Died, Pool, Replied, Started, Traced

log = logging.getLogger("mploader")

STALL_WARNING_SECONDS = 30.0
NO_WORKERS_SECONDS = 60.0
_ABANDONED_SECONDS = 1.0
_WATCH_SECONDS = 0.1
_TRUSTED_SECONDS = 0.5
"""A worker that replied this recently is not asked what it does: on Ray, asking costs a message."""


@dataclass
class _Member:
    index: int
    since: float
    """When its board last changed."""
    replied: float = -math.inf
    pid: int | None = None
    activity: Activity | None = None
    warnings: int = 0
    delayed: bool = False
    dismissed: bool = False
    timed_out: bool = False
    stack: str = ""


class Crew:
    def __init__(
        self, pool: Pool, scheduler: Scheduler, ledger: Ledger, timeout: float | None
    ) -> None:
        self._pool, self._scheduler, self._ledger = pool, scheduler, ledger
        self._timeout = timeout
        self._members: dict[int, _Member] = {}
        self._numbers = count()
        self._failed_starts: dict[int, int] = {}
        self._watched = self._listened = time.monotonic()
        self._changed = True
        self._delay = ""
        self.pids: list[int] = []
        self.settled_at: int | None = None
        """The size that was asked for, while the pool has exactly that."""

    def resize(self, workers: int) -> None:
        if workers != self._scheduler.workers or self._changed:
            self._scheduler.workers = workers
            self._staff()

    def least(self) -> int:
        """The fewest workers that can be left without having to run a generator again."""
        seats = self._scheduler.seats.values()
        return max(
            (seat.index + 1 for seat in seats if any(t.stage.runs_once for t in seat.tasks)),
            default=1,
        )

    def _staff(self) -> None:
        wanted, seats = self._scheduler.workers, self._scheduler.seats
        for index in sorted(set(range(wanted)) - {m.index for m in self._members.values()}):
            number = next(self._numbers)
            self._pool.spawn(number, index)
            self._members[number] = _Member(index, time.monotonic())
        for number, member in self._members.items():
            seat = seats.get(number)
            if seat is not None:
                seat.retiring = member.index >= wanted or member.dismissed
            if member.index >= wanted and not (seat and seat.orders):
                self._dismiss(number)
        members = sorted(self._members.values(), key=lambda member: member.index)
        self.pids = [m.pid for m in members if m.pid is not None and not m.dismissed]
        delayed = sum(m.delayed and m.pid is None for m in members)
        settled = len(self.pids) + delayed == len(members) == wanted and bool(self.pids)
        self.settled_at, self._changed = wanted if settled else None, not settled
        self._scheduler.starting = len(self.pids) + delayed < wanted

    def _dismiss(self, number: int) -> None:
        """Ends a worker that has done nothing wrong."""
        if not self._members[number].dismissed:
            self._members[number].dismissed = self._changed = True
            self._pool.kill(number)

    def dispatch(self) -> bool:
        """Sends the orders that are due. Returns whether a task has failed in doing so."""
        scheduler, failed = self._scheduler, False
        while scheduler.cancelled:
            self._pool.cancel(*scheduler.cancelled.pop())
        for order in scheduler.assign():
            opening = order.task.work.remainder().payload if order.opens else None
            try:
                self._pool.order(order.worker, order.task.number, opening)
            except OSError:
                raise
            except Exception as error:
                scheduler.withdraw(order)
                abort(scheduler, order.task, _lost_in_transit("sent to", error))
                failed = True
        return failed

    def listen(self, wait: bool) -> None:
        """Handles what the workers have to say, after waiting a moment for it if told to."""
        watching = self._scheduler.has_work or self._changed
        interval = min(_WATCH_SECONDS, (self._timeout or 1) / 4)
        held_back, self._scheduler.over_budget = self._scheduler.over_budget, False
        began = time.monotonic()
        idle = [number for number, seat in self._scheduler.seats.items() if not seat.orders]
        self._ledger.occupied = len(self._scheduler.seats) - len(idle)
        events = self._pool.wait((interval if watching else 5 * _WATCH_SECONDS) * wait)
        now = time.monotonic()
        self._scheduler.elapse(now - began)
        self._ledger.occupied_seconds += self._ledger.occupied * (now - self._listened)
        self._listened = now
        for number in idle * held_back:
            self._ledger.workers[self._members[number].index].held_seconds += now - began
        for event in events:
            if isinstance(event, Replied):
                self._on_reply(event)
            elif isinstance(event, Started):
                self._on_start(event)
            elif isinstance(event, Delayed):
                self._on_delay(event)
            elif isinstance(event, Died):
                self._on_death(event)
            else:
                self._on_trace(event)
        if now >= self._watched + interval:
            self._watch(now)

    def _on_start(self, event: Started) -> None:
        member = self._members[event.worker]
        member.pid, self._changed = event.pid, True
        self._failed_starts.pop(member.index, None)
        self._ledger.started(member.index, event.pid)
        self._scheduler.seat(event.worker, member.index)

    def _on_delay(self, event: Delayed) -> None:
        members = self._members.values()
        if not any(member.delayed and member.pid is None for member in members):
            log.warning("Not all %d workers can start: %s", self._scheduler.workers, event.reason)
        self._members[event.worker].delayed = self._changed = True
        self._delay = event.reason

    def _on_reply(self, event: Replied) -> None:
        scheduler, member = self._scheduler, self._members[event.worker]
        if member.timed_out:
            return  # The signal that asks for its stack has cut its wait short.
        task = scheduler.replied(event.worker)
        record = self._ledger.workers[member.index]
        record.busy_seconds += event.seconds
        record.cpu_seconds += event.cpu_seconds
        member.activity, member.replied = None, self._listened
        if not scheduler.is_live(task):
            return
        size = len(event.parcel.body) + sum(map(len, event.parcel.buffers))
        try:
            reply = Reply(*event.parcel.open())
        except Exception as error:
            self._fail(task, _lost_in_transit("received from", error))
            return
        self._ledger.replied(member.index, event, reply, size)
        accept(scheduler, task, reply, size, event.seconds)
        if task.finished and not reply.finished:
            scheduler.cancelled.append((event.worker, task.number))

    def _fail(self, task: Task, failure: Failure) -> None:
        if task.worker is not None:
            self._scheduler.cancelled.append((task.worker, task.number))
        abort(self._scheduler, task, failure)

    def _on_death(self, event: Died) -> None:
        scheduler, member = self._scheduler, self._members.pop(event.worker)
        self._changed = True
        if member.pid is None:
            if not member.dismissed:
                tries = self._failed_starts[member.index] = (
                    self._failed_starts.get(member.index, 0) + 1
                )
                faults.judge_start(event, member.index, tries)
                self._ledger.restarted(member.index)
                log.warning(
                    "Worker %d %s while starting; replacing it", member.index, faults.cause(event)
                )
            return
        orders = scheduler.seats[event.worker].orders
        activity = (member.timed_out and member.activity) or Board(bytearray(event.board)).read()
        suspect = orders[0] if orders and orders[0].number == activity.task else None
        scheduler.unseat(event.worker)
        self._ledger.stopped(member.index)
        if member.dismissed:
            return
        self._ledger.restarted(member.index)
        who = f"{member.index} (pid {member.pid})"
        how = f"took over {self._timeout:g} s" if member.timed_out else faults.cause(event)
        log.warning("Worker %s %s%s; replacing it", who, how, f" {activity}" if suspect else "")
        if suspect is not None and scheduler.is_live(suspect):
            work: Work = suspect.work
            if member.timed_out:
                failure = faults.judge_timeout(work, activity, self._timeout, member.stack)
            else:
                failure = faults.judge_crash(work, activity, event)
            if failure is not None:
                self._fail(suspect, failure)

    def _on_trace(self, event: Traced) -> None:
        member = self._members.get(event.worker)
        if member is None:
            return
        member.stack = event.stack
        if member.timed_out:
            self._pool.kill(event.worker)
        else:
            seconds = time.monotonic() - member.since
            doing = "starting" if member.pid is None else member.activity or "on one split"
            message = (
                "Worker %d (pid %s) has spent %.0f s %s. Pass timeout= to make this an error.\n%s"
            )
            log.warning(
                message, member.index, member.pid, seconds, doing, faults.stack(event.stack)
            )

    def _watch(self, now: float) -> None:
        """Looks at every busy worker's board, to find those that have stopped moving."""
        # If this process was suspended, workers may have been too, through no fault of theirs.
        suspended, self._watched = now - self._watched > 20 * _WATCH_SECONDS, now
        trusted = min(_TRUSTED_SECONDS, (self._timeout or math.inf) / 4)
        for number, member in self._members.items():
            seat = self._scheduler.seats.get(number)
            if member.delayed and member.pid is None:
                alone = all(other.delayed and other.pid is None for other in self._members.values())
                member.since = member.since if alone else now
                if now - member.since > NO_WORKERS_SECONDS:
                    raise Error(f"no worker could start in {NO_WORKERS_SECONDS:g} s: {self._delay}")
                continue
            if member.timed_out or member.dismissed or (seat and not seat.orders):
                continue
            if now - member.replied < trusted:
                continue
            activity: Any = seat and Board(bytearray(self._pool.board(number))).read()
            if suspended or activity != member.activity:
                member.activity, member.since, member.warnings = activity, now, 0
            stalled = now - member.since
            if seat and not self._scheduler.is_live(seat.orders[0]):
                if stalled > _ABANDONED_SECONDS and self._scheduler.has_work:
                    self._dismiss(number)
            elif seat and self._timeout is not None:
                if stalled > self._timeout:
                    member.timed_out = True
                    self._pool.trace(number)
            elif stalled > STALL_WARNING_SECONDS * 2**member.warnings:
                member.warnings += 1
                self._pool.trace(number)


def _lost_in_transit(direction: str, reason: Exception) -> Failure:
    error = PicklingError(
        f"an element could not be {direction} a worker: {type(reason).__name__}: {reason}. "
        "Use values that pickle and unpickle, or workers=0."
    )
    error.__cause__ = reason
    return Failure(error, fatal=True)
