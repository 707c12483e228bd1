"""Running a sampler in the consumer's thread, a fixed distance ahead.

Samplers draw from generators that the training step uses too. When they draw must therefore depend
on the step alone, and not on the workers or the clock.
"""

import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from mploader.torch.pipeline import Draws

_INDICES_AHEAD = 1 << 18
_LEAST_AHEAD, _MOST_AHEAD = 128, 1024


class Sampling:
    def __init__(self, sampler: Iterable[Any]) -> None:
        self.draws = Draws()
        self.delivered = 0
        self.error: Exception | None = None
        """What the sampler raised, which is due after the batches before it."""
        self._latest: Any = None
        self._sampler = iter(sampler)

    @property
    def is_spent(self) -> bool:
        return self.draws.complete and 0 < self.delivered >= self.draws.count

    def fill(self) -> None:
        self._pull()
        first = self.draws.items.get(0)
        size = len(first) if isinstance(first, list) else 1
        for _ in range(min(_MOST_AHEAD, max(_LEAST_AHEAD, _INDICES_AHEAD // max(1, size)))):
            self._pull()

    def _pull(self) -> None:
        draws = self.draws
        if draws.complete:
            return
        try:
            draw = next(self._sampler)
        except Exception as error:
            self.error = None if isinstance(error, StopIteration) else error
            draws.complete = True
        else:
            # A batch sampler may clear and fill the same list again.
            draws.items[draws.count] = draw.copy() if type(draw) is list else draw
            draws.count += 1

    def advance(self) -> None:
        """Notes that a batch has been delivered."""
        self._latest = self.draws.items.pop(self.delivered, None)
        self.delivered += 1
        self._pull()

    def checksum(self) -> int:
        """A checksum of the last batch delivered and all that wait, for a replay to meet again."""
        checksum = 0
        for draw in [self._latest, *self.draws.items.values()]:
            with suppress(TypeError, ValueError, OverflowError):
                checksum = zlib.crc32(np.asarray(draw, np.int64).tobytes(), checksum)
        return checksum
