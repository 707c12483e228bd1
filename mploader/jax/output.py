"""Elements as JAX arrays, on a device or spread over a sharding."""

from typing import Any

import jax
import numpy as np

from mploader.delivery.output import Output, map_values
from mploader.elements import tensors
from mploader.errors import ElementError


class JaxOutput(Output):
    """JAX keeps a reference to host memory for as long as it reads it, which keeps the lease."""

    def __init__(self, device: Any) -> None:
        if isinstance(device, str):
            platform, _, number = device.partition(":")
            device = jax.local_devices(backend=platform)[int(number or 0)]
        if not (device is None or isinstance(device, (jax.Device, jax.sharding.Sharding))):
            raise TypeError(f"device must be a JAX device or sharding, not {device!r}")
        self._device = device

    def prepare(self, element: Any) -> Any:
        return map_values(self._put, element)

    def _put(self, leaf: Any) -> Any:
        if tensors.is_plain_tensor(leaf):
            leaf = tensors.as_array(leaf).view(jax.numpy.dtype(tensors.dtype_name(leaf)))
        if not tensors.is_numeric(leaf):
            return leaf
        array = tensors.in_native_order(leaf)
        narrow = jax.dtypes.canonicalize_dtype(array.dtype)
        if narrow != array.dtype and array.dtype.kind in "iu":
            array, wide = array.astype(narrow), array
            if not np.array_equal(array, wide):
                raise ElementError(
                    f"{wide.dtype} values do not fit JAX's {narrow}; set jax_enable_x64"
                )
        if not getattr(self._device, "is_fully_addressable", True):
            return jax.make_array_from_process_local_data(self._device, array)
        return jax.device_put(array, self._device)
