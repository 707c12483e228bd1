"""The pass behind `lanes`: each op says how it divides, and indexed data is sharded here."""

import dataclasses
import math
from functools import cache
from typing import NamedTuple

from mploader.graph.kernel import Elementwise
from mploader.graph.node import Node, walk
from mploader.ops.interleave import Interleave
from mploader.ops.repeat import Repeat
from mploader.ops.sequences.by_size import FilledBatches, at_next_pass
from mploader.ops.sequences.pack import Packing
from mploader.ops.slice import Take
from mploader.ops.zip import Zip
from mploader.plan.nodes.lanes import IndexedLanes, LaneRows, Lanes, LaneShare
from mploader.plan.planner import chain
from mploader.terminal import printable

_INPUTS_A_LANE = 128
"""Where inputs differ in size by half, so many bring the part of a pass that goes unseen below 2%."""


def in_lanes(root: Node, count: int, name: str | None, allow_uneven: bool) -> Node:
    if root.has_lanes:
        raise ValueError("lanes do not nest or combine; call lanes() once, after everything else")
    if root.indexed:
        return IndexedLanes(inputs=(root,), count=count, name=name)
    repeats = [node for node in walk(root) if isinstance(node, Repeat) and node.count not in (0, 1)]
    repeated = set() if allow_uneven or count == 1 else {n for r in repeats for n in walk(r)}
    packed = {node for each in walk(root) if isinstance(each, Packing) for node in walk(each)}
    return Lanes.of(_Sharder(count, {}, repeated, packed).share(root), count, name)


class _Sharder(NamedTuple):
    """Implements `LaneSharder`."""

    lanes: int
    shares: dict[tuple[Node, Node | None], Node]
    """A node that several ops read stays one node."""
    must_be_even: set[Node]
    """Those that are repeated: a lane with less of one would start its next pass before the others."""
    packed: set[Node]
    expanded_by: Node | None = None

    def share(self, node: Node, expanded_by: Node | None = None) -> Node:
        below = self._replace(expanded_by=expanded_by or self.expanded_by)
        if (key := (node, below.expanded_by)) not in self.shares:
            shared = below._of_indexed(node) if node.indexed else node.in_lanes(below)
            self.shares[key] = _keeping_steps(shared)
        if expanded_by is not None and not self.must_be_even.isdisjoint(walk(node)):
            self._check_even(node, expanded_by)
        return self.shares[key]

    def _check_even(self, node: Node, expanded_by: Node) -> None:
        """How much an input expands to is known only afterwards, so only many inputs even out."""
        if 1 < (count := _elements_a_pass(node)) < _INPUTS_A_LANE * self.lanes:
            most = int(count) // _INPUTS_A_LANE
            fewer = f" Or use at most {most:,} lanes." if most > 1 else ""
            raise ValueError(
                f"{printable(expanded_by.label)} has only {count:,} inputs a pass for {self.lanes:,} "
                "lanes. A lane with short ones would repeat its data while others are still in their "
                "first pass. Give the files to a source such as from_jsonl(paths).shuffle_blocks(), "
                f"which lanes share equally; or save the elements first, and load those.{fewer} If "
                "all inputs expand to about as much, or to resume a run that began like this, pass "
                f"lanes({self.lanes}, allow_uneven=True)."
            )

    def packs(self, node: Node) -> bool:
        return node in self.packed

    def rows(self, node: Node) -> Node:
        return LaneRows(inputs=(node,), step=self.lanes)

    def _of_indexed(self, node: Node) -> Node:
        if self.expanded_by is not None and 0 < node.cardinality < self.lanes:
            raise ValueError(
                f"{printable(self.expanded_by.label)} has only {node.cardinality:,} input(s) for "
                f"{self.lanes:,} lanes, so some lanes would be empty; use fewer lanes, or give the "
                "files to a source such as from_jsonl(paths).shuffle_blocks(), which lanes can share"
            )
        return LaneShare.of(node, self.lanes)


def _keeping_steps(node: Node) -> Node:
    """Lanes end a pass at different steps, so balanced batches must not count theirs anew in each."""
    if isinstance(node, Repeat):
        below = chain(node.input, Elementwise)[1]
        if isinstance(below, FilledBatches) and below.balance > 1:
            return dataclasses.replace(node, next_start=at_next_pass)
    return node


def _elements_a_pass(root: Node) -> float:
    """About how many it has, leaving `repeat` aside. An endless source, such as a counter, adds none."""

    @cache
    def count(node: Node) -> float:
        if node.traits.expands or isinstance(node, Interleave):
            return math.inf
        if node.indexed and not any(isinstance(each, Repeat) for each in walk(node)):
            return max(0, node.cardinality)
        return sum(map(count, node.inputs))

    return count(root)


def check_after_lanes(root: Node) -> None:
    """Ranks see only their own lanes, so nothing may follow that looks at more than one element."""
    node = root
    while any(each.has_lanes for each in node.inputs):
        if not isinstance(node, (Elementwise, Take)):
            if len(node.inputs) > 1 and not (isinstance(node, Zip) and node.is_enumerate):
                raise ValueError(
                    "lanes do not combine; join the datasets first, and call lanes() last"
                )
            raise ValueError(
                f"{printable(node.label)} cannot come after lanes(), which only map, random_map, "
                "sleep and take may follow; move it before lanes()"
            )
        node = node.input


def generator_warning(root: Node) -> str | None:
    for node in walk(root):
        if isinstance(node, LaneRows) and node.step > 1:
            return (
                f"{printable(node.input.label)} cannot be divided, so each of the {node.step:,} lanes "
                "runs all of it and keeps its own rows. Use a file source, or flat_map over "
                "an indexed list of parts."
            )
    return None
