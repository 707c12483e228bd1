"""Elements from an Arrow array and its form; see `encode.py`."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from mploader.columns.arrow import arrow_of, numbers_of
from mploader.columns.text import TextColumn, as_objects
from mploader.columns.types import (
    ARRAYS,
    PYTHON,
    Column,
    Dense,
    Indices,
    RaggedColumn,
    Record,
    Rows,
    offsets_of,
)
from mploader.elements.structure import Layout
from mploader.sources.formats.store.classes import Classes, class_called
from mploader.sources.formats.store.encode import Form
from mploader.sources.io.damage import require


def is_view(form: Form) -> bool:
    """Whether decoding makes no object for each row."""
    if form[0] == "record":
        return all(map(is_view, form[3]))
    return is_view(form[2]) if form[0] == "runs" else form[0] in ("numbers", "values")


def decode(array: Any, form: Form, classes: Classes) -> Column:
    """The column may be a view of the array's memory."""
    match form:
        case ["none"]:
            return Rows([None] * len(array))
        case ["values"]:
            return TextColumn(array)
        case ["digits"]:
            return Rows(list(map(int, array.to_pylist())))
        case ["numbers", rows, [library, name], shape]:
            count = len(array)
            for _ in shape:
                array = array.flatten()
            return Dense(numbers_of(array, _dtype(library, name)).reshape(count, *shape), rows)
        case ["runs", as_arrays, inner]:
            return RaggedColumn(decode(array.flatten(), inner, classes), _offsets(array), as_arrays)
        case ["shaped", of_objects, inner]:
            return _shaped(array, of_objects, decode(array.field(1).flatten(), inner, classes))
        case ["record", name, keys, forms]:
            fields = [decode(array.field(i), inner, classes) for i, inner in enumerate(forms)]
            return Record(Layout(class_called(name, classes), tuple(keys)), fields, len(array))
        case ["pairs", name, inner]:
            return Rows(list(map(class_called(name, classes), _objects(array, inner, classes))))
        case ["optional", inner]:
            present = iter(_objects(array.drop_null(), inner, classes))
            return Rows(
                [next(present) if is_valid else None for is_valid in array.is_valid().to_pylist()]
            )
        case ["either", forms]:
            return _either(array, forms, classes)
    raise ValueError(f"it holds the unknown kind {form[0]!r}")


def _objects(array: Any, form: Form, classes: Classes) -> list[Any]:
    return own_rows_of(decode(array, form, classes), np.arange(len(array))).rows()


def own_rows_of(column: Column, rows: Indices) -> Column:
    """Those rows, in memory that is not the file's."""
    return column.take(rows).placed(np.empty)


def _dtype(library: str, name: Any) -> np.dtype[Any]:
    if library == "ml_dtypes":
        name = getattr(require(library, library, f"the dtype {name}"), name)
    dtype: np.dtype[Any] = (
        np.dtype(name) if library != "numpy" else np.lib.format.descr_to_dtype(name)
    )
    return dtype


def _offsets(lists: Any) -> Indices:
    if not len(lists):
        return offsets_of([])
    offsets = numbers_of(lists.offsets)
    return offsets - offsets[0]  # type: ignore[no-any-return]


def _shaped(array: Any, of_objects: bool, values: Column) -> Column:
    if of_objects:
        values = Dense(as_objects(own_rows_of(values, np.arange(len(values))).rows()), ARRAYS)
    assert isinstance(values, Dense)
    spans = zip(
        pairwise(_offsets(array.field(1)).tolist()), array.field(0).to_pylist(), strict=True
    )
    return Rows([values.whole(values.array[a:b].reshape(shape).copy()) for (a, b), shape in spans])


def _either(array: Any, forms: list[Form], classes: Classes) -> Column:
    _, codes, offsets = array.buffers()[:3]
    span = slice(array.offset, array.offset + len(array))
    which = np.frombuffer(codes, np.int8, span.stop)[span]
    places = np.frombuffer(offsets, np.int32, span.stop)[span]
    parts = [
        iter(_objects(array.field(index).take(arrow_of(places[which == index])), form, classes))
        for index, form in enumerate(forms)
    ]
    return Rows([next(parts[index]) for index in which.tolist()])


def row_reader(column: Column) -> Callable[[int], Any]:
    """For a view: gives a copy of one row, in a small part of the time that `take` needs."""
    if isinstance(column, Record):
        fields, build = list(map(row_reader, column.fields)), column.layout.build
        if column.layout.kind is dict:
            pairs = list(zip(column.layout.keys, fields, strict=True))
            return lambda row: {key: field(row) for key, field in pairs}
        return lambda row: build([field(row) for field in fields])
    if isinstance(column, Dense) and column.form == PYTHON:
        return column.array.item
    if isinstance(column, Dense) and column.form == ARRAYS:
        array = column.array
        return lambda row: array[row, ...].copy()
    if isinstance(column, TextColumn):
        return lambda row: column.array[row].as_py()
    if isinstance(column, RaggedColumn) and isinstance(column.values, Dense):
        values, offsets = column.values.array, column.offsets
        if column.as_arrays:
            return lambda row: values[offsets[row] : offsets[row + 1]].copy()
        if column.values.form == PYTHON:
            return lambda row: values[offsets[row] : offsets[row + 1]].tolist()
    return lambda row: own_rows_of(column, np.array([row])).rows()[0]
