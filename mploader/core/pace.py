"""How many elements to handle at once."""

from __future__ import annotations

STEP_SECONDS = 0.01
"""How long an op works on one chunk: enough to hide the fixed cost of a chunk, about 0.2 ms."""
TURN_SECONDS = 0.02
"""How long a worker works between two messages."""
CHUNK_BYTES = 4 << 20
CHUNK_ELEMENTS = 4096
_MOST_ELEMENTS = 1 << 14
_GROWTH = 4
_MEMORY = 0.7


class Pace:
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
        share = min(max_seconds / max(self._seconds, 1e-9), max_bytes / max(self._bytes, 1.0))
        proven = max(self.size, count * _GROWTH)
        self.size = max(1, min(int(share * self._count), proven, _MOST_ELEMENTS))
