"""Noticing that a file without a header holds tokens of another dtype than it is read as."""

from typing import Any

import numpy as np

from mploader.data.columns.types import Array
from mploader.io.damage import Refusal

SAMPLE_BYTES = 1 << 13
PADDED_SAMPLE_BYTES = 1 << 20
_LEAST_TOKENS = 32
_LARGEST_VOCABULARY = 1 << 20
_LEAST_MARKER = -256
"""Labels have small negative numbers among their tokens, such as -100."""


def is_padding(sample: bytes) -> bool:
    """Whether it has too little besides one repeated token to tell its dtype."""
    words = np.frombuffer(sample, np.uint64, len(sample) // 8)
    return bool(np.count_nonzero(words[1:] != words[:-1]) < _LEAST_TOKENS)


def refuse_wrong_dtype(sample: bytes, dtype: np.dtype[Any], size: int) -> None:
    """`sample` is the start of `size` bytes of tokens."""
    values = np.frombuffer(sample, dtype, len(sample) // dtype.itemsize)
    if len(values) >= _LEAST_TOKENS and (
        sign := _sign(values.astype(dtype.newbyteorder("<")), size)
    ):
        raise Refusal(
            f"as {dtype}, {sign}. Pass the dtype that it was written in; or, if {dtype} is right, "
            "check_dtype=False"
        )


def _sign(values: Array, size: int) -> str | None:
    """Padding may be most of a file, so zeros do not count, and other tokens count once."""
    width, used = values.itemsize, np.unique(values[values != 0])
    if not len(used):
        return None
    if values.dtype.kind == "f":
        is_subnormal = np.abs(values[values != 0]) < np.finfo(values.dtype).tiny
        return (
            "its numbers are next to 0, as integers would be" if is_subnormal.mean() > 0.5 else None
        )
    for wider in (8, 4, 2):
        if wider > width and size % wider == 0 and _are_parts(values, wider):
            return f"its tokens alternate with zeros or very small ones, as parts of uint{8 * wider} would"
    if width > 2:
        low, high = np.median(np.abs(used).view(f"<u{width // 2}").reshape(-1, 2), axis=0)
        if 8 * high > low:
            return "its tokens are huge, as if each were two of a narrower dtype, such as uint16"
    if width == 2 and values.min() < _LEAST_MARKER:
        return f"it has the token {values.min()}, as a file of uint16 would"
    return None


def _are_parts(values: Array, wider: int) -> bool:
    """Whether they make tokens of `wider` bytes, of which the upper ones are all but unused."""
    count = wider // values.itemsize
    tokens = values[: len(values) // count * count].view(f"<i{wider}")
    tokens = tokens[(tokens > 0) | (tokens < _LEAST_MARKER)].view(f"<u{wider}")
    if len(tokens) * count < _LEAST_TOKENS:
        return False
    parts = np.unique(tokens).view(f"<u{values.itemsize}").reshape(-1, count)
    largest = _LARGEST_VOCABULARY if wider > 2 else 256
    return bool(tokens.max() < largest and np.median(parts[:, 0]) > parts[:, -1].max())
