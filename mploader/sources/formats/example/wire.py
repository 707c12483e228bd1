"""Reading a serialized `tf.train.Example` straight from the protocol buffer wire format.

An Example has its Features in field 1. Those are map entries in field 1, each a name (1) and a
Feature (2). A Feature is a list of bytes (1), floats (2) or integers (3), with values in field 1.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mploader.errors import SourceError

VARINT, FIXED64, DELIMITED, _GROUP, _GROUP_END, FIXED32 = range(6)
NO_KIND, BYTES, FLOATS, INTEGERS = range(4)
_LONGEST_VARINT = 10
_UNPACKED = {BYTES: DELIMITED, FLOATS: FIXED32, INTEGERS: VARINT}


def features_of(record: bytes) -> dict[str, tuple[int, NDArray[Any]]]:
    """The kind and the values of each. As in protobuf, fields that are not known are passed over."""
    try:
        result = {}
        for features in _messages(memoryview(record), 1):
            for entry in _messages(features, 1):
                name = b"".join(list(_messages(entry, 1))[-1:]).decode()
                result[name] = _feature(b"".join(_messages(entry, 2)))
        return result
    except (ValueError, IndexError) as error:
        raise SourceError(f"the record is not a tf.train.Example: {error}") from None


def varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 7 * _LONGEST_VARINT, 7):
        byte = data[at]
        value, at = value | (byte & 0x7F) << shift, at + 1
        if byte < 0x80:
            return value, at
    raise ValueError("a number is too long")


def _fields(data: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """The number, wire type and bytes of each field."""
    at, groups = 0, 0
    while at < len(data):
        tag, at = varint(data, at)
        wire, length = tag & 7, 0
        if wire == DELIMITED:
            length, at = varint(data, at)
        elif wire == VARINT:
            length = varint(data, at)[1] - at
        elif wire in (FIXED32, FIXED64):
            length = 4 if wire == FIXED32 else 8
        elif wire == _GROUP or (wire == _GROUP_END and groups):
            groups += 1 if wire == _GROUP else -1
        else:
            raise ValueError(f"unknown wire type {wire}")
        if at + length > len(data) or tag < 8:
            raise ValueError("a field runs past its end, or has no number")
        if not groups:
            yield tag >> 3, wire, data[at : at + length]
        at += length
    if groups:
        raise ValueError("a group does not end")


def _messages(data: memoryview, number: int) -> Iterator[memoryview]:
    return (value for found, wire, value in _fields(data) if found == number and wire == DELIMITED)


def _feature(data: bytes) -> tuple[int, NDArray[Any]]:
    kind, values = NO_KIND, list[memoryview]()
    for number, wire, body in _fields(memoryview(data)):
        if number in _UNPACKED and wire == DELIMITED:
            kind, values = number, values if number == kind else []
            # Values come packed in one field or in a field each. Either way they follow one another.
            wires = (DELIMITED, _UNPACKED[kind])
            values += [
                value for field, wire, value in _fields(body) if field == 1 and wire in wires
            ]
    if kind == FLOATS:
        return kind, np.frombuffer(b"".join(values), "<f4").astype(np.float32)
    if kind == INTEGERS:
        return kind, integers(np.frombuffer(b"".join(values), np.uint8))
    return kind, np.fromiter(map(bytes, values), object, len(values))


def integers(data: NDArray[np.uint8]) -> NDArray[np.int64]:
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
