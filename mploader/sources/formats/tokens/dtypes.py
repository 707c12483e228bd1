"""Noticing that a file without a header holds tokens of another dtype than it is read as."""

from typing import Any

import numpy as np

from mploader.data.columns.types import Array
from mploader.io.damage import Damage

SAMPLE_BYTES = 1 << 13
_LEAST_TOKENS = 32
_LARGEST_VOCABULARY = 1 << 20
_LEAST_MARKER = -256
"""Labels have small negative numbers among their tokens, such as -100."""


def refuse_wrong_dtype(sample: bytes, dtype: np.dtype[Any], size: int) -> None:
    """`sample` is the start of `size` bytes of tokens."""
    values = np.frombuffer(sample, dtype, len(sample) // dtype.itemsize)
    if len(values) >= _LEAST_TOKENS and (
        sign := _sign(values.astype(dtype.newbyteorder("<")), size)
    ):
        raise Damage(
            f"as {dtype}, {sign}. Pass the dtype that it was written in; or, if {dtype} is right, "
            "check_dtype=False"
        )


def _sign(values: Array, size: int) -> str | None:
    width = values.itemsize
    if values.dtype.kind == "f":
        is_subnormal = (values != 0) & (np.abs(values) < np.finfo(values.dtype).tiny)
        return (
            "its numbers are next to 0, as integers would be" if is_subnormal.mean() > 0.5 else None
        )
    for wider in (8, 4, 2):
        if wider > width and size % wider == 0 and _are_parts(values, wider):
            return f"its tokens alternate with zeros or very small ones, as parts of uint{8 * wider} would"
    if width > 2:
        low, high = np.median(np.abs(values).view(f"<u{width // 2}").reshape(-1, 2), axis=0)
        if 8 * high > low:
            return "its tokens are huge, as if each were two of a narrower dtype, such as uint16"
    if width == 2 and values.min() < _LEAST_MARKER:
        return f"it has the token {values.min()}, as a file of uint16 would"
    return None


def _are_parts(values: Array, wider: int) -> bool:
    """Whether they make tokens of `wider` bytes, of which the upper ones are all but unused."""
    count = wider // values.itemsize
    parts = values[: len(values) // count * count].view(f"<u{values.itemsize}").reshape(-1, count)
    largest = _LARGEST_VOCABULARY if wider > 2 else 256
    return bool(
        parts.view(f"<u{wider}").max() < largest and np.median(parts[:, 0]) > parts[:, -1].max()
    )
