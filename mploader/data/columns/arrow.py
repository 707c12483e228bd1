"""Arrow's arrays as columns. Text, bytes and other values that NumPy has no array for stay in them.

pyarrow imports pandas for any conversion from or to NumPy, which would cost each worker 35 MB. So
values pass between the two as buffers.
"""

import functools
import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mploader.data.columns.nullable import Nullable
from mploader.data.columns.padding import Padding
from mploader.data.columns.types import (
    ARRAYS,
    SCALARS,
    Array,
    Column,
    Dense,
    Indices,
    Join,
    RaggedColumn,
    Record,
    Rows,
    offsets_of,
)
from mploader.data.elements.spec import OBJECT, Spec
from mploader.data.elements.structure import Layout

_FLOATS = {"halffloat": "float16", "float": "float32", "double": "float64"}


class TextColumn(Column):
    """A row is a value of an Arrow array or, with a `batch_size`, an array of so many as objects.

    Timestamps, dates and durations are Python's own as rows, and NumPy's in a batch.
    """

    __slots__ = ("array", "batch_size")

    def __init__(self, array: Any, batch_size: int = 0) -> None:
        self.array = array
        self.batch_size = batch_size

    def __len__(self) -> int:
        return len(self.array) // (self.batch_size or 1)

    def rows(self) -> list[Any]:
        values: list[Any] = self.array.to_pylist()
        return list(as_objects(values).reshape(-1, self.batch_size)) if self.batch_size else values

    @property
    def holds_times(self) -> bool:
        return _time_dtype(self.array.type) is not None

    def as_array(self) -> Array:
        """All of its values, as a batch has them."""
        return _times_of(self.array) if self.holds_times else as_objects(self.array.to_pylist())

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
        if self.batch_size or (padding is not None and padding.shapes is not None):
            return None
        if self.holds_times:
            return Dense(self.as_array().reshape(-1, size), ARRAYS)
        return TextColumn(self.array, size)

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


def from_arrow(array: Any, arrays: bool = False) -> Column:
    """Numbers become NumPy scalars, lists of them and tensors arrays, and structs dicts.

    With `arrays`, nested lists of numbers are arrays too. A null is NaN among floats, and else None.
    A value has the same type whether or not there are nulls near it.
    """
    from pyarrow import types

    kind = array.type
    if types.is_dictionary(kind):
        return from_arrow(array.dictionary_decode(), arrays)
    if is_number(kind):
        if (numbers := _block(array)) is not None:
            return Dense.copy_of(numbers, SCALARS)
        return _with_nulls(array, Dense.copy_of(numbers_of(array), SCALARS))
    if types.is_struct(kind):
        layout = Layout(dict, tuple(field.name for field in kind))
        fields = [from_arrow(field, arrays) for field in array.flatten()]
        return _with_nulls(array, Record(layout, fields, len(array)))
    if is_tensor(kind):
        return _tensors(array)
    if arrays and hasattr(kind, "storage_type") and holds_numbers(kind.storage_type):
        return from_arrow(array.storage, arrays)
    if is_list(kind) and (is_number(kind.value_type) or (arrays and holds_numbers(kind))):
        return _lists_of_numbers(array)
    if is_list(kind) and _stays_a_column(array.flatten()):
        runs = RaggedColumn(
            from_arrow(array.flatten()), offsets_of(_lengths(array)), as_arrays=False
        )
        return _with_nulls(array, runs)
    return _objects(array)


def arrow_spec(kind: Any, arrays: bool) -> Any:
    """What all values of an Arrow type have in common, if they are not null."""
    from pyarrow import types

    if types.is_dictionary(kind):
        return arrow_spec(kind.value_type, arrays)
    if types.is_struct(kind):
        return {field.name: arrow_spec(field.type, arrays) for field in kind}
    if is_tensor(kind):
        return Spec(tuple(kind.shape[axis] for axis in _axes(kind)), dtype_of(kind.value_type))
    if hasattr(kind, "storage_type") and holds_numbers(kind.storage_type):
        return arrow_spec(kind.storage_type, arrays)
    if not is_list(kind):
        dtype = dtype_of(kind) if is_number(kind) else _time_dtype(kind)
        return OBJECT if dtype is None else Spec((), dtype)
    inner = arrow_spec(kind.value_type, arrays)
    inner = inner if isinstance(inner, Spec) else OBJECT
    return inner.with_shape((getattr(kind, "list_size", None), *inner.shape))


def is_number(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def is_list(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_tensor(kind: Any) -> bool:
    return getattr(kind, "extension_name", "") == "arrow.fixed_shape_tensor" and is_number(
        kind.value_type
    )


def holds_numbers(kind: Any) -> bool:
    """Whether it is a list of numbers, of any depth."""
    return is_list(kind) and (is_number(kind.value_type) or holds_numbers(kind.value_type))


def _is_text(kind: Any) -> bool:
    return str(kind).removeprefix("large_") in ("string", "binary")


def _stays_a_column(items: Any) -> bool:
    """Of the items of lists that are not numbers."""
    is_time = _time_dtype(items.type) is not None
    return _is_text(items.type) or is_tensor(items.type) or (is_time and not items.null_count)


def _time_dtype(kind: Any) -> np.dtype[Any] | None:
    """That of a batch. It is what `time_dtype` gives for the rows, which do not know a coarser unit."""
    from pyarrow import types

    if types.is_timestamp(kind) or types.is_duration(kind):
        unit = "ns" if kind.unit == "ns" else "us"
        return np.dtype(f"M8[{unit}]" if types.is_timestamp(kind) else f"m8[{unit}]")
    return np.dtype("M8[D]") if types.is_date(kind) else None


def _times_of(array: Any) -> Array:
    """In UTC, and with NaT for a null."""
    kind, dtype = array.type, _time_dtype(array.type)
    assert dtype is not None
    unit = getattr(kind, "unit", "D" if kind.bit_width == 32 else "ms")
    counts = numbers_of(array, np.dtype(f"i{kind.bit_width // 8}")).astype(np.int64)
    if array.null_count:
        counts[~_bits(array, 0)] = np.iinfo(np.int64).min
    return counts.view(f"{dtype.kind}8[{unit}]").astype(dtype, copy=False)


@functools.cache
def dtype_of(kind: Any) -> np.dtype[Any]:
    return np.dtype(_FLOATS.get(str(kind), str(kind)))


def numbers_of(array: Any, dtype: np.dtype[Any] | None = None) -> Array:
    """May be a view of Arrow's memory. A null has any value."""
    dtype = dtype_of(array.type) if dtype is None else dtype
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _bits(array, 1)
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


def _bits(array: Any, buffer: int) -> Array:
    packed, end = np.frombuffer(array.buffers()[buffer], np.uint8), array.offset + len(array)
    return np.unpackbits(packed, count=end, bitorder="little")[array.offset :].view(bool)


def _with_nulls(array: Any, column: Column) -> Column:
    return Nullable(column, _bits(array, 0)) if array.null_count else column


def _lengths(array: Any) -> Indices:
    """That of a null is 0, as `flatten` has it."""
    lengths = np.full(len(array), getattr(array.type, "list_size", 0))
    if len(array) and not hasattr(array.type, "list_size"):
        lengths = np.diff(numbers_of(array.offsets)).astype(np.int64)
    return lengths * _bits(array, 0) if array.null_count else lengths


def _lists_of_numbers(array: Any) -> Column:
    values, lengths = array.flatten(), _lengths(array)
    # The other axes of an empty row must not come from its neighbours, which vary with the run.
    if (block := _block(values)) is None or (block.ndim > 1 and not lengths.all()):
        return Rows([_uneven(row.values) for row in array])
    if len(lengths) and not array.null_count and (lengths == lengths[0]).all():
        return Dense.copy_of(block.reshape(len(array), int(lengths[0]), *block.shape[1:]), ARRAYS)
    return _with_nulls(array, RaggedColumn(Dense.copy_of(block, ARRAYS), offsets_of(lengths)))


def _block(values: Any) -> Array | None:
    """Numbers, or lists of them, as one array; unless lengths differ, or a null is not a float."""
    if values.null_count:
        if str(values.type) not in _FLOATS:
            return None
        floats = numbers_of(values).copy()
        floats[~_bits(values, 0)] = np.nan
        return floats
    if is_number(values.type):
        return numbers_of(values)
    lengths, inner = _lengths(values), _block(values.flatten())
    length = int(lengths[0]) if len(lengths) else getattr(values.type, "list_size", 0)
    if inner is None or (lengths != length).any():
        return None
    return inner.reshape(len(values), length, *inner.shape[1:])


def _uneven(values: Any) -> Any:
    """One row: an array if it can be, and else a list."""
    if values is None:
        return None
    if (block := _block(values)) is not None:
        return block.copy()
    return values.to_pylist() if is_number(values.type) else [_uneven(row.values) for row in values]


def _axes(kind: Any) -> list[int]:
    return list(kind.permutation or range(len(kind.shape)))


def _tensors(array: Any) -> Column:
    """Their `shape` is that in memory, and their `permutation` gives the axes as users see them."""
    kind, storage = array.type, array.storage
    size = math.prod(kind.shape)
    values = storage.values.slice(storage.offset * size, len(array) * size)
    if (numbers := _block(values)) is None and storage.flatten().null_count:
        raise ValueError("a tensor has a null in it; give fill_nulls a value for its column")
    block = (numbers_of(values) if numbers is None else numbers).reshape(len(array), *kind.shape)
    block = block.transpose(0, *(axis + 1 for axis in _axes(kind)))
    return _with_nulls(storage, Dense.copy_of(block, ARRAYS))


@functools.cache
def _has_pandas() -> bool:
    return importlib.util.find_spec("pandas") is not None


def _objects(array: Any) -> Column:
    """Conversion is put off only where it cannot fail later, far from the file at fault."""
    import pyarrow
    from pyarrow import compute, types

    kind = array.type
    if _is_text(kind):
        array.validate(full=True)
        # A shuffle buffer may hold more than the 2 GB that small offsets reach.
        is_string = "string" in str(kind)
        return TextColumn(
            array.cast(pyarrow.large_string() if is_string else pyarrow.large_binary())
        )
    has_nanoseconds, dtype = getattr(kind, "unit", "") == "ns", _time_dtype(kind)
    if has_nanoseconds and not _has_pandas():  # Python's own classes cannot hold them.
        if dtype is not None:
            return _with_nulls(array, Dense(_times_of(array), SCALARS))
    elif types.is_duration(kind):
        if not has_nanoseconds:
            array.cast(pyarrow.duration("us"))  # Raises if one is too long for a batch.
        return TextColumn(array)
    elif dtype is not None or types.is_time(kind):
        if not (has_nanoseconds and dtype is not None):
            compute.min_max(array).as_py()  # Raises if one is outside Python's range.
        return TextColumn(array)
    return TextColumn(array) if types.is_decimal(kind) else Rows(array.to_pylist())
