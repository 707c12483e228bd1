"""The reading side of a ring: extents on loan, which go back when their last view is collected."""

from __future__ import annotations

import os
import select
import weakref
from collections import deque
from contextlib import suppress

from mploader_workers import system
from mploader_workers.transport.memory import Bytes, Mapping, Region, aligned
from mploader_workers.transport.ring import Extent


class Lease(Region):
    def __init__(self, mapping: Mapping, extent: Extent, ended: deque[Extent]) -> None:
        self.address, self.size = mapping.address + extent[1], extent[2]
        self.mapping = mapping
        self._extent = extent
        self._ended = ended

    def __del__(self) -> None:
        # This runs in any thread, between any two instructions, so it takes no lock.
        self._ended.append(self._extent)


class Leases:
    """Keeps track of the extents of one ring that this process holds."""

    def __init__(self) -> None:
        self.leased_bytes = 0
        self._segments: list[Mapping] = []
        self._leased: set[Extent] = set()
        self._ended: deque[Extent] = deque()
        self._returnable: list[Extent] = []
        self._inherited: deque[tuple[_Child, frozenset[Extent]]] = deque()
        _open_leases.add(self)

    def add_segment(self, fd: int, size: int) -> None:
        self._segments.append(Mapping(fd, size))

    def lease(self, extent: Extent) -> Bytes:
        self._leased.add(extent)
        self.leased_bytes += extent[2]
        return Lease(self._segments[extent[0]], extent, self._ended).bytes()

    def collect(self) -> None:
        """Notes the leases that have ended."""
        for _ in range(len(self._inherited)):
            if self._inherited[0][0].is_alive():
                self._inherited.rotate(-1)
            else:
                self._inherited.popleft()
        for _ in range(len(self._ended)):
            extent = self._ended.popleft()
            if self._inherited and any(extent in extents for _, extents in list(self._inherited)):
                self._ended.append(extent)
                continue
            self._leased.remove(extent)
            self.leased_bytes -= extent[2]
            self._returnable.append(extent)

    def hold_for(self, child: _Child) -> None:
        """A forked child has its own views of all that is leased, until it exits or execs."""
        if self._leased:
            self._inherited.append((child, frozenset(self._leased)))

    def returns(self) -> list[Extent]:
        """The extents to hand back to the writer."""
        self.collect()
        extents, self._returnable = self._returnable, []
        return extents

    def close(self) -> None:
        """Once the writer is gone: frees all pages but those under views that are still held."""
        self.collect()
        for index, mapping in enumerate(self._segments):
            start = 0
            held = sorted(extent for extent in self._leased if extent[0] == index)
            for _, offset, size in [*held, (index, mapping.size, 0)]:
                system.discard_pages(mapping.address + start, offset - start)
                start = offset + aligned(size)
        self._segments = []
        self._inherited.clear()
        _open_leases.discard(self)


class _Child:
    """A forked process, known by a pipe of which only it keeps the writing end."""

    def __init__(self) -> None:
        self._fd, self.their_fd = os.pipe()
        weakref.finalize(self, os.close, self._fd)

    def is_alive(self) -> bool:
        poller = select.poll()
        poller.register(self._fd, select.POLLIN)
        return not poller.poll(0)


_open_leases: set[Leases] = set()
"""Those that are not closed."""
_forking: list[_Child] = []


def _before_fork() -> None:
    if every := list(_open_leases):
        with suppress(OSError):
            _forking.append(_Child())
            for leases in every:
                leases.hold_for(_forking[-1])


def _in_parent() -> None:
    while _forking:
        os.close(_forking.pop().their_fd)


def _in_child() -> None:
    _forking.clear()
    _open_leases.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
