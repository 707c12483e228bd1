"""Whether `workers="auto"` does better with no workers at all, as it does for very cheap rows."""

from __future__ import annotations

import time
from enum import Enum
from typing import NamedTuple

import numpy as np

from mploader.data.elements.structure import leaves
from mploader.graph.node import Node, walk
from mploader.plan.nodes.lane_steps import AgreedSteps
from mploader.runtime.counters import Counters
from mploader.runtime.delivery.iterator import ConsumerCounters
from mploader.runtime.pool.starting import Settings
from mploader.sources.memory.from_tensors import FromTensors, FromTensorSlices
from mploader.store.memory_cache import Caching

_LEVEL = 1.1
"""No workers may be this much slower, since that also frees their cores and memory."""
_CLEARLY_SLOWER = 1.5
_HOPELESS = 3.0
_NOTICEABLE = 0.02
"""Of the consumer's time."""
_IN_A_ROW = 2
_FIRST_RETRY_SECONDS = 30.0
_STRETCH_SECONDS, _STRETCH_CHUNKS = 0.25, 16


class Costs(NamedTuple):
    """What happened over a stretch of time, each in seconds for an element that was delivered."""

    waiting: float
    """The consumer's time in `next()`. With no workers, that is all of the work."""
    stepping: float
    """Its time between those calls."""
    ops: float
    """The ops' own time, in all processes."""
    transport: float = 0.0
    """The workers' time in sending, and the driver's CPU time."""
    interference: float = 0.0
    """How much of the driver's time the step may have spent waiting for the GIL."""

    @property
    def felt(self) -> float:
        """What the consumer loses. The driver also works while it waits, so the two do not add up."""
        return max(self.waiting, self.interference)


class Mode(Enum):
    WORKERS = "on workers"
    TRIAL = "in the consumer's thread, while the workers stand by"
    INLINE = "in the consumer's thread, with no workers"


class BreakEven:
    """Plain logic, with no clock of its own.

    It compares what the consumer loses in each mode, not the work done. So workers stay if a slow
    step hides their work, however little that is.
    """

    def __init__(self) -> None:
        self.mode = Mode.WORKERS
        self._votes: list[Costs] = []
        self._with_workers = Costs(0, 0, 0)
        self._untimed = 0.0
        """What a trial has cost beyond the ops' own time. Workers bill their copies to transport."""
        self._retry_at, self._retry_after = 0.0, _FIRST_RETRY_SECONDS

    def decide(self, costs: Costs, now: float) -> Mode:
        if self.mode is Mode.WORKERS:
            if self._vote(costs, self._is_promising(costs, now)):
                self._with_workers = min(self._votes, key=lambda each: each.felt)
                self._enter(Mode.TRIAL)
        elif self._vote(costs, self._is_slower(costs)) or self._is_hopeless(costs):
            if self.mode is Mode.TRIAL:
                self._untimed = min(each.waiting for each in self._votes) - self._with_workers.ops
            self._retry_at, self._retry_after = now + self._retry_after, 4 * self._retry_after
            self._enter(Mode.WORKERS)
        elif not self._votes:
            self._enter(Mode.INLINE)
        return self.mode

    def _vote(self, costs: Costs, is_for_change: bool) -> bool:
        """Whether enough stretches in a row have been for a change."""
        self._votes = [*self._votes, costs] if is_for_change else []
        return len(self._votes) >= _IN_A_ROW

    def _enter(self, mode: Mode) -> None:
        self.mode, self._votes = mode, []

    def _is_promising(self, costs: Costs, now: float) -> bool:
        return (
            now >= self._retry_at
            and costs.felt > _NOTICEABLE * (costs.waiting + costs.stepping)
            and costs.ops + self._untimed < _LEVEL * costs.felt
            # Costly rows stay in workers, even where one worker is no faster than none.
            and costs.ops < 2 * costs.transport
        )

    def _felt_with_workers(self, costs: Costs) -> float:
        """A step that has become longer would hide so much more of the wait."""
        then = self._with_workers
        return max(then.interference, then.waiting - max(0.0, costs.stepping - then.stepping))

    def _is_hopeless(self, costs: Costs) -> bool:
        felt = self._felt_with_workers(costs)
        return self.mode is Mode.TRIAL and costs.waiting > _HOPELESS * felt

    def _is_slower(self, costs: Costs) -> bool:
        felt = self._felt_with_workers(costs)
        if self.mode is Mode.TRIAL:
            return costs.waiting > _LEVEL * felt
        is_noticeable = costs.waiting - felt > _NOTICEABLE * (costs.waiting + costs.stepping)
        return is_noticeable and costs.waiting > _CLEARLY_SLOWER * felt


def may_go_without_workers(root: Node, settings: Settings) -> bool:
    """Not if the user relies on them, or if a change would repeat work or hold up other ranks.

    Users' code stays in workers, since it may give other values elsewhere: `hash` of text does.
    """
    if settings.worker_init or settings.timeout or settings.backend != "local":
        return False
    return all(
        node.fn is None
        and not _may_be_edited(node)
        and node.traits.may_run_early
        and not isinstance(node, (AgreedSteps, Caching))
        for node in walk(root)
    )


def _may_be_edited(node: Node) -> bool:
    """Workers would go on with their copy, so an epoch's values would depend on when they ended."""
    if not isinstance(node, (FromTensors, FromTensorSlices)):
        return False
    data = node.element if isinstance(node, FromTensors) else node.tensors
    return not all(
        isinstance(leaf, np.ndarray) and not (leaf.flags.writeable or leaf.dtype.hasobject)
        for _, leaf in leaves(data)
    )


class _Reading(NamedTuple):
    seconds: float
    elements: int
    waiting: float
    ops: float
    sending: float
    driver_cpu: float
    process_cpu: float


class CostMeter:
    """Measures `Costs` in the consumer's thread, from one request for a chunk to a later one."""

    def __init__(self, counters: Counters, consumer: ConsumerCounters) -> None:
        self._counters, self._consumer = counters, consumer
        self.driver_cpu = 0.0
        """The driver thread keeps this up."""
        self.restart()

    def restart(self) -> None:
        """Leaves out the next chunk, whose wait is that of opening a stream or starting workers."""
        self._start: _Reading | None = None
        self._chunks = -2

    def costs(self) -> Costs | None:
        """Those since they were last given, once there is enough to go by."""
        self._chunks += 1
        if (start := self._start) is None:
            self._start = self._read() if self._chunks == 0 else None
            return None
        if time.perf_counter() < start.seconds + _STRETCH_SECONDS:
            return None
        # Work is done ahead in whole chunks, so a few of those say little, unless they were slow.
        waited = self._consumer.wait_seconds - start.waiting
        if self._chunks < _STRETCH_CHUNKS and waited < _STRETCH_SECONDS:
            return None
        self._start, self._chunks = self._read(), 0
        seconds, elements, waiting, ops, sending, driver, process = (
            new - old for new, old in zip(self._start, start, strict=True)
        )
        if elements <= 0:
            return None
        stepping = max(1e-9, seconds - waiting)
        # A step that sleeps, as it does while it waits for a GPU, leaves the GIL to the driver.
        busy = min(1.0, (process - driver) / stepping)
        totals = waiting, stepping, ops, sending + driver, driver * busy
        return Costs(*(total / elements for total in totals))

    def _read(self) -> _Reading:
        return _Reading(
            time.perf_counter(),
            self._consumer.elements,
            self._consumer.wait_seconds,
            sum(op.timer.totals.seconds for op in self._counters.ops.values()),
            self._counters.transport_seconds,
            self.driver_cpu,
            time.process_time(),
        )
