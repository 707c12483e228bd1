"""A worker process as the coordinator tracks it, from its spawn to its death."""

import math
from collections import deque

from mploader.graph.measuring.heartbeat import Activity
from mploader.runtime.task import Task


class Worker:
    """`number` is never used twice. A replacement takes over its `index` in the pool."""

    def __init__(self, number: int, index: int, now: float = 0.0) -> None:
        self.number, self.index = number, index
        self.pid: int | None = None
        self.turns: deque[Task] = deque()
        """What it has been told to advance, and has not answered yet."""
        self.tasks: set[Task] = set()
        """What it has open."""
        self.activity: Activity | None = None
        self.stack = ""
        self.replied_at = -math.inf
        self.lacks_room = self.dismissed = self.timed_out = False
        self._moved_at = now
        self._warnings = 0
        self._cancelled: list[int] = []

    def start(self, pid: int) -> None:
        self.pid, self.lacks_room = pid, False

    def give_turn(self, task: Task) -> None:
        self.tasks.add(task)
        self.turns.append(task)

    def end_turn(self, task: Task) -> None:
        self.turns.remove(task)

    def release(self, task: Task, cancel: bool) -> None:
        """With `cancel`, it is yet to be told to drop the task."""
        self.tasks.remove(task)
        if cancel:
            self._cancelled.append(task.number)

    def take_cancelled(self) -> list[int]:
        cancelled, self._cancelled = self._cancelled, []
        return cancelled

    def note_reply(self, now: float) -> None:
        self.activity, self.replied_at = None, now

    def note_activity(self, activity: Activity | None, now: float, excused: bool) -> None:
        if excused or activity != self.activity:
            self.activity, self._moved_at, self._warnings = activity, now, 0

    def stalled_seconds(self, now: float) -> float:
        return now - self._moved_at

    def is_due_a_warning(self, now: float, first_after: float) -> bool:
        """True once after so many seconds of a stall, and again each time that it has doubled."""
        due = self.stalled_seconds(now) > first_after * 2.0**self._warnings
        self._warnings += due
        return due
