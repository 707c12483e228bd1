"""The reading side of a ring: blocks on loan, which go back when their last view is collected."""

from __future__ import annotations

import os
import select
import weakref
from collections import deque
from contextlib import suppress

from mploader_workers import system
from mploader_workers.memory import Bytes, Mapping, Span, aligned
from mploader_workers.ring import Block


class Lease(Span):
    def __init__(self, mapping: Mapping, block: Block, ended: deque[Block]) -> None:
        super().__init__(mapping.address + block.offset, block.size)
        self.mapping = mapping
        self._block = block
        self._ended = ended

    def __del__(self) -> None:
        # This runs in any thread, between any two instructions, so it takes no lock.
        self._ended.append(self._block)


class Lessor:
    """Keeps track of the blocks of one ring that this process holds."""

    def __init__(self) -> None:
        self.leased_bytes = 0
        self._segments: list[Mapping] = []
        self._leased: set[Block] = set()
        self._ended: deque[Block] = deque()
        self._returnable: list[Block] = []
        self._inherited: deque[tuple[_Child, frozenset[Block]]] = deque()
        _lessors.add(self)

    def add_segment(self, fd: int, size: int) -> None:
        self._segments.append(Mapping(fd, size))

    def lease(self, block: Block) -> Bytes:
        self._leased.add(block)
        self.leased_bytes += block.size
        return Lease(self._segments[block.segment], block, self._ended).bytes()

    def collect(self) -> None:
        """Notes the leases that have ended."""
        for _ in range(len(self._inherited)):
            if self._inherited[0][0].is_alive():
                self._inherited.rotate(-1)
            else:
                self._inherited.popleft()
        for _ in range(len(self._ended)):
            block = self._ended.popleft()
            if any(block in blocks for _, blocks in list(self._inherited)):
                self._ended.append(block)
                continue
            self._leased.remove(block)
            self.leased_bytes -= block.size
            self._returnable.append(block)

    def bequeath(self, child: _Child) -> None:
        """A forked child has its own views of all that is leased, until it exits or execs."""
        if self._leased:
            self._inherited.append((child, frozenset(self._leased)))

    def returns(self) -> list[Block]:
        """The blocks to hand back to the writer."""
        self.collect()
        blocks, self._returnable = self._returnable, []
        return blocks

    def close(self) -> None:
        """Once the writer is gone: frees all pages but those under views that are still held."""
        self.collect()
        for index, mapping in enumerate(self._segments):
            start = 0
            held = sorted(block for block in self._leased if block.segment == index)
            for _, offset, size in [*held, Block(index, mapping.size, 0)]:
                system.discard_pages(mapping.address + start, offset - start)
                start = offset + aligned(size)
        self._segments = []
        self._inherited.clear()
        _lessors.discard(self)


class _Child:
    """A forked process, known by a pipe of which only it keeps the writing end."""

    def __init__(self) -> None:
        self._fd, self.their_fd = os.pipe()
        weakref.finalize(self, os.close, self._fd)

    def is_alive(self) -> bool:
        poller = select.poll()
        poller.register(self._fd, select.POLLIN)
        return not poller.poll(0)


_lessors: set[Lessor] = set()
"""Those that are not closed."""
_being_born: list[_Child] = []


def _before_fork() -> None:
    if lessors := list(_lessors):
        with suppress(OSError):
            _being_born.append(_Child())
            for lessor in lessors:
                lessor.bequeath(_being_born[-1])


def _in_parent() -> None:
    while _being_born:
        os.close(_being_born.pop().their_fd)


def _in_child() -> None:
    _being_born.clear()
    _lessors.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
