"""How many workers there should be, and how much memory they may fill."""

from __future__ import annotations

import math
import os

from mploader.coordinator.consumer import ConsumerRecord
from mploader.coordinator.ledger import Ledger
from mploader_workers import system

MOST_WORKERS = 1024
_LEAST_BUDGET = 1 << 30
_BUDGET_PER_WORKER = 128 << 20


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


def ranks_on_this_machine() -> int:
    """As torchrun, Open MPI and Slurm tell it."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"):
        if os.environ.get(name, "").isdigit():
            return max(1, int(os.environ[name]))
    return 1


class Sizing:
    def __init__(
        self, workers: int | None, memory: int | None, ledger: Ledger, consumer: ConsumerRecord
    ) -> None:
        self._memory = memory
        self._our_memory = system.memory_limit() // ranks_on_this_machine()
        self.set(workers)

    def set(self, workers: int | None) -> None:
        """None leaves the count to us."""
        cores = system.usable_cores() / ranks_on_this_machine()
        self.workers = math.ceil(cores) if workers is None else workers

    def review(self) -> tuple[int, int]:
        """The number of workers and the budget, as of now."""
        default = min(max(_LEAST_BUDGET, _BUDGET_PER_WORKER * self.workers), self._our_memory // 4)
        return self.workers, self._memory or default
