"""The reading side of a ring: blocks on loan, which go back when their last view is collected."""

from __future__ import annotations

from collections import deque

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

    def add_segment(self, fd: int, size: int) -> None:
        self._segments.append(Mapping(fd, size))

    def lease(self, block: Block) -> Bytes:
        self._leased.add(block)
        self.leased_bytes += block.size
        return Lease(self._segments[block.segment], block, self._ended).bytes()

    def collect(self) -> None:
        """Notes the leases that have ended."""
        while self._ended:
            block = self._ended.popleft()
            self._leased.remove(block)
            self.leased_bytes -= block.size
            self._returnable.append(block)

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
