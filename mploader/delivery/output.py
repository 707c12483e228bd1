"""The last step: turning elements into what the training loop wants."""

from collections.abc import Callable
from typing import Any

from mploader.elements.structure import Layout, layout_of
from mploader.errors import ElementError


class Output:
    """Subclasses override the steps that they need."""

    def prepare(self, element: Any) -> Any:
        """Called ahead of time, in the thread that runs the pipeline."""
        return element

    def claim(self, element: Any) -> Any:
        """Called with what `prepare` returned, in the consumer's thread, just before delivery."""
        return element

    def close(self) -> None:
        """Lets go of what it holds."""


def map_values(fn: Callable[[Any], Any], element: Any) -> Any:
    """`map_leaves`, which also looks inside lists, and takes any depth."""
    results: list[Any] = []
    # Each entry is a value to visit, or else the layout to build from the latest results.
    pending: list[tuple[Any, Layout | None]] = [(element, None)]
    entered: set[int] = set()
    while pending:
        value, layout = pending.pop()
        if layout is not None:
            start = len(results) - len(layout.keys)
            results[start:] = [layout.build(results[start:])]
            entered.remove(id(value))
            continue
        layout = Layout(list, tuple(range(len(value)))) if type(value) is list else layout_of(value)
        if layout is None:
            results.append(fn(value))
            continue
        if id(value) in entered:
            raise ElementError("the element holds itself, so it cannot be converted")
        entered.add(id(value))
        children = value if layout.kind is list else layout.children(value)
        pending += [(value, layout), *((child, None) for child in reversed(children))]
    return results[0]
