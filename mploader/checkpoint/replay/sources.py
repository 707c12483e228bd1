"""A state's map of its position, by which a pipeline with other ops finds how far each source was read.

The map is a tree. Each node of it has the `steps` that lead down through a run of ops with one input,
and then the `kind` and `hash` of what those stand on. That is a source, with whatever draws its order,
or an op that orders its `inputs`: `repeat`, `concatenate`, `zip`, `cache` or a mixture.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from mploader.checkpoint.envelope import short_hash
from mploader.checkpoint.old.rules import standing_on
from mploader.checkpoint.outline import compact, read_compact
from mploader.checkpoint.position_shapes import anything, dict_of, fits, list_of
from mploader.errors import CheckpointError
from mploader.functions.expansion import Expansion
from mploader.graph.kernel import Elementwise, Kernel
from mploader.graph.node import MAX_LENGTH, Node, children, early_children, parameters, walk
from mploader.ops.batch import Batch
from mploader.ops.concatenate import Concatenate
from mploader.ops.ignore_errors import IgnoreErrors, ReplaceErrors
from mploader.ops.interleave import Interleave
from mploader.ops.mix.mixture import Mix, ReplicatedMix
from mploader.ops.rebatch import CyclingBatch
from mploader.ops.repeat import Repeat
from mploader.ops.scan import Scan
from mploader.ops.sequences.by_size import FilledBatches
from mploader.ops.sequences.pack import NextFit
from mploader.ops.slice import Slice
from mploader.ops.unique import Unique
from mploader.ops.window import Window
from mploader.ops.zip import Zip
from mploader.order.places import among_random_ops
from mploader.plan.nodes.lanes import IndexedLanes
from mploader.sources.memory.from_generator import FromGenerator
from mploader.store.memory_cache import Caching

Step = list[Any]
Places = Mapping[str, list[int]]
"""Those of the ops that draw an order, by the hash of each. Alike ones are in the order of `walk`."""

SAME, FIRST, WINDOW, KEPT = "same", "first", "window", "kept"
BATCH, SLICE, COUNT, NUMBERS, SIZES = "batch", "slice", "count", "numbers", "sizes"
_LEAVES_POSITIONS = (Elementwise, ReplaceErrors, IndexedLanes)


def hashes_in(root: Node) -> dict[Node, str]:
    """For each node, one of it and all that it stands on, apart from the ops that only map elements."""
    hashes: dict[Node, str] = {}
    for node in walk(root):
        # The datasets that an indexed mixture reads only later are compared with its schedule.
        counted = early_children(node) if isinstance(node, ReplicatedMix) else children(node)
        below = [hashes[child] for child in counted]
        is_passed = isinstance(node, _LEAVES_POSITIONS)
        hashes[node] = (
            below[0] if is_passed else short_hash([node.kind, parameters(node), below])[:8]
        )
    return hashes


def step_of(node: Node) -> Step | None:
    """How its input's position follows from its own. None for a source, or an op that orders inputs."""
    if isinstance(node, (FromGenerator, Caching)):
        return None
    if isinstance(node, Zip) and node.is_enumerate:
        return [NUMBERS]
    if node.indexed and isinstance(node, Batch):
        return [BATCH, node.size]
    if node.indexed and isinstance(node, Slice):
        return [SLICE, node.kind, node.start, node.step, node.cardinality]
    if isinstance(node, (Slice, IgnoreErrors)):
        return [COUNT, node.kind]
    if isinstance(node, (Expansion, Interleave, Scan, Unique)):
        return [KEPT]
    if isinstance(node, Window):
        return [WINDOW]
    if isinstance(node, (CyclingBatch, FilledBatches)):
        return [SIZES]
    if node.replays:
        return [FIRST]
    only_passes = isinstance(node, Kernel) and len(node.inputs) == 1 and not node.traits.expands
    return [SAME] if only_passes or isinstance(node, (NextFit, *_LEAVES_POSITIONS)) else None


def input_of(node: Node) -> Node:
    """Of an op that has a step."""
    return node.inputs[-1]  # The first of `enumerate` has its numbers.


def ordered_inputs(node: Node) -> tuple[Node, ...]:
    """Of an op that has none. Those of a mixture start with its choices."""
    if isinstance(node, (Repeat, Concatenate, Zip, Caching, Mix)):
        return node.inputs[isinstance(node, ReplicatedMix) :]
    return ()


class Sources(NamedTuple):
    map: dict[str, Any]
    places: Places


def written_sources(root: Node, body: Node) -> Any:
    """`body` is the node whose positions are saved. Steps between places compress better than places."""
    places = {name: np.diff(own, prepend=0).tolist() for name, own in places_in(root).items()}
    value = [_source_map(body), places]
    return value if (text := compact(value)).startswith("[") else text


def read_sources(saved: Any) -> Sources | None:
    """None for a state that has none."""
    if saved is None:
        return None
    value = read_compact(saved) if type(saved) is str else saved
    if not fits(value, [dict_of(anything), dict_of(list_of(range(-MAX_LENGTH, MAX_LENGTH)))]):
        raise CheckpointError("the state is damaged: it has no map of its sources")
    places = {name: list(accumulate(steps)) for name, steps in value[1].items()}
    return Sources(value[0], places)


def _source_map(root: Node) -> dict[str, Any]:
    hashes = hashes_in(root)

    @cache
    def of(node: Node) -> dict[str, Any]:
        steps = []
        while (step := step_of(node)) is not None:
            if step != [SAME]:
                steps.append([*step, hashes[node]] if step == [KEPT] else step)
            node = input_of(node)
        inputs = ordered_inputs(node)
        is_counted = node.indexed or isinstance(node, ReplicatedMix)
        parts = {
            "steps": steps,
            "kind": node.kind,
            "hash": hashes[node],
            "inputs": list(map(of, inputs)),
            "lengths": is_counted and [each.cardinality for each in inputs],
        }
        return {name: part for name, part in parts.items() if part}

    return of(root) | ({"is_indexed": True} if root.indexed and root.has_lanes else {})


def _drawing_ops(root: Node) -> dict[str, list[Node]]:
    """Those that a mixture reads only later come last, so that adding one moves no other."""
    hashes, found = hashes_in(root), defaultdict(list)
    for node in dict.fromkeys([*walk(root, early_children), *walk(root)]):
        if node.draws_order:
            found[hashes[node]].append(node)
    return found


def places_in(root: Node) -> Places:
    places = among_random_ops(root)
    return {name: [places[n.identity] for n in nodes] for name, nodes in _drawing_ops(root).items()}


def with_places(root: Node, places: Places | None) -> Node:
    """A shuffle with no seed of its own goes by its place, which a random op before it would move."""
    if not places:
        return root
    now, kept = among_random_ops(root), dict[Node, int]()
    for name, nodes in _drawing_ops(root).items():
        pairs = zip(nodes, places.get(name, ()), strict=False)
        kept |= {node: place for node, place in pairs if place != now[node.identity]}
    done: dict[Node, Node] = {}
    for node in walk(root):
        new = standing_on(done, node)
        done[node] = dataclasses.replace(new, place=kept[node]) if node in kept else new
    return done[root]
