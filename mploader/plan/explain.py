"""A plan in words: what runs where, and where splits are cut."""

from collections.abc import Iterator

from mploader.graph.kernel import Delegating
from mploader.graph.node import INFINITE, Node, describe_parameters
from mploader.ops.mix.mixture import ReplicatedMix
from mploader.ops.shuffle.blocks import ShuffleBlocks
from mploader.plan.nodes.bundle import Unbundle
from mploader.plan.nodes.exchange import Exchange
from mploader.plan.nodes.lane_share import LaneShare
from mploader.plan.nodes.lanes import Lanes
from mploader.plan.nodes.last_round import Pad
from mploader.plan.planner import plan
from mploader.plan.repeated_work import repeated_work
from mploader.terminal import printable

_WORKERS, _COORDINATOR, _NOTE = "workers", "coordinator", ""
_MIX_INPUTS = "choice numbers", "choices, replicated on every split"


def explain(root: Node) -> str:
    """One line per op, in the order in which elements flow. Inputs of a mix are indented."""
    lines = list(_lines(plan(root), _COORDINATOR, 0))
    lines += [("repeated", 0, text) for text in repeated_work(root)]
    return "\n".join(f"{place:<13}{'  ' * depth}{printable(text)}" for place, depth, text in lines)


def _line(node: Node, place: str, depth: int) -> tuple[str, int, str]:
    return place, depth, f"{node.label}  {describe_parameters(node)}".rstrip()


def _lines(node: Node, place: str, depth: int) -> Iterator[tuple[str, int, str]]:
    if isinstance(node, Exchange):
        yield from _exchange(node, depth)
        return
    if isinstance(node, Lanes):
        yield from _lanes(node, depth)
        return
    yield from _inputs(node, place, depth)
    if isinstance(node, Delegating) and place == _WORKERS:
        yield _line(node.kernel, _WORKERS, depth)
    elif isinstance(node, Delegating):
        yield _NOTE, depth, f"-- split: {node.split_is}"
        yield _line(node.kernel, _WORKERS, depth)
        yield _NOTE, depth, "-- back in order"
    yield from _own_lines(node, place, depth)


def _own_lines(node: Node, place: str, depth: int) -> Iterator[tuple[str, int, str]]:
    """Those of a node, and of the ops that it runs within itself."""
    if isinstance(node, Unbundle):
        for op in (*node.maps, node.batch):
            yield from _own_lines(op, place, depth)
        return
    if isinstance(node, ShuffleBlocks):
        yield _line(node.source, place, depth)
    yield _line(node, place, depth)


def _lanes(node: Lanes, depth: int) -> Iterator[tuple[str, int, str]]:
    own = len(node.own)
    yield _NOTE, depth, f"-- splits: {node.split_is} ({own:,} of {node.count:,} on this rank)"
    yield (
        _NOTE,
        depth,
        f"-- with over {own:,} worker(s), only functions go to workers, and lanes stay in the coordinator",
    )
    yield from _lines(node.kernel.body, _WORKERS, depth)
    yield _NOTE, depth, "-- back in order"
    yield _line(node, _COORDINATOR, depth)


def _inputs(node: Node, place: str, depth: int, start: int = 0) -> Iterator[tuple[str, int, str]]:
    if isinstance(node, LaneShare):
        yield from _lines(node.inputs[1], place, depth)
        return
    if len(node.inputs) == 1 or isinstance(node, Pad):
        yield from () if start else _lines(node.input, place, depth)
        return
    for number, child in enumerate(node.inputs[start:], start):
        title = f"input {number}"
        if isinstance(node, ReplicatedMix):
            title = _MIX_INPUTS[number] if number < 2 else f"dataset {number - 2}"
        yield _NOTE, depth, f"{title}:"
        yield from _lines(child, place, depth + 1)


def _exchange(node: Exchange, depth: int) -> Iterator[tuple[str, int, str]]:
    if node.base is None:
        yield from _lines(node.input, _COORDINATOR, depth)
        yield _NOTE, depth, "-- splits: chunks of the above, sent through shared memory"
    else:
        count = node.base.cardinality
        extent = "endless" if count == INFINITE else f"{count:,} in all"
        yield _NOTE, depth, f"-- splits: index ranges of {node.base.label} ({extent})"
        yield from _lines(node.base, _WORKERS, depth)
    may_cut = node.fallback is not None
    for kernel in node.kernels:
        yield from _inputs(kernel, _WORKERS, depth, start=1)
        yield from _own_lines(kernel, _WORKERS, depth)
        if may_cut and kernel.traits.expands:
            may_cut = False
            yield _NOTE, depth, "-- cut here too, if one input proves too much for one worker"
    yield _NOTE, depth, "-- back in order"
