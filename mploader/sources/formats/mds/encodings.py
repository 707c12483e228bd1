"""The values of MDS columns, by the names of their encodings. All numbers are little-endian."""

import json
import re
import struct
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from mploader.data.columns.types import Array
from mploader.data.elements.depth import with_whole_stack
from mploader.io.damage import Damage, require

Decode = Callable[[bytes], Any]

PICKLE = "pkl"

# The code of a dtype is its bits, and 1 more if it is signed or 2 more if it is a float.
_DTYPE_OF_CODE: dict[int, np.dtype[Any]] = {
    8 * size + plus: np.dtype(f"<{kind}{size}")
    for plus, kind in enumerate("uif")
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
_DTYPES = {dtype.name: dtype for dtype in _DTYPE_OF_CODE.values()}
_ARRAY = re.compile(rf"ndarray(?::(?:({'|'.join(_DTYPES)})(?::( *\d+ *(?:, *\d+ *)*))?)?)?")
_INT, _IMAGE_HEAD = struct.Struct("<q"), struct.Struct("<3I")
_OTHER_COLOURS = ("CMYK", "YCbCr", "HSV", "LAB")
"""An array has no mode, so these would pass for RGB or RGBA."""


def _scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    (value,) = np.frombuffer(data, dtype)
    return value


def _array(dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None, data: bytes) -> Array:
    """What the encoding's name leaves open comes before the values: the dtype, and then the shape."""
    at = 0
    if dtype is None:
        if data[0] not in _DTYPE_OF_CODE:
            raise Damage(f"no dtype has the code {data[0]}")
        dtype, at = _DTYPE_OF_CODE[data[0]], 1
    if shape is None:
        dimensions, power = divmod(data[at], 4)  # Each length takes 2**power bytes.
        shape = struct.unpack_from(f"<{dimensions}{'BHIQ'[power]}", data, at + 1)
        at += 1 + (dimensions << power)
    return np.frombuffer(data, dtype, offset=at).reshape(shape).copy()


def _pixels(data: bytes) -> Array:
    """The width, the height and the length of Pillow's mode; that mode; and the pixels."""
    from PIL import Image

    width, height, length = _IMAGE_HEAD.unpack_from(data)
    start = _IMAGE_HEAD.size + length
    if width * height > 8 * (len(data) - start):  # Pillow would allocate them first.
        raise Damage(f"its bytes cannot hold {width:,} x {height:,} pixels")
    image = Image.frombytes(data[_IMAGE_HEAD.size : start].decode(), (width, height), data[start:])
    if image.mode == "1":  # Pillow's own booleans are bytes of 255.
        return np.array(image.convert("L")).astype(bool)
    return np.array(image.convert("RGB") if image.mode in _OTHER_COLOURS else image)


def _list(decode: Decode, unused: int, data: bytes) -> list[Any]:
    """After so many `unused` bytes: the number of items, the size of each, and the items."""
    (count,) = struct.unpack_from("<I", data, unused)
    sizes = np.frombuffer(data, "<u4", count, unused + 4).tolist()
    bounds = list(accumulate(sizes, initial=unused + 4 + 4 * count))
    if bounds[-1] != len(data):
        raise Damage("the sizes of its items do not add up to its own")
    return [decode(data[start:end]) for start, end in pairwise(bounds)]


_DECODERS: dict[str, Decode] = {
    **dict.fromkeys(["bytes", "jpeg", "png"], bytes),
    "str": bytes.decode,
    "int": lambda data: _INT.unpack(data)[0],
    **{name: partial(_scalar, dtype) for name, dtype in _DTYPES.items()},
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: Decimal(data.decode()),
    "json": lambda data: with_whole_stack(json.loads, data.decode()),
    "pil": _pixels,
    "list[pil]": partial(_list, _pixels, 4),
    **dict.fromkeys(["list[jpeg]", "list[png]"], partial(_list, bytes, 4)),
    **dict.fromkeys(["jpeg_array", "jpegarray"], partial(_list, bytes, 0)),
}


def decoder_of(encoding: str) -> Decode | None:
    """None for pickle, and for an encoding that is unknown."""
    if array := _ARRAY.fullmatch(encoding):
        shape = tuple(map(int, array[2].split(","))) if array[2] else None
        return partial(_array, _DTYPES.get(array[1]), shape)
    if encoding in ("pil", "list[pil]"):
        require("PIL.Image", "pillow", f"an MDS column of {encoding}")
    return _DECODERS.get(encoding)
