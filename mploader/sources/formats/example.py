"""Reading a serialized `tf.train.Example` straight from the protocol buffer wire format.

An Example has its Features in field 1. Those are map entries in field 1, each a name (1) and a
Feature (2). A Feature is a list of bytes (1), floats (2) or integers (3), with values in field 1.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mploader.errors import SourceError

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_BYTES, _FLOATS, _INTEGERS = 1, 2, 3
_LONGEST_VARINT = 10


def parse_example(record: bytes) -> dict[str, NDArray[Any]]:
    """A dict of one-dimensional arrays: int64, float32, or objects that are `bytes`.

    >>> parse_example(bytes.fromhex("0a0d 0a0b 0a016e 1206 1a04 0a020708"))
    {'n': array([7, 8])}
    """
    try:
        result = {}
        for features in _messages(memoryview(record), 1, alone=True):
            for entry in _messages(features, 1, alone=True):
                name = b"".join(list(_messages(entry, 1))[-1:]).decode()
                result[name] = _feature(b"".join(_messages(entry, 2)))
        return result
    except (ValueError, IndexError) as error:
        raise SourceError(f"the record is not a tf.train.Example: {error}") from None


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 7 * _LONGEST_VARINT, 7):
        byte = data[at]
        value, at = value | (byte & 0x7F) << shift, at + 1
        if byte < 0x80:
            return value, at
    raise ValueError("a number is too long")


def _fields(data: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """The number, wire type and bytes of each field."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        wire = tag & 7
        if wire == _DELIMITED:
            length, at = _varint(data, at)
        elif wire == _VARINT:
            length = _varint(data, at)[1] - at
        elif wire in (_FIXED32, _FIXED64):
            length = 4 if wire == _FIXED32 else 8
        else:
            raise ValueError(f"unknown wire type {wire}")
        if at + length > len(data):
            raise ValueError("a field runs past its end")
        yield tag >> 3, wire, data[at : at + length]
        at += length


def _messages(data: memoryview, number: int, *, alone: bool = False) -> Iterator[memoryview]:
    """The fields of that `number`. If they are `alone`, any other is an error."""
    for found, wire, value in _fields(data):
        if found == number and wire == _DELIMITED:
            yield value
        elif alone:
            raise ValueError(f"it has a field {found} that an Example does not")


def _feature(data: bytes) -> NDArray[Any]:
    lists = [(kind, value) for kind, _, value in _fields(memoryview(data))]
    kind = lists[-1][0] if lists else _BYTES
    # Values come packed in one field or in a field each. Either way they follow one another.
    values = [v for k, body in lists if k == kind for number, _, v in _fields(body) if number == 1]
    if kind == _FLOATS:
        return np.frombuffer(b"".join(values), "<f4").astype(np.float32)
    if kind == _INTEGERS:
        return _integers(np.frombuffer(b"".join(values), np.uint8))
    if kind != _BYTES:
        raise ValueError(f"unknown kind of feature {kind}")
    return np.fromiter(map(bytes, values), object, len(values))


def _integers(data: NDArray[np.uint8]) -> NDArray[np.int64]:
    ends = np.flatnonzero(data < 0x80) + 1
    if len(ends) == len(data):
        return data.astype(np.int64)
    lengths = np.diff(ends, prepend=0)
    if data[-1] >= 0x80 or lengths.max() > _LONGEST_VARINT:
        raise ValueError("a number is cut off or too long")
    shifts = (np.arange(len(data)) - np.repeat(ends - lengths, lengths)) * 7
    digits = (data & 0x7F).astype(np.uint64) << shifts.astype(np.uint64)
    values: NDArray[np.int64] = np.bitwise_or.reduceat(digits, ends - lengths).view(np.int64)
    return values
