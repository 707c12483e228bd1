"""Finding random generator objects that a user's function holds on to."""

import functools
import random
import sys
import types
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from mploader_workers.serialization.installed import is_installed

_DEPTH = 6
_SEEDING_CALLS = frozenset({"seed", "manual_seed", "set_random_seed", "set_random_state"})
_MOST_OBJECTS = 20_000
_ITEMS_SAMPLED = 32


def global_generator(name: str) -> Any:
    """The object behind a library's module-level random functions."""
    if name == "torch":
        import torch

        return torch.default_generator
    module: Any = random if name == "random" else np.random
    return module.random.__self__


def reduce_global_generator(value: Any) -> Any:
    """Pickles a global generator as the other process's own, and not as a copy.

    `from random import choice` binds one. A copy of it would be out of reach of seeding.
    """
    for name in ("random", "numpy", "torch"):
        if type(value).__module__.partition(".")[0] == name and value is global_generator(name):
            return global_generator, (name,)
    return NotImplemented


def captured_generator(function: Any) -> str | None:
    """The type of a generator that each worker would get an identical copy of, if there is one."""
    kinds: tuple[type, ...] = (random.Random, np.random.Generator, np.random.RandomState)
    if (torch := sys.modules.get("torch")) is not None:
        kinds += (torch.Generator,)
    pending, seen = deque([(function, 0)]), dict[int, Any]()
    while pending and len(seen) < _MOST_OBJECTS:
        value, depth = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if not issubclass(type(value), kinds):
            pending += [(each, depth + 1) for each in _held_by(value)] if depth < _DEPTH else []
        elif type(value) is random.SystemRandom:
            continue
        elif reduce_global_generator(value) is NotImplemented:
            return f"{type(value).__module__.partition('._')[0]}.{type(value).__name__}"
    return None


def seeds_it_anew(function: Any) -> bool:
    """Whether its own code names one of the calls that seed a generator, or what holds one."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is not None and not _SEEDING_CALLS.isdisjoint(code.co_names)


def _held_by(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        return _referenced(value)
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind in (list, tuple, dict):
        return list(islice(value.values() if kind is dict else value, _ITEMS_SAMPLED))
    if issubclass(kind, (type, types.ModuleType, str, bytes, int, float)):
        return ()
    if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        return [getattr(value, name, None) for name in ("__self__", "__func__")]
    methods = [getattr(kind, name, None) for name in ("__call__", "__getitem__")]
    return [*getattr(value, "__dict__", {}).values(), *methods]


def _referenced(function: types.FunctionType) -> list[Any]:
    found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:
            continue
    codes = [] if is_installed(function.__code__.co_filename) else [function.__code__]
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
        found += [
            function.__globals__[name] for name in code.co_names if name in function.__globals__
        ]
    return found
