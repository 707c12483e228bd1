"""Python values between two processes: arrays through a ring each way, and a note by socket."""

import math
import os
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mploader_workers.serialization import pickling
from mploader_workers.transport.leases import Leases
from mploader_workers.transport.link import Link
from mploader_workers.transport.ring import Extent, Ring

# Smaller buffers are cheaper to copy through the socket than to lend.
_LEND_FROM_BYTES = 1 << 14
_NOTE_BYTES = 1 << 15

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]
Payload = Callable[[Allocate], Any]
"""Makes the value to send. Arrays that it gets from its argument travel without a copy."""


class Serialized(NamedTuple):
    """A value that has arrived, not yet unpickled."""

    body: Any
    buffers: list[Any]

    def open(self) -> Any:
        return pickle.loads(self.body, buffers=self.buffers)


class Channel:
    def __init__(self, link: Link, reducer: pickling.Reducer, known: frozenset[str]) -> None:
        self.link = link
        self.leases = Leases()
        self._ring = Ring()
        self._reducer = reducer
        self._known = known

    def send(self, header: Any, payload: Payload | None = None) -> None:
        """Sends plain data, and perhaps a value. If that cannot be pickled, nothing is sent."""
        self.post(header, self.serialize(payload))

    def post(self, header: Any, serialized: tuple[bytes | None, list[Extent]]) -> None:
        body, extents = serialized
        fds, sizes = zip(*self._ring.unshared, strict=True) if self._ring.unshared else ((), ())
        self._ring.unshared = []
        returns = self.leases.returns()
        self.link.send((header, body, extents, returns, sizes), fds)

    def serialize(self, payload: Payload | None) -> tuple[bytes | None, list[Extent]]:
        """Writes a value into the ring. A pickle too long for the socket is the last extent."""
        if payload is None:
            return b"", []
        return pickling.at_any_depth(lambda wrap: self._write(payload, wrap))

    def _write(self, payload: Payload, wrap: pickling.Wrap) -> tuple[bytes | None, list[Extent]]:
        ring = self._ring
        prepared: dict[int, tuple[Extent, NDArray[Any]]] = {}
        extents: list[Extent] = []

        def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
            size = math.prod(shape) * dtype.itemsize
            if size < _LEND_FROM_BYTES or dtype.hasobject:
                return np.empty(shape, dtype)
            extent, memory = ring.allocate(size)
            array: NDArray[Any] = np.ndarray(shape, dtype, memory)
            prepared[id(array)] = extent, array
            return array

        def lend(data: memoryview) -> None:
            if (known := prepared.pop(id(data.obj), None)) is not None:
                extents.append(known[0])
            else:
                extent, memory = ring.allocate(len(data))
                extents.append(extent)
                memory[:] = np.frombuffer(data, np.uint8)

        def on_buffer(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if len(data) >= _LEND_FROM_BYTES:
                lend(data)
            return len(data) < _LEND_FROM_BYTES

        try:
            body = pickling.dumps(wrap(payload(allocate)), on_buffer, self._reducer, self._known)
            if len(body) < _NOTE_BYTES:
                return body, extents
            lend(memoryview(body))
            return None, extents
        except BaseException:
            for extent in extents:
                ring.free(extent)
            raise
        finally:
            for extent, _ in prepared.values():
                ring.free(extent)

    def receive(self, copy: Callable[[], bool] = lambda: False) -> list[tuple[Any, Serialized]]:
        """What has arrived. Arrays are views of the other side's ring, unless `copy()` is true."""
        messages = []
        for (header, body, extents, returns, sizes), fds in self.link.receive():
            for fd, size in zip(fds, sizes, strict=True):
                try:
                    self.leases.add_segment(fd, size)
                finally:
                    os.close(fd)
            for extent in returns:
                self._ring.free(extent)
            copying = bool(extents) and copy()
            buffers = list(map(self.leases.lease, extents))
            body = buffers.pop() if body is None else body
            if copying:
                buffers = [buffer.copy() for buffer in buffers]
            messages.append((header, Serialized(body, buffers)))
        return messages

    def close(self) -> None:
        """For when the other side has ended. Views that are held stay valid."""
        self._ring.close()
        self.link.close()
        self.leases.close()
