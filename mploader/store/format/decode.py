"""Elements from an Arrow array and its encoding; see `encode.py`."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from mploader.data.columns.arrow import TextColumn, arrow_of, as_objects, numbers_of
from mploader.data.columns.convert import concat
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
from mploader.data.elements.structure import Layout
from mploader.io.damage import require
from mploader.store.format.classes import Classes, class_called
from mploader.store.format.encode import Encoding

_LARGEST_ITEM = 1 << 31
"""NumPy has no dtype of so many bytes."""


def is_view(encoding: Encoding) -> bool:
    """Whether decoding makes no object for each row."""
    if encoding[0] == "record":
        return all(map(is_view, encoding[3]))
    return is_view(encoding[2]) if encoding[0] == "runs" else encoding[0] in ("numbers", "values")


def has_rows_of_one_size(encoding: Encoding) -> bool:
    """Whether each field is numbers that lie row after row. Arrow packs booleans into bits."""
    match encoding:
        case ["record", _, _, encodings]:
            return all(map(has_rows_of_one_size, encodings))
        case ["numbers", _, [library, name], shape]:
            dtype = _dtype(library, name)
            return dtype.kind != "b" and 0 < math.prod(shape) * dtype.itemsize < _LARGEST_ITEM
    return False


def decode(array: Any, encoding: Encoding, classes: Classes) -> Column:
    """The column may be a view of the array's memory."""
    match encoding:
        case ["none"]:
            return Rows([None] * len(array))
        case ["values"]:
            return TextColumn(array)
        case ["surrogates"]:
            return Rows([item.decode("utf-8", "surrogatepass") for item in array.to_pylist()])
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
        case ["record", name, keys, encodings]:
            fields = [decode(array.field(i), inner, classes) for i, inner in enumerate(encodings)]
            return Record(Layout(class_called(name, classes), tuple(keys)), fields, len(array))
        case ["pairs", name, inner]:
            return Rows(list(map(class_called(name, classes), _objects(array, inner, classes))))
        case ["optional", inner]:
            present = iter(_objects(array.drop_null(), inner, classes))
            return Rows(
                [next(present) if is_valid else None for is_valid in array.is_valid().to_pylist()]
            )
        case ["either", encodings]:
            return _either(array, encodings, classes)
    raise ValueError(f"it holds the unknown kind {encoding[0]!r}")


def _objects(array: Any, encoding: Encoding, classes: Classes) -> list[Any]:
    return own_rows_of(decode(array, encoding, classes), np.arange(len(array))).rows()


def own_rows_of(column: Column, rows: Indices) -> Column:
    """Those rows, in memory that is not the file's."""
    return column.take(rows).materialized(np.empty)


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


def _either(array: Any, encodings: list[Encoding], classes: Classes) -> Column:
    _, codes, offsets = array.buffers()[:3]
    span = slice(array.offset, array.offset + len(array))
    which = np.frombuffer(codes, np.int8, span.stop)[span]
    indices = np.frombuffer(offsets, np.int32, span.stop)[span]
    parts = [
        iter(
            _objects(array.field(index).take(arrow_of(indices[which == index])), encoding, classes)
        )
        for index, encoding in enumerate(encodings)
    ]
    return Rows([next(parts[index]) for index in which.tolist()])


def scattered_rows(views: list[Any], rows: list[int]) -> Column:
    """A copy of one row of each view, in a small part of the time that `take` needs for each."""
    first, pairs = views[0], zip(views, rows, strict=True)
    if isinstance(first, Record):
        fields = zip(*(view.fields for view in views), strict=True)
        return Record(first.layout, [scattered_rows(list(f), rows) for f in fields], len(rows))
    if isinstance(first, Dense):
        return _joined([view.array[row : row + 1] for view, row in pairs], first)
    if isinstance(first, TextColumn):
        return Rows([view.array[row].as_py() for view, row in pairs])
    if isinstance(first, RaggedColumn) and isinstance(first.values, Dense):
        runs = [view.values.array[view.offsets[row] : view.offsets[row + 1]] for view, row in pairs]
        offsets = offsets_of(list(map(len, runs)))
        return RaggedColumn(_joined(runs, first.values), offsets, first.as_arrays)
    return concat([own_rows_of(view, np.array([row])) for view, row in pairs])


def _joined(arrays: list[Array], like: Dense) -> Dense:
    return Dense(np.concatenate(arrays, dtype=like.array.dtype), like.row_type)
