"""Running a pipeline in the order that an earlier format gave it.

A rule turns one node into the node that the format's release would have built. The result is an
ordinary pipeline with that release's fingerprint, so no op has to ask which rules apply.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from mploader.checkpoint.envelope import FORMAT
from mploader.checkpoint.old.images import old_images
from mploader.checkpoint.old.parquet import old_parquet
from mploader.checkpoint.old.records import old_lines, old_npy, old_tokens
from mploader.checkpoint.old.shares import old_shares
from mploader.checkpoint.old.split import old_split, resumed_splits, splits_in
from mploader.checkpoint.old.tar import old_tar
from mploader.checkpoint.old.web import old_web_order
from mploader.functions.expansion import Expansion
from mploader.graph.node import INFINITE, Node, walk
from mploader.ops.mix.mixture import ReplicatedMix
from mploader.ops.shuffle.blocks import ShuffleBlocks
from mploader.plan.nodes.lanes import LaneShare
from mploader.store.memory_cache import Cache


def _old_inner_datasets(node: Node) -> Node:
    """Those that a function returns are built only as the pipeline runs."""
    if isinstance(node, Expansion):
        return dataclasses.replace(node, inner_rules=partial(by_rules, 2))
    return node


_RULES: dict[int, list[Callable[[Node], Node]]] = {
    2: [
        _old_inner_datasets,
        old_lines,
        old_npy,
        old_tokens,
        old_images,
        old_tar,
        old_parquet,
        old_web_order,
        old_shares,
        old_split,
    ],
}
"""What each format does differently from the next. Format 1 has the orders of format 2."""


def by_rules(rules: int, root: Node) -> Node:
    """The pipeline by the rules of format `rules`. Nodes that those leave alone are not copied."""
    for format in range(FORMAT - 1, rules - 1, -1):
        done: dict[Node, Node] = {}
        for node in walk(root):
            new = standing_on(done, node)
            for rule in _RULES[format]:
                new = rule(new)
            done[node] = new
        root = done[root]
    return root


def note_resume(rules: int, root: Node) -> None:
    if rules == 2:
        resumed_splits.update(splits_in(root))


def rules_without_state(root: Node) -> int:
    """Today's, unless it reads a part of a split that an old run goes on with."""
    return 2 if resumed_splits and resumed_splits & splits_in(root) else FORMAT


def standing_on(done: dict[Node, Node], node: Node) -> Node:
    """The same op, on what has become of its inputs and its helper."""
    changes: dict[str, Any] = {}
    if (inputs := tuple(done[each] for each in node.inputs)) != node.inputs:
        changes["inputs"] = inputs
    if (helper := node.traits.helper) is not None and done[helper] is not helper:
        names = (field.name for field in dataclasses.fields(node))
        changes |= {name: done[helper] for name in names if getattr(node, name) is helper}
    if not changes:
        return node
    if isinstance(node, Cache):  # What it has kept came in another order.
        changes["prefixes"] = type(node.prefixes)()
    node = dataclasses.replace(node, **changes)
    if (count := _steps_of(node)) is None:
        return node
    counter: Any = node.input
    counter = dataclasses.replace(counter, count=count)
    return dataclasses.replace(node, inputs=(counter, *node.inputs[1:]))


def _steps_of(node: Node) -> int | None:
    """For an op whose first input only counts, and does so up to a length that a rule may change."""
    if isinstance(node, LaneShare):
        length = node.inputs[1].cardinality
        return length if length == INFINITE else -(-length // node.lanes)
    if isinstance(node, ShuffleBlocks):
        return -(-node.source.block_count // node.window)
    return node.inputs[1].cardinality if isinstance(node, ReplicatedMix) else None
