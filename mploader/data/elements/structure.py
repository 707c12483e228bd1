"""The structure of elements: tuples, named tuples, mappings and dataclasses. The rest are leaves."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import repeat
from operator import countOf
from typing import Any, NamedTuple

import numpy as np

_COMMON_LEAVES = frozenset({int, float, str, bytes, list, np.ndarray})
_FEW_ELEMENTS = 8


class Layout(NamedTuple):
    """One level of structure: the container's type, and its keys, field names or positions."""

    kind: type
    keys: tuple[Any, ...]

    def children(self, element: Any) -> list[Any]:
        if issubclass(self.kind, tuple):
            return list(element)
        if issubclass(self.kind, dict):
            return [element[key] for key in self.keys]
        return [getattr(element, key) for key in self.keys]

    def build(self, children: Iterable[Any]) -> Any:
        kind: Any = self.kind
        if kind is list:  # Never an element's structure, but torch collates tuples into lists.
            return list(children)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, children)
        if issubclass(kind, dict):
            return kind(zip(self.keys, children, strict=True))
        # A dataclass's __init__ may check or change values, and has seen these already.
        element = object.__new__(kind)
        for key, child in zip(self.keys, children, strict=True):
            object.__setattr__(element, key, child)
        return element

    def build_each(self, fields: list[list[Any]], count: int) -> list[Any]:
        """So many elements, from a list of values for each field."""
        values = zip(*fields, strict=True) if fields else repeat((), count)
        if self.kind is tuple:
            return list(values)
        if self.kind is not dict or not fields or count < _FEW_ELEMENTS:
            return list(map(self.build, values))
        # Field by field takes half the time of dict(zip(keys, values)).
        first = self.keys[0]
        elements = [{first: value} for value in fields[0]]
        for key, field in zip(self.keys[1:], fields[1:], strict=True):
            for element, value in zip(elements, field, strict=True):
                element[key] = value
        return elements

    def matches(self, other: Layout | None) -> bool:
        """Whether `other` has the same fields, in whatever order."""
        if other is None or set(self.keys) != set(other.keys):
            return False
        return self.kind is other.kind or (
            issubclass(self.kind, dict) and issubclass(other.kind, dict)
        )

    @property
    def names(self) -> tuple[Any, ...]:
        """The keys, but for a named tuple its field names."""
        return getattr(self.kind, "_fields", self.keys)

    def path(self, parent: str, key: Any) -> str:
        return f"{parent}[{key!r}]" if issubclass(self.kind, (tuple, dict)) else f"{parent}.{key}"

    def __str__(self) -> str:
        if issubclass(self.kind, tuple):
            return f"a {self.kind.__name__} of {len(self.keys)}"
        return f"a {self.kind.__name__} with keys {list(self.keys)}"


def types_of(values: list[Any]) -> set[type]:
    """They are mostly alike, and counting is quicker than filling a set."""
    if values and countOf(map(type, values), type(values[0])) == len(values):
        return {type(values[0])}
    return set(map(type, values))


def layout_of(element: Any) -> Layout | None:
    """The top level of an element's structure, or None for a leaf. Any mapping is a dict."""
    kind = type(element)
    if kind in _COMMON_LEAVES:
        return None
    if isinstance(element, dict):
        return Layout(kind if kind is OrderedDict else dict, tuple(element))
    if kind is tuple or (isinstance(element, tuple) and hasattr(kind, "_fields")):
        return Layout(kind, tuple(range(len(element))))
    if isinstance(element, Mapping):
        return Layout(dict, tuple(element.keys()))
    if dataclasses.is_dataclass(kind):
        return Layout(kind, tuple(field.name for field in dataclasses.fields(kind)))
    return None


def rebuilds_exactly(layout: Layout, element: Any) -> bool:
    """Whether taking `element` apart and building it again loses nothing."""
    if type(element) is not layout.kind:
        return False
    extra = getattr(element, "__dict__", None)
    return not extra or (dataclasses.is_dataclass(layout.kind) and extra.keys() == set(layout.keys))


def leaves(element: Any, path: str = "element") -> Iterator[tuple[str, Any]]:
    """Each leaf, after a path such as `element['x'][0]`."""
    layout = layout_of(element)
    if layout is None:
        yield path, element
    else:
        for key, child in zip(layout.keys, layout.children(element), strict=True):
            yield from leaves(child, layout.path(path, key))


def map_leaves(fn: Callable[[Any], Any], element: Any) -> Any:
    layout = layout_of(element)
    if layout is None:
        return fn(element)
    return layout.build([map_leaves(fn, child) for child in layout.children(element)])
