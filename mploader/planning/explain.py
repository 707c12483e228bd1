"""A plan in words: what runs where, and where splits are cut."""

from collections.abc import Iterator

from mploader.graph.kernel import Delegating
from mploader.graph.node import INFINITE, Node, describe_parameters
from mploader.ops.mix import ReplicatedMix
from mploader.planning.exchange import Exchange
from mploader.planning.planner import plan
from mploader.terminal import printable

_WORKERS, _COORDINATOR, _NOTE = "workers", "coordinator", ""
_MIX_INPUTS = "choice numbers", "choices, replicated on every split"


def explain(root: Node) -> str:
    """One line per op, in the order in which elements flow. Inputs of a mix are indented."""
    lines = _lines(plan(root), _COORDINATOR, 0)
    return "\n".join(f"{place:<13}{'  ' * depth}{printable(text)}" for place, depth, text in lines)


def _line(node: Node, place: str, depth: int) -> tuple[str, int, str]:
    return place, depth, f"{node.label}  {describe_parameters(node)}".rstrip()


def _lines(node: Node, place: str, depth: int) -> Iterator[tuple[str, int, str]]:
    if isinstance(node, Exchange):
        yield from _exchange(node, depth)
        return
    yield from _inputs(node, place, depth)
    if isinstance(node, Delegating):
        yield _NOTE, depth, f"-- split: {node.split_is}"
        yield _line(node.kernel, _WORKERS, depth)
        yield _NOTE, depth, "-- back in order"
    yield _line(node, place, depth)


def _inputs(node: Node, place: str, depth: int, start: int = 0) -> Iterator[tuple[str, int, str]]:
    if len(node.inputs) == 1:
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
        yield _line(kernel, _WORKERS, depth)
        if may_cut and kernel.traits.expands:
            may_cut = False
            yield _NOTE, depth, "-- cut here too, if one input proves too much for one worker"
    yield _NOTE, depth, "-- back in order"
