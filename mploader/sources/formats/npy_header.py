"""The header of an .npy file, which is not taken on trust."""

import io
import math
from typing import Any, NamedTuple

import numpy as np

from mploader.io.byte_stream import ByteStream
from mploader.io.compression import compression_hint
from mploader.io.damage import Damage

_MOST_CHARACTERS = 10_000
"""As in `numpy.load`, since parsing a long one is not safe."""
_MOST_ROWS = 1 << 56


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    offset: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def read_npy_header(data: ByteStream, mappable: bool) -> NpyHeader:
    head = data.read(8)
    if len(head) < 8 or not head.startswith(np.lib.format.MAGIC_PREFIX) or head[6] not in (1, 2, 3):
        raise Damage(compression_hint(head) or "it is not an .npy file of version 1, 2 or 3")
    version = head[6]
    length = int.from_bytes(data.exactly(2 if version == 1 else 4, "its header"), "little")
    if length > _MOST_CHARACTERS * (4 if version == 3 else 1):
        raise Damage(
            f"its header claims {length:,} bytes, and may have {_MOST_CHARACTERS:,} characters"
        )
    text = data.exactly(length, "its header")
    if version == 3:
        # It differs from version 2 in being UTF-8, and NumPy has no public reader for it.
        text = text.decode().encode("ascii", "backslashreplace")
    framed = io.BytesIO(len(text).to_bytes(4, "little") + text)
    shape, fortran, dtype = np.lib.format.read_array_header_2_0(framed, max_header_size=len(text))
    if not shape or dtype.hasobject:
        raise Damage("it holds a scalar or pickled objects, and not rows")
    if min(shape) < 0 or max(shape) > _MOST_ROWS:
        raise Damage(f"its header is damaged: it gives the shape {shape}")
    if fortran and not mappable:
        raise Damage("it is in Fortran order, whose rows can be read only from a plain local file")
    return NpyHeader(shape, fortran, dtype, data.offset)
