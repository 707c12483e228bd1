"""Making arrays of values of several types, without rounding an integer, and of nested lists.

Lists of lists whose inner lengths differ stay arrays of objects, which are read as `Block`s.
"""

import struct
from collections.abc import Iterator, Sequence
from operator import countOf
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Array
from mploader.data.elements.times import TIMES, as_times

NUMBERS = (bool, int, float, complex, np.number, np.bool_, np.datetime64)
_INTEGERS = (int, np.integer)
_EXACT_IN_FLOAT64 = 1 << 53


def common_dtype(arrays: Sequence[Array]) -> np.dtype[Any]:
    """NumPy's choice, unless that would change a value. `object` if no other dtype holds them all."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return dtypes.pop()
    if len({dtype.kind in "biufc" or dtype.kind for dtype in dtypes}) > 1:
        return np.dtype(object)  # NumPy would turn the numbers into text.
    dtype = np.result_type(*dtypes)
    if dtype.kind not in "fc":
        return dtype
    integers = [array for array in arrays if array.dtype.kind in "iu" and array.size]
    if any(each.kind in "fc" for each in dtypes):
        return np.dtype(object) if any(map(_is_rounded_as_float, integers)) else dtype
    # NumPy makes floats of uint64 with any signed integers.
    if all(int(array.max()) < 1 << 63 for array in integers):
        return np.dtype(np.int64)
    return np.dtype(np.uint64 if all(array.min() >= 0 for array in integers) else object)


def _is_rounded_as_float(integers: Array) -> bool:
    large = integers[np.abs(integers.astype(np.float64)) >= _EXACT_IN_FLOAT64]
    return any(float(number) != number for number in large.tolist())


def concatenated(arrays: Sequence[Array]) -> Array:
    return np.concatenate(arrays, dtype=common_dtype(arrays), casting="unsafe")


def is_untyped(array: Array) -> bool:
    """Whether it is what NumPy makes of an empty list, whose dtype says nothing."""
    return not array.size and array.dtype == float


def to_array(value: Any) -> Array:
    """An array of nested lists: numeric if all they hold is, else of objects as deep as is even."""
    if type(value) is list and (tokens := _as_int64(value)) is not None:
        return tokens
    shape: list[int] = []
    level = [value]
    while (
        level and all(isinstance(item, list) for item in level) and len(set(map(len, level))) == 1
    ):
        shape.append(len(level[0]))
        level = [item for row in level for item in row] if len(level) > 1 else level[0]
    kinds = set(map(type, level))
    if all(issubclass(kind, (*NUMBERS, np.ndarray)) for kind in kinds):
        has_arrays = any(issubclass(kind, np.ndarray) for kind in kinds)
        if not has_arrays or len(set(map(np.shape, level))) == 1:
            array = np.array(level)
            if array.dtype.kind in "fc" and _may_have_changed(level, kinds, array):
                array = concatenated([np.asarray(item)[None] for item in level])
            return array.reshape(*shape, *array.shape[1:]) if shape else array[0, ...]
    return np.fromiter(level, object, len(level)).reshape(shape)


def _as_int64(items: list[Any]) -> Array | None:
    """For Python's integers alone, as tokenizers give them. NumPy takes three times as long."""
    if not items or type(items[0]) is not int or countOf(map(type, items), int) < len(items):
        return None
    try:
        return np.frombuffer(bytearray(struct.Struct(f"{len(items)}q").pack(*items)), np.int64)
    except struct.error:  # One is too large.
        return None


def batch_array(value: Any) -> Array:
    """As `to_array`, with Python's times as NumPy's, unless there is a null among them."""
    array = to_array(value)
    if array.dtype.hasobject and array.size and isinstance(array.flat[0], TIMES):
        items = array.ravel().tolist()
        if all(item is not None for item in items) and (times := as_times(items)) is not None:
            array = times.reshape(array.shape)
    return array


def _may_have_changed(items: list[Any], kinds: set[type], floats: Array) -> bool:
    if any(issubclass(kind, np.ndarray) for kind in kinds):
        kinds = {np.asarray(item).dtype.type for item in items}
    if not any(issubclass(kind, _INTEGERS) for kind in kinds):
        return False
    only_integers = all(issubclass(kind, _INTEGERS) for kind in kinds)
    return only_integers or bool((np.abs(floats) >= np.float64(_EXACT_IN_FLOAT64)).any())


class Block(NamedTuple):
    """An even part of nested lists, and the indices that lead to it."""

    at: tuple[int, ...]
    array: Array

    @property
    def extent(self) -> tuple[int, ...]:
        """The least shape that has room for it."""
        return (*(index + 1 for index in self.at), *self.array.shape)


def is_array_like(item: Any) -> bool:
    return isinstance(item, list) or (isinstance(item, np.ndarray) and item.ndim > 0)


def is_uneven(array: Any) -> bool:
    return (
        isinstance(array, np.ndarray)
        and array.dtype == object
        and array.size > 0
        and all(map(is_array_like, array.flat))
    )


def blocks_of(array: Array, at: tuple[int, ...] = ()) -> Iterator[Block]:
    if not is_uneven(array):
        yield Block(at, array)
        return
    for index, item in np.ndenumerate(array):
        yield from blocks_of(to_array(item) if isinstance(item, list) else item, at + index)
