"""The ops of one pipeline: their numbers and timers, and the places that seed the random ones.

Stored states point into orders that depend on those places, so how they are counted is frozen.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mploader.graph.node import Identity, Node, early_children, walk
from mploader.graph.op_timing import OpTimer
from mploader.order import hashing

_MOST_INNER_TIMERS = 256


@dataclass(eq=False)
class Op:
    """A node in one pipeline. `place` counts the random ops before it; `memo` is the node's own."""

    number: int
    place: int
    timer: OpTimer
    function_place: int = 0
    """Counts the ops with a function before it, any of which may turn out to draw."""
    on_batches: bool = False
    """Whether a failure in it costs a batch of elements."""
    memo: dict[Any, Any] = field(default_factory=dict)


Ops = dict[Identity, Op]


def number_ops(root: Node, outer: OpTimer | None = None) -> Ops:
    """An Op for each node under `root`. Inner datasets of one `outer` op share their timers."""
    ops: Ops = {}
    places = _places(root, lambda node: node.traits.random)
    function_places = _places(root, lambda node: node.fn is not None)
    for node in walk(root):
        if node.identity in ops:
            continue
        number = len(ops)
        if outer is None:
            timer = OpTimer(node.label)
        elif (known := outer.inner.get((number, node.label))) is not None:
            timer = known
        else:
            timer = OpTimer(f"{outer.label} > {node.label}", outer)
            if len(outer.inner) < _MOST_INNER_TIMERS:  # Users may name ops after their elements.
                outer.inner[number, node.label] = timer
        op = ops[node.identity] = Op(
            number, places[node.identity], timer, function_places[node.identity]
        )
        op.on_batches = any(each.gives_batches for each in node.inputs)
        if (helper := node.traits.helper) is not None:
            ops[helper.identity].on_batches = op.on_batches
    return ops


def _places(root: Node, counts: Callable[[Node], bool]) -> dict[Identity, int]:
    """Each late input counts from a number of its own, so that adding one moves no other op."""
    places: dict[Identity, int] = {}
    parts = [(root, 0)]
    for top, place in parts:
        for node in walk(top, early_children):
            if node.identity not in places:
                places[node.identity] = place
                place += counts(node)
                for index in range(len(node.inputs) - node.traits.late_inputs, len(node.inputs)):
                    parts.append((node.inputs[index], int(hashing.digest(place, index)) >> 2))
    return places
