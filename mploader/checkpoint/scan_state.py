"""The state that `scan` carries, as JSON data that gives back the same types."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from mploader.data.elements.structure import Layout, layout_of, rebuilds_exactly

MOST_BYTES = 1 << 14


class _Unsaveable(Exception):
    pass


class StateCodec:
    """It can save the named tuples and dataclasses that the initial state has, and no others."""

    def __init__(self, initial: Any) -> None:
        self._layouts = _layouts(initial)

    def encode(self, carry: Any) -> Any:
        """None if the carry is too large, or holds something that JSON cannot."""
        try:
            encoded = [self._encode(carry)]
        except (_Unsaveable, RecursionError):
            return None
        return encoded if len(json.dumps(encoded)) <= MOST_BYTES else None

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind in (int, float):
            return [kind.__name__, hex(value) if kind is int else value.hex()]
        if kind is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if kind is np.ndarray or isinstance(value, np.generic):
            if value.dtype.kind in "OVT" or value.nbytes > MOST_BYTES or not value.dtype.itemsize:
                raise _Unsaveable
            shape = list(value.shape) if kind is np.ndarray else None
            return ["numpy", value.dtype.str, shape, base64.b64encode(value.tobytes()).decode()]
        if kind in (list, tuple, dict) and len(value) <= MOST_BYTES:
            return [kind.__name__, *map(self._encode, value.items() if kind is dict else value)]
        layout = layout_of(value)
        if layout is None or layout not in self._layouts or not rebuilds_exactly(layout, value):
            raise _Unsaveable
        return [self._layouts.index(layout), *map(self._encode, layout.children(value))]

    def can_decode(self, saved: Any) -> bool:
        try:
            self.decode(saved)
        except (LookupError, TypeError, ValueError, AttributeError):
            return False
        return True

    def decode(self, saved: Any) -> Any:
        return self._decode(saved[0])

    def _decode(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        tag, *parts = value
        if tag in ("int", "float"):
            return int(parts[0], 16) if tag == "int" else float.fromhex(parts[0])
        if tag == "bytes":
            return base64.b64decode(parts[0])
        if tag == "numpy":
            array = np.frombuffer(base64.b64decode(parts[2]), parts[0]).copy()
            return array[0] if parts[1] is None else array.reshape(parts[1])
        containers: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict}
        build = containers[tag] if isinstance(tag, str) else self._layouts[tag].build
        return build(map(self._decode, parts))


def _layouts(value: Any) -> list[Layout]:
    layout = layout_of(value)
    # States refer to layouts by their index in this list, which counts no mapping but a dict.
    if layout is None or (isinstance(value, Mapping) and not isinstance(value, dict)):
        return []
    return [layout, *(inner for child in layout.children(value) for inner in _layouts(child))]
