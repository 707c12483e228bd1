"""Lists of lists whose inner lengths differ, which `to_array` leaves as arrays of objects."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.dtypes import to_array
from mploader.data.columns.types import Array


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
