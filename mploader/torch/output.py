"""Elements as torch tensors, on any device."""

from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from mploader import versions
from mploader.data.elements import tensors
from mploader.runtime.delivery.output import Output, map_values
from mploader.torch import internals
from mploader.torch.cuda import CudaRuntime, Transfers, set_capture_mode

_USUAL_DTYPES = frozenset(map(np.dtype, "?Bbhiqefd"))


def torch_output(device: Any) -> Output:
    versions.require("torch", 'Loader(output="torch")')
    device = torch.device("cpu" if device is None else device)
    if device.type != "cuda":
        return TorchOutput(device)
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch sees no CUDA device")
    return CudaOutput(CudaRuntime(device))


def as_tensor(leaf: Any) -> Any:
    """Shares a numeric array's memory. Anything else stays as it is.

    Each array gets a storage of its own. Slices of one tensor for a whole chunk would cost as much,
    and `torch.save` of one batch would write them all.
    """
    if type(leaf) is np.ndarray and leaf.dtype in _USUAL_DTYPES:
        return torch.from_numpy(leaf)
    if not tensors.is_numeric(leaf):
        return leaf
    array = tensors.in_native_order(leaf)
    if array.dtype.kind in "biufc" and array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array)
    return tensors.as_tensor(array.view(f"i{array.dtype.itemsize}"), array.dtype.name)


def _on_the_cpu(container: Any) -> tuple[int, ...]:
    """torch's recurrent layers need a packed sequence's `batch_sizes` there."""
    is_packed = isinstance(container, PackedSequence)
    return (PackedSequence._fields.index("batch_sizes"),) if is_packed else ()


class _Copying(Output):
    """Copies with one thread, as torch's own pinning thread does, to leave the cores to the workers."""

    def begin_epoch(self) -> None:
        torch.get_num_threads()  # Or this thread would take its count from the other, at first use.

    def claim_thread(self) -> None:
        torch.set_num_threads(1)


class TorchOutput(Output):
    def __init__(self, device: Any) -> None:
        self._device, self._is_cpu = device, device.type == "cpu"

    def prepare(self, element: Any) -> Any:
        return map_values(self._convert, element, _on_the_cpu)

    def _convert(self, leaf: Any) -> Any:
        is_in_place = self._is_cpu and type(leaf) is np.ndarray
        leaf = as_tensor(leaf)
        if is_in_place:  # Even with nothing to do, `to` would hand the GIL over and wait for it.
            return leaf
        return leaf.to(self._device) if isinstance(leaf, torch.Tensor) else leaf


class CudaOutput(_Copying):
    """Starts each element's copies when it is prepared, and makes the step's stream wait for them."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self._transfers = Transfers(runtime)

    def claim_thread(self) -> None:
        super().claim_thread()
        self._runtime.claim_thread()

    def prepare(self, element: Any) -> Any:
        copies = []

        def send(leaf: Any) -> Any:
            leaf = as_tensor(leaf)
            if isinstance(leaf, torch.Tensor):
                copies.append(leaf := self._transfers.start(leaf))
            return leaf

        try:
            moved = map_values(send, element, _on_the_cpu)
        finally:
            event = self._transfers.seal()
        return moved, copies, event

    def claim(self, element: Any) -> Any:
        moved, copies, event = element
        self._runtime.hand_over(copies, event)
        self._transfers.release()
        return moved

    def close(self) -> None:
        self._transfers.close()


class PinnedOutput(_Copying):
    """Copies into torch's own pinned memory, as `pin_memory=True` does.

    The rings would do as pinned memory, but we could not know when the user's own asynchronous
    copy from them has ended. torch's allocator does know.
    """

    def __init__(self) -> None:
        self._device = torch.accelerator.current_device_index()

    def claim_thread(self) -> None:
        super().claim_thread()
        if torch.cuda.is_available():
            set_capture_mode()

    def prepare(self, element: Any) -> Any:
        torch.accelerator.set_device_index(self._device)
        return internals.pinned(element)
