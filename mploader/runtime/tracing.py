"""`trace`: running as little of a rank's pipeline as tells what its next steps are made of.

It runs in the caller's thread, with ops and counters of its own, so that the loader notices nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing

from mploader.graph import Chunk, Context, Position, Reader
from mploader.graph.context import Execution
from mploader.graph.lane import Lane, LaneMark, LanesPosition
from mploader.graph.lineage import Origin, named
from mploader.graph.measuring.chunk_sizing import CHUNK_BYTES, Limits
from mploader.graph.node import Node, walk, with_inputs
from mploader.graph.numbering import number_ops
from mploader.io.remote.access import Access
from mploader.ops.batch import Batch
from mploader.plan.nodes.bundle import Bundle
from mploader.plan.nodes.lane_steps import AgreedSteps, LaneSteps
from mploader.plan.nodes.lanes import IndexedLanes
from mploader.plan.nodes.rank_share import RankShare
from mploader.plan.nodes.remainder import Fillers
from mploader.plan.rank_sharding import lanes_of
from mploader.plan.stripping import Stripping
from mploader.runtime.pool.starting import Settings

_CHUNK_BYTES = 1 << 18
"""Where few steps are wanted, since each record that is read ahead is given its lineage."""


def trace(
    root: Node, settings: Settings, epoch: int, position: Position, steps: range
) -> list[list[Origin]]:
    """The origins of these steps, which count from `position`, as far as the epoch has them."""
    execution = Execution(is_trace=True, has_lineage=True)
    if settings.memory is not None:
        execution.limits.budget = settings.memory
    context = Context.of_epoch(settings.seed, epoch, number_ops(root), execution)
    own, root = settings.access, _ForTrace()(root)
    with closing(Access(own.retries, own.cache_dir, own.cache_size)) as access, access.in_use():
        origins = _in_endless_lanes(root, context, position, steps) if steps else []
        if origins is None:
            origins = _origins(root, context, position, steps)
        return named(origins)


class _ForTrace(Stripping):
    """It keeps the origins too, and waits for no other rank."""

    def stripped(self, node: Node) -> Node:
        if isinstance(node, AgreedSteps):
            return self(node.input)
        if isinstance(node, IndexedLanes):
            return with_inputs(node, map(self, node.inputs))
        return super().stripped(node)

    def only_cutting(self, batch: Batch, below: Node) -> Node:
        size, drops = batch.size, batch.drop_remainder
        return Bundle(inputs=(below,), size=size, drop_remainder=drops, identity=batch.identity)


def _origins(node: Node, context: Context, position: Position, steps: range) -> list[int]:
    """Those of some of the elements of `node`, which count from `position`."""
    first = steps.start
    if first and not _replays_functions(node):
        # Lineage costs more than all else in such a pipeline, and to open it again costs little.
        execution = Execution(limits=Limits(budget=context.execution.limits.budget), is_trace=True)
        with context._replace(execution=execution).read(node, position) as reader:
            if sum(map(len, _chunks(reader, first, execution))) < first:
                return []
            position, first = reader.position(), 0
    origins, stop = list[int](), first + len(steps)
    context.execution.limits.chunk_bytes = CHUNK_BYTES if first else _CHUNK_BYTES
    with context.read(node, position) as reader:
        for chunk in _chunks(reader, stop, context.execution):
            origins += chunk.origins[max(0, first) :].tolist()
            first -= len(chunk)
    return origins


def _replays_functions(root: Node) -> bool:
    """Whether to open it in the middle may call the user's functions on earlier elements."""
    replayed = (each for node in walk(root) if node.replays for each in walk(node))
    return any(node.fn is not None for node in replayed)


def _chunks(reader: Reader, count: int, execution: Execution) -> Iterator[Chunk]:
    """The next elements, up to so many. It raises the first failure among them."""
    while count and not reader.ended:
        if not reader.available:
            reader.poll()
            execution.take_notices()  # The run itself gives these.
        if chunk := reader.take(count):
            for failure in chunk.failures().values():
                raise failure.exception()
            count -= len(chunk)
            yield chunk


def _in_endless_lanes(
    root: Node, context: Context, position: Position, steps: range
) -> list[int] | None:
    """Reads only the lanes that these steps come from, one at a time. None if any lane may end.

    An endless lane that has given an element always has another, so such lanes take even turns.
    """
    if isinstance(root, Fillers):
        root, position = root.input, position and position.position
    lanes = lanes_of(root)
    if lanes is None or not (isinstance(root, LaneSteps) and root.stop is None):
        return None
    saved = (position or LanesPosition()).marks or {}
    marks = {lane: saved.get(lane, LaneMark()) for lane in lanes.own}
    turns = sorted(marks, key=lambda lane: (marks[lane].elements, lane))
    first, last = (marks[lane].elements * lanes.count + lane for lane in (turns[0], turns[-1]))
    is_even = last - first < lanes.count and not any(mark.ended for mark in marks.values())
    if not (is_even and lanes.input.never_ends):
        return None
    for share in (node for node in walk(root) if isinstance(node, RankShare)):
        size = share.world_size  # So many ranks share these lanes.
        steps = range(steps.start * size + share.rank, steps.stop * size, size)
    wanted = defaultdict[int, list[int]](list)
    for step in steps:
        wanted[turns[step % len(turns)]].append(step // len(turns))
    for lane in turns[: steps[-1]]:
        if not marks[lane].elements and lane not in wanted:
            wanted[lane] = [0]  # It may be empty.
    found = {}
    for lane, numbers in wanted.items():
        span = range(numbers[0], numbers[-1] + 1)
        own = context._replace(lane=Lane(lane, lanes.count), ramps_up=True)
        origins = _origins(lanes.input, own, marks[lane].position, span)
        if len(origins) < len(span):
            return None
        found.update({(lane, number): origins[number - span.start] for number in numbers})
    return [found[turns[step % len(turns)], step // len(turns)] for step in steps]
