"""How many elements to handle at once."""

import time
from dataclasses import dataclass
from time import perf_counter

STEP_SECONDS = 0.01
"""How long an op works on one chunk: enough to hide the fixed cost of a chunk, about 0.2 ms."""
TURN_SECONDS = 0.02
"""How long a worker works between two messages."""
CHUNK_BYTES = 4 << 20
CHUNK_ELEMENTS = 4096
DEFAULT_BUDGET = 1 << 30
_MOST_ELEMENTS = 1 << 14
_GROWTH = 4
_MEMORY = 0.7
# Time and size are checked only between steps, so this bounds what a sudden change in either costs.
_STEP_ELEMENTS = 512
_FIRST_STEP_ELEMENTS = 16


@dataclass
class Limits:
    chunk_bytes: int = CHUNK_BYTES
    turn_seconds: float = TURN_SECONDS
    one_at_a_time: bool = False
    """As when looking for the element that kills the process."""
    budget: int = DEFAULT_BUDGET
    """The loader's `memory`. Lanes divide it."""

    def elements(self, most: int) -> int:
        return 1 if self.one_at_a_time else most


class ChunkSizer:
    """Sizes chunks by what elements have cost so far: one at first, many when they are cheap."""

    __slots__ = ("_bytes", "_count", "_seconds", "size")

    def __init__(self) -> None:
        self.size = 1
        self._count = self._seconds = self._bytes = 0.0

    def record(
        self,
        count: int,
        seconds: float,
        nbytes: int,
        max_bytes: int,
        max_seconds: float = STEP_SECONDS,
    ) -> None:
        self._count = self._count * _MEMORY + count
        self._seconds = self._seconds * _MEMORY + seconds
        self._bytes = self._bytes * _MEMORY + nbytes
        fraction = min(max_seconds / max(self._seconds, 1e-9), max_bytes / max(self._bytes, 1.0))
        proven = max(self.size, count * _GROWTH)
        self.size = max(1, min(int(fraction * self._count), proven, _MOST_ELEMENTS))


def ramped_size(done: int, least: int) -> int:
    """How much to do next where the reader may stop at any time: at most a fifth goes to waste."""
    return least + done // 4


class Steps:
    """Measures each step of one op, in order to size the next."""

    __slots__ = (
        "_batched",
        "_began",
        "_chunk_bytes",
        "_done",
        "_least",
        "_limits",
        "_sizer",
    )

    def __init__(
        self,
        sizer: ChunkSizer,
        limits: Limits,
        chunk_bytes: int,
        ramps_up: bool,
        batched: bool,
        least: int,
    ) -> None:
        self._sizer, self._limits, self._chunk_bytes = sizer, limits, chunk_bytes
        self._done = 0 if ramps_up else 4 * _MOST_ELEMENTS
        self._least, self._batched = least, batched

    def _now(self) -> float:
        """Waiting counts for less than computing, so a step may wait for a whole turn."""
        return time.thread_time() + perf_counter() * STEP_SECONDS / self._limits.turn_seconds / 2

    def size(self) -> int:
        # A step costs a batched op as much as thousands of rows do, so it spares time and not rows.
        first = max(_FIRST_STEP_ELEMENTS, self._sizer.size // 2 if self._batched else 0)
        most = _MOST_ELEMENTS if self._batched else _STEP_ELEMENTS
        size = min(self._sizer.size, most, ramped_size(self._done, first))
        return self._limits.elements(max(size, self._least))

    def begin(self) -> None:
        self._began = self._now()

    def end(self, count: int, nbytes: int) -> None:
        self._done += count
        self._sizer.record(count, self._now() - self._began, nbytes, self._chunk_bytes)
