"""Stacking elements into a batch, with or without padding."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mploader.columns.convert import to_columns
from mploader.columns.padding import Mismatch, Padding, unequal
from mploader.columns.text import TextColumn, as_objects
from mploader.columns.types import Array, Column, Dense, Nullable, RaggedColumn, Record, Rows
from mploader.elements import sparse, tensors
from mploader.elements.structure import is_other_mapping, layout_of

_NUMBERS = (bool, int, float, complex, np.number, np.bool_, np.datetime64)


def stack_all(column: Column, size: int, padding: Padding | None, path: str = "element") -> Column:
    """A batch of each `size` rows of a converted column, whose length is a multiple of that."""
    count = len(column) // size
    if isinstance(column, Record):
        layout = column.layout
        fields = [
            stack_all(
                field, size, padding and padding.field(layout, i, path), layout.path(path, key)
            )
            for i, (key, field) in enumerate(zip(layout.keys, column.fields, strict=True))
        ]
        return Record(layout, fields, count)
    if _is_stacked(column) and (padding is None or padding.to_longest):
        assert isinstance(column, Dense)
        return column.reshaped((count, size, *column.shape[1:]))
    if (
        isinstance(column, TextColumn)
        and not column.batch_size
        and (padding is None or padding.shapes is None)
    ):
        return TextColumn(column.array, size)
    bounds = pairwise(range(0, len(column) + 1, size))
    return Rows([stack(column.slice(start, stop), padding, path) for start, stop in bounds])


def _is_stacked(column: Column) -> bool:
    """Whether the column's array is a batch as it stands. Single strings become objects."""
    return isinstance(column, Dense) and (len(column.shape) > 1 or column.dtype.kind not in "USOT")


def stack(column: Column, padding: Padding | None = None, path: str = "element") -> Any:
    """One batch of all the rows."""
    column = to_columns(column, keep_order=False)
    whole = _is_stacked(column) and (padding is None or padding.to_longest)
    if whole or isinstance(column, Record):
        return stack_all(column, len(column), padding, path).rows()[0]
    if padding is not None and isinstance(column, RaggedColumn) and column.as_arrays:
        return _pad_ragged(column, padding, path)
    items = column.rows()
    if (padding is None or padding.shapes is None) and is_all_text(items):
        return as_objects(items)
    record = as_record(items if padding is None else as_dicts(items), path)
    return _stack_leaves(items, padding, path) if record is None else stack(record, padding, path)


def is_all_text(items: list[Any]) -> bool:
    return {str, bytes}.issuperset(map(type, items))


def as_dicts(items: list[Any]) -> list[Any]:
    """With a dict in place of any other mapping, such as a tokenizer's `BatchEncoding`."""
    others = {kind for kind in set(map(type, items)) if is_other_mapping(kind)}
    return [dict(item) if type(item) in others else item for item in items] if others else items


def other_mappings(column: Column, path: str = "element") -> str | None:
    """The path of a field of mappings that are not dicts, in a converted column."""
    if isinstance(column, Record):
        paths = (column.layout.path(path, key) for key in column.layout.keys)
        return next(filter(None, map(other_mappings, column.fields, paths)), None)
    return path if isinstance(column, Rows) and is_other_mapping(type(column.items[0])) else None


def as_record(items: list[Any], path: str) -> Record | None:
    """The elements of a batch, field by field; or None if they are leaves."""
    layout = layout_of(items[0])
    for row, other in enumerate(map(layout_of, items)):
        if not (other is None if layout is None else layout.matches(other)):
            first, second = layout or "a single value", other or "a single value"
            raise Mismatch(f"cannot batch {path}: one is {first}, and another is {second}").at(row)
    if layout is None:
        return None
    fields = [Rows(list(field)) for field in zip(*map(layout.children, items), strict=True)]
    return Record(layout, fields, len(items))


def nullable_numbers(column: Column, path: str = "element") -> str | None:
    """The path of a field of numbers that has nulls, in a converted column."""
    if isinstance(column, Record):
        paths = (column.layout.path(path, key) for key in column.layout.keys)
        return next(filter(None, map(nullable_numbers, column.fields, paths)), None)
    has_numbers = isinstance(column, Nullable) and isinstance(column.values, (Dense, RaggedColumn))
    return path if has_numbers else None


def _pad_ragged(column: RaggedColumn, padding: Padding, path: str) -> Any:
    assert isinstance(column.values, Dense)
    values, lengths = column.values.array, np.diff(column.offsets)
    longest = int(lengths.argmax())
    try:
        shape = padding.shape([(int(lengths[longest]), *values.shape[1:])], path)
    except Mismatch:
        return _stack_leaves(column.rows(), padding, path)  # Names the first row at fault.
    out = padding.blank((len(column), *shape), values.dtype, None, path)
    corner = out[(slice(None), slice(None), *map(slice, values.shape[1:]))]
    corner[np.arange(shape[0]) < lengths[:, None]] = values
    return out


def _stack_leaves(items: list[Any], padding: Padding | None, path: str) -> Any:
    if all(map(sparse.is_sparse, items)):
        return sparse.stack(items, _batch_shape(items, padding, path))
    if all(map(tensors.is_tensor, items)):
        return _stack_tensors(items, _batch_shape(items, padding, path), padding)
    if any(item is None for item in items) or not any(map(is_array_like, items)):
        _batch_shape([np.empty(())], padding, path)
        return _one_each(items)
    arrays = [item if isinstance(item, np.ndarray) else to_array(item) for item in items]
    arrays = arrays if padding is None else _with_empty_rows_shaped(arrays, items, padding)
    shape = _batch_shape(arrays, padding, path)
    # An empty list says nothing about the dtype.
    typed = [
        a for a, item in zip(arrays, items, strict=True) if a.size or not isinstance(item, list)
    ]
    dtype = common_dtype(typed or arrays)
    if padding is None and any(isinstance(array, np.ma.MaskedArray) for array in arrays):
        return np.ma.stack(arrays)
    sample = next((array.flat[0] for array in arrays if array.size), None)
    out = (padding or Padding()).blank((len(arrays), *shape), dtype, sample, path)
    for row, array in enumerate(arrays):
        corner: Any = (row, *map(slice, array.shape), ...)
        out[corner] = array
    return out


def _with_empty_rows_shaped(arrays: list[Array], items: list[Any], padding: Padding) -> list[Array]:
    """An empty list stands for no rows of whatever its neighbours hold, or the padding describes."""
    model = next((array for array in arrays if array.shape != (0,)), None)
    rank = np.size(padding.shapes) if model is None else model.ndim
    dtype = None if model is None else model.dtype
    if model is None and rank == 1 and isinstance(padding.values, _NUMBERS):
        dtype = np.asarray(padding.values).dtype
    return [
        np.zeros((0,) * rank, dtype or array.dtype)
        if array.shape == (0,) and (rank > 1 or (model is None and isinstance(item, list) and rank))
        else array
        for array, item in zip(arrays, items, strict=True)
    ]


def _one_each(items: list[Any]) -> Array:
    """Scalars as an array of numbers if they all are, and else of objects."""
    return to_array(
        [item[()] if isinstance(item, np.ndarray) and not item.ndim else item for item in items]
    )


def is_array_like(item: Any) -> bool:
    return isinstance(item, list) or (isinstance(item, np.ndarray) and item.ndim > 0)


def common_dtype(arrays: list[Array]) -> np.dtype[Any]:
    dtypes = {array.dtype for array in arrays}
    if len({dtype.kind in "biufc" or dtype.kind for dtype in dtypes}) > 1:
        return np.dtype(object)  # NumPy would turn the numbers into text.
    return dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes)


def _batch_shape(items: Sequence[Any], padding: Padding | None, path: str) -> tuple[int, ...]:
    shapes = [tuple(item.shape) for item in items]
    if padding is not None:
        return padding.shape(shapes, path)
    for row, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise unequal(path, shapes[0], shape).at(row)
    return shapes[0]


def _stack_tensors(items: list[Any], shape: tuple[int, ...], padding: Padding | None) -> Any:
    import torch

    if padding is not None:
        value = 0 if padding.values is None else np.asarray(padding.values).item()
        blanks = [item.new_full(shape, value) for item in items]
        for blank, item in zip(blanks, items, strict=True):
            blank[tuple(map(slice, item.shape))] = item
        items = blanks
    return torch.stack(items)


def to_array(value: Any) -> Array:
    """An array of nested lists: numeric if all they hold is, else of objects as deep as is even."""
    shape: list[int] = []
    level = [value]
    while (
        level and all(isinstance(item, list) for item in level) and len(set(map(len, level))) == 1
    ):
        shape.append(len(level[0]))
        level = [item for row in level for item in row]
    kinds = set(map(type, level))
    if all(issubclass(kind, (*_NUMBERS, np.ndarray)) for kind in kinds):
        arrays = [item for item in level if isinstance(item, np.ndarray)]
        shapes = {array.shape for array in arrays} | ({()} if len(arrays) < len(level) else set())
        if len(shapes) <= 1:
            array = np.array(level)
            # Integers too far apart for any integer dtype would be rounded to floats.
            if not (kinds == {int} and array.dtype.kind == "f"):
                return array.reshape(*shape, *array.shape[1:]) if shape else array[0, ...]
    return np.fromiter(level, object, len(level)).reshape(shape)
