"""Copying to the GPU straight from the rings."""

import ctypes
import logging
import os
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch

from mploader.torch import internals
from mploader_workers.transport.memory import Mapping

log = logging.getLogger("mploader")

_PIN_STEP = 1 << 20
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device, whichever is current.
_RELAXED = 2  # cudaStreamCaptureModeRelaxed


@cache
def _exchange_capture_mode() -> Any:
    """torch uses this call itself, but does not offer it."""
    if torch.version.hip:
        return ctypes.PyDLL(internals.library_path()).hipThreadExchangeStreamCaptureMode
    return ctypes.PyDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode


def set_capture_mode(mode: int = _RELAXED) -> int:
    """Sets this thread's mode, and returns the one that it had.

    While any thread captures a CUDA graph, another that allocates memory or asks after an event
    fails, and ruins the capture, unless its mode is relaxed.
    """
    exchanged = ctypes.c_int(mode)
    _exchange_capture_mode()(ctypes.byref(exchanged))
    return exchanged.value


class CudaRuntime:
    """All that touches CUDA.

    A new thread's current device is GPU 0, and leaving a stream's block goes back to that device's
    stream, which opens a context there. So each call makes our device the current one first.
    """

    def __init__(self, device: Any) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", index)
        # torch hands out the same 32 streams of each priority in turn. If the user captured a graph
        # on ours, our copies would be recorded in it, and not made.
        self.stream = torch.cuda.Stream(self.device, priority=-1)

    def claim_thread(self) -> None:
        set_capture_mode()

    def register(self, address: int, size: int) -> None:
        # CUDA keeps a failure for the thread's next kernel to trip on, so use a thread of its own.
        with ThreadPoolExecutor(1, initializer=self.claim_thread) as thread:
            thread.submit(self._register, address, size).result()

    def _register(self, address: int, size: int) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))

    def unregister(self, address: int) -> None:
        mode = set_capture_mode()  # Whichever thread drops the last view of a ring comes here.
        try:
            with torch.cuda.device(self.device):
                torch.cuda.cudart().cudaHostUnregister(address)
        finally:
            set_capture_mode(mode)

    def stage(self, tensor: Any) -> Any:
        with torch.cuda.device(self.device):
            return tensor.pin_memory()

    def copy(self, tensor: Any) -> Any:
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            return tensor.to(self.device, non_blocking=True)

    def event(self) -> Any:
        """One that passes when all copies so far have ended."""
        with torch.cuda.device(self.device):
            return self.stream.record_event()

    def hand_over(self, copies: list[Any], event: Any) -> None:
        current = torch.cuda.current_stream(self.device)
        current.wait_event(event)
        for part in (part for tensor in copies for part in internals.dense_parts(tensor)):
            part.record_stream(current)  # Or its memory could be reused while the step reads it.


class Transfers:
    """Holds the source of each copy, and so its lease, until the copy's event has passed."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self._can_register = True
        self._pinned = weakref.WeakKeyDictionary[Mapping, int]()
        self._sources: list[Any] = []
        self._in_flight: deque[tuple[Any, list[Any]]] = deque()
        self._lock = threading.Lock()

    def start(self, tensor: Any) -> Any:
        """The tensor on the device, once an event from `seal` has passed."""
        if tensor.is_cpu and tensor.layout is torch.strided and not self._is_pinned_ring(tensor):
            tensor = self._runtime.stage(tensor)
        self._sources.append(tensor)
        return self._runtime.copy(tensor)

    def _is_pinned_ring(self, tensor: Any) -> bool:
        storage = tensor.untyped_storage()
        if (mapping := Mapping.containing(storage.data_ptr())) is None:
            return False
        needed = int(storage.data_ptr() + storage.nbytes()) - mapping.address
        if needed > self._pinned.get(mapping, 0):
            self._pin(mapping, needed)
        return needed <= self._pinned.get(mapping, 0)

    def _pin(self, mapping: Mapping, needed: int) -> None:
        """A ring lends its lowest free extent, so only the start of a segment is ever used.

        One copy cannot span two registered ranges, so a longer one takes the place of the last.
        Nor can it run from such a range into other memory, and torch would not stage a tensor that
        starts in one. So the last is given up even if no longer one can be had.
        """
        before = self._pinned.pop(mapping, 0)
        if mapping.before_unmap is not None:
            self._runtime.event().synchronize()
            mapping.before_unmap()
            mapping.before_unmap = None
        if not self._can_register:
            return
        size = min(mapping.size, -(-max(needed, before + before // 4) // _PIN_STEP) * _PIN_STEP)
        try:
            self._runtime.register(mapping.address, size)
        except RuntimeError as error:
            self._can_register = False
            log.warning("Shared memory cannot be pinned (%s); batches take one more copy", error)
        else:
            self._pinned[mapping] = size
            mapping.before_unmap = partial(_unregister, self._runtime, mapping.address, os.getpid())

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
