"""Copies that make the elements of a column their holder's own."""

import gc
from functools import partial
from typing import Any

import numpy as np

from mploader.data.columns.arrow import TextColumn
from mploader.data.columns.convert import to_columns
from mploader.data.columns.nullable import Nullable
from mploader.data.columns.types import Column, Dense, RaggedColumn, Record, Rows
from mploader.data.elements.copying import IMMUTABLE, NotPlain, own_rows

_WORTH_COLUMNS = 32


def detached_rows(column: Column) -> list[Any]:
    """The elements, each in memory of its own, so that keeping one does not keep its chunk."""
    if isinstance(column, Record):
        return column.map(lambda field: Rows(detached_rows(field)), len(column)).rows()
    return own_rows(column.rows())


def built_rows(column: Column, held: list[list[Any]]) -> list[Any]:
    """The elements. `held` is given that list, and each list of fields that they were built from."""
    if isinstance(column, Record):
        column = column.map(lambda field: Rows(built_rows(field, held)), len(column))
    elif isinstance(column, RaggedColumn) and not column.as_arrays:
        column = RaggedColumn(Rows(built_rows(column.values, held)), column.offsets, False)
    held.append(column.rows())
    return held[-1]


def spare_of(column: Column) -> Column | None:
    """A copy that a function cannot change through the original's rows, if one is cheap to make."""
    try:
        if (
            type(column) is Rows
            and len(column) >= _WORTH_COLUMNS
            and _holds_arrays(column.items[0])
        ):
            column = to_columns(column)  # Several times as quick as to copy each array.
        return column.copy()
    except NotPlain:
        return None


def _holds_arrays(element: Any) -> bool:
    return type(element) in (dict, tuple) and np.ndarray in map(type, gc.get_referents(element))


def own_arrays(column: Column) -> Column:
    """The same elements, with the column's arrays copied now. Its objects are not."""
    if isinstance(column, Dense):
        column.write(array := np.empty(column.shape, column.dtype))
        return Dense(array, column.row_type)
    if isinstance(column, Record):
        return column.map(own_arrays, len(column))
    if isinstance(column, RaggedColumn):
        return RaggedColumn(own_arrays(column.values), column.offsets.copy(), column.as_arrays)
    if isinstance(column, Nullable):
        return Nullable(own_arrays(column.values), column.valid)
    return Rows(column.items.copy()) if isinstance(column, Rows) else column


def own_objects(column: Column, *, only_repeated: bool = False) -> Column:
    """Copies the objects in a column, which the user's functions and sources may still hold.

    A column's own arrays are always fresh. With `only_repeated`, objects are copied only where the
    column holds one of them twice: pickling parts it from other holders, but not from itself.
    """
    if isinstance(column, Dense) and not column.dtype.hasobject:
        return column
    if isinstance(column, Record):
        return column.map(partial(own_objects, only_repeated=only_repeated), len(column))
    if isinstance(column, RaggedColumn):
        values = own_objects(column.values, only_repeated=only_repeated)
        return RaggedColumn(values, column.offsets, column.as_arrays)
    if isinstance(column, Nullable):
        return Nullable(own_objects(column.values, only_repeated=only_repeated), column.valid)
    if isinstance(column, TextColumn):
        return column
    rows = column.rows()
    if only_repeated and not _repeats(rows):
        return column
    return Rows(own_rows(rows))


def _repeats(rows: list[Any]) -> bool:
    """Whether a changeable object occurs twice among `rows` and the containers in them."""
    seen: set[int] = set()
    pending: list[Any] = [rows]
    for values in pending:
        if IMMUTABLE.issuperset(map(type, values)):
            continue
        for value in values:
            kind = type(value)
            if kind in IMMUTABLE:
                continue
            if id(value) in seen:
                return True
            seen.add(id(value))
            if kind is dict:
                pending.append(value.values())
            elif kind is np.ndarray and value.dtype.kind == "O":
                pending.append(value.ravel())
            elif kind in (list, tuple):
                pending.append(value)
    return False
