"""Text, bytes and other values that NumPy has no array for, left in Arrow's arrays until they are used.

pyarrow imports pandas for any conversion from or to NumPy, which would cost each worker 35 MB. So
values pass between the two as buffers.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mploader.data.columns.padding import Padding
from mploader.data.columns.types import Array, Column, Indices, Join


class TextColumn(Column):
    """A row is a value of an Arrow array or, with a `batch_size`, an array of so many as objects."""

    __slots__ = ("array", "batch_size")

    def __init__(self, array: Any, batch_size: int = 0) -> None:
        self.array = array
        self.batch_size = batch_size

    def __len__(self) -> int:
        return len(self.array) // (self.batch_size or 1)

    def rows(self) -> list[Any]:
        values: list[Any] = self.array.to_pylist()
        return list(as_objects(values).reshape(-1, self.batch_size)) if self.batch_size else values

    def slice(self, start: int, stop: int) -> Column:
        width = self.batch_size or 1
        return TextColumn(self.array.slice(start * width, (stop - start) * width), self.batch_size)

    def take(self, indices: Indices) -> Column:
        import pyarrow

        if size := self.batch_size:
            indices = (indices[:, None] * size + np.arange(size)).ravel()
        memory = pyarrow.py_buffer(np.ascontiguousarray(indices, np.int64))
        picks = pyarrow.Array.from_buffers(pyarrow.int64(), len(indices), [None, memory])
        return TextColumn(self.array.take(picks), size)

    @property
    def kind(self) -> object:
        return TextColumn, self.batch_size, self.array.type

    def concat(self, others: Sequence[Any], join: Join) -> Column:
        import pyarrow

        arrays = [column.array for column in (self, *others)]
        return TextColumn(pyarrow.concat_arrays(arrays), self.batch_size)

    def stack(self, size: int, padding: Padding | None = None) -> Column | None:
        has_shapes = padding is not None and padding.shapes is not None
        return None if self.batch_size or has_shapes else TextColumn(self.array, size)

    def copy(self) -> Column:
        return self

    @property
    def nbytes(self) -> int:
        return int(self.array.nbytes)

    def __reduce__(self) -> tuple[Any, ...]:
        import pyarrow

        # A slice would be pickled with all of the array that it was cut from.
        is_whole = self.array.get_total_buffer_size() <= self.nbytes + 64
        array = self.array if is_whole else pyarrow.concat_arrays([self.array])
        return TextColumn, (array, self.batch_size)


def as_objects(values: list[Any]) -> Array:
    return np.fromiter(values, object, len(values))
