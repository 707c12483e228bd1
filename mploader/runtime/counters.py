"""The running totals behind `Loader.stats()`."""

import copy
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mploader.graph.measuring.op_timing import OpTimer, OpTotals
from mploader.graph.node import Node
from mploader.graph.numbering import number_ops
from mploader.io.remote.access import Access
from mploader.runtime.worker_program import Reply
from mploader_workers.protocol import Replied


@dataclass
class WorkerCounters:
    """One index in the pool, over all the processes that have held it."""

    pid: int = 0
    elements: int = 0
    nbytes: int = 0
    busy_seconds: float = 0.0
    cpu_seconds: float = 0.0
    held_seconds: float = 0.0
    restarts: int = 0
    earlier_seconds: float = 0.0
    started_at: float | None = None
    op_seconds: dict[int, float] = field(default_factory=dict)
    op_elements: dict[int, float] = field(default_factory=dict)

    def seconds(self, now: float) -> float:
        return self.earlier_seconds + (0.0 if self.started_at is None else now - self.started_at)


@dataclass
class Totals:
    taken_at: float
    workers: dict[int, WorkerCounters]
    ops: list[OpTotals]
    transport_seconds: float
    exchange_seconds: float


class Span(NamedTuple):
    """One turn of a worker, named after its slowest op. Worker -1 is the consumer."""

    worker: int
    began: float
    seconds: float
    elements: int
    label: str


class Counters:
    """Written by the thread that runs the pipeline, and read by any."""

    def __init__(self, root: Node, remote: bool, access: Access) -> None:
        self.remote, self.access = remote, access
        self.replies = 0
        self.occupied = 0
        """How many workers have turns now."""
        self.occupied_seconds = 0.0
        self.transport_seconds = 0.0
        self.timeline: deque[Span] | None = None
        self._freezes = True
        self.ops = number_ops(root)
        self.exchanges = OpTimer("(exchanges)")
        self.workers: defaultdict[int, WorkerCounters] = defaultdict(WorkerCounters)
        self._timers = [op.timer for op in self.ops.values()]
        self.frozen: Totals | None = None
        """What to report while an epoch is being read ahead that the user may never ask for."""

    def started(self, index: int, pid: int) -> None:
        record = self.workers[index]
        record.pid, record.started_at = pid, time.monotonic()

    def stopped(self, index: int) -> None:
        record = self.workers[index]
        record.earlier_seconds, record.started_at = record.seconds(time.monotonic()), None

    def restarted(self, index: int) -> None:
        self.workers[index].restarts += 1

    def note_occupied(self, workers: int, seconds: float) -> None:
        self.occupied = workers
        self.occupied_seconds += workers * seconds

    def note_held_back(self, indices: list[int], seconds: float) -> None:
        for index in indices:
            self.workers[index].held_seconds += seconds

    def worked(self, index: int, event: Replied) -> None:
        record = self.workers[index]
        record.busy_seconds += event.seconds
        record.cpu_seconds += event.cpu_seconds

    def replied(self, index: int, event: Replied, reply: Reply, size: int) -> None:
        record = self.workers[index]
        record.elements += len(reply.chunk)
        record.nbytes += size
        self.replies += 1
        self.access.count(**reply.traffic)
        self.transport_seconds += event.seconds
        for number, seconds, elements, slowest, tokens, padding, taken in reply.op_totals:
            self._timers[number].totals.add(seconds, elements, slowest, tokens, padding, taken)
            self.transport_seconds -= seconds
            record.op_seconds[number] = record.op_seconds.get(number, 0.0) + seconds
            record.op_elements[number] = record.op_elements.get(number, 0) + elements
        if (timeline := self.timeline) is not None and reply.op_totals:
            label = self._timers[max(reply.op_totals, key=lambda totals: totals[1])[0]].label
            timeline.append(Span(index, event.began, event.seconds, len(reply.chunk), label))

    def freeze(self) -> None:
        self.frozen = self.totals() if self._freezes else None

    def thaw(self) -> None:
        self.frozen = None

    def record_timeline(self, spans: deque[Span] | None) -> None:
        """Adds each turn to `spans`. From now on, work on an epoch that is read ahead counts too."""
        self.timeline, self._freezes = spans, False

    def totals(self) -> Totals:
        workers = {
            index: replace(
                record, op_seconds=dict(record.op_seconds), op_elements=dict(record.op_elements)
            )
            for index, record in dict(self.workers).items()
        }
        ops = [copy.copy(timer.totals) for timer in self._timers]
        own_time = max(0.0, self.transport_seconds), self.exchanges.totals.seconds
        return Totals(time.monotonic(), workers, ops, *own_time)
