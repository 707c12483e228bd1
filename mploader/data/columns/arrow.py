"""Values that stay in Arrow's arrays, since NumPy has none for them; and numbers between the two.

pyarrow imports pandas for any conversion from or to NumPy, which would cost each worker 35 MB. So
values pass between the two as buffers.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from mploader.data.columns.padding import Padding
from mploader.data.columns.types import ARRAYS, Array, Column, Dense, Indices, Join

_FLOATS = {"halffloat": "float16", "float": "float32", "double": "float64"}
_dtypes: dict[int, np.dtype[Any]] = {}
"""By the `id` of an Arrow type. The type itself is slow to hash."""

_LEAST_AT_ONCE = 256
"""Fewer values are made one by one, for the fixed cost of the ways to make many."""
ROWS_FOR_EACH_DISTINCT = _COMPARED_FOR_EACH_ROW = 2
_REMEMBERED_BYTES = 1 << 18
_SAMPLED_REPEATS = 16
_SHORT_TEXT_BYTES = 256


class TextColumn(Column):
    """A row is a value of an Arrow array or, with a `batch_size`, an array of so many as objects.

    Timestamps, dates and durations are Python's own as rows, and NumPy's in a batch.
    """

    __slots__ = ("_array", "batch_size")

    def __init__(self, array: Any, batch_size: int = 0) -> None:
        self._array = array
        self.batch_size = batch_size

    @property
    def array(self) -> Any:
        return self._array

    @property
    def _type(self) -> Any:
        return self._array.type

    def __len__(self) -> int:
        return len(self._array) // (self.batch_size or 1)

    def rows(self) -> list[Any]:
        if self.batch_size:
            return list(self._objects().reshape(-1, self.batch_size))
        rows: list[Any] = self._objects().tolist()
        return rows

    @property
    def holds_times(self) -> bool:
        return time_dtype_of(self._type) is not None

    def as_array(self) -> Array:
        """All of its values, as a batch has them."""
        return times_of(self.array) if self.holds_times else self._objects()

    def _objects(self) -> Array:
        repeated = self._as_repeated()
        return _objects_of(self._array) if repeated is None else repeated._objects()

    def _as_repeated(self) -> RepeatedText | None:
        """The same rows, if they are text that has few distinct values."""
        array, count = self._array, len(self._array)
        if count < _LEAST_AT_ONCE or not is_text(array.type):
            return None
        # A sample of this size has so many repeats if each value comes twice in all.
        sample = array.slice(0, math.isqrt(_SAMPLED_REPEATS * count))
        if len(sample) - len(sample.unique()) < _SAMPLED_REPEATS:
            return None
        encoded = array.dictionary_encode(null_encoding="encode")
        if len(encoded.dictionary) * ROWS_FOR_EACH_DISTINCT > count:
            return None
        distinct = Distinct(encoded.dictionary, array.nbytes // count)
        return RepeatedText(distinct, numbers_of(encoded.indices), self.batch_size)

    def _coded(self) -> tuple[Distinct, Array]:
        count = len(self._array)
        return Distinct(self._array, self.nbytes // max(1, count)), np.arange(count, dtype=np.int32)

    def slice(self, start: int, stop: int) -> Column:
        width = self.batch_size or 1
        return TextColumn(self._array.slice(start * width, (stop - start) * width), self.batch_size)

    def take(self, indices: Indices) -> Column:
        return TextColumn(self._array.take(arrow_of(self._values_in(indices))), self.batch_size)

    def _values_in(self, rows: Indices) -> Indices:
        rows, size = np.asarray(rows, np.int64), self.batch_size
        return (rows[:, None] * size + np.arange(size)).ravel() if size else rows

    @property
    def kind(self) -> object:
        return TextColumn, self.batch_size, self._type

    def concat(self, others: Sequence[Any], join: Join) -> Column:
        import pyarrow

        columns = [self, *others]
        if RepeatedText in map(type, columns) and (joined := _joined_repeats(columns)) is not None:
            return joined
        return TextColumn(pyarrow.concat_arrays([each.array for each in columns]), self.batch_size)

    def stack(self, size: int, padding: Padding | None = None) -> Column | None:
        if self.batch_size or (padding is not None and padding.shapes is not None):
            return None
        if self.holds_times:
            return Dense(self.as_array().reshape(-1, size), ARRAYS)
        return self.in_batches(size)

    def in_batches(self, size: int) -> TextColumn:
        """The same values, so many to a row; or one to a row for 0."""
        return TextColumn(self._array, size)

    def copy(self) -> Column:
        return self

    @property
    def nbytes(self) -> int:
        return int(self._array.nbytes)

    def __reduce__(self) -> tuple[Any, ...]:
        """Repeats are found before they travel, so that the trainer's process need not look."""
        repeated = self._as_repeated()
        if repeated is not None:
            return repeated.__reduce__()
        return TextColumn, (_trimmed(self._array), self.batch_size)


class Distinct:
    """The values that the rows of `RepeatedText` refer to. Its slices share their objects."""

    def __init__(self, array: Any, row_bytes: int) -> None:
        self.array = array
        self.row_bytes = row_bytes
        """The mean size of the rows, were each to hold its own value."""
        self._union: tuple[list[weakref.ref[Distinct]], Any] = [], None

    def united_with(self, others: list[Distinct]) -> Any:
        """All of their values in a row, as a dictionary array. Each mix of a window asks for the same."""
        import pyarrow

        if (names := list(map(weakref.ref, others))) != (union := self._union)[0]:
            every = pyarrow.concat_arrays([self.array, *(other.array for other in others)])
            self._union = union = names, every.dictionary_encode(null_encoding="encode")
        return union[1]

    @cached_property
    def objects(self) -> Array:
        array = self.array
        if len(array) < _LEAST_AT_ONCE or array.get_total_buffer_size() > _REMEMBERED_BYTES:
            return _objects_of(array)
        buffers = (None if each is None else each.to_pybytes() for each in array.buffers())
        return _remembered_objects(array.type, len(array), array.offset, *buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        return Distinct, (_trimmed(self.array), self.row_bytes)


class RepeatedText(TextColumn):
    """Text or bytes with few distinct values. Each becomes an object once, whatever its rows."""

    __slots__ = ("codes", "distinct")

    def __init__(self, distinct: Distinct, codes: Array, batch_size: int = 0) -> None:
        self.distinct, self.codes, self.batch_size = distinct, codes, batch_size

    @property
    def array(self) -> Any:
        return self.distinct.array.take(arrow_of(self.codes))

    @property
    def _type(self) -> Any:
        return self.distinct.array.type

    def __len__(self) -> int:
        return len(self.codes) // (self.batch_size or 1)

    def _objects(self) -> Array:
        return self.distinct.objects.take(self.codes, mode="wrap")

    def _coded(self) -> tuple[Distinct, Array]:
        return self.distinct, self.codes

    def slice(self, start: int, stop: int) -> Column:
        width = self.batch_size or 1
        return RepeatedText(
            self.distinct, self.codes[start * width : stop * width], self.batch_size
        )

    def take(self, indices: Indices) -> Column:
        codes = self.codes.take(self._values_in(indices), mode="wrap")
        return RepeatedText(self.distinct, codes, self.batch_size)._smallest()

    def _smallest(self) -> TextColumn:
        """A few rows must not keep, or be sent with, the values of all the others."""
        is_few = len(self.codes) < len(self.distinct.array)
        return TextColumn(self.array, self.batch_size) if is_few else self

    def in_batches(self, size: int) -> TextColumn:
        return RepeatedText(self.distinct, self.codes, size)

    @property
    def nbytes(self) -> int:
        return len(self.codes) * self.distinct.row_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        if (smallest := self._smallest()) is not self:
            return smallest.__reduce__()
        return RepeatedText, (self.distinct, self.codes, self.batch_size)


def _joined_repeats(columns: list[TextColumn]) -> TextColumn | None:
    """Unless it would cost more to compare their distinct values than to copy their rows."""
    coded, size = [column._coded() for column in columns], columns[0].batch_size
    # With the largest first, the result is often the same as before, and so has its objects already.
    parts = sorted(dict.fromkeys(own for own, _ in coded), key=lambda own: -len(own.array))
    if all(part.array.equals(parts[0].array) for part in parts[1:]):
        distinct, codes = parts[0].array, [codes for _, codes in coded]
    else:
        *firsts, total = accumulate((len(part.array) for part in parts), initial=0)
        if total > _COMPARED_FOR_EACH_ROW * sum(len(codes) for _, codes in coded):
            return None
        encoded = parts[0].united_with(parts[1:])
        first_of, new_codes = dict(zip(parts, firsts, strict=True)), numbers_of(encoded.indices)
        distinct = encoded.dictionary
        codes = [new_codes[first_of[own] :].take(old_codes) for own, old_codes in coded]
    joined = np.concatenate(codes)
    row_bytes = sum(column.nbytes for column in columns) // max(1, len(joined))
    return RepeatedText(Distinct(distinct, row_bytes), joined, size)


def _trimmed(array: Any) -> Any:
    """A slice would be pickled with all of the array that it was cut from."""
    import pyarrow

    is_whole = array.get_total_buffer_size() <= array.nbytes + 64
    return array if is_whole else pyarrow.concat_arrays([array])


def as_objects(values: list[Any]) -> Array:
    return np.fromiter(values, object, len(values))


@lru_cache(maxsize=16)
def _remembered_objects(kind: Any, count: int, offset: int, *buffers: bytes | None) -> Array:
    """The runs of a row group, or of a mix of several, come with the same distinct values."""
    import pyarrow

    memory = [None if each is None else pyarrow.py_buffer(each) for each in buffers]
    return _objects_of(pyarrow.Array.from_buffers(kind, count, memory, offset=offset))


def _objects_of(array: Any) -> Array:
    """`to_pylist` takes two to twenty times as long for text, by pyarrow's version."""
    if len(array) >= _LEAST_AT_ONCE and is_text(array.type):
        if "pandas" in sys.modules:
            objects: Array = array.to_numpy(zero_copy_only=False, writable=True)
            return objects
        if (texts := _short_texts(array)) is not None:
            return as_objects(texts)
    return as_objects(array.to_pylist())


def _short_texts(array: Any) -> list[str] | None:
    """Decodes them as one text, and splits that. None for long ones, and those with a NUL or a null."""
    import pyarrow
    from pyarrow import compute

    count, kind = len(array), pyarrow.large_string()
    is_short = array.nbytes <= count * _SHORT_TEXT_BYTES
    if array.null_count or not is_short or "string" not in str(array.type):
        return None
    bounds, nul = pyarrow.py_buffer(np.array([0, 1], np.int64)), pyarrow.py_buffer(b"\0")
    separator = pyarrow.Array.from_buffers(kind, 1, [None, bounds, nul])
    whole = pyarrow.LargeListArray.from_arrays(
        arrow_of(np.array([0, count], np.int64)), array.cast(kind)
    )
    texts: list[str] = compute.binary_join(whole, separator)[0].as_py().split("\0")
    return texts if len(texts) == count else None


def is_text(kind: Any) -> bool:
    """Or bytes."""
    return str(kind).removeprefix("large_") in ("string", "binary")


def time_dtype_of(kind: Any) -> np.dtype[Any] | None:
    """That of a batch. It is what `time_dtype` gives for the rows, which do not know a coarser unit."""
    from pyarrow import types

    if types.is_timestamp(kind) or types.is_duration(kind):
        unit = "ns" if kind.unit == "ns" else "us"
        return np.dtype(f"M8[{unit}]" if types.is_timestamp(kind) else f"m8[{unit}]")
    return np.dtype("M8[D]") if types.is_date(kind) else None


def times_of(array: Any) -> Array:
    """In UTC, and with NaT for a null."""
    kind, dtype = array.type, time_dtype_of(array.type)
    assert dtype is not None
    unit = getattr(kind, "unit", "D" if kind.bit_width == 32 else "ms")
    counts = numbers_of(array, np.dtype(f"i{kind.bit_width // 8}")).astype(np.int64)
    if array.null_count:
        counts[~bits_of(array, 0)] = np.iinfo(np.int64).min
    return counts.view(f"{dtype.kind}8[{unit}]").astype(dtype, copy=False)


def dtype_of(kind: Any) -> np.dtype[Any]:
    """Of a type of numbers."""
    if (dtype := _dtypes.get(kind.id)) is None:
        dtype = _dtypes[kind.id] = np.dtype(_FLOATS.get(str(kind), str(kind)))
    return dtype


def numbers_of(array: Any, dtype: np.dtype[Any] | None = None) -> Array:
    """May be a view of Arrow's memory. A null has any value."""
    dtype = dtype_of(array.type) if dtype is None else dtype
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return bits_of(array, 1)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def arrow_of(values: Array) -> Any:
    """The inverse of `numbers_of`. A dtype that Arrow lacks becomes binary of its width."""
    import pyarrow

    dtype, values = values.dtype, np.ascontiguousarray(values)
    is_known = (
        dtype.isnative and dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isbuiltin < 2
    )
    kind = pyarrow.from_numpy_dtype(dtype) if is_known else pyarrow.binary(dtype.itemsize)
    data = np.packbits(values, bitorder="little") if dtype.kind == "b" else values.view(np.uint8)
    return pyarrow.Array.from_buffers(kind, len(values), [None, pyarrow.py_buffer(data)])


def bits_of(array: Any, buffer: int) -> Array:
    packed, end = np.frombuffer(array.buffers()[buffer], np.uint8), array.offset + len(array)
    return np.unpackbits(packed, count=end, bitorder="little")[array.offset :].view(bool)
