"""Finding the random generator objects that a user's function or dataset holds."""

import functools
import random
import types
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from mploader.data.elements.copying import IMMUTABLE
from mploader.functions.generators import generator_types, reduce_global_generator
from mploader.functions.introspection import closure_of, is_library, nested_codes

_DEPTH, _MOST_OBJECTS = 16, 20_000
_ITEMS_OF_DATA, _ITEMS_OF_OBJECTS = 32, 1024
_LEAVES = IMMUTABLE | {np.ndarray}
_CONTAINERS = (list, tuple, dict, deque)
_DATA = _LEAVES | set(_CONTAINERS)
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)

Named = Iterator[tuple[Any, Any]]


class Captured(NamedTuple):
    path: str
    """The names that lead to it, which are the same in every process."""
    generator: Any
    holder: Any


def captured_generators(roots: Mapping[str, Any]) -> list[Captured]:
    """Each generator that the roots lead to, other than the global ones, by its shortest path."""
    kinds, found = generator_types(), list[Captured]()
    pending = deque((name, root, None, 0) for name, root in roots.items())
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        path, value, holder, depth = pending.popleft()
        if type(value) is np.random.Generator:
            value = value.bit_generator  # Several may share one.
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), kinds):
            is_global = reduce_global_generator(value) is not NotImplemented
            if not (is_global or isinstance(value, random.SystemRandom)):
                found.append(Captured(path, value, holder))
        elif depth < _DEPTH:
            pending += [
                (f"{path}.{name}", child, value, depth + 1)
                for name, child in _held_by(value)
                if type(child) not in _LEAVES
            ]
    return found


def _held_by(value: Any) -> Named:
    kind = type(value)
    if kind is types.FunctionType:
        yield from _referenced(value)
    elif kind is functools.partial:
        yield from [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    elif kind in _METHODS:
        yield from [(name, getattr(value, name, None)) for name in ("__self__", "__func__")]
    elif kind in (staticmethod, classmethod, property):
        yield "__func__", value.fget if kind is property else value.__func__
    elif issubclass(kind, type):
        # By name, since a class that was pickled by value has its members in another order.
        for base in (base for base in value.__mro__ if not is_library(base.__module__)):
            yield from sorted((k, v) for k, v in vars(base).items() if not k.startswith("_abc"))
    elif not issubclass(kind, types.ModuleType):
        yield from _items(value) if issubclass(kind, _CONTAINERS) else ()
        yield from _attributes(value)


def _items(container: Any) -> Named:
    """A long container of plain data is only sampled. Subclasses' own methods are not run."""
    base: Any = next(kind for kind in _CONTAINERS if issubclass(type(container), kind))
    values = dict.values(container) if base is dict else base.__iter__(container)
    items = list(islice(values, _ITEMS_OF_OBJECTS))
    is_data = _DATA.issuperset(map(type, items))
    return enumerate(items[:_ITEMS_OF_DATA] if is_data else items)


def _attributes(value: Any) -> Named:
    kind = type(value)
    if kind in _CONTAINERS:
        return
    with suppress(AttributeError):  # Its own __getattr__ may do anything, so that is not asked.
        yield from list(object.__getattribute__(value, "__dict__").items())
    for base in kind.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                with suppress(AttributeError):
                    yield name, slot.__get__(value)
    yield "__class__", kind


def _referenced(function: types.FunctionType) -> Named:
    values = [*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()]
    values += [*vars(function).items(), *closure_of(function)]
    codes = (
        [] if is_library(function.__globals__.get("__name__")) else nested_codes(function.__code__)
    )
    names = dict.fromkeys(name for code in codes for name in code.co_names)
    values += [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    modules: list[types.ModuleType] = []
    for path, value in values:
        if (
            type(value) is types.ModuleType
            and value not in modules
            and not is_library(value.__name__)
        ):
            modules.append(value)
            values += [
                (f"{path}.{name}", vars(value)[name]) for name in names if name in vars(value)
            ]
    return iter(values)
