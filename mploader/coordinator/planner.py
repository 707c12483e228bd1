"""The planner: one pass that places exchanges. Without them, the same nodes run serially."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from mploader.coordinator.exchange import Exchange, Site
from mploader.coordinator.scheduler import Scheduler
from mploader.core.kernel import Delegating, Elementwise, Kernel
from mploader.core.meter import Gauge
from mploader.core.node import Node

_FEW_INPUTS = 8


def plan(root: Node, scheduler: Scheduler, gauge: Gauge) -> Node:
    """The pipeline with all costly work behind exchanges, whose own time goes to `gauge`."""
    site = Site(scheduler, {node: number for number, node in enumerate(root.walk())}, gauge)
    return _place(root, site)


def _chain(node: Node, kind: type[Kernel]) -> tuple[list[Kernel], Node]:
    """The kernels of a kind that end in `node` and can be cut anywhere, and what they stand on."""
    kernels: list[Kernel] = []
    while isinstance(node, kind) and not node.indexed and node.granule == 1:
        kernels.insert(0, node)
        node = node.input
    return kernels, node


def _place(node: Node, site: Site) -> Node:
    kernels, node = _chain(node, Kernel)
    if isinstance(node, Kernel) and not node.indexed:
        # Where chunks are sent out for a map anyway, whole batches can be, and come back stacked.
        maps, source = _chain(node.input, Elementwise)
        if any(kernel.is_costly for kernel in maps) and not _chain(source, Kernel)[0]:
            return _on_chunks([*maps, node, *kernels], _place(source, site), site)
    if node.indexed:
        costly = kernels or any(part.is_costly for part in node.walk())
        return _on_ranges(kernels, node, site) if costly else node
    placed = node.over(*(_place(child, site) for child in node.inputs))
    if isinstance(placed, Delegating):
        remote = Exchange(site=site, kernels=(placed.kernel,), undivided=True)
        placed = dataclasses.replace(
            placed, elsewhere=remote.run, look_ahead=lambda: site.scheduler.workers
        )
    return _on_chunks(kernels, placed, site)


def _cut(kernels: Sequence[Kernel], any_expansion: bool) -> int:
    """How many kernels come up to the first whose output may be too much for one worker."""
    for count, kernel in enumerate(kernels, 1):
        expands = kernel.expands if any_expansion else kernel.expands_without_bound
        if expands and any(later.is_costly for later in kernels[count:]):
            return count
    return len(kernels)


def _on_ranges(kernels: Sequence[Kernel], base: Node, site: Site) -> Node:
    count = _cut(kernels, any_expansion=True)
    first = Exchange(site=site, kernels=tuple(kernels[:count]), base=base)
    divided = _on_chunks(kernels[count:], first, site)
    if divided is first or 0 <= base.cardinality <= _FEW_INPUTS:
        return divided
    return Exchange(site=site, kernels=tuple(kernels), base=base, fallback=divided)


def _on_chunks(kernels: Sequence[Kernel], source: Node, site: Site) -> Node:
    if not any(kernel.is_costly for kernel in kernels):
        for kernel in kernels:
            source = kernel.over(source)
        return source
    count = _cut(kernels, any_expansion=False)
    first = Exchange(site=site, kernels=tuple(kernels[:count]), inputs=(source,))
    return _on_chunks(kernels[count:], first, site)
