"""How many workers there should be, and how much memory they may fill."""

import math
import os
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from mploader.graph.measuring.chunk_sizing import DEFAULT_BUDGET
from mploader.runtime.counters import Counters
from mploader.runtime.delivery.iterator import ConsumerCounters
from mploader.runtime.pool.break_even import BreakEven, CostMeter, Mode
from mploader.runtime.pool.supervisor import Supervisor
from mploader_workers import system

MOST_WORKERS = 1024
_BUDGET_PER_WORKER = 128 << 20

_FIRST_WORKERS = 4
_MOST_WAITING_WORKERS = 64
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.4, 5.0
_IDLE_SECONDS = 3.0
_RETRY_SECONDS = 30.0


def parse_workers(value: object, name: str) -> int | None:
    """A count, or None for "auto"."""
    text = str(value).strip().lower()
    if text == "auto":
        return None
    if not (text.isascii() and text.isdigit() and int(text) <= MOST_WORKERS):
        raise ValueError(
            f'{name} must be "auto" or a number from 0 to {MOST_WORKERS}, not {value!r}'
        )
    return int(text)


def chosen_workers(given: object) -> int | None:
    """As `parse_workers`, for the argument `workers`, where None leaves it to the environment."""
    if given is None:
        return parse_workers(os.environ.get("MPLOADER_WORKERS") or "auto", "MPLOADER_WORKERS")
    return parse_workers(given, "workers")


def ranks_on_this_machine() -> int:
    """As torchrun, Open MPI and Slurm tell it."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"):
        if os.environ.get(name, "").isdigit():
            return max(1, int(os.environ[name]))
    return 1


class Rates(NamedTuple):
    """What happened over a stretch of time, each as an amount per second."""

    waiting: float
    """The consumer's time in `next()`."""
    occupied: float
    """Workers that had work."""
    cores: float
    """The CPU time of the workers."""
    elements: float


class Autoscaler:
    """Decides the count for "auto". Plain logic, with no clock of its own."""

    def __init__(self, cores: float) -> None:
        self.workers = min(_FIRST_WORKERS, math.ceil(cores))
        self._cores = cores
        self._trial: tuple[int, float] | None = None
        self._ceiling = (MOST_WORKERS, 0.0)
        self._needed_at = 0.0

    def decide(self, rates: Rates, now: float, most: int) -> int:
        count, trial, self._trial = self.workers, self._trial, None
        starved = rates.waiting > 0.03 and rates.occupied > 0.75 * count
        if starved or rates.occupied > 0.7 * (count - 1) or not self._needed_at:
            self._needed_at = now
        if trial and starved and rates.elements < trial[1] * (1 + 0.25 * (count / trial[0] - 1)):
            # The last step up brought less than a quarter of what it should have.
            self.workers, self._ceiling = trial[0], (trial[0], now + _RETRY_SECONDS)
        elif starved:
            ceiling, until = self._ceiling
            # As many as would fill the cores, if the new ones use as much CPU as the others.
            affordable = max(
                math.ceil(self._cores), int(count * self._cores * 0.9 / max(rates.cores, 1e-3))
            )
            wanted = math.ceil(count / max(0.5, 1 - rates.waiting))
            self.workers = max(
                count, min(wanted, affordable, most, ceiling if now < until else most)
            )
            self._trial = (count, rates.elements) if self.workers > count else None
        elif now > self._needed_at + _IDLE_SECONDS:
            self.workers, self._needed_at = max(1, count // 2, math.ceil(rates.occupied / 0.7)), now
        return self.workers


class PoolSize:
    """`cores` are those of a cluster. Without them, workers share this machine with other ranks."""

    def __init__(
        self,
        memory: int | None,
        counters: Counters,
        consumer: ConsumerCounters,
        cores: float | None,
    ) -> None:
        self._count = 0
        self._memory, self._counters, self._consumer = memory, counters, consumer
        self.cores = cores or system.usable_cores(ranks_on_this_machine())
        self._our_memory = system.memory_limit() // ranks_on_this_machine()
        self._autoscaler: Autoscaler | None = None
        self._start: tuple[float, int, Rates] | None = None
        self._break_even = BreakEven()
        self.meter = CostMeter(counters, consumer)

    @property
    def mode(self) -> Mode:
        """What "auto" has chosen."""
        return self._break_even.mode

    @property
    def workers(self) -> int:
        return 0 if self.mode is Mode.INLINE else self._count

    @property
    def is_inline(self) -> bool:
        return not self.workers or self.mode is Mode.TRIAL

    @property
    def is_auto(self) -> bool:
        return self._autoscaler is not None

    @property
    def choice(self) -> int | None:
        """What `set` was last given."""
        return None if self.is_auto else self.workers

    def set(self, workers: int | None) -> None:
        """None leaves the count to us."""
        autoscaler = Autoscaler(self.cores)
        autoscaler.workers = self.workers or autoscaler.workers
        self._autoscaler, self._start = autoscaler if workers is None else None, None
        self._count = autoscaler.workers if workers is None else workers
        self._break_even = BreakEven()
        self.meter.restart()

    def review_mode(self) -> bool:
        """In the consumer's thread, before each chunk: whether "auto" has chosen another mode."""
        rule = self._break_even
        if not self.is_auto or (costs := self.meter.costs()) is None:
            return False
        before, records = rule.mode, list(self._counters.workers.values())
        if before is Mode.WORKERS and any(record.restarts for record in records):
            return False  # What has killed a worker would kill the trainer.
        return rule.decide(costs, time.monotonic()) is not before

    def review(self, supervisor: Supervisor) -> tuple[int, int]:
        """The number of workers and the budget, as of now."""
        if (autoscaler := self._autoscaler) is not None:
            self.meter.driver_cpu = time.thread_time()
            if self.is_inline or supervisor.settled_at != self.workers:
                self._start = None
            elif rates := self._rates():
                count = max(
                    supervisor.least(), autoscaler.decide(rates, time.monotonic(), self._most())
                )
                if autoscaler is self._autoscaler:
                    self._count = autoscaler.workers = count
        return self.workers, self.budget

    @property
    def budget(self) -> int:
        default = max(DEFAULT_BUDGET, _BUDGET_PER_WORKER * self.workers)
        return self._memory or min(default, self._our_memory // 4)

    def _rates(self) -> Rates | None:
        """The rates since they were last taken, once there is enough to go by."""
        now, counters, start = time.monotonic(), self._counters, self._start
        if start is not None:
            enough = counters.replies - start[1] >= 3 * self.workers or not counters.occupied
            if now - start[0] < (_SHORTEST_INTERVAL if enough else _LONGEST_INTERVAL):
                return None
        records = list(counters.workers.values())
        totals = Rates(
            self._consumer.waited_so_far(),
            counters.occupied_seconds,
            sum(record.cpu_seconds for record in records),
            sum(record.elements for record in records),
        )
        self._start = now, counters.replies, totals
        if start is None or (counters.occupied and counters.replies == start[1]):
            return None
        return Rates(
            *((new - old) / (now - start[0]) for new, old in zip(totals, start[2], strict=True))
        )

    def _most(self) -> int:
        """A further worker may take only what half of the free memory can pay for."""
        most = max(_MOST_WAITING_WORKERS, math.ceil(self.cores))
        if not self._counters.remote:
            with suppress(psutil.Error):
                memory = psutil.Process(self._counters.workers[0].pid).memory_info()
                each = max(1, memory.rss - getattr(memory, "shared", 0))
                free = psutil.virtual_memory().available // ranks_on_this_machine()
                most = min(most, self.workers + free // 2 // each, self._our_memory // 2 // each)
        return min(most, MOST_WORKERS)
