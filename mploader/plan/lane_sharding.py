"""The pass behind `lanes`: dealing out each source, and refusing what lanes would get wrong."""

import functools

from mploader.graph.kernel import Elementwise
from mploader.graph.node import Identity, IndexedSource, Node, has_lanes, walk, with_inputs
from mploader.ops.flat_map import FlatMap
from mploader.ops.interleave import Interleave
from mploader.ops.mix.mixture import FiniteMix, StreamMix
from mploader.ops.shuffle.blocks import ShuffleBlocks
from mploader.ops.slice import Slice, Take
from mploader.ops.take_while import TakeWhile
from mploader.ops.unique import Unique
from mploader.ops.zip import Zip
from mploader.plan.nodes.lane_share import LaneRows, LaneShare
from mploader.plan.nodes.lanes import IndexedLanes, Lanes
from mploader.sources.file_source import FileSource
from mploader.sources.memory.from_generator import FromGenerator
from mploader.sources.memory.from_tensors import FromTensors
from mploader.sources.records.blocks import BlockReader
from mploader.terminal import printable


def in_lanes(root: Node, count: int, name: str | None) -> Node:
    if has_lanes(root):
        raise ValueError("lanes do not nest or combine; call lanes() once, after everything else")
    if root.indexed:
        return IndexedLanes(inputs=(root,), count=count, name=name)

    @functools.cache
    def sharded(node: Node, expanded_by: Node | None) -> Node:
        if node.indexed:
            _check_long_enough(node, count, expanded_by)
            return LaneShare.of(node, count)
        # These three find their own shares.
        if isinstance(node, BlockReader):
            return node.with_separate_blocks()
        if isinstance(node, (ShuffleBlocks, FiniteMix)):
            return node
        if isinstance(node, FromGenerator):
            return LaneRows(inputs=(node,), step=count)
        _check_op(node)
        expanded_by = node if isinstance(node, (FlatMap, Interleave)) else expanded_by
        # A mixture's choices and the numbers of `enumerate` are whole in every lane.
        whole = int(isinstance(node, StreamMix) or _is_enumerate(node))
        shares = [sharded(child, expanded_by) for child in node.inputs[whole:]]
        return with_inputs(node, [*node.inputs[:whole], *shares])

    return Lanes.of(sharded(root, None), count, name)


def _is_enumerate(node: Node) -> bool:
    return isinstance(node, Zip) and node.lead == 1


def _check_long_enough(node: Node, count: int, expanded_by: Node | None) -> None:
    if expanded_by is not None and 0 < node.cardinality < count:
        op = expanded_by.kernel if isinstance(expanded_by, Interleave) else expanded_by
        raise ValueError(
            f"{printable(op.label)} has only {node.cardinality:,} input(s) for {count:,} lanes, so "
            "some lanes would be empty; use fewer lanes, or give the files to a source such as "
            "from_jsonl(paths).shuffle_blocks(), which lanes can share"
        )


def _check_op(node: Node) -> None:
    label = printable(node.label)
    slices = isinstance(node, Slice) and (node.start, node.stop, node.step) != (0, None, 1)
    if slices or isinstance(node, (TakeWhile, Unique)):
        advice = {
            "take": "move it after lanes(), where it counts over all lanes",
            "unique": "save the unique elements first, and load those",
            "shard": "leave it out, since lanes and ranks share out the data already",
        }.get(node.kind, "use filter, or pick from the source before it becomes a stream")
        raise ValueError(f"{label} on a stream would apply to each lane by itself; {advice}")
    if isinstance(node, Zip) and not _is_enumerate(node):
        sources = {found for child in node.inputs if (found := _sources(child))}
        if len(sources) > 1:
            raise ValueError(
                f"{label} of streams from different sources would pair the wrong elements, since "
                "each source is dealt to the lanes in its own way; zip them while they are indexed, "
                "or keep the fields in one file"
            )


def _sources(root: Node) -> frozenset[Identity]:
    """Those whose elements differ, and are dealt."""
    numbers = {node.input for node in walk(root) if _is_enumerate(node)}
    return frozenset(
        node.identity
        for node in walk(root)
        if isinstance(node, FileSource)
        or (
            isinstance(node, IndexedSource)
            and not isinstance(node, FromTensors)
            and node not in numbers
        )
    )


def check_after_lanes(root: Node) -> None:
    """Ranks see only their own lanes, so nothing may follow that looks at more than one element."""
    node = root
    while has_lanes(node) and not node.traits.makes_lanes:
        if not isinstance(node, (Elementwise, Take)):
            if len(node.inputs) > 1 and not _is_enumerate(node):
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
