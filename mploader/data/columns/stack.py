"""Stacking elements into a batch, with or without padding."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from mploader.data.columns.arrow import TextColumn, as_objects
from mploader.data.columns.convert import to_columns
from mploader.data.columns.dtypes import (
    NUMBERS,
    Block,
    batch_array,
    blocks_of,
    common_dtype,
    is_array_like,
    is_uneven,
    is_untyped,
)
from mploader.data.columns.form import UNKNOWN_FORM, Form, null_error
from mploader.data.columns.padding import Mismatch, Padding, unequal
from mploader.data.columns.types import Array, Column, Dense, RaggedColumn, Record, Rows
from mploader.data.elements import sparse, tensors
from mploader.data.elements.structure import layout_of
from mploader.data.elements.times import TIMES, as_times


def stack_all(column: Column, size: int, padding: Padding | None, form: Form) -> Column:
    """A batch of each `size` rows of a converted column, whose length is a multiple of that."""
    count = len(column) // size
    if isinstance(column, Record):
        layout = column.layout
        if padding is None and column.is_dense:
            views: list[Any] = [field.stack(size) for field in column.fields]
            if None not in views:
                return Record(layout, views, count)
        fields = [
            stack_all(field, size, padding and padding.field(layout, i, form.path), own)
            for i, (field, own) in enumerate(zip(column.fields, form.fields(layout), strict=True))
        ]
        return Record(layout, fields, count)
    if (batches := _stacked(column, size, padding, form)) is not None:
        return batches
    bounds = pairwise(range(0, len(column) + 1, size))
    return Rows([stack(column.slice(start, stop), padding, form) for start, stop in bounds])


def stack(column: Column, padding: Padding | None = None, form: Form = UNKNOWN_FORM) -> Any:
    """One batch of all the rows."""
    column, path = to_columns(column, keep_order=False), form.path
    if isinstance(column, Record):
        return stack_all(column, len(column), padding, form).rows()[0]
    if (batches := _stacked(column, len(column), padding, form)) is not None:
        return batches.rows()[0]
    if padding is not None and isinstance(column, RaggedColumn) and column.as_arrays:
        return _pad_ragged(column, padding, path)
    items = column.rows()
    if (padding is None or padding.shapes is None) and is_all_text(items):
        return as_objects(items)
    if any(item is None for item in items):
        return _with_nulls(items, padding, form)
    record = as_record(items, path)
    return _stack_leaves(items, padding, form) if record is None else stack(record, padding, form)


def _stacked(column: Column, size: int, padding: Padding | None, form: Form) -> Column | None:
    """With no schema, a batch of only nulls has no type in a list of rows, so it gets none here."""
    batches = column.stack(size, padding)
    if isinstance(column, TextColumn) and isinstance(batches, Dense) and not form.holds_times:
        return None if np.isnat(batches.array).all(axis=1).any() else batches
    return batches


def _with_nulls(items: list[Any], padding: Padding | None, form: Form) -> Array:
    """None stays among text and other objects, and is NaT among times. Nothing else can hold it."""
    times = as_times(items)
    if not form.takes_nulls or (times is None and any(map(_refuses_nulls, items))):
        raise null_error(form.path).at([item is None for item in items].index(True))
    _batch_shape([np.empty(())], padding, form.path)
    if times is None and form.holds_times:
        return np.full(len(items), "NaT", form.schema.dtype)
    return as_objects(items) if times is None else times


def _refuses_nulls(item: Any) -> bool:
    if item is None or isinstance(item, (str, bytes)):
        return False
    is_array = isinstance(item, (*NUMBERS, list, np.ndarray)) or tensors.is_tensor(item)
    return is_array or sparse.is_sparse(item) or layout_of(item) is not None


def check_items(items: list[Any], arrays: list[Any], form: Form) -> None:
    """Refuses a null inside lists of numbers or times. `arrays` were made of the `items`."""
    if not any(array.dtype == object for array in arrays):
        return
    has_numbers = any(array.dtype != object and all(array.shape) for array in arrays)
    nulls: list[int] = []
    for row, (item, array) in enumerate(zip(items, arrays, strict=True)):
        for _, block in blocks_of(array) if isinstance(item, list) else ():
            kinds = set(map(type, block.flat)) if block.dtype.hasobject else {block.dtype.type}
            has_numbers |= block.size > 0 and any(issubclass(k, (*NUMBERS, *TIMES)) for k in kinds)
            nulls += [row] * (type(None) in kinds)
    if nulls and (has_numbers or form.has_dtype("biufMm")):
        raise null_error(form.path).at(nulls[0])


def is_all_text(items: list[Any]) -> bool:
    return {str, bytes}.issuperset(map(type, items))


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


def _pad_ragged(column: RaggedColumn, padding: Padding, path: str) -> Any:
    assert isinstance(column.values, Dense)
    values, lengths = padding.widened(column.values.array, path), np.diff(column.offsets)
    longest = int(lengths.argmax())
    try:
        shape = padding.shape([(int(lengths[longest]), *values.shape[1:])], path)
    except Mismatch:
        return _stack_leaves(column.rows(), padding, Form(path=path))  # Names the row at fault.
    out = padding.blank((len(column), *shape), values.dtype, None, path)
    corner = out[(slice(None), slice(None), *map(slice, values.shape[1:]))]
    corner[np.arange(shape[0]) < lengths[:, None]] = values
    return out


def _stack_leaves(items: list[Any], padding: Padding | None, form: Form) -> Any:
    path = form.path
    if all(map(sparse.is_sparse, items)):
        return _stack_sparse(items, padding, path)
    if all(map(tensors.is_tensor, items)):
        return _stack_tensors(items, padding, path)
    if not any(map(is_array_like, items)):
        _batch_shape([np.empty(())], padding, path)
        if all(isinstance(item, np.void) and item.dtype == items[0].dtype for item in items):
            return np.array(items, items[0].dtype)  # The rows of a structured array.
        return _one_each(items)
    arrays = [item if isinstance(item, np.ndarray) else batch_array(item) for item in items]
    check_items(items, arrays, form)
    if padding is not None:
        if _are_nested(arrays):
            return _pad_nested(arrays, padding, path)
        arrays = _with_empty_rows_shaped(arrays, items, padding)
    shape, dtype = _batch_shape(arrays, padding, path), _dtype_of(arrays)
    if padding is not None and padding.dtype_for(dtype) is not dtype:
        arrays = [padding.widened(array.astype(dtype), path) for array in arrays]
        dtype = arrays[0].dtype
    if padding is None or all(array.shape == shape for array in arrays):
        out = np.empty((len(arrays), *shape), dtype)
    else:
        out = padding.blank((len(arrays), *shape), dtype, _sample(arrays), path)
    if any(isinstance(array, np.ma.MaskedArray) for array in arrays):
        out = np.ma.MaskedArray(out, mask=False)
    for row, array in enumerate(arrays):
        corner: Any = (row, *map(slice, array.shape), ...)
        out[corner] = array
    return out


def _dtype_of(arrays: list[Array]) -> np.dtype[Any]:
    return common_dtype([array for array in arrays if not is_untyped(array)] or arrays)


def _sample(arrays: list[Array]) -> Any:
    return next((array.flat[0] for array in arrays if array.size), None)


def _are_nested(arrays: list[Array]) -> bool:
    """Whether inner lengths differ, or empty inner lists stand beside deeper ones."""
    if any(array.dtype.hasobject and is_uneven(array) for array in arrays):
        return True
    ranks = {array.ndim for array in arrays if array.shape != (0,)}
    return len(ranks) > 1 and any(array.ndim > 1 and is_untyped(array) for array in arrays)


def _pad_nested(arrays: list[Array], padding: Padding, path: str) -> Array:
    rows = [list(blocks_of(array)) for array in arrays]
    rank = max(len(block.extent) for blocks in rows for block in blocks)
    shapes = []
    for row, blocks in enumerate(rows):
        if any(block.array.size and len(block.extent) < rank for block in blocks):
            raise Mismatch(f"cannot batch {path}: its lists are not all equally deep").at(row)
        extents = [(*block.extent, *[0] * rank)[:rank] for block in blocks]
        shapes.append(tuple(map(max, zip(*extents, strict=True))))
    filled = [
        Block((row, *at), padding.widened(array, path))
        for row, blocks in enumerate(rows)
        for at, array in blocks
        if array.size
    ]
    values = [block.array for block in filled]
    dtype = common_dtype(values) if values else _dtype_of_padding(padding) or np.dtype(float)
    out = padding.blank((len(rows), *padding.shape(shapes, path)), dtype, _sample(values), path)
    for at, array in filled:
        corner: Any = (*at, *map(slice, array.shape))
        out[corner] = array
    return out


def _dtype_of_padding(padding: Padding) -> np.dtype[Any] | None:
    return np.asarray(padding.number).dtype if isinstance(padding.number, NUMBERS) else None


def _with_empty_rows_shaped(arrays: list[Array], items: list[Any], padding: Padding) -> list[Array]:
    """An empty list stands for no rows of whatever its neighbours hold, or the padding describes."""
    model = next((array for array in arrays if array.shape != (0,)), None)
    rank = np.size(padding.shapes) if model is None else model.ndim
    dtype = None if model is None else model.dtype
    if model is None and rank == 1:
        dtype = _dtype_of_padding(padding)
    return [
        np.zeros((0,) * rank, dtype or array.dtype)
        if array.shape == (0,) and (rank > 1 or (model is None and isinstance(item, list) and rank))
        else array
        for array, item in zip(arrays, items, strict=True)
    ]


def _one_each(items: list[Any]) -> Array:
    """Scalars as an array of numbers or times if they all are, and else of objects."""
    return batch_array(
        [item[()] if isinstance(item, np.ndarray) and not item.ndim else item for item in items]
    )


def _batch_shape(items: Sequence[Any], padding: Padding | None, path: str) -> tuple[int, ...]:
    shapes = [tuple(item.shape) for item in items]
    if padding is not None:
        return padding.shape(shapes, path)
    for row, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise unequal(path, shapes[0], shape).at(row)
    return shapes[0]


def _stack_sparse(items: list[Any], padding: Padding | None, path: str) -> Any:
    shape = _batch_shape(items, padding, path)
    if padding is not None and padding.number and any(item.shape != shape for item in items):
        raise Mismatch(
            f"{path} is sparse, so it can be padded only with 0, and not with {padding.number!r}; "
            "make it dense in a map, or give it 0 in a dict of padding_values"
        )
    parts = [item.tocoo() for item in items]
    if (dtype := common_dtype([part.data for part in parts])).hasobject:
        raise no_common_dtype(path, items)
    return sparse.stack([part.astype(dtype, copy=False) for part in parts], shape)


def _stack_tensors(items: list[Any], padding: Padding | None, path: str) -> Any:
    import torch

    shape, items = _batch_shape(items, padding, path), in_one_dtype(items, path)
    if padding is not None and shape:
        items = [padding.widened(item, path) for item in items]
    if padding is not None and any(item.shape != shape for item in items):
        value = padding.scalar(_numpy_dtype(items[0]), path).item()
        blanks = [item.new_full(shape, value) for item in items]
        for blank, item in zip(blanks, items, strict=True):
            blank[tuple(map(slice, item.shape))] = item
        items = blanks
    return torch.stack(items)


def _numpy_dtype(tensor: Any) -> np.dtype[Any]:
    """One that holds all of a tensor's values."""
    if tensor.is_floating_point() or tensor.is_complex():
        return np.dtype(complex if tensor.is_complex() else float)
    return np.dtype(tensors.dtype_name(tensor))


def in_one_dtype(items: list[Any], path: str) -> list[Any]:
    """Tensors in the dtype that torch would join them in, unless that would round an integer."""
    import torch

    if len({item.dtype for item in items}) == 1:
        return items
    items_with_values = [item for item in items if item.numel()] or items
    floats = [item for item in items_with_values if _numpy_dtype(item).kind in "fc"]
    integers = [item for item in items_with_values if _numpy_dtype(item).kind not in "fc"]
    if floats:
        dtype = reduce(torch.promote_types, {item.dtype for item in floats})
        if all(item.to(dtype).tolist() == item.tolist() for item in integers):
            return [item.to(dtype) for item in items]
    arrays = [item.cpu().numpy() for item in integers]
    exact = common_dtype(arrays + [np.empty(0, _numpy_dtype(item)) for item in floats])
    if exact.hasobject:
        raise no_common_dtype(path, items)
    return [item.to(getattr(torch, exact.name)) for item in items]


def no_common_dtype(path: str, arrays: Sequence[Any]) -> Mismatch:
    dtypes = " and ".join(sorted({str(array.dtype) for array in arrays}))
    return Mismatch(
        f"{path} has values of {dtypes}, and no dtype holds them all without rounding an integer; "
        "convert them to one dtype in a map"
    )
