"""Arrow's arrays as columns."""

from typing import Any

from mploader.columns.types import ARRAYS, SCALARS, Column, Dense, Ragged, Record, Rows, offsets_of
from mploader.elements.structure import Layout


def from_arrow(array: Any) -> Column:
    """Numbers become NumPy scalars, lists of them arrays, structs dicts, and the rest Python's own.

    A value has the same type whether or not there are nulls near it.
    """
    from pyarrow import compute, types

    kind = array.type
    if types.is_dictionary(kind):
        return from_arrow(array.dictionary_decode())
    if _is_number(kind):
        blank = False if types.is_boolean(kind) else 0
        filled = array.fill_null(blank) if array.null_count else array
        values = filled.to_numpy(zero_copy_only=False, writable=True)
        return _with_nulls(array, Dense(values, SCALARS))
    if types.is_struct(kind):
        layout = Layout(dict, tuple(field.name for field in kind))
        return _with_nulls(
            array, Record(layout, list(map(from_arrow, array.flatten())), len(array))
        )
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if not (is_list and _is_number(kind.value_type)):
        return Rows(array.to_pylist())
    values = array.flatten()
    if values.null_count:
        return Rows([_list_with_gaps(row.values) for row in array])
    lengths = compute.list_value_length(array).fill_null(0).to_numpy()
    flat = values.to_numpy(zero_copy_only=False, writable=True)
    if len(lengths) and not array.null_count and (lengths == lengths[0]).all():
        return Dense(flat.reshape(len(array), int(lengths[0])), ARRAYS)
    return _with_nulls(array, Ragged(Dense(flat, ARRAYS), offsets_of(lengths)))


def _is_number(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _with_nulls(array: Any, column: Column) -> Column:
    if not array.null_count:
        return column
    valid = array.is_valid().to_pylist()
    return Rows(
        [row if present else None for row, present in zip(column.rows(), valid, strict=True)]
    )


def _list_with_gaps(values: Any) -> Any:
    if values is None or values.null_count:
        return values and values.to_pylist()
    return values.to_numpy(zero_copy_only=False, writable=True)
