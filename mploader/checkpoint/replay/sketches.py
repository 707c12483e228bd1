"""Telling apart the items of an iterator, which have no identity but their number.

A sketch covers an item's integers, the start of its text, and the lengths of its sequences, down to the
fields of its fields. It is the same in every process, and whatever other items it is taken with.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from mploader.data.columns.types import Array

_LEVELS, _MOST_FIELDS = 2, 16
_START = itemgetter(slice(256))
_ENCODED = methodcaller("encode", "utf-8", "surrogatepass")
_BITS = (1 << 32) - 1
_ODD = np.uint32(0x9E3779B1)


def sketches_of(items: Sequence[Any], levels: int = _LEVELS) -> Array:
    """A 32-bit number for each."""
    return _by_group(items, type, lambda kind, alike: _of_one_type(kind, alike, levels))


def _by_group(
    items: Sequence[Any], group_of: Callable[[Any], Any], sketch: Callable[[Any, Any], Array]
) -> Array:
    if len(groups := set(map(group_of, items))) == 1:
        return sketch(groups.pop(), items)
    rows, result = defaultdict(list), np.zeros(len(items), np.uint32)
    for row, group in enumerate(map(group_of, items)):
        rows[group].append(row)
    for group, own in rows.items():
        result[own] = sketch(group, [items[row] for row in own])
    return result


def _of_one_type(kind: type, items: Sequence[Any], levels: int) -> Array:
    def each(numbers: Any) -> Array:
        return np.fromiter(numbers, np.int64, len(items)).astype(np.uint32)

    def of_fields(keys: Any, alike: Sequence[Any]) -> Array:
        result = np.zeros(len(alike), np.uint32)
        for key in (range(keys) if type(keys) is int else keys)[:_MOST_FIELDS]:
            result = result * _ODD + sketches_of(list(map(itemgetter(key), alike)), levels - 1)
        return result

    if issubclass(kind, (int, np.integer)):
        try:
            return each(items)
        except OverflowError:
            return each(int(item) & _BITS for item in items)
    if kind in (str, bytes):
        starts = map(_START, items)
        hashes = each(map(zlib.crc32, map(_ENCODED, starts) if kind is str else starts))
        return hashes + each(map(len, items))
    if kind is list:
        return each(map(len, items))
    if kind is np.ndarray:
        return each(item.size for item in items)
    if levels and issubclass(kind, (dict, tuple)):
        return _by_group(items, tuple if issubclass(kind, dict) else len, of_fields)
    return np.zeros(len(items), np.uint32)
