"""Laying out the rows of `pack`.

Only the plan of the rows is made at once. Their values are written when their destination is known,
so that after `batch` they go straight into a ring.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from mploader.data.columns.deferred import Deferred
from mploader.data.columns.types import ARRAYS, Array, Column, Dense, Indices, offsets_of

_LONG_ROW = 256
"""From this length on, copying rows one by one beats a mask."""
_INT32 = np.dtype(np.int32)


class PackedRows:
    """Rows of `length`, with so many pieces each.

    A row is a series of *runs*: its pieces, and then its padding, which may be empty.
    """

    def __init__(self, counts: Indices, length: int) -> None:
        self._shape, self._bounds = (len(counts), length), offsets_of(counts)
        rows, pieces = np.arange(len(counts) + 1), np.arange(self._bounds[-1])
        self._row_of = rows[:-1].repeat(counts)
        self._run_of, self._first_runs = pieces + self._row_of, self._bounds + rows
        self._numbers = np.zeros(self._first_runs[-1], _INT32)
        self._numbers[self._run_of] = pieces + 1 - self._bounds[self._row_of]

    def columns(self, values: Array, offsets: Indices, padding: Array) -> list[Column]:
        """The padded values of a field whose pieces lie at `offsets`, its segment ids and its positions."""
        shape, cuts, runs = self._shape, offsets[self._bounds], self._first_runs
        lengths = np.empty(len(self._numbers), np.int64)
        lengths[self._run_of] = offsets[1:] - offsets[:-1]
        lengths[runs[1:] - 1] = shape[1] - (cuts[1:] - cuts[:-1])
        starts = np.full(len(lengths), shape[1], _INT32)
        starts[self._run_of] = offsets[:-1] - cuts[self._row_of]
        padded = _Padded(np.ascontiguousarray(values), cuts, padding)
        return [
            Dense.filled((*shape, *values.shape[1:]), values.dtype, ARRAYS, padded),
            Dense.filled(shape, _INT32, ARRAYS, _Repeated(self._numbers, lengths, runs)),
            Dense.filled(shape, _INT32, ARRAYS, _Positions(starts, lengths, runs)),
        ]


def _bytes_of(array: Array) -> Any:
    return array.reshape(-1).view(np.uint8).data


class _Padded(Deferred):
    """Row i has the values from `cuts[i]` to `cuts[i + 1]`, and then padding."""

    def __init__(self, values: Array, cuts: Indices, padding: Array) -> None:
        self._values, self._cuts, self._padding = values, cuts, padding

    def slice(self, start: int, stop: int) -> Deferred:
        return _Padded(self._values, self._cuts[start : stop + 1], self._padding)

    def __call__(self, out: Array) -> None:
        cuts, (count, length) = self._cuts, out.shape[:2]
        values = self._values[cuts[0] : cuts[-1]]
        if values.size == out.size:
            out[...] = values.reshape(out.shape)
            return
        out[...] = self._padding
        if length < _LONG_ROW:
            out[np.arange(length) < (cuts[1:] - cuts[:-1])[:, None]] = values
            return
        # Slicing a memoryview takes half the time of slicing an array.
        target, source, row_bytes = _bytes_of(out), _bytes_of(self._values), out.nbytes // count
        spans = pairwise((cuts * (row_bytes // length)).tolist())
        for at, (start, stop) in zip(range(0, out.nbytes, row_bytes), spans, strict=True):
            target[at : at + stop - start] = source[start:stop]


class _Repeated(Deferred):
    """A number throughout each run. Row i has the runs from `firsts[i]` to `firsts[i + 1]`."""

    def __init__(self, numbers: Array, lengths: Indices, firsts: Indices) -> None:
        self._numbers, self._lengths, self._firsts = numbers, lengths, firsts

    def slice(self, start: int, stop: int) -> Deferred:
        return type(self)(self._numbers, self._lengths, self._firsts[start : stop + 1])

    def _repeated(self, shape: tuple[int, ...]) -> Array:
        start, stop = self._firsts[0], self._firsts[-1]
        return self._numbers[start:stop].repeat(self._lengths[start:stop]).reshape(shape)

    def __call__(self, out: Array) -> None:
        out[...] = self._repeated(out.shape)


class _Positions(_Repeated):
    """Its numbers are the columns at which runs start. That of padding is past the row, which gives 0."""

    def __call__(self, out: Array) -> None:
        columns, starts = np.arange(out.shape[1], dtype=_INT32), self._repeated(out.shape)
        np.subtract(columns, np.minimum(starts, columns, out=starts), out=out)
