"""A split as the coordinator tracks it, from its first order to its last reply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from mploader.coordinator.scheduler import Scheduler, Task
from mploader.coordinator.splits import Reply, Split
from mploader.core.chunk import Chunk
from mploader.core.failure import Failure
from mploader.core.kernel import peel
from mploader.core.trail import Mark


@dataclass
class Work:
    split: Split
    expands: Sequence[bool]
    rows: int
    seconds: float = 0.0
    nbytes: int = 0
    latest: Mark | None = None
    strikes: list[object] = field(default_factory=list)
    """Where workers have died on it since it last made progress."""

    def remainder(self) -> Split:
        """The split from after the last element received, for whichever worker opens it next."""
        if self.latest is not None:
            start, inners = peel(self.expands, self.latest())
            self.split, self.latest = self.split._replace(start=start, inners=inners), None
        return self.split


def accept(scheduler: Scheduler, task: Task, reply: Reply, size: int, seconds: float) -> None:
    """Takes in a worker's reply."""
    work: Work = task.work
    work.seconds += seconds
    work.nbytes += size
    if work.split.careful_turns:
        work.split = work.split._replace(careful_turns=work.split.careful_turns - 1)
    if chunk := reply.chunk:
        work.latest = partial(chunk.trail, len(chunk) - 1, True)
        work.strikes.clear()
    scheduler.deliver(task, reply, size, seconds)
    if reply.finished or any(failure.fatal for failure in chunk.failures().values()):
        task.stage.pace.record(
            work.rows, work.seconds, work.nbytes, scheduler.chunk_bytes, scheduler.turn_seconds
        )
        scheduler.finish(task)


def abort(scheduler: Scheduler, task: Task, failure: Failure) -> None:
    """Ends a task, and its stream, with a failure after what it has delivered."""
    accept(scheduler, task, Reply(Chunk.of_failure(failure, None), True, True, [], []), 0, 0.0)
