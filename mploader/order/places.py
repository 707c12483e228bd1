"""The places of a pipeline's ops, which seed the random ones that have no seed of their own."""

from collections.abc import Callable

from mploader.graph.node import Identity, Node, early_children, walk
from mploader.order import hashing


def among_random_ops(root: Node) -> dict[Identity, int]:
    """For each op, the number of random ops before it, unless it has kept an earlier one."""
    kept = {node.identity: node.place for node in walk(root) if node.place is not None}
    return _places(root, lambda node: node.traits.random) | kept


def among_functions(root: Node) -> dict[Identity, int]:
    """For each op, the number of ops with a function before it, any of which may turn out to draw."""
    return _places(root, lambda node: node.fn is not None)


def _places(root: Node, counts: Callable[[Node], bool]) -> dict[Identity, int]:
    """Each late input counts from a number of its own, so that adding one moves no other op."""
    places: dict[Identity, int] = {}
    parts = [(root, 0)]
    for top, place in parts:
        for node in walk(top, early_children):
            if node.identity not in places:
                places[node.identity] = place
                place += counts(node)
                for index in range(len(node.early_inputs), len(node.inputs)):
                    parts.append((node.inputs[index], int(hashing.digest(place, index)) >> 2))
    return places
