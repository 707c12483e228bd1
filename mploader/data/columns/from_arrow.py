"""Arrow's arrays as columns, and its types as specs."""

import functools
import importlib.util
import math
from typing import Any

import numpy as np

from mploader.data.columns.arrow import (
    ROWS_FOR_EACH_DISTINCT,
    Distinct,
    RepeatedText,
    TextColumn,
    bits_of,
    dtype_of,
    is_text,
    numbers_of,
    time_dtype_of,
    times_of,
)
from mploader.data.columns.nullable import Nullable
from mploader.data.columns.types import (
    ARRAYS,
    SCALARS,
    Array,
    Column,
    Dense,
    Indices,
    RaggedColumn,
    Record,
    Rows,
    offsets_of,
)
from mploader.data.elements.spec import OBJECT, Spec
from mploader.data.elements.structure import Layout


def from_arrow(array: Any, arrays: bool = False) -> Column:
    """Numbers become NumPy scalars, lists of them and tensors arrays, and structs dicts.

    With `arrays`, nested lists of numbers are arrays too. A null is NaN among floats, and else None.
    A value has the same type whether or not there are nulls near it.
    """
    kind = array.type
    if is_number(kind):
        if not array.null_count:
            return Dense.copy_of(numbers_of(array, dtype_of(kind)), SCALARS)
        if (numbers := _block(array)) is not None:
            return Dense.copy_of(numbers, SCALARS)
        return _with_nulls(array, Dense.copy_of(numbers_of(array), SCALARS))
    from pyarrow import types

    if types.is_dictionary(kind):
        if is_text(kind.value_type) and len(array.dictionary) * ROWS_FOR_EACH_DISTINCT < len(array):
            return _repeated_text(array)
        return from_arrow(array.dictionary_decode(), arrays)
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
        dtype = dtype_of(kind) if is_number(kind) else time_dtype_of(kind)
        return OBJECT if dtype is None else Spec((), dtype)
    inner = arrow_spec(kind.value_type, arrays)
    inner = inner if isinstance(inner, Spec) else OBJECT
    return inner.with_shape((getattr(kind, "list_size", None), *inner.shape))


def is_number(kind: Any) -> bool:
    return kind.id in _number_ids()


@functools.cache
def _number_ids() -> frozenset[int]:
    import pyarrow

    integers = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    names = ["bool", "float16", "float32", "float64", *integers]
    return frozenset(pyarrow.type_for_alias(name).id for name in names)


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


def _stays_a_column(items: Any) -> bool:
    """Of the items of lists that are not numbers."""
    is_time = time_dtype_of(items.type) is not None
    return is_text(items.type) or is_tensor(items.type) or (is_time and not items.null_count)


def _with_nulls(array: Any, column: Column) -> Column:
    return Nullable(column, bits_of(array, 0)) if array.null_count else column


def _lengths(array: Any) -> Indices:
    """That of a null is 0, as `flatten` has it."""
    lengths = np.full(len(array), getattr(array.type, "list_size", 0))
    if len(array) and not hasattr(array.type, "list_size"):
        lengths = np.diff(numbers_of(array.offsets)).astype(np.int64)
    return lengths * bits_of(array, 0) if array.null_count else lengths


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
        if not is_number(values.type) or dtype_of(values.type).kind != "f":
            return None
        floats = numbers_of(values).copy()
        floats[~bits_of(values, 0)] = np.nan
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


def _large(texts: Any) -> Any:
    """A shuffle buffer may hold more than the 2 GB that small offsets reach."""
    import pyarrow

    is_string = "string" in str(texts.type)
    return texts.cast(pyarrow.large_string() if is_string else pyarrow.large_binary())


def _repeated_text(array: Any) -> Column:
    """A null is one more of its distinct values."""
    import pyarrow

    array.validate(full=True)  # Also that each code has a value.
    distinct, codes = (
        _large(array.dictionary),
        numbers_of(array.indices).astype(np.int32, copy=False),
    )
    if array.null_count:
        codes = np.where(bits_of(array, 0), codes, np.int32(len(distinct)))
        distinct = pyarrow.concat_arrays([distinct, pyarrow.nulls(1, distinct.type)])
    lengths = np.diff(np.frombuffer(distinct.buffers()[1], np.int64)[distinct.offset :])
    row_bytes = 8 + int(lengths.take(codes).sum()) // len(codes)
    return RepeatedText(Distinct(distinct, row_bytes), codes)


def _objects(array: Any) -> Column:
    """Conversion is put off only where it cannot fail later, far from the file at fault."""
    import pyarrow
    from pyarrow import compute, types

    kind = array.type
    if is_text(kind):
        array.validate(full=True)
        return TextColumn(_large(array))
    has_nanoseconds, dtype = getattr(kind, "unit", "") == "ns", time_dtype_of(kind)
    if has_nanoseconds and not _has_pandas():  # Python's own classes cannot hold them.
        if dtype is not None:
            return _with_nulls(array, Dense(times_of(array), SCALARS))
    elif types.is_duration(kind):
        if not has_nanoseconds:
            array.cast(pyarrow.duration("us"))  # Raises if one is too long for a batch.
        return TextColumn(array)
    elif dtype is not None or types.is_time(kind):
        if not (has_nanoseconds and dtype is not None):
            compute.min_max(array).as_py()  # Raises if one is outside Python's range.
        return TextColumn(array)
    return TextColumn(array) if types.is_decimal(kind) else Rows(array.to_pylist())
