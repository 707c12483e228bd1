"""The last step: turning elements into what the training loop wants."""

import copy
from collections.abc import Callable, Container, Mapping, MutableMapping
from typing import Any

import numpy as np

from mploader.data.elements.ragged import Ragged
from mploader.data.elements.structure import Layout, layout_of
from mploader.errors import ElementError

LeftAlone = Callable[[Any], Container[Any]]


class Output:
    """Subclasses override the steps that they need."""

    def begin_epoch(self) -> None:
        """Called in the consumer's thread."""

    def claim_thread(self) -> None:
        """Called first in a thread that exists only to run the pipeline."""

    def prepare(self, element: Any) -> Any:
        """Called ahead of time, in the thread that runs the pipeline."""
        return element

    def claim(self, element: Any) -> Any:
        """Called with what `prepare` returned, in the consumer's thread, just before delivery."""
        return element

    def close(self) -> None:
        """Lets go of what it holds."""


def _layout(value: Any) -> Layout | None:
    if type(value) is list:
        return Layout(list, tuple(range(len(value))))
    return Layout(dict, tuple(value)) if isinstance(value, Mapping) else layout_of(value)


def _rebuilt(value: Any, layout: Layout, children: list[Any]) -> Any:
    plain = layout.build(children)
    if layout.kind is not dict or type(value) is dict:
        return plain
    if all(value[key] is child for key, child in plain.items()):
        return value
    if not isinstance(value, MutableMapping):
        return type(value)(plain)
    result = copy.copy(value)  # It keeps what else the object has, such as a tokenizer's encodings.
    for key, child in plain.items():
        result[key] = child
    return result


def map_values(fn: Callable[[Any], Any], element: Any, left_alone: LeftAlone = lambda _: ()) -> Any:
    """`map_leaves`, which also looks inside lists and all mappings, and takes any depth.

    `left_alone` gives the keys of a named tuple whose values are to stay as they are.
    """
    # Nearly every batch is a dict or a tuple of arrays, which needs no walk.
    if type(element) is dict:
        return {key: _map_field(fn, value, left_alone) for key, value in element.items()}
    if type(element) is tuple:
        return tuple([_map_field(fn, value, left_alone) for value in element])
    return _map_field(fn, element, left_alone)


def _map_field(fn: Callable[[Any], Any], value: Any, left_alone: LeftAlone) -> Any:
    if type(value) is np.ndarray:
        return fn(value)
    if type(value) is Ragged and type(value.values) is type(value.offsets) is np.ndarray:
        return Ragged(*map(fn, value))
    return _map_deeply(fn, value, left_alone)


def _map_deeply(fn: Callable[[Any], Any], element: Any, left_alone: LeftAlone) -> Any:
    results: list[Any] = []
    # Each entry is a value to visit, to keep (False), or to build again from the latest results.
    pending: list[tuple[Any, Layout | bool]] = [(element, True)]
    entered: set[int] = set()
    while pending:
        value, step = pending.pop()
        if isinstance(step, Layout):
            start = len(results) - len(step.keys)
            results[start:] = [_rebuilt(value, step, results[start:])]
            entered.remove(id(value))
        elif not step or (layout := _layout(value)) is None:
            results.append(fn(value) if step else value)
        elif id(value) in entered:
            raise ElementError("the element holds itself, so it cannot be converted")
        else:
            entered.add(id(value))
            children, kept = (
                value if layout.kind is list else layout.children(value),
                left_alone(value),
            )
            visits = [
                (child, key not in kept) for key, child in zip(layout.keys, children, strict=True)
            ]
            pending += [(value, layout), *reversed(visits)]
    return results[0]
