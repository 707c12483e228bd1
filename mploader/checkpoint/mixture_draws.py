"""How many draws a mixture has made at a position."""

from collections.abc import Iterator
from typing import Any

from mploader.graph import Context, Position, Request, Started
from mploader.graph.chunk_sizing import Limits
from mploader.graph.context import Execution
from mploader.graph.kernel import Elementwise, Kernel
from mploader.graph.node import Identity, Node, limit_of, walk
from mploader.ops.batch import Batch
from mploader.ops.concatenate import Concatenate
from mploader.ops.ignore_errors import IgnoreErrors
from mploader.ops.mix.mixture import EndlessMix, FiniteMix, Mix, StreamMix
from mploader.ops.repeat import Repeat
from mploader.ops.slice import Slice
from mploader.ops.zip import Zip
from mploader.plan.nodes.lanes import IndexedLanes, LaneShare
from mploader.store.memory_cache import Caching


class _Replays(Exception):
    """An op on the way holds elements that its input's position does not show."""


def draws_made(mix: Mix, root: Node, position: Position, context: Context, enough: int) -> int:
    """As a schedule counts them. Any answer up to `enough` will do, and may then be too high."""
    counter = mix if isinstance(mix, EndlessMix) else mix.input
    if position is None:
        return 0
    try:
        count = _Descent(counter.identity, context).count(root, position)
    except _Replays:
        count = _probed(counter.identity, root, position, context, Limits())
        if _over_all_lanes(mix, count, context) > enough:
            count = _probed(counter.identity, root, position, context, Limits(one_at_a_time=True))
    return _over_all_lanes(mix, count, context)


def _over_all_lanes(mix: Mix, count: int, context: Context) -> int:
    lane = context.lane
    if count and isinstance(mix, StreamMix):
        return (count - 1) * lane.total + lane.number + 1
    return count


class _Descent:
    """Follows a position down to the node whose indices are the draws."""

    def __init__(self, counter: Identity, context: Context) -> None:
        self._counter, self._lane = counter, context.lane

    def _leads_there(self, node: Node) -> bool:
        return any(each.identity is self._counter for each in walk(node))

    def count(self, node: Node, position: Position) -> int:
        if not position or not self._leads_there(node):
            return 0
        if node.identity is self._counter:
            return int(position)
        if node.indexed:
            below = _taken_from_inputs(node, min(position, limit_of(node.cardinality)))
        elif isinstance(node, (LaneShare, FiniteMix)):
            # The draws of a finite mixture are shared by all lanes, and bound what its inputs gave.
            step, lane = (node.lanes, self._lane.number) if isinstance(node, LaneShare) else (1, 0)
            below = [(child, (position - 1) * step + lane + 1) for child in node.inputs]
        elif isinstance(node, _HOLDING_NOTHING) and not node.traits.expands:
            below = list(_parts(node.position_shape(position), position))
        else:
            raise _Replays
        return max((self.count(*each) for each in below), default=0)


_HOLDING_NOTHING = (Kernel, Slice, Repeat, Zip, Concatenate, StreamMix, IgnoreErrors, Caching)


def _parts(shape: Any, position: Position) -> Iterator[tuple[Node, Position]]:
    if isinstance(shape, Node):
        yield shape, position
    elif isinstance(shape, list):
        for part in zip(shape, position, strict=True):
            yield from _parts(*part)


def _taken_from_inputs(node: Node, count: int) -> list[tuple[Node, Position]]:
    """At most how far into each input the first `count` elements of an indexed node reach."""
    if isinstance(node, Concatenate):
        starts = node.starts.tolist()
        return [
            (child, max(0, count - first)) for child, first in zip(node.inputs, starts, strict=True)
        ]
    if isinstance(node, Batch):
        count *= node.size
    elif isinstance(node, Slice):
        count = count and node.start + (count - 1) * node.step + 1
    elif not isinstance(node, (Elementwise, Zip, Repeat, IndexedLanes, EndlessMix)):
        count = limit_of(node.input.cardinality)
    return [(child, count) for child in node.inputs]


def _probed(
    counter: Identity, root: Node, position: Position, context: Context, limits: Limits
) -> int:
    """Runs the pipeline here, up to its next element, and notes the last draw that this takes."""
    count = 0

    class Watching(Context):
        def start(self, node: Node, request: Request) -> Started:
            nonlocal count
            if node.identity is counter and len(request.indices):
                count = max(count, int(request.indices.max()) + 1)
            return super().start(node, request)

    watching = Watching(*context._replace(execution=Execution(limits=limits)))
    with watching.read(root, position) as reader:
        for _ in reader.fill():
            pass
    return count
