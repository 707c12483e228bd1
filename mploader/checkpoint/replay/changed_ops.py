"""Resuming a pipeline whose ops differ from a state's: its position after what each source had given."""

from collections import defaultdict
from typing import Any

from mploader.checkpoint.replay import sources
from mploader.checkpoint.replay.record import PAIRS, WINDOW, Loss, let_go, replay_in, total
from mploader.checkpoint.replay.sources import hashes_in, input_of, ordered_inputs, step_of
from mploader.errors import CheckpointError
from mploader.graph import Context, Position
from mploader.graph.lane import ONLY_LANE
from mploader.graph.node import Node, Stream, limit_of
from mploader.ops.batch import Batch
from mploader.ops.concatenate import Concatenate
from mploader.ops.mix.choices import ChoiceTable, WeightedChoices
from mploader.ops.mix.mixture import Mix, ReplicatedMix, draws_and_missed
from mploader.ops.mix.weights import Weights
from mploader.ops.repeat import Repeat
from mploader.ops.slice import Slice
from mploader.ops.zip import Zip
from mploader.plan.nodes.lanes import LaneShare
from mploader.store.memory_cache import Caching
from mploader.terminal import printable

UNRECORDED = (
    "the state does not say how far each source had been read, as none before format 3 does. Resume it "
    "with the ops that it had, take a step in each lane, and save; that state can go on with other ops"
)

Counts = defaultdict[str, list[int]]
"""By kind, from the top down: how far `take`, `enumerate` and the like have counted."""


class CannotContinue(CheckpointError):
    pass


class Translation:
    """From the positions that the map `saved` describes to those of `root`.

    With `shares_out`, the state is of an indexed dataset, and `root` is what each of some lanes runs.
    """

    def __init__(self, saved: dict[str, Any], root: Node, shares_out: bool) -> None:
        self._saved, self._root, self._shares_out = saved, root, shares_out
        self._hashes = hashes_in(root)
        self._losses: list[Loss] = []

    def __call__(self, position: Position, context: Context) -> tuple[Position, Loss]:
        """It compares all sources, even for the position None."""
        self._losses = []
        if self._shares_out and not self._saved.get("is_indexed"):
            raise CannotContinue(
                "the state has no lanes, and its data cannot be divided among them halfway"
            )
        try:
            return self._moved(self._root, self._saved, position, context), total(self._losses)
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise CheckpointError(
                "the state is damaged: its position does not fit its map"
            ) from error

    def _moved(
        self, node: Node, saved: dict[str, Any], position: Position, context: Context
    ) -> Position:
        above, counts = list[Node](), Counts(list)
        while step_of(node) is not None or (self._shares_out and isinstance(node, LaneShare)):
            above.append(node)
            node = input_of(node)
        for step in saved.get("steps", ()):
            hashes = [self._hashes[each] for each in above]
            if step[0] == sources.KEPT and step[1] in hashes:
                del above[hashes.index(step[1]) :]
                break
            position = self._below(step, position, counts) if position else None
        else:
            position = self._at_source(node, saved, position, context)
        for each in reversed(above):
            position = self._above(each, position, counts, context) if position else None
        return position

    def _below(self, step: list[Any], position: Position, counts: Counts) -> Position:
        """The position of the input of one of the state's ops."""
        role, *arguments = step
        if role == sources.BATCH:
            return position * arguments[0]
        if role == sources.SLICE:
            kind, start, stride, length = arguments
            counts[kind].append(start + (min(position, limit_of(length)) - 1) * stride + 1)
            return max(0, counts[kind][-1])
        if role == sources.COUNT:
            counts[arguments[0]].append(position[1])
            return position[0]
        if role == sources.NUMBERS:
            count, position = [position] * 2 if type(position) is int else position
            counts[role].append(count)
            return position
        if role == sources.WINDOW:  # It has no position around its input's, unless windows overlap.
            return let_go(position, self._losses) if _kind_of(position) == WINDOW else position
        position = let_go(position, self._losses)
        # The counts of `rebatch` and of balanced batches say which size is next, and hold nothing.
        if type(position) is not list or not (role == sources.SIZES or _is_blank(position[1:])):
            raise CannotContinue(UNRECORDED)
        return position[0]

    def _above(self, node: Node, position: Position, counts: Counts, context: Context) -> Position:
        """The position of one of this pipeline's ops, with its input at `position` and nothing held."""
        if isinstance(node, LaneShare):
            return _share_of(position, context)
        role = (step_of(node) or [None])[0]
        if isinstance(node, Batch) and node.indexed:
            batches = -(-position // node.size)
            stop = min(batches * node.size, limit_of(node.input.cardinality))
            self._losses.append(Loss(max(0, stop - position)))
            return batches
        if isinstance(node, Slice) and node.indexed:
            return len(range(node.start, position, node.step))
        if node.indexed or not isinstance(node, Stream):
            return position
        if role == sources.NUMBERS:
            return [(counts[role] or [0]).pop(), position]
        if role == sources.COUNT:  # A `skip` that is new has nothing left to skip.
            return [position, (counts[node.kind] or [getattr(node, "start", 0)]).pop()]
        return _holding_nothing(node.position_shape(None), position)

    def _at_source(
        self, node: Node, saved: dict[str, Any], position: Position, context: Context
    ) -> Position:
        inputs, old = ordered_inputs(node), saved.get("inputs", [])
        is_whole = node.indexed or isinstance(node, ReplicatedMix) or _kind_of(position) == PAIRS
        if self._hashes[node] == saved["hash"] and (is_whole or not inputs):
            return position
        is_alike = node.kind == saved["kind"] and (len(inputs) == len(old) or isinstance(node, Mix))
        if not (inputs and is_alike):
            raise CannotContinue(_other_source(node, saved))
        lengths = saved.get("lengths")
        if isinstance(node, Mix):
            return self._in_mixture(node, saved, position, context)
        if isinstance(node, Caching):
            inner, count = position or (None, 0)
            return [self._moved(node.input, old[0], inner, context.at_first_epoch()), count]
        if isinstance(node, Repeat):
            position = divmod(position, limit_of(lengths[0])) if lengths and position else position
            number, inner = position or (0, None)
            context = context.in_pass(node.pass_key(context.pass_key, number), number)
            inner = self._moved(node.input, old[0], inner, context)
            if node.indexed:
                length = limit_of(node.input.cardinality)
                return number * length + min(inner or 0, length)
            return position and [number, inner]
        if isinstance(node, Concatenate):
            index, inner = (_in_turn(position, lengths) if lengths else position) or (0, None)
            starts = [inner if number == index else None for number in range(len(old))]
            inner = [*map(self._moved, inputs, old, starts, [context] * len(old))][index]
            if node.indexed:
                length = limit_of(inputs[index].cardinality)
                return int(node.starts[index]) + min(inner or 0, length)
            return position and [index, inner]
        assert isinstance(node, Zip)
        starts = (
            [position] * len(old) if lengths or not position else let_go(position, self._losses)
        )
        starts = [*map(self._moved, inputs, old, starts, [context] * len(old))]
        if node.indexed and len({start or 0 for start in starts}) > 1:
            raise CannotContinue(_now_indexed(node))
        return starts[0] if node.indexed else position and starts

    def _in_mixture(
        self, node: Mix, saved: dict[str, Any], position: Position, context: Context
    ) -> Position:
        (choices, *datasets), old = ordered_inputs(node), saved["inputs"]
        starts = list(position or ()) if "lengths" not in saved else [position]
        if "lengths" in saved and position:
            if context.lane.total > 1 and not self._shares_out:
                raise CannotContinue(_after(node))
            starts += map(min, _drawn(node, position, context), map(limit_of, saved["lengths"][1:]))
        starts += [None] * (len(datasets) + 1)
        draws, moved = self._moved(choices, old[0], starts[0], context), []
        for number, dataset in enumerate(datasets, 1):
            # One that has not been drawn from yet may be another, or new.
            is_free = number > len(datasets) - node.late and not starts[number]
            moved.append(
                None if is_free else self._moved(dataset, old[number], starts[number], context)
            )
        if not position:
            return None
        if isinstance(node, ReplicatedMix):
            draws = draws_and_missed(choices, draws)[0]
            lengths = [limit_of(dataset.cardinality) for dataset in datasets]
            expected = list(map(min, _drawn(node, draws or 0, context), lengths))
            is_shared = not node.indexed and context.lane.total > 1 and "lengths" not in saved
            if is_shared or [each or 0 for each in moved] != expected:
                raise CannotContinue(_now_indexed(node))
            return draws
        is_shared = self._shares_out and isinstance(choices, WeightedChoices)
        return [_share_of(draws or 0, context) if is_shared else draws, *moved]


def _kind_of(position: Position) -> str | None:
    return None if (replay := replay_in(position)) is None else replay.kind


def _drawn(node: Mix, draws: int, context: Context) -> list[int]:
    """How often each dataset has been chosen in so many draws of indexed choices."""
    choices, *datasets = ordered_inputs(node)
    if not choices.indexed:
        raise CannotContinue(_other_source(choices, {"kind": "indexed choices"}))
    table = ChoiceTable(node, choices, len(datasets), context.pass_key)
    draws = min(draws, limit_of(choices.cardinality))
    return list(map(int, table.counts_at(draws, context.in_lane(ONLY_LANE))))


def _share_of(count: int, context: Context) -> int:
    return len(range(context.lane.number, count, context.lane.total))


def _in_turn(index: int | None, lengths: list[int]) -> list[int] | None:
    """The input of an indexed `concatenate` that an index falls into, and the index in that."""
    number = 0
    while index and number + 1 < len(lengths) and index >= limit_of(lengths[number]):
        index, number = index - lengths[number], number + 1
    return None if index is None else [number, index]


def _is_blank(parts: Any) -> bool:
    return all(map(_is_blank, parts)) if type(parts) is list else not parts


def _holding_nothing(shape: Any, below: Position) -> Position:
    if isinstance(shape, list):
        return [_holding_nothing(part, below) for part in shape]
    return below if isinstance(shape, Node) else 0 if isinstance(shape, range) else None


def _other_source(node: Node, saved: dict[str, Any]) -> str:
    if LaneShare.kind in (node.kind, saved["kind"]):
        return (
            "the lanes would share out other data, or at another op. They do so at the first op that "
            "makes the data a stream, such as a filter, so all that comes before that op must stay"
        )
    if isinstance(node, Weights):
        return "a mixture must keep its first weights, its seed, and whether it has a size_func"
    then = f"another {node.kind}" if node.kind == saved["kind"] else saved["kind"]
    return (
        f"it had {then} where this pipeline has {printable(node.label)}. The sources must stay, with "
        "the shuffles, repeats, caches and mixtures that decide in which order they are read"
    )


def _now_indexed(node: Node) -> str:
    return (
        f"the inputs of {printable(node.label)} are now all indexed, and do not stand where it would "
        "have them. Keep their batch sizes, and if you have taken out a filter, put back one that keeps all"
    )


def _after(node: Node) -> str:
    return f"in lanes, the indexed inputs of {printable(node.label)} must stay; put the new op after it"
