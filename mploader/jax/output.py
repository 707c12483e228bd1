"""Elements as JAX arrays, on a device or spread over a sharding."""

from importlib import import_module
from typing import Any

import jax
import numpy as np

from mploader import versions
from mploader.data.elements import tensors
from mploader.errors import ElementError
from mploader.runtime.delivery.output import Output, map_values

# Before JAX 0.8, it was experimental.
_enable_x64 = (jax if hasattr(jax, "enable_x64") else import_module("jax.experimental")).enable_x64


def _settings() -> tuple[Any, bool]:
    """This thread's."""
    return jax.config.jax_default_device, jax.config.jax_enable_x64


class JaxOutput(Output):
    """JAX keeps a reference to host memory for as long as it reads it, which keeps the lease.

    Elements are prepared under the consumer's last settings, and again if those have changed since.
    """

    def __init__(self, device: Any) -> None:
        versions.require("jax", 'Loader(output="jax")')
        if isinstance(device, str):
            platform, _, number = device.partition(":")
            device = jax.local_devices(backend=platform)[int(number or 0)]
        if not (device is None or isinstance(device, (jax.Device, jax.sharding.Sharding))):
            raise TypeError(f"device must be a JAX device or sharding, not {device!r}")
        self._device, self._settings = device, _settings()

    def begin_epoch(self) -> None:
        self._settings = _settings()

    def prepare(self, element: Any) -> Any:
        device, has_x64 = settings = self._settings
        with jax.default_device(device), _enable_x64(has_x64):
            return map_values(self._put, element), element, settings

    def claim(self, element: Any) -> Any:
        converted, original, settings = element
        self._settings = _settings()
        return converted if settings == self._settings else map_values(self._put, original)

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
