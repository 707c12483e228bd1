"""How much memory a value holds."""

import sys
from typing import Any

import numpy as np

from mploader.data.elements import tensors


def size_of(value: Any, depth: int = 5) -> int:
    """Roughly the bytes that `value` holds. Long containers are sampled."""
    if isinstance(value, (str, bytes, int, float)):
        return sys.getsizeof(value)
    if isinstance(value, np.ndarray):
        sample = size_of(value.flat[0], depth - 1) if value.dtype.kind == "O" and value.size else 0
        return value.nbytes + value.size * sample + 100
    if depth <= 0:
        return 64
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, (list, tuple)):
        picks = value[:: max(1, len(value) // (4 if type(value) is list else 32))]
        total = 0
        for item in picks:  # A batch may have hundreds of arrays, each not worth a call.
            is_plain = type(item) is np.ndarray and not item.dtype.hasobject
            total += item.nbytes + 100 if is_plain else size_of(item, depth - 1)
        return 64 + (total * len(value) // len(picks) if picks else 0)
    if tensors.is_tensor(value):
        return int(value.numel() * value.element_size()) + 100
    if (pillow := sys.modules.get("PIL.Image")) is not None and isinstance(value, pillow.Image):
        return int(value.width * value.height * 4)
    return sys.getsizeof(value) + size_of(getattr(value, "__dict__", 0), depth - 1)
