"""The values of a sample's members, for `from_tar(decode=True)`."""

import codecs
import io
import json
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from mploader.data.columns.types import Array
from mploader.data.elements.depth import with_whole_stack
from mploader.io.byte_stream import ByteStream
from mploader.io.damage import Damage
from mploader.sources.formats.npy import SURPLUS, parse_npy_header

# The mark of UTF-32 starts with that of UTF-16, so it is looked for first.
_UTF32_MARKS = codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE
_UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_INTEGER = re.compile(r"\s*[-+]?[0-9]+\s*")


def _text(data: bytes) -> str:
    if data.startswith(_UTF32_MARKS):
        return data.decode("utf-32")
    if data.startswith(_UTF16_MARKS):
        return data.decode("utf-16")
    return data.removeprefix(codecs.BOM_UTF8).decode()


def _integer(data: bytes) -> int:
    """`int` alone would read the name `3_1` as 31."""
    if not _INTEGER.fullmatch(text := _text(data)):
        raise Damage(f"it holds {text[:40]!r}, and not one integer")
    return int(text)


def _array(data: bytes) -> Array:
    """`numpy.load` would allocate whatever the header says."""
    shape, fortran, dtype, offset = parse_npy_header(ByteStream(io.BytesIO(data), len(data)))
    if dtype.hasobject:
        raise Damage("it holds pickled objects, which are never loaded")
    end = offset + math.prod(shape) * dtype.itemsize
    if end != len(data):
        raise Damage(SURPLUS if end < len(data) else f"it is cut off; its shape is {shape}")
    writable = bytearray(memoryview(data)[offset:])
    return np.ndarray(shape, dtype, writable, order="F" if fortran else "C")


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "txt": _text,
    "json": lambda data: with_whole_stack(json.loads, _text(data)),
    "cls": _integer,
    "npy": _array,
}


def decoded(sample: dict[str, Any]) -> dict[str, Any]:
    """A field's last extension decides, as in `depth.npy`."""
    values = dict(sample)
    for field, data in sample.items():
        if (decode := _DECODERS.get(field.rpartition(".")[2])) is None:
            continue
        try:
            values[field] = decode(data)
        except MemoryError:
            raise
        except Exception as error:  # NumPy's parser of headers raises all kinds.
            raise Damage(
                f"{sample['__key__']}.{field} cannot be decoded: {error}. Without decode=True, "
                "you get its bytes"
            ) from None
    return values
