"""The ops of one pipeline, with their numbers, timers and places."""

from dataclasses import dataclass, field
from typing import Any

from mploader.graph.measuring.op_timing import OpTimer
from mploader.graph.node import Identity, Node, children, walk
from mploader.order import places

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
    is_replayed: bool = False
    """Whether a resume may check its elements, which then need their `members`."""
    memo: dict[Any, Any] = field(default_factory=dict)


Ops = dict[Identity, Op]


def number_ops(root: Node, outer: OpTimer | None = None, is_replayed: bool = False) -> Ops:
    """An Op for each node under `root`. Inner datasets of one `outer` op share their timers."""
    ops: Ops = {}
    random_places, function_places = places.among_random_ops(root), places.among_functions(root)
    nodes = list(walk(root))
    for node in nodes:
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
            number, random_places[node.identity], timer, function_places[node.identity]
        )
        op.on_batches = any(each.gives_batches for each in node.inputs)
        if (helper := node.traits.helper) is not None:
            ops[helper.identity].on_batches = op.on_batches
    ops[root.identity].is_replayed = is_replayed
    for node in reversed(nodes):
        above = ops[node.identity].is_replayed
        for child in children(node) if above else node.inputs if node.replays else ():
            ops[child.identity].is_replayed = True
    return ops


def with_bare_ops(ops: Ops, stripped: Node | None) -> Ops:
    """Adds those that `skip` runs. The others keep their places, and so their seeds.

    Statistics leave out the added ones.
    """
    added = Op(-1, 0, OpTimer("skip"))
    return {node.identity: added for node in walk(stripped)} | ops if stripped else ops
