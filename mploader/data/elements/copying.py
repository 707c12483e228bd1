"""Copies that make elements their holder's own, so that keeping or changing them is safe.

`own` copies all that it can. `plain_copy` runs no code of the user's classes, and is quicker.
"""

import copy
import pickle
from typing import Any

import numpy as np

from mploader.data.elements import tensors
from mploader.data.elements.structure import layout_of, rebuilds_exactly

IMMUTABLE = frozenset(
    {str, bytes, int, float, bool, complex, type(None), np.str_, np.bytes_}
    | {np.dtype(code).type for code in "?bBhHiIlLqQefdFDmM"}
)
_REFUSALS = (
    *(TypeError, ValueError, RuntimeError, OSError, copy.Error, pickle.PickleError),
    *(AttributeError, LookupError),
)
"""How objects refuse to be copied. A `__getattr__` that looks in a dict raises the last two."""

MOST_LEVELS = 32
FLAT = frozenset({bytearray, set})
_LONG_LIST = 16


def own(value: Any) -> Any:
    """An equal value that shares nothing changeable with `value`."""
    try:
        return _own(value)
    except RecursionError:
        return _own_nest(value)


def _own_nest(root: Any) -> Any:
    """Copies plain containers without recursion, so that they may be deep or hold themselves."""
    copies: dict[int, Any] = {}
    # Tuples are built once their items are, and the others are filled once all exist.
    changeable, pending = [], [root]
    while pending:
        value = pending[-1]
        if id(value) in copies:
            pending.pop()
        elif type(value) in (list, dict):
            copies[id(value)] = type(value)()
            changeable.append(value)
            pending[-1:] = value.values() if type(value) is dict else value
        elif type(value) is not tuple:
            copies[id(value)] = value if type(value) in IMMUTABLE else _deep_copy(value)
        elif missing := [item for item in value if id(item) not in copies]:
            pending += missing
        else:
            copies[id(value)] = tuple(copies[id(item)] for item in value)
    for value in changeable:
        if type(value) is dict:
            copies[id(value)].update((key, copies[id(item)]) for key, item in value.items())
        else:
            copies[id(value)].extend(copies[id(item)] for item in value)
    return copies[id(root)]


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
    except _REFUSALS:
        return value  # An open file, say: there can only be one.


def own_rows(rows: list[Any]) -> list[Any]:
    return rows.copy() if IMMUTABLE.issuperset(map(type, rows)) else list(map(own, rows))


def is_flat(items: list[Any]) -> bool:
    """A long list that begins and ends with plain values, as tokens do, is taken to hold no others."""
    if len(items) > _LONG_LIST:
        return type(items[0]) in IMMUTABLE and type(items[-1]) in IMMUTABLE
    return IMMUTABLE.issuperset(map(type, items))


class NotPlain(Exception):
    """A value holds an object that only its own code could copy."""


def plain_copy(value: Any, strict: bool = False, levels: int = MOST_LEVELS) -> Any:
    """With its arrays, tensors and containers copied. Other objects stay, or raise if `strict`."""
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.copy(order="K")
    if kind in FLAT or (kind is list and is_flat(value)):
        return value.copy()
    if below := levels - 1:
        if kind is dict:
            return {
                key: item if type(item) in IMMUTABLE else plain_copy(item, strict, below)
                for key, item in value.items()
            }
        if kind is list or kind is tuple:
            return kind([plain_copy(item, strict, below) for item in value])
        if tensors.is_plain_tensor(value):
            return value.clone()
        if kind is np.ndarray and value.dtype.kind == "O":
            items = (plain_copy(item, strict, below) for item in value.flat)
            return np.fromiter(items, object, value.size).reshape(value.shape)
        if (layout := layout_of(value)) is not None and rebuilds_exactly(layout, value):
            return layout.build(plain_copy(item, strict, below) for item in layout.children(value))
    if strict:
        raise NotPlain
    return value
