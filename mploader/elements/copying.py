"""Copies that make elements their holder's own, so that keeping or changing them is safe."""

import copy
from typing import Any

import numpy as np

from mploader.elements import tensors
from mploader.elements.structure import layout_of, rebuilds_exactly

IMMUTABLE = frozenset(
    {str, bytes, int, float, bool, complex, type(None), np.str_, np.bytes_}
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
