"""The writing side of a ring: shared memory whose extents are lent and come back in any order."""

import os
from bisect import bisect_left

from mploader_workers.transport.memory import Bytes, Mapping, aligned

# Pages cost nothing until they are touched, so segments can be generous.
_FIRST_SEGMENT_BYTES = 64 << 20

Extent = tuple[int, int, int]
"""A segment's number, an offset in it, and a size."""


class Ring:
    """Always lends the lowest free extent. That reuses warm pages and steps over what is held."""

    def __init__(self) -> None:
        self.unshared: list[tuple[int, int]] = []
        """The descriptor and size of each segment that the reader has not been sent yet."""
        self._segments: list[Bytes] = []
        self._free: list[tuple[int, int, int]] = []

    def allocate(self, size: int) -> tuple[Extent, Bytes]:
        needed = aligned(size)
        for index, (_, start, stop) in enumerate(self._free):  # noqa: B007
            if stop - start >= needed:
                break
        else:
            index = self._grow(needed)
        segment, start, stop = self._free[index]
        if start + needed < stop:
            self._free[index] = segment, start + needed, stop
        else:
            del self._free[index]
        return (segment, start, size), self._segments[segment][start : start + size]

    def _grow(self, needed: int) -> int:
        size = max(_FIRST_SEGMENT_BYTES, 4 * needed, sum(map(len, self._segments)))
        mapping, fd = Mapping.create(size)
        self.unshared.append((fd, size))
        self._free.append((len(self._segments), 0, size))
        self._segments.append(mapping.bytes())
        return len(self._free) - 1

    def free(self, extent: Extent) -> None:
        segment, start, stop = extent[0], extent[1], extent[1] + aligned(extent[2])
        first = last = bisect_left(self._free, (segment, start, stop))
        if first > 0 and self._free[first - 1][::2] == (segment, start):
            first -= 1
            start = self._free[first][1]
        if last < len(self._free) and self._free[last][:2] == (segment, stop):
            stop = self._free[last][2]
            last += 1
        self._free[first:last] = [(segment, start, stop)]

    def close(self) -> None:
        for fd, _ in self.unshared:
            os.close(fd)
        self.unshared, self._segments, self._free = [], [], []
