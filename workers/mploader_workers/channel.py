"""Python values between two processes: arrays through a ring each way, and a note by socket."""

from __future__ import annotations

import math
import os
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mploader_workers import pickling
from mploader_workers.leases import Lessor
from mploader_workers.link import Link
from mploader_workers.ring import Block, Ring

# Smaller buffers are cheaper to copy through the socket than to lend.
_LEND_FROM_BYTES = 1 << 14
_NOTE_BYTES = 1 << 15

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]
Payload = Callable[[Allocate], Any]
"""Makes the value to send. Arrays that it gets from its argument travel without a copy."""


class Parcel(NamedTuple):
    """A value that has arrived, not yet unpickled."""

    body: Any
    buffers: list[Any]

    def open(self) -> Any:
        return pickle.loads(self.body, buffers=self.buffers)


class Channel:
    def __init__(self, link: Link, reducer: pickling.Reducer, known: frozenset[str]) -> None:
        self.link = link
        self.lessor = Lessor()
        self._ring = Ring()
        self._reducer = reducer
        self._known = known

    def send(self, header: Any, payload: Payload | None = None) -> None:
        """Sends plain data, and perhaps a value. If that cannot be pickled, nothing is sent."""
        self.post(header, self.pack(payload))

    def post(self, header: Any, packed: tuple[bytes | None, list[Block]]) -> None:
        body, blocks = packed
        fds, sizes = zip(*self._ring.unshared, strict=True) if self._ring.unshared else ((), ())
        self._ring.unshared = []
        returns = list(map(tuple, self.lessor.returns()))
        self.link.send((header, body, list(map(tuple, blocks)), returns, sizes), fds)

    def pack(self, payload: Payload | None) -> tuple[bytes | None, list[Block]]:
        """Writes a value into the ring. A pickle too long for the socket is the last block."""
        if payload is None:
            return b"", []
        ring = self._ring
        prepared: dict[int, Block] = {}
        blocks: list[Block] = []

        def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
            size = math.prod(shape) * dtype.itemsize
            if size < _LEND_FROM_BYTES or dtype.hasobject:
                return np.empty(shape, dtype)
            block, memory = ring.allocate(size)
            prepared[_address(memory)] = block
            return memory.view(dtype).reshape(shape)

        def lend(data: Any) -> None:
            source = np.frombuffer(data, np.uint8)
            block = prepared.get(_address(source))
            if block is not None and block.size == len(source):
                del prepared[_address(source)]
            else:
                block, memory = ring.allocate(len(source))
                memory[:] = source
            blocks.append(block)

        def on_buffer(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if len(data) >= _LEND_FROM_BYTES:
                lend(data)
            return len(data) < _LEND_FROM_BYTES

        try:
            body = pickling.dumps(payload(allocate), on_buffer, self._reducer, self._known)
            if len(body) < _NOTE_BYTES:
                return body, blocks
            lend(body)
            return None, blocks
        except BaseException:
            for block in blocks:
                ring.free(block)
            raise
        finally:
            for block in prepared.values():
                ring.free(block)

    def receive(self, copy: Callable[[], bool] = bool) -> list[tuple[Any, Parcel]]:
        """What has arrived. Arrays are views of the other side's ring, unless `copy()` is true."""
        messages = []
        for (header, body, blocks, returns, sizes), fds in self.link.receive():
            for fd, size in zip(fds, sizes, strict=True):
                try:
                    self.lessor.add_segment(fd, size)
                finally:
                    os.close(fd)
            for block in returns:
                self._ring.free(block)
            copying = bool(blocks) and copy()
            buffers = [self.lessor.lease(Block(*block)) for block in blocks]
            body = buffers.pop() if body is None else body
            if copying:
                buffers = [buffer.copy() for buffer in buffers]
            messages.append((header, Parcel(body, buffers)))
        return messages

    def close(self) -> None:
        """For when the other side has ended. Views that are held stay valid."""
        self._ring.close()
        self.link.close()
        self.lessor.close()


def _address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])
