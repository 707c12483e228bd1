"""Torch tensors as leaves. torch is imported only to make a tensor, never to look for one."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NUMPY_HAS = frozenset(np.dtype(code).name for code in "?BbhiqefdFD")


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_plain_tensor(value: Any) -> bool:
    """Whether `value` is a tensor with nothing to it but its values in main memory."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and type(value) is torch.Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested or value.__dict__)
    )


def owns_memory(tensor: Any) -> bool:
    """Whether no other tensor or array uses the memory of a plain tensor."""
    storage = tensor.untyped_storage()
    # One use is the tensor's, and one is that of `storage`. NumPy's memory cannot be resized.
    uses = sys.modules["torch"]._C._storage_Use_Count(storage._cdata)
    return bool(uses <= 2 and storage.resizable())


def torch_has(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and dtype.name in _NUMPY_HAS


def is_numeric(value: Any) -> bool:
    """Whether it is a NumPy array or scalar that frameworks can hold. ml_dtypes has bfloat16."""
    if type(value) is not np.ndarray and not isinstance(value, np.generic):
        return False
    return value.dtype.kind in "biufc" or value.dtype.type.__module__ == "ml_dtypes"


def in_native_order(value: Any) -> NDArray[Any]:
    return np.asarray(value, value.dtype if value.dtype.isnative else value.dtype.newbyteorder("="))


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_array(tensor: Any) -> NDArray[Any]:
    """The tensor's memory. Dtypes that NumPy lacks appear as integers of the same width."""
    tensor = tensor.resolve_conj().resolve_neg()
    if dtype_name(tensor) not in _NUMPY_HAS:
        tensor = tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}"))
    array: NDArray[Any] = tensor.numpy()
    return array


def as_tensor(array: NDArray[Any], dtype: str) -> Any:
    """The inverse of `as_array`; shares the memory."""
    import torch

    tensor = torch.from_numpy(np.asarray(array))
    return tensor if dtype in _NUMPY_HAS else tensor.view(getattr(torch, dtype))


def reduce_tensor(value: Any) -> Any:
    """Pickles a tensor as an array, whose memory can go out of band. For `reducer_override`."""
    if not is_plain_tensor(value):
        return NotImplemented
    if not value.is_contiguous():
        axes = sorted(range(value.ndim), key=lambda axis: -value.stride(axis))
        if (stored := value.permute(axes)).is_contiguous():  # As channels_last is.
            return _permuted, (as_array(stored), dtype_name(value), np.argsort(axes).tolist())
    return as_tensor, (as_array(value), dtype_name(value))


def _permuted(array: NDArray[Any], dtype: str, axes: list[int]) -> Any:
    return as_tensor(array, dtype).permute(axes)
