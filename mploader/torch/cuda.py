"""Copying to the GPU straight from the rings."""

import logging
import os
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from mploader_workers.transport.memory import Mapping

log = logging.getLogger("mploader")

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device, whichever is current.


class CudaRuntime:
    """All that touches CUDA."""

    def __init__(self, device: Any) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", index)
        self.stream = torch.cuda.Stream(self.device)

    def register(self, address: int, size: int) -> None:
        # CUDA keeps a failure for the thread's next kernel to trip on, so use a thread of its own.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._register, address, size).result()

    def _register(self, address: int, size: int) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))

    def unregister(self, address: int) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.cudart().cudaHostUnregister(address)

    def stage(self, tensor: Any) -> Any:
        with torch.cuda.device(self.device):
            return tensor.pin_memory()

    def copy(self, tensor: Any) -> Any:
        with torch.cuda.stream(self.stream):
            return tensor.to(self.device, non_blocking=True)

    def event(self) -> Any:
        """One that passes when all copies so far have ended."""
        return self.stream.record_event()

    def hand_over(self, copies: list[Any], event: Any) -> None:
        current = torch.cuda.current_stream(self.device)
        current.wait_event(event)
        for tensor in copies:
            tensor.record_stream(current)  # Or its memory could be reused while the step reads it.


class Transfers:
    """Holds the source of each copy, and so its lease, until the copy's event has passed."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self._can_register = True
        self._sources: list[Any] = []
        self._in_flight: deque[tuple[Any, list[Any]]] = deque()
        self._lock = threading.Lock()

    def start(self, tensor: Any) -> Any:
        """The tensor on the device, once an event from `seal` has passed."""
        if tensor.is_cpu and not self._is_pinned_ring(tensor):
            tensor = self._runtime.stage(tensor)
        self._sources.append(tensor)
        return self._runtime.copy(tensor)

    def _is_pinned_ring(self, tensor: Any) -> bool:
        mapping = Mapping.containing(tensor.data_ptr()) if tensor.layout is torch.strided else None
        if mapping is not None and mapping.before_unmap is None and self._can_register:
            try:
                self._runtime.register(mapping.address, mapping.size)
                mapping.before_unmap = partial(
                    _unregister, self._runtime, mapping.address, os.getpid()
                )
            except RuntimeError as error:
                self._can_register = False
                log.warning(
                    "Shared memory cannot be pinned (%s); batches take one more copy", error
                )
        return mapping is not None and mapping.before_unmap is not None

    def seal(self) -> Any:
        event = self._runtime.event()
        self._in_flight.append((event, self._sources))
        self._sources = []
        self.release()
        return event

    def release(self) -> None:
        with self._lock:
            while self._in_flight and self._in_flight[0][0].query():
                self._in_flight.popleft()

    def close(self) -> None:
        with self._lock:
            while self._in_flight:
                self._in_flight[0][0].synchronize()
                self._in_flight.popleft()


def _unregister(runtime: Any, address: int, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(Exception):  # At exit, CUDA may have gone before us.
            runtime.unregister(address)
