"""The running totals behind `Loader.stats()`."""

from __future__ import annotations

import copy
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mploader.coordinator.splits import Reply
from mploader.core.meter import Gauge, Tally
from mploader.core.node import Node
from mploader.core.scope import number_ops
from mploader_workers.protocol import Replied


@dataclass
class WorkerRecord:
    """One place in the pool, over all the processes that have held it."""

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
    workers: dict[int, WorkerRecord]
    ops: list[Tally]
    transport_seconds: float
    exchange_seconds: float


class Span(NamedTuple):
    """One turn of a worker, named after its slowest op. Worker -1 is the consumer."""

    worker: int
    began: float
    seconds: float
    elements: int
    label: str


class Ledger:
    """Written by the thread that runs the pipeline, and read by any."""

    def __init__(self, root: Node, remote: bool) -> None:
        self.remote = remote
        self.replies = 0
        self.occupied = 0
        """How many workers have orders now."""
        self.occupied_seconds = 0.0
        self.transport_seconds = 0.0
        self.timeline: deque[Span] | None = None
        self.freezes = True
        self.ops = number_ops(root)
        self.exchanges = Gauge("(exchanges)")
        self.workers: defaultdict[int, WorkerRecord] = defaultdict(WorkerRecord)
        self._gauges = [op.gauge for op in self.ops.values()]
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

    def replied(self, index: int, event: Replied, reply: Reply, size: int) -> None:
        record = self.workers[index]
        record.elements += len(reply.chunk)
        record.nbytes += size
        self.replies += 1
        self.transport_seconds += event.seconds
        for number, seconds, elements, slowest in reply.tallies:
            self._gauges[number].tally.add(seconds, elements, slowest)
            self.transport_seconds -= seconds
            record.op_seconds[number] = record.op_seconds.get(number, 0.0) + seconds
            record.op_elements[number] = record.op_elements.get(number, 0) + elements
        if (timeline := self.timeline) is not None and reply.tallies:
            label = self._gauges[max(reply.tallies, key=lambda tally: tally[1])[0]].label
            timeline.append(Span(index, event.began, event.seconds, len(reply.chunk), label))

    def freeze(self) -> None:
        self.frozen = self.totals() if self.freezes else None

    def totals(self) -> Totals:
        workers = {
            index: replace(
                record, op_seconds=dict(record.op_seconds), op_elements=dict(record.op_elements)
            )
            for index, record in dict(self.workers).items()
        }
        ops = [copy.copy(gauge.tally) for gauge in self._gauges]
        own_time = max(0.0, self.transport_seconds), self.exchanges.tally.seconds
        return Totals(time.monotonic(), workers, ops, *own_time)
