"""The running totals behind `Loader.stats()`."""

from __future__ import annotations

import copy
import time
from collections import defaultdict
from dataclasses import dataclass

from mploader.coordinator.splits import Reply
from mploader.core.meter import Gauge, Tally
from mploader.core.node import Node
from mploader.core.scope import number_ops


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

    def seconds(self, now: float) -> float:
        return self.earlier_seconds + (0.0 if self.started_at is None else now - self.started_at)


@dataclass
class Totals:
    taken_at: float
    workers: dict[int, WorkerRecord]
    ops: list[Tally]


class Ledger:
    """Written by the thread that runs the pipeline, and read by any."""

    def __init__(self, root: Node) -> None:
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

    def replied(self, index: int, reply: Reply, size: int, seconds: float) -> None:
        record = self.workers[index]
        record.elements += len(reply.chunk)
        record.nbytes += size
        for number, own_seconds, elements, slowest in reply.tallies:
            self._gauges[number].tally.add(own_seconds, elements, slowest)

    def totals(self) -> Totals:
        workers = {index: copy.copy(record) for index, record in dict(self.workers).items()}
        return Totals(time.monotonic(), workers, [copy.copy(gauge.tally) for gauge in self._gauges])
