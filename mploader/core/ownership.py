"""Copies that make elements their holder's own, so that keeping or changing them is safe."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from mploader.core import tensors
from mploader.core.columns import Column, Dense, Ragged, Record, Rows
from mploader.core.failure import Failure
from mploader.core.structure import layout_of, rebuilds_exactly

IMMUTABLE = frozenset(
    {str, bytes, int, float, bool, complex, type(None), np.str_, np.bytes_, Failure}
    | {np.dtype(code).type for code in "?bBhHiIlLqQefdFDmM"}
)


def own(value: Any) -> Any:
    """An equal value that shares nothing changeable with `value`."""
    try:
        return _own(value)
    except RecursionError:
        return _deep_copy(value)


def _own(value: Any) -> Any:
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy(order="A")
    if kind is dict:
        return {key: item if type(item) in IMMUTABLE else _own(item) for key, item in value.items()}
    if kind is list:
        return value.copy() if IMMUTABLE.issuperset(map(type, value)) else list(map(_own, value))
    if kind is np.ndarray and IMMUTABLE.issuperset(map(type, value.flat)):
        return value.copy()
    if tensors.is_plain_tensor(value):
        return value.clone()
    layout = layout_of(value)
    if layout is not None and rebuilds_exactly(layout, value):
        return layout.build(map(_own, layout.children(value)))
    return _deep_copy(value)


def _deep_copy(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:
        return value  # An open file, say: there can only be one.


def own_rows(rows: list[Any]) -> list[Any]:
    return rows.copy() if IMMUTABLE.issuperset(map(type, rows)) else list(map(own, rows))


def parted_rows(column: Column) -> list[Any]:
    """The elements, each in memory of its own, so that keeping one does not keep its chunk."""
    if isinstance(column, Record):
        return column.map(lambda field: Rows(parted_rows(field)), len(column)).rows()
    return own_rows(column.rows())


def own_objects(column: Column, *, only_repeated: bool = False) -> Column:
    """Copies the objects in a column, which the user's functions and sources may still hold.

    A column's own arrays are always fresh. With `only_repeated`, objects are copied only where the
    column holds one of them twice: pickling parts it from other holders, but not from itself.
    """
    if isinstance(column, Record):
        return column.map(
            lambda field: own_objects(field, only_repeated=only_repeated), len(column)
        )
    if isinstance(column, Ragged):
        values = own_objects(column.values, only_repeated=only_repeated)
        return Ragged(values, column.offsets, column.as_arrays)
    if isinstance(column, Dense) and not column.dtype.hasobject:
        return column
    rows = column.rows()
    if only_repeated and not _repeats(rows, set()):
        return column
    return Rows(own_rows(rows))


def _repeats(values: Any, seen: set[int]) -> bool:
    """Whether a changeable object occurs twice among `values` and the containers in them."""
    if IMMUTABLE.issuperset(map(type, values)):
        return False
    for value in values:
        kind = type(value)
        if kind in IMMUTABLE:
            continue
        if id(value) in seen:
            return True
        seen.add(id(value))
        if kind is dict:
            inside = value.values()
        elif kind is np.ndarray and value.dtype.kind == "O":
            inside = value.ravel()
        else:
            inside = value if kind in (list, tuple) else ()
        if _repeats(inside, seen):
            return True
    return False
