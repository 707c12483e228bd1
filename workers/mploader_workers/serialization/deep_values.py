"""Pickling values that are nested deeper than Python may recurse."""

import gc
import operator
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

_LEVELS_AT_ONCE = 24
_BY_REFERENCE = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.FrameType,
)


class InnermostFirst:
    """Unpickles as `value`.

    Pickle does not enter an object that it has written already. So writing every few levels of the
    nest first, from the inside out, keeps it from ever going deep.
    """

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([*_landings(self._value), self._value], -1)


def _landings(value: Any) -> Iterator[Any]:
    """The objects that stand `_LEVELS_AT_ONCE` levels above the innermost or above another."""
    heights, path = {id(value): 0}, [(value, iter(_contents(value)))]
    while path:
        holder, rest = path[-1]
        for item in rest:
            if id(item) not in heights and (inside := _contents(item)):
                heights[id(item)] = 0
                path.append((item, iter(inside)))
                break
        else:
            path.pop()
            height = 1 + max((heights.get(id(item), 0) for item in _contents(holder)), default=0)
            if height >= _LEVELS_AT_ONCE:
                yield holder
            heights[id(holder)] = height % _LEVELS_AT_ONCE


def _contents(value: Any) -> list[Any]:
    if type(value) is np.ndarray and value.dtype.kind == "O":
        return list(value.flat)
    return [] if issubclass(type(value), _BY_REFERENCE) else gc.get_referents(value)
