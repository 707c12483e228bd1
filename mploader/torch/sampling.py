"""Running a sampler in the consumer's thread, a fixed distance ahead.

Samplers draw from generators that the training step uses too. When they draw must therefore depend
on the step alone, and not on the workers or the clock.
"""

import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils import data

from mploader.torch.generators import samplers
from mploader.torch.pipeline import Draws

_INDICES_AHEAD = 1 << 18
_LEAST_AHEAD, _MOST_AHEAD = 128, 1024
_CHECKSUMMED_INDICES = 16

# Their whole order is settled once they have begun, so nobody can tell how far ahead they are read.
_SETTLED = (
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    range,
)


def distance_ahead(loader: Any) -> int | None:
    """In batches, as torch would draw; or None for as far as suits the workers."""
    if isinstance(loader.dataset, data.IterableDataset):
        return None
    if all(type(sampler) in _SETTLED for sampler in samplers(loader)):
        return None
    return int(loader.num_workers * (loader.prefetch_factor or 2))


class Sampling:
    def __init__(self, sampler: Iterable[Any], ahead: int | None) -> None:
        self.draws = Draws()
        self.delivered = 0
        self.pulls = 0
        """The calls of `next` on the sampler, with the one that found its end."""
        self.checksum = 0
        """A checksum of all draws so far, for a replay to meet again."""
        self.error: Exception | None = None
        """What the sampler raised, which is due after the batches before it."""
        self._ahead = ahead
        self._sampler = iter(sampler)

    @property
    def is_spent(self) -> bool:
        return self.draws.complete and 0 < self.delivered >= self.draws.count

    def has_drawn(self, count: int) -> bool:
        """For so many more batches, or for all that are left."""
        return self.draws.complete or self.draws.count >= self.delivered + count

    def fill(self) -> None:
        if self._ahead is None:
            if not self.pulls:
                self.pull()
            first = next(iter(self.draws.items.values()), None)
            size = len(first) if isinstance(first, list) else 1
            self._ahead = 1 + min(_MOST_AHEAD, max(_LEAST_AHEAD, _INDICES_AHEAD // max(1, size)))
        while self.draws.count < self.delivered + self._ahead and not self.draws.complete:
            self.pull()

    def pull(self) -> None:
        draws = self.draws
        if draws.complete:
            return
        self.pulls += 1
        try:
            draw = next(self._sampler)
        except Exception as error:
            self.error = None if isinstance(error, StopIteration) else error
            draws.complete = True
            return
        is_list = type(draw) is list
        self.checksum = checksum_of(draw[:_CHECKSUMMED_INDICES] if is_list else draw, self.checksum)
        # A batch sampler may clear and fill the same list again.
        draws.items[draws.count] = draw.copy() if is_list else draw
        draws.count += 1

    def advance(self) -> None:
        """Notes that a batch has been delivered."""
        self.draws.items.pop(self.delivered, None)
        self.delivered += 1
        self.fill()

    def replay(self, pulls: int, delivered: int) -> None:
        while self.pulls < pulls and not self.draws.complete:
            self.pull()
            if self.draws.count <= delivered:
                self.draws.items.clear()
        for number in [number for number in self.draws.items if number < delivered]:
            del self.draws.items[number]
        self.delivered = min(delivered, self.draws.count)


def checksum_of(draw: Any, before: int) -> int:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return zlib.crc32(np.asarray(draw, np.int64).tobytes(), before)
    return before
