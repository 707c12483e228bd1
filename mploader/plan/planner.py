"""The planner: one pass that places exchanges and lanes. Without them, the same nodes run serially."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from mploader.graph.kernel import Delegating, Elementwise, Kernel
from mploader.graph.node import Node, is_costly, walk, with_inputs
from mploader.plan.nodes.alternatives import Alternatives
from mploader.plan.nodes.exchange import Exchange
from mploader.plan.nodes.lanes import Lanes

K = TypeVar("K", bound=Kernel)

_FEW_INPUTS = 8


def chain(node: Node, kind: type[K]) -> tuple[list[K], Node]:
    """The kernels of a kind that end in `node` and can be cut anywhere, and what they stand on."""
    kernels: list[K] = []
    while isinstance(node, kind) and not node.indexed and node.traits.granule == 1:
        kernels.insert(0, node)
        node = node.input
    return kernels, node


def stacked(ops: Sequence[Node], source: Node) -> Node:
    """The same ops, one after another, on another source."""
    for op in ops:
        source = with_inputs(op, [source])
    return source


def plan(node: Node) -> Node:
    """The pipeline with all costly work behind exchanges."""
    kernels, node = chain(node, Kernel)
    if isinstance(node, Kernel) and not node.indexed:
        # Where chunks are sent out for a map anyway, whole batches can be, and come back stacked.
        maps, source = chain(node.input, Elementwise)
        if any(map(is_costly, maps)) and not chain(source, Kernel)[0]:
            return _on_chunks([*maps, node, *kernels], plan(source))
    if node.indexed:
        costly = kernels or any(map(is_costly, walk(node)))
        return _on_ranges(kernels, node) if costly else node
    if isinstance(node, Lanes):
        return _on_chunks(kernels, _lanes(node))
    planned = with_inputs(node, map(plan, node.inputs))
    return _on_chunks(kernels, _delegated(planned) if isinstance(planned, Delegating) else planned)


def _delegated(node: Delegating) -> Node:
    return dataclasses.replace(node, exchange=Exchange(kernels=(node.kernel,), undivided=True))


def _lanes(node: Lanes) -> Node:
    """Each in one worker if there are enough to go round, and else planned like any other stream."""
    divided = node.with_body(plan(node.input))
    return Alternatives(whole=_delegated(node), divided=divided, most_workers=len(node.own))


def _cut(kernels: Sequence[Kernel], any_expansion: bool) -> int:
    """How many kernels come up to the first whose output may be too much for one worker."""
    for count, kernel in enumerate(kernels, 1):
        expands = kernel.traits.expands if any_expansion else kernel.traits.unbounded
        if expands and any(map(is_costly, kernels[count:])):
            return count
    return len(kernels)


def _on_ranges(kernels: Sequence[Kernel], base: Node) -> Node:
    count = _cut(kernels, any_expansion=True)
    first = Exchange(kernels=tuple(kernels[:count]), base=base)
    divided = _on_chunks(kernels[count:], first)
    if divided is first or 0 <= base.cardinality <= _FEW_INPUTS:
        return divided
    return Alternatives(whole=Exchange(kernels=tuple(kernels), base=base), divided=divided)


def _on_chunks(kernels: Sequence[Kernel], source: Node) -> Node:
    if not any(map(is_costly, kernels)):
        return stacked(kernels, source)
    count = _cut(kernels, any_expansion=False)
    first = Exchange(kernels=tuple(kernels[:count]), inputs=(source,))
    return _on_chunks(kernels[count:], first)
