"""Checks on the arguments that users pass."""

import functools
import inspect
import math
import numbers
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_UNITS = {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate(["", "k", "m", "g", "t"])
    for suffix, base in [("", 1024), ("b", 1000), ("ib", 1024)]
}


def integer(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, not {number}")
    if abs(number) >= 1 << 63:
        raise ValueError(f"{name} must fit in 64 bits, and {number} does not")
    return number


def seed(value: Any) -> int | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Integral) or not -(1 << 63) <= int(value) < 1 << 64:
        raise TypeError(f"seed must be an integer of at most 64 bits, not {value!r}")
    return int(value)


def amount(name: str, value: Any) -> float:
    """A finite number that is not negative."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value!r}")
    return float(value)


def number(name: str, value: Any) -> float:
    """A finite number. An integer stays one."""
    if isinstance(value, numbers.Integral):
        return integer(name, value)
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def number_by_key(name: str, value: Any) -> float | dict[Any, float]:
    """One number for all the fields of a dict, or one each for some of them."""
    if isinstance(value, Mapping):
        return {key: number(f"{name}[{key!r}]", each) for key, each in value.items()}
    return number(name, value)


def is_async(fn: Any) -> bool:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def function(name: str, value: Any, may_be_async: bool = False) -> Callable[..., Any]:
    if not callable(value):
        hint = f"; for a field, pass lambda row: row[{value!r}]" * (
            isinstance(value, str) and "key" in name
        )
        raise TypeError(f"{name} must be callable, not {type(value).__name__}{hint}")
    if is_async(value) and not may_be_async:
        raise TypeError(f"{name} cannot be an async def; do the waiting in a map, which takes one")
    checked: Callable[..., Any] = value
    return checked


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def byte_count(name: str, value: Any) -> int:
    """Bytes, from a number or from text such as "2GiB" or "500 MB"."""
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", value.lower())
        if match is None or match[2] not in _UNITS:
            raise ValueError(
                f'{name} must be a number of bytes or text such as "2GiB", not {value!r}'
            )
        value = float(match[1]) * _UNITS[match[2]]
    return integer(name, int(amount(name, value)), least=1)
