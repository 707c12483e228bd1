"""How many elements to handle at once."""

import math
import time
from dataclasses import dataclass
from time import perf_counter

STEP_SECONDS = 0.01
"""How long an op works on one chunk: enough to hide the fixed cost of a chunk, about 0.2 ms."""
TURN_SECONDS = 0.02
"""How long a worker works between two messages."""
_BATCHED_SECONDS = 0.03
"""A batched function's runs become the chunks of the ops after it, which have fixed costs too."""
CHUNK_BYTES = 4 << 20
CHUNK_ELEMENTS = 4096
DEFAULT_BUDGET = 1 << 30
_MOST_ELEMENTS = 1 << 17
_GROWTH = 4
_MEMORY = 0.7
_WORK_FOR_EACH_FIXED = 3
"""A step runs over its time if need be, so that its elements take three times its fixed cost."""
_FIRST_TRIAL = 2
_SLOW_SECONDS = 0.1
# Time and size are checked only between steps, so this bounds what a sudden change in either costs.
_STEP_ELEMENTS = 1024
_FIRST_STEP_ELEMENTS = 16
_SECONDS_AN_INPUT, _LONGEST_SPREAD_SECONDS = 0.001, 1.0
ELEMENTS_AN_INPUT = 32
"""What a step takes from each of many inputs, if it can, to hide the fixed cost of each."""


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
    """Sizes chunks by what elements have cost so far: one at first, many when they are cheap.

    A step takes `fixed` seconds however short it is, and only the rest is put down to its elements.
    The two can be told apart only by steps of different sizes, so now and then it tries a larger one.
    """

    __slots__ = (
        "_bytes",
        "_count",
        "_quickest",
        "_seconds",
        "_steps",
        "_stuck",
        "_trial_at",
        "fixed",
        "size",
    )

    def __init__(self) -> None:
        self.size, self.fixed = 1, 0.0
        self._steps = self._count = self._seconds = self._bytes = 0.0
        self._quickest = math.inf, 0
        """The seconds and the size of the step that has taken least."""
        self._stuck, self._trial_at = 0, _FIRST_TRIAL

    def record(
        self,
        count: int,
        seconds: float,
        nbytes: int,
        max_bytes: int,
        max_seconds: float = STEP_SECONDS,
    ) -> None:
        self._measure_fixed(count, seconds)
        self._steps = self._steps * _MEMORY + 1
        self._count = self._count * _MEMORY + count
        self._seconds = self._seconds * _MEMORY + seconds
        self._bytes = self._bytes * _MEMORY + nbytes
        allowed = max(max_seconds - self.fixed, _WORK_FOR_EACH_FIXED * self.fixed)
        in_time = self._count * allowed / max(self._seconds - self.fixed * self._steps, 1e-9)
        least, its_count = self._quickest
        if in_time < 2 * its_count:
            self._stuck += 1
            if self._stuck >= self._trial_at:
                in_time = its_count * (_GROWTH if least < _SLOW_SECONDS else 2)
        in_bytes = self._count * max_bytes / max(self._bytes, 1.0)
        proven = max(self.size, count * _GROWTH)
        self.size = max(1, int(min(in_time, in_bytes, proven, _MOST_ELEMENTS)))

    def _measure_fixed(self, count: int, seconds: float) -> None:
        """By the line through this step and the quickest, which noise cannot have made too short."""
        least, its_count = self._quickest
        if count >= 2 * its_count > 0:
            each = max(0.0, seconds - least) / (count - its_count)
            # One step that was held up must not undo what the others have shown.
            self.fixed = max(self.fixed * _MEMORY, least - each * its_count)
            if self._stuck >= self._trial_at:
                self._trial_at *= _GROWTH
        if seconds < least:
            self._quickest, self.fixed = (seconds, count), min(self.fixed, seconds)


def ramped_size(done: int, least: int) -> int:
    """How much to do next where the reader may stop at any time: at most a fifth goes to waste."""
    return least + done // 4


def seconds_for_inputs(count: int) -> float:
    """How long a step that takes from so many inputs may work, to hide the fixed cost of each."""
    return min(_LONGEST_SPREAD_SECONDS, _SECONDS_AN_INPUT * count)


class Steps:
    """Measures each step of one op, in order to size the next."""

    __slots__ = (
        "_batched",
        "_began",
        "_chunk_bytes",
        "_done",
        "_least",
        "_limits",
        "_most",
        "_seconds",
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
        spread: int,
    ) -> None:
        self._sizer, self._limits, self._chunk_bytes = sizer, limits, chunk_bytes
        self._done = 0 if ramps_up else _MOST_ELEMENTS
        self._least, self._batched = least, batched
        self._most = max(_STEP_ELEMENTS, ELEMENTS_AN_INPUT * spread)
        self._seconds = max(
            _BATCHED_SECONDS if batched else STEP_SECONDS, seconds_for_inputs(spread)
        )

    def _now(self) -> float:
        """Waiting counts for less than computing, so a step may wait for a whole turn."""
        return time.thread_time() + perf_counter() * STEP_SECONDS / self._limits.turn_seconds / 2

    def size(self) -> int:
        # A step costs a batched op as much as thousands of rows do, so it spares time and not rows.
        is_dear = self._batched or self._sizer.fixed > STEP_SECONDS / 4
        first = max(_FIRST_STEP_ELEMENTS, self._sizer.size // 2 if is_dear else 0)
        most = _MOST_ELEMENTS if is_dear else self._most
        size = min(self._sizer.size, most, first + self._done)
        return self._limits.elements(max(size, self._least))

    def begin(self) -> None:
        self._began = self._now()

    def end(self, count: int, nbytes: int) -> None:
        self._done += count
        self._sizer.record(
            count, self._now() - self._began, nbytes, self._chunk_bytes, self._seconds
        )
