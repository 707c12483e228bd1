"""Following a position down a pipeline, to tell how far each op and source has been read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mploader.checkpoint.position_shapes import parts_of
from mploader.data.columns.types import Indices
from mploader.graph import Context, Position
from mploader.graph.node import INFINITE, Node, Stream, limit_of
from mploader.ops.batch import Batch
from mploader.ops.concatenate import Concatenate
from mploader.ops.mix.by_size import SizedMix
from mploader.ops.mix.choices import WeightedChoices
from mploader.ops.mix.given import Given
from mploader.ops.mix.mixture import Mix, ReplicatedMix, draws_and_missed
from mploader.ops.repeat import Repeat
from mploader.ops.shuffle.blocks import ShuffleBlocks
from mploader.ops.slice import Slice
from mploader.ops.take_while import TakeWhile
from mploader.ops.zip import Zip
from mploader.plan.nodes.lanes import LaneShare
from mploader.sources.records.blocks import BlockReader


class Progress(NamedTuple):
    """Where one lane stands in a node. The position must hold no replays."""

    node: Node
    position: Position
    context: Context
    has_ended: bool = False
    part: float = 1.0
    """Of the elements before the position, those that are this lane's."""

    def _at(self, node: Node, position: Position, has_ended: bool = False) -> Progress:
        has_ended = has_ended or (self.has_ended and not _may_stop_early(self.node))
        return self._replace(node=node, position=position, has_ended=has_ended)

    def inputs(self) -> list[Progress]:
        """In each of the inputs that it has its elements from."""
        node, position, inputs = self.node, self.position, _data_inputs(self.node)
        if not (position and inputs):
            return [self._at(each, None) for each in inputs]
        if isinstance(node, Repeat):
            number, inner = self._pass(node)
            context = self.context.in_pass(node.pass_key(self.context.pass_key, number), number)
            return [self._at(node.input, inner)._replace(context=context)]
        if isinstance(node, LaneShare):
            return [self._at(inputs[0], position * node.lanes)._replace(part=1 / node.lanes)]
        if isinstance(node, Mix):
            return self._in_mixture(node)
        if node.indexed:
            counts = _read_of_inputs(node, min(position, limit_of(node.cardinality)))
            return list(map(self._at, inputs, counts))
        assert isinstance(node, Stream)
        if isinstance(node, Concatenate):
            index, inner = position
            return [
                self._at(x, inner if n == index else None, n < index) for n, x in enumerate(inputs)
            ]
        found = dict(parts_of(node.position_shape(position), position))
        return [self._at(each, found.get(each)) for each in inputs]

    def _pass(self, node: Repeat) -> tuple[int, Position]:
        if not node.indexed:
            return self.position[0], self.position[1]
        count = min(self.position, limit_of(node.cardinality))
        number, last = divmod(max(0, count - 1), max(1, limit_of(node.input.cardinality)))
        return number, last + 1

    def _in_mixture(self, node: Mix) -> list[Progress]:
        if isinstance(node, ReplicatedMix):
            counts = self._drawn(node).tolist()
            return [
                self._at(each, count)._replace(part=self._part_of(node))
                for each, count in zip(node.datasets, counts, strict=True)
            ]
        unread = [None] * len(node.datasets)
        missed = draws_and_missed(node.input, self.position[0])[1]
        have_ended = map(bool, [*missed, *unread])
        return list(map(self._at, node.datasets, [*self.position[1:], *unread], have_ended))

    def _part_of(self, node: Mix) -> float:
        """Every lane goes through all the draws of a finite mixture of indexed datasets."""
        return self.part if node.indexed else 1 / self.context.lane.total

    def _drawn(self, node: Mix) -> Indices:
        """The elements that each dataset has given. To count a user's choices would run their code."""
        context, count = self.context, len(node.datasets)
        if not (self.position and isinstance(choices := node.choices, WeightedChoices)):
            return np.zeros(count, np.int64)
        if isinstance(node, ReplicatedMix):
            lengths = [limit_of(each.cardinality) for each in node.datasets]
            return np.minimum(
                choices.counts_before(self.position, context, context.pass_key), lengths
            )
        draws, missed = draws_and_missed(choices, self.position[0])
        drawn = choices.counts_before(draws or 0, context, context.of_lane(context.pass_key))
        return drawn - np.array([*missed, *[0] * count][:count], np.int64)

    def given(self) -> list[tuple[float, float]]:
        """For a weighted mixture: the number and the size of each dataset's elements."""
        node = self.node
        assert isinstance(node, Mix)
        if isinstance(node, SizedMix):
            own = Given.of(self.position and self.position[0], len(node.datasets))
            return list(zip(own.elements.tolist(), own.sizes.tolist(), strict=True))
        part = self._part_of(node) if isinstance(node, ReplicatedMix) else 1
        return [(count * part, count * part) for count in self._drawn(node).tolist()]

    def passes(self) -> float:
        """Over its source, or the mean of those over several."""
        node, position, whole = self.node, self.position, _passes_in_all(self.node)
        if self.has_ended and (whole == 1 or (isinstance(node, Repeat) and whole < math.inf)):
            return whole
        if not position:
            return 0.0
        if isinstance(node, (BlockReader, ShuffleBlocks)):
            return node.fraction_read(position, self.context)
        if node.indexed and whole == 1 and node.cardinality > 0:
            return float(min(1, position / node.cardinality))
        number = self._pass(node)[0] if isinstance(node, Repeat) else 0
        within = fmean([each.passes() for each in self.inputs()] or [0])
        return within + (number and number * _of_one_pass(node))


def _data_inputs(node: Node) -> Sequence[Node]:
    """Without those that only count or choose."""
    if isinstance(node, Mix):
        return node.datasets
    if isinstance(node, LaneShare) or (isinstance(node, Zip) and node.is_enumerate):
        return node.inputs[1:]
    return () if isinstance(node, (BlockReader, ShuffleBlocks)) else node.inputs


def _may_stop_early(node: Node) -> bool:
    if isinstance(node, Mix):
        return node.stop_on_empty or node.weights is None or bool(node.weights.later)
    if isinstance(node, Slice):
        return node.stop is not None
    return isinstance(node, TakeWhile) or (isinstance(node, Zip) and not node.is_enumerate)


def _read_of_inputs(node: Node, count: int) -> list[int]:
    """How many elements of each input go into the first `count` of an indexed node."""
    if isinstance(node, Concatenate):
        return [max(0, count - first) for first in node.starts.tolist()]
    if isinstance(node, Batch):
        count *= node.size
    elif isinstance(node, Slice):
        count = count and node.start + (count - 1) * node.step + 1
    return [count] * len(node.inputs)


def _passes_in_all(node: Node) -> float:
    below = fmean(list(map(_passes_in_all, _data_inputs(node))) or [1])
    if not isinstance(node, Repeat):
        return below
    return math.inf if node.count == INFINITE else node.count and node.count * below


def _of_one_pass(node: Node) -> float:
    """The passes over its source in one pass of a `repeat`. A `take` may have cut endless ones short."""
    return whole if (whole := _passes_in_all(node.input)) < math.inf else 1
