"""The last step: turning elements into what the training loop wants."""

from collections.abc import Callable
from typing import Any

from mploader.elements.structure import map_leaves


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
    """`map_leaves`, which also looks inside lists."""

    def visit(leaf: Any) -> Any:
        return [map_leaves(visit, item) for item in leaf] if type(leaf) is list else fn(leaf)

    return map_leaves(visit, element)
