"""Resuming under other weights: where a schedule differs, and how many draws a state has made."""

from functools import cached_property
from itertools import zip_longest
from typing import Any

from mploader.checkpoint.fingerprint import InnerIdentity, check_content_hashes
from mploader.checkpoint.position_shapes import COUNT, anything, fits, list_of, parts_of
from mploader.checkpoint.replay.record import emptied, replays_in
from mploader.errors import CheckpointError
from mploader.graph import Context, Position, Request, Started
from mploader.graph.context import Execution
from mploader.graph.kernel import Elementwise, Kernel
from mploader.graph.measuring.chunk_sizing import Limits
from mploader.graph.node import Identity, Node, Stream, early_children, limit_of, walk
from mploader.ops.batch import Batch
from mploader.ops.concatenate import Concatenate
from mploader.ops.ignore_errors import IgnoreErrors
from mploader.ops.mix.by_size import SizedMix
from mploader.ops.mix.mixture import EndlessMix, FiniteMix, Mix, StreamMix, mix_of
from mploader.ops.mix.weights import Weights
from mploader.ops.repeat import Repeat
from mploader.ops.slice import Slice
from mploader.ops.zip import Zip
from mploader.plan.nodes.lanes import IndexedLanes, LaneShare
from mploader.store.memory_cache import Caching
from mploader.terminal import printable

_KINDS = {
    EndlessMix: "indexed and endless",
    FiniteMix: "indexed, and not all endless",
    StreamMix: "not all indexed",
    SizedMix: "mixed by size",
}


class Schedule:
    """It is saved as `[kind of mixture, later phases, fingerprint and content hash of each late input]`."""

    def __init__(self, mix: Mix, choices: Weights) -> None:
        self.mix, self._choices = mix, choices

    @cached_property
    def _late(self) -> list[InnerIdentity]:
        return list(map(InnerIdentity.of, self.mix.inputs[len(self.mix.inputs) - self.mix.late :]))

    @property
    def changes(self) -> bool:
        return bool(self._choices.later)

    def saved(self) -> list[Any]:
        return [_KINDS[type(self.mix)], self._choices.later, self._late]

    def first_difference(
        self, kind: str | None, phases: list[Any], late: list[Any], other_ops: bool
    ) -> int | None:
        """The first draw at which it is not the saved one. With `other_ops`, streams may have those."""
        if not other_ops and (kind or _KINDS[self._early_kind()]) != _KINDS[type(self.mix)]:
            raise self._other_kind()
        same = len(self._choices.weights)
        for now, then in zip(self._late, late, strict=False):
            if not _is_same(now, then, other_ops and isinstance(self.mix, StreamMix)):
                break
            same += 1
        for phase, old in zip_longest(self._choices.later, phases):
            if phase is None or [phase.first, list(phase.weights)] != old or len(old[1]) > same:
                return int(min(each[0] for each in (phase, old) if each is not None))
        return None

    def _early_kind(self) -> type[Mix]:
        """That of the same mixture without its late inputs."""
        early = early_children(self.mix)[1 if isinstance(self.mix, StreamMix) else 2 :]
        if not self.mix.late or isinstance(self.mix, SizedMix):
            return type(self.mix)
        return type(mix_of(early, self._choices, False, None))

    def _other_kind(self) -> CheckpointError:
        return CheckpointError(
            f"the datasets of {printable(self.mix.label)} are now {_KINDS[type(self.mix)]}, which "
            "they were not, so the state's position has no meaning. Make a dataset that you append "
            "like the others: shuffle() indexes a file source, and repeat() makes it endless"
        )


def _is_same(now: InnerIdentity, then: Any, other_ops: bool) -> bool:
    try:
        check_content_hashes(now.content_hashes, then[1])
    except CheckpointError:
        return False
    return other_ops or bool(now.fingerprint == then[0])


def schedules_of(root: Node) -> list[Schedule]:
    """One for each weighted mixture that is read from the start, even if its weights never change."""
    mixes = [node for node in walk(root, early_children) if isinstance(node, Mix)]
    return [Schedule(mix, mix.weights) for mix in mixes if mix.weights is not None]


def first_differences(
    schedules: list[Schedule], saved: Any, other_ops: bool
) -> list[tuple[Mix, int]]:
    """`saved` is None for a state in which no weight changes."""
    if saved is None:
        saved = [[None, [], []]] * len(schedules)
    shape = [anything, list_of([COUNT, list_of(anything)]), list_of([anything] * 2)]
    if not fits(saved, [shape] * len(schedules)):
        raise CheckpointError("the state is damaged: its schedules are not those of its mixtures")
    firsts = [
        (each.mix, each.first_difference(kind, phases, late, other_ops))
        for each, (kind, phases, late) in zip(schedules, saved, strict=True)
    ]
    return [(mix, first) for mix, first in firsts if first is not None]


class _Replays(Exception):
    """An op on the way holds elements that its input's position does not show."""


def draws_made(
    mix: Mix, root: Node, position: Position, context: Context, enough: int, is_moved: bool
) -> int:
    """Or their size, as a schedule counts. Any answer up to `enough` will do, and may then be too high.

    A position that records its replays, or `is_moved` from other ops, shows how far it has read, as
    do all formats that have mixtures by size. Any other may have to be run.
    """
    counter = mix if isinstance(mix, EndlessMix) else mix.input
    if position is None:
        return 0
    is_shown = is_moved or isinstance(mix, SizedMix) or any(replays_in(position))
    try:
        count = _Descent(counter.identity, context, is_shown).count(root, emptied(position, [], 0))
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

    def __init__(self, counter: Identity, context: Context, is_emptied: bool) -> None:
        self._counter, self._lane, self._is_emptied = counter, context.lane, is_emptied

    def _leads_there(self, node: Node) -> bool:
        return any(each.identity is self._counter for each in walk(node))

    def count(self, node: Node, position: Position) -> int:
        if not position or not self._leads_there(node):
            return 0
        if node.identity is self._counter:
            return int(position)
        if isinstance(node, SizedMix) and node.input.identity is self._counter:
            return node.size_reached(position)
        if node.indexed:
            below = _taken_from_inputs(node, min(position, limit_of(node.cardinality)))
        elif isinstance(node, (LaneShare, FiniteMix)):
            # The draws of a finite mixture are shared by all lanes, and bound what its inputs gave.
            step, lane = (node.lanes, self._lane.number) if isinstance(node, LaneShare) else (1, 0)
            below = [(child, (position - 1) * step + lane + 1) for child in node.inputs]
        elif isinstance(node, Stream) and (self._is_emptied or _holds_nothing(node)):
            below = list(parts_of(node.position_shape(position), position))
        else:
            raise _Replays
        return max((self.count(*each) for each in below), default=0)


_HOLDING_NOTHING = (Kernel, Slice, Repeat, Zip, Concatenate, StreamMix, IgnoreErrors, Caching)


def _holds_nothing(node: Node) -> bool:
    return isinstance(node, _HOLDING_NOTHING) and not node.traits.expands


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
