"""Decides which worker advances which split next. Plain logic, with no sockets and no clock.

An *order* has a worker advance one task by one turn, and is answered by one reply. A worker has at
most two orders: one to work on, and one so that it need not wait for the next.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from mploader.core.pace import CHUNK_BYTES, TURN_SECONDS, Pace

ORDERS_PER_WORKER = 2
_LONGEST_TURN_SECONDS = 0.2
_MESSAGE_SHARE = 0.25
"""Of the coordinator's one thread, which shares the GIL with the training step."""
_MOST_TURNS_PER_WORKER = 64
_UNSEEN_REPLY_BYTES = 32 << 20
# A wider window means touching fresh pages, which only pays for a wait longer than that takes.
_FRESH_SECONDS_PER_BYTE = 3e-9


@dataclass(eq=False)
class Stage:
    """One exchange of the plan. Its tasks share a window and a part of the memory budget."""

    runs_once: bool = False
    """Whether opening one of its splits again would call a generator a second time."""
    pace: Pace = field(default_factory=Pace)
    window: int = 0
    """How many turns may be under way or unread. It widens when it is what keeps workers idle."""
    reply_bytes: int = _UNSEEN_REPLY_BYTES
    orders: int = 0
    unread: int = 0
    held_bytes: int = 0
    unstarted: int = 0
    awaited: int = 0
    waited: float = 0.0
    """For how long some task of it has been awaited."""
    tasks: int = 0
    outgrown: bool = False
    """Whether one of its splits has proved too much for a single worker."""


@dataclass(eq=False)
class Task:
    """A split, and how far it has come. `work` is the exchange's business."""

    number: int
    stage: Stage
    work: Any
    input_bytes: int
    home: int | None = None
    """The index of the only worker that may run it."""
    results: deque[tuple[Any, int]] = field(default_factory=deque)
    worker: int | None = None
    orders: int = 0
    streaming: bool = False
    finished: bool = False
    awaited: bool = False
    in_use: bool = False
    """Whether its results are being read, as opposed to made for later."""
    lonely_seconds: float = 0.0
    """How long the consumer has waited for it while other workers had nothing to do."""

    @property
    def ahead(self) -> int:
        return self.orders + len(self.results)

    @property
    def is_running_low(self) -> bool:
        """Such a task ignores the window, which work for later would else keep full."""
        return self.in_use and self.ahead <= ORDERS_PER_WORKER


@dataclass
class Seat:
    index: int
    orders: deque[Task] = field(default_factory=deque)
    tasks: set[Task] = field(default_factory=set)
    retiring: bool = False


class Order(NamedTuple):
    worker: int
    task: Task
    opens: bool


class Scheduler:
    def __init__(self, budget: int, cores: float = 1, turn_cost: float = 0.0) -> None:
        self._cores, self._turn_cost = cores, turn_cost
        self.budget = budget
        self.workers = 1
        """How many there should be. Some may not have a seat yet."""
        self.starting = False
        self.seats: dict[int, Seat] = {}
        self.cancelled: list[tuple[int, int]] = []
        """Workers and the tasks that they should be told to drop."""
        self.over_budget = False
        """Whether the budget has held work back since this was last cleared."""
        self._runnable: dict[Task, None] = {}
        self._active: set[Stage] = set()
        self._orders = 0
        self._numbers = count(1)

    @property
    def chunk_bytes(self) -> int:
        return max(1, min(CHUNK_BYTES, self.budget // (8 * max(1, self.workers))))

    @property
    def turn_seconds(self) -> float:
        """Longer where the workers' messages would else fill their cores, or the coordinator's."""
        for_cores = TURN_SECONDS * self.workers / self._cores / 4
        for_coordinator = self.workers * self._turn_cost / _MESSAGE_SHARE
        return min(_LONGEST_TURN_SECONDS, max(TURN_SECONDS, for_cores, for_coordinator))

    @property
    def has_work(self) -> bool:
        return bool(self._runnable)

    def elapse(self, seconds: float) -> None:
        for stage in self._active:
            stage.waited += seconds * bool(stage.awaited)

    def is_live(self, task: Task) -> bool:
        return task in self._runnable

    def wants(self, stage: Stage) -> bool:
        """Whether it is worth cutting another split of this stage now."""
        free = ORDERS_PER_WORKER * len(self.seats) - self._orders
        return stage.unstarted < free and self._has_room(stage, stage.unstarted)

    def submit(
        self, stage: Stage, work: Any, input_bytes: int = 0, home: int | None = None
    ) -> Task:
        task = Task(next(self._numbers), stage, work, input_bytes, home)
        self._runnable[task] = None
        self._active.add(stage)
        stage.tasks += 1
        stage.unstarted += 1
        stage.held_bytes += input_bytes
        return task

    def read(self, task: Task) -> Any:
        """The task's next result. If there is none, it is now awaited, and may pass the budget."""
        task.in_use = True
        if not task.results:
            self._set_awaited(task, not task.finished)
            return None
        result, size = task.results.popleft()
        task.stage.unread -= 1
        task.stage.held_bytes -= size
        return result

    def drop(self, task: Task) -> None:
        """Forgets a task, finished or not."""
        if not task.finished and task.worker is not None:
            self.cancelled.append((task.worker, task.number))
        self.finish(task)
        while task.results:
            self.read(task)
        task.stage.tasks -= 1
        if not task.stage.tasks:
            self._active.discard(task.stage)

    def replied(self, worker: int) -> Task:
        """Notes that a worker has answered its oldest order, and returns that order's task."""
        task = self.seats[worker].orders.popleft()
        task.orders -= 1
        task.stage.orders -= 1
        self._orders -= 1
        return task

    def deliver(self, task: Task, result: Any, size: int, seconds: float) -> None:
        """Keeps the result of a turn until it is read."""
        stage = task.stage
        if task.awaited and task.streaming and self._someone_idle(but=task.worker):
            task.lonely_seconds += seconds
        task.streaming = True
        task.results.append((result, size))
        stage.unread += 1
        stage.held_bytes += size
        unseen = stage.reply_bytes == _UNSEEN_REPLY_BYTES
        stage.reply_bytes = size if unseen else max(size, stage.reply_bytes * 3 // 4)
        self._set_awaited(task, False)

    def finish(self, task: Task) -> None:
        if task.finished:
            return
        task.finished = True
        del self._runnable[task]
        self._set_awaited(task, False)
        task.stage.held_bytes -= task.input_bytes
        if task.worker is None:
            task.stage.unstarted -= 1
        else:
            self.seats[task.worker].tasks.remove(task)

    def seat(self, worker: int, index: int) -> None:
        self.seats[worker] = Seat(index)

    def unseat(self, worker: int) -> None:
        """Takes a worker away. Its tasks will be opened again by others."""
        while self.seats[worker].orders:
            self.replied(worker)
        for task in self.seats.pop(worker).tasks:
            task.worker, task.streaming = None, False
            task.stage.unstarted += 1
        self.cancelled = [pair for pair in self.cancelled if pair[0] != worker]

    def withdraw(self, order: Order) -> None:
        """Takes back an order that could not be sent."""
        self.seats[order.worker].orders.remove(order.task)
        order.task.orders -= 1
        order.task.stage.orders -= 1
        self._orders -= 1

    def assign(self) -> list[Order]:
        """The orders to send now: the awaited tasks first, then those with the least to show."""
        orders: list[Order] = []
        # While workers are still starting, the first ones must not claim work meant for the rest.
        depth = 1 if self.starting else ORDERS_PER_WORKER
        while self._orders < depth * len(self.seats):
            before = len(orders)
            ready = [task for task in self._runnable if task.streaming or not task.orders]
            ready.sort(key=lambda task: (not task.awaited, not task.is_running_low, task.ahead))
            for task in ready:
                worker = self._worker_for(task, depth)
                urgent = task.awaited and not task.orders
                if worker is not None and (
                    urgent or self._has_room(task.stage, 0, task.is_running_low)
                ):
                    orders.append(self._order(worker, task))
            if len(orders) == before:
                break
        return orders

    def _worker_for(self, task: Task, depth: int) -> int | None:
        if task.worker is not None:
            seat = self.seats[task.worker]
            return task.worker if len(seat.orders) < depth and not seat.retiring else None
        free = [
            (len(seat.orders), len(seat.tasks), worker)
            for worker, seat in self.seats.items()
            if len(seat.orders) < depth and not seat.retiring and task.home in (None, seat.index)
        ]
        return min(free)[2] if free else None

    def _order(self, worker: int, task: Task) -> Order:
        opens = task.worker is None
        seat = self.seats[worker]
        if opens:
            task.worker = worker
            task.stage.unstarted -= 1
            seat.tasks.add(task)
        seat.orders.append(task)
        task.orders += 1
        task.stage.orders += 1
        self._orders += 1
        return Order(worker, task, opens)

    def _has_room(self, stage: Stage, reserved: int, past_window: bool = False) -> bool:
        coming = stage.orders + reserved + 1
        if stage.held_bytes + coming * stage.reply_bytes > self.budget // max(1, len(self._active)):
            self.over_budget = True
            return False
        turns = stage.unread + coming
        if past_window or turns <= max(stage.window, ORDERS_PER_WORKER * self.workers):
            return True
        # Something slow is holding up the line. Only looking further ahead can hide it.
        worth_it = stage.awaited and stage.waited >= stage.reply_bytes * _FRESH_SECONDS_PER_BYTE
        stalled = worth_it and not reserved and self._someone_idle()
        if stalled and turns <= _MOST_TURNS_PER_WORKER * self.workers:
            stage.window = turns
            return True
        return False

    def _someone_idle(self, but: int | None = None) -> bool:
        return any(not seat.orders and worker != but for worker, seat in self.seats.items())

    def _set_awaited(self, task: Task, awaited: bool) -> None:
        task.stage.awaited += awaited - task.awaited
        task.awaited = awaited
        if not task.stage.awaited:
            task.stage.waited = 0.0
