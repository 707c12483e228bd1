"""Copies that are put off until their destination is known, which is mostly a ring."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Indices = NDArray[np.int64]
Fill = Callable[[Array], object]
"""Writes a column's values into a contiguous array of its shape."""

_LONG_ROW_BYTES, _CACHED_BYTES, _UNCACHED_BYTES = 1 << 10, 1 << 18, 1 << 25


class Deferred:
    """A `Fill` that can also write some of its rows alone, so that a slice need not make them all."""

    __slots__ = ()

    def __call__(self, out: Array) -> None:
        raise NotImplementedError

    def slice(self, start: int, stop: int) -> Fill | None:
        raise NotImplementedError


def sliced(fill: Fill | None, start: int, stop: int) -> Fill | None:
    return fill.slice(start, stop) if isinstance(fill, Deferred) else None


class Copy(Deferred):
    """The rows `picks`, or all, of an array."""

    __slots__ = ("array", "picks")

    def __init__(self, array: Array, picks: Indices | None = None) -> None:
        self.array, self.picks = array, picks

    def __call__(self, out: Array) -> None:
        if self.picks is None:
            out[...] = self.array
        else:
            gather(self.array, self.picks, out)

    def slice(self, start: int, stop: int) -> Copy:
        if self.picks is None:
            return Copy(self.array[start:stop])
        return Copy(self.array, self.picks[start:stop])

    def take(self, indices: Indices) -> Copy:
        return Copy(self.array, indices if self.picks is None else self.picks[indices])


def gather(array: Array, indices: Indices, out: Array) -> None:
    row_bytes = array.nbytes // max(1, len(array))
    if array.ndim > 1 and row_bytes >= _LONG_ROW_BYTES and array.nbytes >= _UNCACHED_BYTES:
        # A copy would wait for each row's page in turn. One value of each has those waits overlap.
        array[(indices, *[0] * (array.ndim - 1))]
    if array.flags.c_contiguous and array.flags.aligned:
        # The default mode goes through a temporary buffer, and "clip" takes twice as long.
        array.take(indices, 0, out, "wrap")
    else:
        # np.take would first make a contiguous copy of the whole array.
        step = max(1, _CACHED_BYTES // max(1, row_bytes))
        for start in range(0, len(indices), step):
            out[start : start + step] = array[indices[start : start + step]]


class Concatenation(Deferred):
    """Each part has a number of rows, and what writes them."""

    __slots__ = ("parts",)

    def __init__(self, parts: list[tuple[int, Fill]]) -> None:
        self.parts: list[tuple[int, Fill]] = []
        for count, fill in parts:  # Flat, however often it is joined to.
            self.parts += fill.parts if type(fill) is Concatenation else [(count, fill)]

    def __call__(self, out: Array) -> None:
        start = 0
        for count, fill in self.parts:
            fill(out[start : start + count])
            start += count

    def slice(self, start: int, stop: int) -> Fill | None:
        parts = []
        for count, fill in self.parts:
            first, end = max(0, start), min(count, stop)
            if first < end:
                if (own := fill if end - first == count else sliced(fill, first, end)) is None:
                    return None
                parts.append((end - first, own))
            start, stop = start - count, stop - count
        return parts[0][1] if len(parts) == 1 else Concatenation(parts)


class Reshaped(Deferred):
    """The values that `fill` writes in `shape`, as `count` rows."""

    __slots__ = ("_count", "_fill", "_shape")

    def __init__(self, fill: Fill, shape: tuple[int, ...], count: int) -> None:
        self._fill, self._shape, self._count = fill, shape, count

    def __call__(self, out: Array) -> None:
        self._fill(out.reshape(self._shape))

    def slice(self, start: int, stop: int) -> Fill | None:
        size, rest = divmod(self._shape[0], self._count)
        if rest or (fill := sliced(self._fill, start * size, stop * size)) is None:
            return None
        return Reshaped(fill, ((stop - start) * size, *self._shape[1:]), stop - start)
