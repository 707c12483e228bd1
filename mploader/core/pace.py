"""How many elements to handle at once."""

from __future__ import annotations

CHUNK_SECONDS = 0.008
CHUNK_BYTES = 4 << 20
CHUNK_ELEMENTS = 4096
_GROWTH = 4
_MEMORY = 0.7


class Pace:
    """Sizes chunks by what elements have cost so far: one at first, many when they are cheap."""

    __slots__ = ("_bytes", "_count", "_seconds", "size")

    def __init__(self) -> None:
        self.size = 1
        self._count = self._seconds = self._bytes = 0.0

    def record(self, count: int, seconds: float, nbytes: int, max_bytes: int) -> None:
        self._count = self._count * _MEMORY + count
        self._seconds = self._seconds * _MEMORY + seconds
        self._bytes = self._bytes * _MEMORY + nbytes
        share = min(CHUNK_SECONDS / max(self._seconds, 1e-9), max_bytes / max(self._bytes, 1.0))
        proven = max(self.size, count * _GROWTH)
        self.size = max(1, min(int(share * self._count), proven, CHUNK_ELEMENTS))
