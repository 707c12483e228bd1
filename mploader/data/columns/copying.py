"""Copies that make the elements of a column their holder's own."""

import gc
from typing import Any

import numpy as np

from mploader.data.columns.text import TextColumn
from mploader.data.columns.types import (
    PYTHON,
    SCALARS,
    Column,
    Dense,
    Nullable,
    RaggedColumn,
    Record,
    Rows,
)
from mploader.data.elements.copying import IMMUTABLE, own_rows
from mploader.data.elements.sharing import NotPlain, plain_copy

_WORTH_A_SPARE_BYTES = 1 << 16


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
        return _spare(column)
    except NotPlain:
        return None


def _spare(column: Column) -> Column:
    if isinstance(column, Record):
        return column.map(_spare, len(column))
    if isinstance(column, (TextColumn, Nullable)):
        return column
    if isinstance(column, Dense) and column.row_type in (PYTHON, SCALARS):
        return column
    if isinstance(column, Rows):
        kinds = set(map(type, column.items))
        if kinds <= IMMUTABLE:
            return column
        if kinds == {dict} and IMMUTABLE.issuperset(map(type, gc.get_referents(*column.items))):
            return Rows(list(map(dict.copy, column.items)))
    if isinstance(column, RaggedColumn) and not column.as_arrays:
        return RaggedColumn(_spare(column.values), column.offsets, False)
    if column.nbytes > _WORTH_A_SPARE_BYTES * len(column):
        raise NotPlain
    if isinstance(column, Dense) and not column.dtype.hasobject:
        return Dense(column.array.copy(), column.row_type)
    if isinstance(column, RaggedColumn):
        return RaggedColumn(Dense(column.dense.array.copy(), column.dense.row_type), column.offsets)
    return Rows([plain_copy(row, strict=True) for row in column.rows()])


def own_objects(column: Column, *, only_repeated: bool = False) -> Column:
    """Copies the objects in a column, which the user's functions and sources may still hold.

    A column's own arrays are always fresh. With `only_repeated`, objects are copied only where the
    column holds one of them twice: pickling parts it from other holders, but not from itself.
    """
    if isinstance(column, Record):
        return column.map(
            lambda field: own_objects(field, only_repeated=only_repeated), len(column)
        )
    if isinstance(column, RaggedColumn):
        values = own_objects(column.values, only_repeated=only_repeated)
        return RaggedColumn(values, column.offsets, column.as_arrays)
    if isinstance(column, Nullable):
        return Nullable(own_objects(column.values, only_repeated=only_repeated), column.valid)
    if isinstance(column, TextColumn) or (isinstance(column, Dense) and not column.dtype.hasobject):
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
