"""Stacking elements so that sequences become `Ragged`, and each field has one form in every batch."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from mploader.data.columns.arrow import TextColumn, as_objects
from mploader.data.columns.convert import as_ragged, to_columns
from mploader.data.columns.dtypes import (
    batch_array,
    blocks_of,
    concatenated,
    is_array_like,
    is_uneven,
)
from mploader.data.columns.form import Form, find_nulls, null_error
from mploader.data.columns.padding import Mismatch
from mploader.data.columns.stack import (
    as_record,
    check_items,
    in_one_dtype,
    is_all_text,
    stack,
    stack_all,
)
from mploader.data.columns.types import (
    ARRAYS,
    Array,
    Column,
    Dense,
    Indices,
    RaggedColumn,
    Record,
    Rows,
    offsets_of,
)
from mploader.data.elements import tensors
from mploader.data.elements.ragged import Ragged
from mploader.data.elements.spec import Spec
from mploader.data.elements.structure import Layout, layout_of
from mploader.data.elements.times import TIMES

_RAGGED = Layout(Ragged, (0, 1))


def stack_ragged(column: Column, size: int, form: Form) -> Column:
    """A batch of each `size` rows of a converted column, whose length is a multiple of that."""
    count = len(column) // size
    if isinstance(column, Record) and _holds_scalars(column):
        return stack_all(column, size, None, form)
    if isinstance(column, Record):
        pairs = zip(column.fields, form.fields(column.layout), strict=True)
        return Record(
            column.layout, [stack_ragged(field, size, own) for field, own in pairs], count
        )
    bounds = pairwise(range(0, len(column) + 1, size))
    if (
        not form.is_stacked
        and isinstance(column, RaggedColumn)
        and isinstance(column.values, TextColumn)
        and (
            form.holds_times
            or not column.values.holds_times
            or np.diff(column.offsets[::size]).all()
        )
    ):
        parts: list[Any] = [column.slice(start, stop) for start, stop in bounds]
        return Rows([Ragged(part.values.as_array(), part.offsets) for part in parts])
    if not form.is_stacked and (runs := as_ragged(column)) is not None:
        cuts = runs.offsets[::size]
        offsets = (
            runs.offsets[np.arange(count)[:, None] * size + np.arange(size + 1)] - cuts[:-1, None]
        )
        return Record(_RAGGED, [RaggedColumn(runs.values, cuts), Dense(offsets, ARRAYS)], count)
    if isinstance(column, Dense) and (form.is_stacked or len(column.shape) == 1):
        return stack_all(column, size, None, form)
    if isinstance(column, TextColumn) and not column.batch_size:
        return stack_all(column, size, None, form)
    return Rows([_one_batch(column.slice(start, stop).rows(), form) for start, stop in bounds])


def _holds_scalars(record: Record) -> bool:
    fields: Any = record.fields
    return record.is_dense and all(len(field.shape) == 1 for field in fields)


def ragged_batch_of(column: Column, form: Form) -> Any:
    return stack_ragged(to_columns(column, keep_order=False), len(column), form).rows()[0]


def _one_batch(items: list[Any], form: Form) -> Any:
    if is_all_text(items):
        return as_objects(items)
    if any(item is None for item in items):
        return stack(Rows(items), None, form)
    if (record := as_record(items, form.path)) is not None:
        return ragged_batch_of(record, form)
    for row, path in find_nulls(Rows(items), form).items():
        raise null_error(path).at(row)
    if form.is_stacked or not any(map(_is_sequence, items)):
        return stack(Rows(items), None, form)
    return _joined(items, form)


def _is_sequence(item: Any) -> bool:
    return is_array_like(item) or (tensors.is_tensor(item) and item.ndim > 0)


def _as_array(item: Any, form: Form) -> Any:
    return item if not isinstance(item, list) else batch_array(item) if item else form.empty_row()


def _joined(items: list[Any], form: Form) -> Ragged:
    if not all(is_sequence := list(map(_is_sequence, items))):
        message = f"cannot batch {form.path}: one is a sequence, and another is a single value"
        raise Mismatch(message).at(is_sequence.index(not is_sequence[0]) if any(is_sequence) else 0)
    offsets = offsets_of(list(map(len, items)))
    arrays = [_as_array(item, form) for item in items]
    check_items(items, arrays, form)
    # An empty row says nothing about the dtype, or about the other axes.
    typed = {row: array for row, array in enumerate(arrays) if len(array)}
    parts = list(typed.values()) or arrays[:1]
    for row, array in typed.items():
        if (differs := array.shape[1:] != parts[0].shape[1:]) or is_uneven(array):
            if not differs or any(isinstance(item, list) or is_uneven(item) for item in items):
                return _nested(items, offsets, form)
            raise Mismatch(
                f"cannot batch {form.path}: shapes {tuple(parts[0].shape)} and {tuple(array.shape)} "
                "differ past their first axis; padded_batch pads them"
            ).at(row)
    if all(map(tensors.is_tensor, parts)):
        import torch

        return Ragged(torch.cat(in_one_dtype(parts, form.path)), torch.from_numpy(offsets))
    return Ragged(concatenated(list(map(np.asarray, parts))), offsets)


def _nested(items: list[Any], offsets: Indices, form: Form) -> Ragged:
    """A `Ragged` whose values are a `Ragged` of all the inner lists."""
    try:
        inner = _joined([each for item in items for each in item], form)
    except Mismatch as error:
        raise error.at(int(np.searchsorted(offsets, error.row, "right")) - 1) from None
    return Ragged(inner, offsets)


def rows_by_form(column: Column, form: Form) -> list[Indices]:
    """The rows of a converted column, in groups that stack as each of their rows would alone."""
    labels = [each for each in _labels(column, form) if (each != each[0]).any()]
    if not labels:
        return [np.arange(len(column))]
    groups = np.unique(np.array(labels, np.int64), axis=1, return_inverse=True)[1].ravel()
    return np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])


def _labels(column: Column, form: Form) -> Iterator[Array]:
    if isinstance(column, Record) and column.is_dense:
        return
    if isinstance(column, Record):
        for field, own in zip(column.fields, form.fields(column.layout), strict=True):
            yield from _labels(field, own)
    elif isinstance(column, RaggedColumn) and (
        column.as_arrays or isinstance(column.values, TextColumn)
    ):
        if form.is_stacked:
            yield np.diff(column.offsets)
        elif isinstance(column.values, TextColumn) and column.values.holds_times:
            yield (np.diff(column.offsets) == 0) & (not form.holds_times)
    elif isinstance(column, TextColumn) and column.holds_times and not form.holds_times:
        yield np.isnat(column.as_array())
    elif not isinstance(column, (Dense, TextColumn)):
        rows = column.rows()
        if not {str, bytes, type(None)}.issuperset(map(type, rows)):
            numbers: dict[Hashable, int] = {}
            yield np.array([numbers.setdefault(_form_of(row, form), len(numbers)) for row in rows])


def _form_of(value: Any, form: Form) -> Hashable:
    """None for whatever goes into an array of objects."""
    if (layout := layout_of(value)) is not None:
        return layout, *map(_form_of, layout.children(value), form.fields(layout))
    if isinstance(value, (str, bytes)):
        return None
    if isinstance(value, (int, float, complex, *TIMES)):
        value = batch_array(value)
    value = _as_array(value, form)
    if not (isinstance(value, (np.ndarray, np.generic)) or tensors.is_tensor(value)):
        return None
    if not form.is_stacked and is_uneven(value):
        blocks = [block for block in blocks_of(value) if block.array.size]
        return frozenset((str(block.array.dtype), len(block.extent)) for block in blocks)
    shape = tuple(value.shape)
    return str(value.dtype), len(shape), shape if form.is_stacked else shape[1:]


def ragged_spec(spec: Any, size: int | None, form: Form) -> Any:
    if (layout := layout_of(spec)) is not None:
        pairs = zip(layout.children(spec), form.fields(layout), strict=True)
        return layout.build(ragged_spec(child, size, own) for child, own in pairs)
    if form.is_stacked or spec.sparse or not spec.shape:
        return Spec((size, *spec.shape), spec.dtype, spec.sparse)
    offsets = Spec((size and size + 1,), np.dtype(np.int64))
    return Ragged(spec.with_shape((None, *spec.shape[1:])), offsets)
