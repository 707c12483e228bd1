"""Decides which worker advances which split next. Plain logic, with no sockets and no clock.

A *turn* has a worker advance one task for a bounded time, and is answered by one reply. A worker is
given at most two: one to work on, and one so that it need not wait for the next.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from mploader.graph.measuring.chunk_sizing import CHUNK_BYTES, TURN_SECONDS
from mploader.runtime.pool.worker import Worker
from mploader.runtime.task import Stage, Task

TURNS_PER_WORKER = 2
_LONGEST_TURN_SECONDS = 0.2
_MESSAGE_FRACTION = 0.25
"""Of the coordinator's one thread, which shares the GIL with the training step."""
_MOST_TURNS_PER_WORKER = 64
# A wider window means touching fresh pages, which only pays for a wait longer than that takes.
_FRESH_SECONDS_PER_BYTE = 3e-9


class Turn(NamedTuple):
    worker: Worker
    task: Task
    opens: bool


class Scheduler:
    def __init__(self, budget: int, cores: float = 1, turn_cost: float = 0.0) -> None:
        self._cores, self._turn_cost = cores, turn_cost
        self.budget = budget
        self.pool_size = 1
        """How many workers there should be. Those past it get no more turns."""
        self.workers: dict[int, Worker] = {}
        """Those that have started, by number."""
        self._starting = self._held_back = self._has_newcomer = False
        self._runnable: dict[Task, None] = {}
        self._active: set[Stage] = set()
        self._turns = 0
        self._awaited = 0
        self._moving: set[Task] = set()

    def resize(self, pool_size: int, starting: bool = False) -> None:
        # A worker that had no room in its cluster comes when the pool has long been settled.
        has_settled = (self._starting or self._has_newcomer) and not starting
        self.pool_size, self._starting = pool_size, starting
        if has_settled:
            self._has_newcomer = False
            self._balance_lanes()

    def _balance_lanes(self) -> None:
        """Picks the fewest lanes that must move for new workers to get their part."""
        lanes = [
            task for task in self._runnable if task.stage.on_demand and not task.stage.runs_once
        ]
        fair = -(-len(lanes) // max(1, len(self._usable(self.workers.values()))))
        for number in self.workers:
            self._moving.update([task for task in lanes if task.worker == number][fair:])

    def move_lanes(self) -> None:
        """Takes those lanes from their workers, as each comes to the end of its turns."""
        for task in [task for task in self._moving if not task.turns]:
            self._moving.remove(task)
            if task.worker is not None and not task.finished:
                self.workers[task.worker].release(task, cancel=True)
                self._unstart(task)

    def _unstart(self, task: Task) -> None:
        task.worker, task.streaming = None, False
        task.stage.unstarted += 1

    def has_held_back(self) -> bool:
        """Whether the budget has held work back since this was last asked."""
        held_back, self._held_back = self._held_back, False
        return held_back

    @property
    def chunk_bytes(self) -> int:
        return max(1, min(CHUNK_BYTES, self.budget // (8 * max(1, self.pool_size))))

    def split_bytes(self, chunks: int) -> int:
        """So many chunks if the budget allows, since a message costs as much as copying one."""
        roomy = min(chunks * CHUNK_BYTES, self.budget // (16 * max(1, self.pool_size)))
        return max(self.chunk_bytes, roomy)

    @property
    def turn_seconds(self) -> float:
        """Longer where the workers' messages would else fill their cores, or the coordinator's."""
        for_cores = TURN_SECONDS * self.pool_size / self._cores / 4
        for_coordinator = self.pool_size * self._turn_cost / _MESSAGE_FRACTION
        return min(_LONGEST_TURN_SECONDS, max(TURN_SECONDS, for_cores, for_coordinator))

    @property
    def has_work(self) -> bool:
        return bool(self._runnable)

    def elapse(self, seconds: float) -> None:
        for stage in self._active:
            if stage.awaited:
                stage.waited += seconds

    def is_live(self, task: Task) -> bool:
        return task in self._runnable

    def wants(self, stage: Stage) -> bool:
        """Whether it is worth cutting another split of this stage now."""
        free = TURNS_PER_WORKER * len(self.workers) - self._turns
        return stage.unstarted < free and self._has_room(stage, stage.unstarted)

    def submit(self, task: Task) -> None:
        stage = task.stage
        self._runnable[task] = None
        self._active.add(stage)
        stage.tasks += 1
        stage.unstarted += 1
        stage.held_bytes += task.input_bytes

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
        self.finish(task, cancel=True)
        while task.results:
            self.read(task)
        task.stage.tasks -= 1
        if not task.stage.tasks:
            self._active.discard(task.stage)

    def end_turn(self, worker: Worker, task: Task) -> None:
        """Notes that a worker has answered a turn, or never will."""
        worker.end_turn(task)
        task.turns -= 1
        task.stage.turns -= 1
        self._turns -= 1

    def deliver(self, task: Task, result: Any, size: int, seconds: float) -> None:
        """Keeps the result of a turn until it is read."""
        stage = task.stage
        if task.awaited and task.streaming and self._someone_idle(but=task.worker):
            task.straggled_seconds += seconds
        task.streaming = True
        task.results.append((result, size))
        stage.unread += 1
        stage.held_bytes += size
        stage.note_reply(size)
        self._set_awaited(task, False)

    def finish(self, task: Task, cancel: bool = False) -> None:
        """With `cancel`, its worker does not know yet that it is over."""
        if task.finished:
            return
        task.finished = True
        del self._runnable[task]
        self._set_awaited(task, False)
        task.stage.held_bytes -= task.input_bytes
        if task.worker is None:
            task.stage.unstarted -= 1
        else:
            self.workers[task.worker].release(task, cancel)

    def add(self, worker: Worker) -> None:
        self.workers[worker.number] = worker
        self._has_newcomer = True

    def remove(self, worker: Worker) -> None:
        """Its tasks will be opened again by others."""
        for task in list(worker.turns):
            self.end_turn(worker, task)
        for task in self.workers.pop(worker.number).tasks:
            self._unstart(task)

    def assign(self) -> list[Turn]:
        """The turns to send now: the awaited tasks first, then those with the least to show."""
        turns: list[Turn] = []
        # While workers are still starting, the first ones must not claim work meant for the rest.
        depth = 1 if self._starting else TURNS_PER_WORKER
        while self._turns < depth * len(self.workers):
            before = len(turns)
            for task in sorted(filter(self._is_ready, self._runnable), key=_precedence):
                if self._turns >= depth * len(self.workers):
                    break
                worker = self._worker_for(task, depth)
                urgent = task.awaited and not task.turns
                if worker is not None and (
                    urgent or self._has_room(task.stage, 0, _is_running_low(task))
                ):
                    turns.append(self._give_turn(worker, task))
            if len(turns) == before:
                break
        return turns

    def _is_ready(self, task: Task) -> bool:
        stage = task.stage
        if task in self._moving:
            return False
        if stage.on_demand and stage.tasks > TURNS_PER_WORKER * self.pool_size:
            return task.awaited and not task.turns  # There are enough to keep the workers busy.
        return (task.streaming and not stage.has_threads) or not task.turns

    def _usable(self, workers: Iterable[Worker]) -> list[Worker]:
        return [w for w in workers if w.index < self.pool_size and not w.dismissed]

    def _worker_for(self, task: Task, depth: int) -> Worker | None:
        candidates = self._usable(
            self.workers.values() if task.worker is None else [self.workers[task.worker]]
        )
        if task.worker is None and task.stage.on_demand:
            # It will stay, so it is worth waiting for the worker that has the fewest.
            fewest = sorted(candidates, key=lambda worker: (len(worker.tasks), worker.index))
            candidates = [] if self._starting else fewest[:1]
        if task.worker is None and task.stage.holds_blocks:
            unburdened = [w for w in candidates if all(t.stage is not task.stage for t in w.tasks)]
            candidates = unburdened or (candidates if task.awaited else [])
        free = [w for w in candidates if len(w.turns) < depth and task.home in (None, w.index)]
        return min(free, key=lambda w: (len(w.turns), len(w.tasks), w.number), default=None)

    def _give_turn(self, worker: Worker, task: Task) -> Turn:
        opens = task.worker is None
        if opens:
            task.worker = worker.number
            task.stage.unstarted -= 1
        worker.give_turn(task)
        task.turns += 1
        task.stage.turns += 1
        self._turns += 1
        return Turn(worker, task, opens)

    def _has_room(self, stage: Stage, reserved: int, past_window: bool = False) -> bool:
        coming = stage.turns + reserved + 1
        if stage.held_bytes + coming * stage.reply_bytes > self.budget // max(1, len(self._active)):
            self._held_back = True
            return False
        turns, usual = stage.unread + coming, TURNS_PER_WORKER * self.pool_size
        if past_window or turns <= max(stage.window, usual):
            return True
        # Something slow is holding up the line. Only looking further ahead can hide it.
        # The wait must pay for all that has been added, or each short stall would add some more.
        added = -(-(turns - usual) // max(1, self.pool_size - 1))
        fresh_seconds = added * stage.reply_bytes * _FRESH_SECONDS_PER_BYTE
        worth_it = stage.awaited and stage.waited >= fresh_seconds
        stalled = worth_it and not reserved and self._someone_idle()
        if stalled and turns <= _MOST_TURNS_PER_WORKER * self.pool_size:
            stage.window = turns
            return True
        return False

    def _someone_idle(self, but: int | None = None) -> bool:
        return any(not worker.turns and worker.number != but for worker in self.workers.values())

    def _set_awaited(self, task: Task, awaited: bool) -> None:
        task.stage.awaited += awaited - task.awaited
        if awaited and not task.awaited:
            self._awaited += 1
            task.awaited_since = self._awaited
        task.awaited = awaited
        if not task.stage.awaited:
            task.stage.waited = 0.0


def _precedence(task: Task) -> tuple[bool, bool, int, int]:
    waiting = task.awaited_since if task.awaited else 0
    # Each open split holds memory, so the earliest are finished before others are begun.
    rank = int(task.worker is None) if task.stage.in_order else task.ahead
    return not task.awaited, not _is_running_low(task), rank, waiting


def _is_running_low(task: Task) -> bool:
    """Such a task ignores the window, which work for later would else keep full."""
    return task.in_use and task.ahead <= TURNS_PER_WORKER
