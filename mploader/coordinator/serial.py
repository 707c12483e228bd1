"""Running a pipeline in the calling process, as epoch 0 with seed 0."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from mploader.coordinator.consumer import ConsumerRecord
from mploader.coordinator.delivery import Delivery, Elements
from mploader.coordinator.streams import InlineStream
from mploader.core.node import Node
from mploader.core.scope import Run, Scope, number_ops
from mploader.core.spec import spec_of
from mploader.ops.slice import Take


def iterate(node: Node) -> Iterator[Any]:
    scope = Scope.of_epoch(0, 0, number_ops(node), Run())
    return Elements(Delivery(partial(InlineStream, node, scope), None, ConsumerRecord()), None)


def element_at(node: Node, index: int) -> Any:
    return next(iterate(Take(inputs=(node,), start=index, stop=index + 1)))


def element_spec(node: Node) -> Any:
    """From the ops where they can tell, and else from the first element of the one that cannot."""
    spec = node.spec(element_spec)
    if spec is not None:
        return spec
    for element in iterate(Take(inputs=(node,), stop=1)):
        return spec_of(element)
    raise ValueError(f"cannot tell the element_spec of {node.label}: it has no elements")
