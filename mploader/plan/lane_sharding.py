"""The pass behind `lanes`: each op says how it divides, and indexed data is sharded here."""

from typing import NamedTuple

from mploader.graph.kernel import Elementwise
from mploader.graph.node import Node, walk
from mploader.ops.slice import Take
from mploader.ops.zip import Zip
from mploader.plan.nodes.lanes import IndexedLanes, LaneRows, Lanes, LaneShare
from mploader.terminal import printable


def in_lanes(root: Node, count: int, name: str | None) -> Node:
    if root.has_lanes:
        raise ValueError("lanes do not nest or combine; call lanes() once, after everything else")
    if root.indexed:
        return IndexedLanes(inputs=(root,), count=count, name=name)
    return Lanes.of(_Sharder(count, {}).share(root), count, name)


class _Sharder(NamedTuple):
    """Implements `LaneSharder`."""

    lanes: int
    shares: dict[tuple[Node, Node | None], Node]
    """A node that several ops read stays one node."""
    expanded_by: Node | None = None

    def share(self, node: Node, expanded_by: Node | None = None) -> Node:
        below = self._replace(expanded_by=expanded_by or self.expanded_by)
        if (key := (node, below.expanded_by)) not in self.shares:
            self.shares[key] = below._of_indexed(node) if node.indexed else node.in_lanes(below)
        return self.shares[key]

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
