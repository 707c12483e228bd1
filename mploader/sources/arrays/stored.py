"""An array that stays in its file or store, and is read a run of rows at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mploader.data.columns.types import Array, Indices
from mploader.errors import ElementError
from mploader.graph import Failure
from mploader.graph.measuring.heartbeat import beat
from mploader.io.damage import source_failure

ZARR_FILES = ("zarr.json", ".zarray", ".zgroup")
"""One of these marks the folder of a Zarr array or group."""
_OBJECT_BYTES = 16 << 10
"""What a value of variable length is taken to hold."""


class StoredArray:
    """A subclass has what is particular to a library. It pickles without its handles."""

    is_remote = False

    def __init__(self, location: str, shape: Any, dtype: np.dtype[Any], fail_together: int) -> None:
        """Damage to a row costs the `fail_together` rows of its stored chunk."""
        if not shape:
            raise ElementError(
                f"cannot slice {location}: it is a scalar, with no leading dimension"
            )
        self.location, self._fail_together = location, fail_together
        self.shape: tuple[int, ...] = (*shape, *dtype.shape)
        self.dtype: np.dtype[Any] = dtype.base

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        each = _OBJECT_BYTES if self.dtype.hasobject else self.dtype.itemsize
        return max(1, each * math.prod(self.shape[1:]))

    def stamp(self) -> Iterator[Any]:
        """What stands for its values in a content key, in pieces that need not be held together."""
        raise NotImplementedError

    def read_sorted(self, rows: Indices) -> Array:
        """Rows that rise strictly. What is no fault of the data is raised as a `transport_error`."""
        raise NotImplementedError

    def read(self, indices: Indices) -> tuple[Array, dict[int, Failure]]:
        """A new array of any rows, and the failures that stand for some, by their place in it."""
        if (indices[1:] > indices[:-1]).all():
            return self._read_around_damage(indices)
        rows, places = np.unique(indices, return_inverse=True)
        values, failures = self._read_around_damage(rows)
        failed = enumerate(places.tolist()) if failures else ()
        return values[places], {at: failures[row] for at, row in failed if row in failures}

    def _read_around_damage(self, rows: Indices) -> tuple[Array, dict[int, Failure]]:
        """After an error it reads each half, so that sound chunks are read again in few calls."""
        if not len(rows):
            return self.blank(0), {}
        beat()
        size = self._fail_together
        try:
            return np.ascontiguousarray(self.read_sorted(rows)), {}
        except Exception as error:
            first, last = int(rows[0]) // size * size, int(rows[-1]) // size * size
            end = min(last + size, len(self)) - 1
            where = f"row {first}" if first == end else f"rows {first} to {end}"
            failure = source_failure(f"{self.location}, {where}", error)
            if failure.severity or first == last:
                return self.blank(len(rows)), dict.fromkeys(range(len(rows)), failure)
        cut = int(np.searchsorted(rows, (first + last) // (2 * size) * size + size))
        (head, before), (tail, after) = map(self._read_around_damage, (rows[:cut], rows[cut:]))
        failures = before | {cut + row: each for row, each in after.items()}
        return np.concatenate([head, tail], dtype=self.dtype), failures

    def blank(self, count: int) -> Array:
        return np.zeros((count, *self.shape[1:]), self.dtype)


def raise_unless_damage(failures: dict[int, Failure]) -> None:
    """For a key or a split, which trouble that may pass must not decide."""
    for failure in failures.values():
        if failure.severity:
            raise failure.exception()
