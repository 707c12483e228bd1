"""`batch_by_size`."""

import math
from functools import partial
from typing import Any, ClassVar

import numpy as np

from mploader.checkpoint.replay.members import of_groups
from mploader.data.columns.form import Form
from mploader.data.columns.padding import Padding
from mploader.data.columns.types import Array, Indices, Rows
from mploader.errors import ElementError
from mploader.graph import Chunk, Context, Failure, Position, lineage
from mploader.graph.node import SpecOf, Traits
from mploader.ops.batch import as_list, batch_of, count_tokens, padded_spec, stack_counting
from mploader.ops.sequences.filling import Batches, Filling, balanced_order, in_whole_steps
from mploader.ops.sequences.sizes_and_groups import Labelling, unlabelled
from mploader.ops.sequences.windowed import LONGEST_WINDOW, Windowed
from mploader.order import hashing

MOST_BALANCED = 1 << 16
_WINDOWS_IN_A_LANE = 8
"""Lanes cannot trade elements, so each must see enough that its largest are like the others'."""


class Measure(Labelling):
    kind = "batch_by_size"

    most: float

    def label_of(self, *element: Any) -> float:
        size = self.size_of(element)
        if size > self.most:
            raise ElementError(
                f"its size is {size}, and a whole batch may have max_total={self.most}; "
                "filter out or cut such elements first"
            )
        if size < 0:
            raise ElementError(f"its size is {size}, and none can be below 0")
        return float(size)


class BatchBySize(Windowed):
    """Without `padding`, a batch is the list of its elements."""

    gives_batches = True
    kind = "batches of similar size"
    shown: ClassVar[tuple[str, ...]] = ("most", "window", "padding")
    traits = Traits(random=True)
    runs_in_lanes = True
    called = "batch_by_size"

    most: float
    padding: Padding | None
    form: Form

    def spec(self, of: SpecOf) -> Any:
        return self.padding and padded_spec(self.input.input, of, None, self.padding)

    def arrange(self, chunk: Chunk, context: Context) -> Chunk:
        chunk, sizes = unlabelled(chunk, None)
        groups = self._groups(sizes)
        return self._batches(chunk, groups, self._shuffled(len(groups), chunk, context), context)

    def _shuffled(self, count: int, chunk: Chunk, context: Context) -> Indices:
        seed = hashing.digest(context.entropy(self, None), context.pass_key, int(chunk.keys[0]))
        return hashing.permute(np.arange(count), count, seed)

    def _batches(
        self, chunk: Chunk, groups: list[Indices], order: Indices, context: Context
    ) -> Chunk:
        groups = [groups[index] for index in order.tolist()]
        combine = (
            as_list
            if self.padding is None
            else partial(stack_counting, self, context, self.padding, self.form)
        )
        batches = [batch_of(self, context, chunk.take(rows), combine) for rows in groups]
        firsts = np.array([rows[0] for rows in groups])
        failed = any(type(batch) is Failure for batch in batches)
        keys, origins, members = chunk.keys[firsts], chunk.origins[firsts], of_groups(chunk, groups)
        made = Chunk(Rows(batches), keys, origins, failed=failed, members=members)
        return lineage.of_groups(self, context, made, chunk, groups)

    def _groups(self, sizes: list[float]) -> list[Indices]:
        order, firsts = np.argsort(sizes, kind="stable"), [0]
        for index, row in enumerate(order.tolist()):
            if (index - firsts[-1] + 1) * sizes[row] > self.most:
                firsts.append(index)
        return np.split(order, firsts[1:])


class FilledBatches(BatchBySize):
    """`batch_by_size` with `padded=False`, `max_count` or `balance`.

    A window ends where its elements fill a whole number of steps. Its count of outputs numbers those
    steps alike in all lanes, and the number decides how costly a step is.
    """

    kind = "filled batches"
    shown = ("most", "window", "padding", "padded", "max_count", "balance")
    counts_outputs = True

    padded: bool
    max_count: int | None
    balance: int

    def _width(self, context: Context) -> int:
        """How many of a lane's batches in a row must be alike, for those of every step to be."""
        return self.balance // math.gcd(self.balance, context.lane.total)

    def _has_peers(self, context: Context) -> bool:
        """Whether its batches share their steps with those of other lanes."""
        return self.balance > 1 and context.lane.total > 1

    def _spared(self, context: Context) -> int:
        """The elements that a window leaves in any case, so that the last has enough for a step."""
        return width if (width := self._width(context)) > 1 else 0

    def reach(self, context: Context) -> int:
        windows = self._width(context) * (_WINDOWS_IN_A_LANE if self._has_peers(context) else 1)
        return min(self.window * windows, LONGEST_WINDOW) + self._spared(context)

    def first_count(self, context: Context) -> int:
        """Each epoch starts at another step, and so has another order."""
        return (int(hashing.digest(context.pass_key)) >> 44 << 24) * self._width(context)

    def arrange_first(
        self, chunk: Chunk, context: Context, count: int, is_last: bool
    ) -> tuple[Chunk, int]:
        chunk, labels = unlabelled(chunk, None)
        sizes, width = np.array(labels, float), self._width(context)
        batches = self._filled(sizes, context, count // width, is_last)
        groups = [np.array(sorted(rows)) for rows in in_whole_steps(batches, width)]
        lengths = np.array(list(map(len, groups)))
        used = sizes[np.concatenate(groups)]
        if self.balance > 1:
            costs = np.add.reduceat(used * used, np.cumsum(lengths) - lengths)
            order = balanced_order(costs, width, count // width, context.entropy(self, None))
        else:
            order = self._shuffled(len(groups), chunk, context)
        if not self.padded:
            count_tokens(self, context, round(math.fsum(used)), round(len(groups) * self.most))
        return self._batches(chunk, groups, order, context), len(used)

    def _filled(self, sizes: Array, context: Context, step: int, is_last: bool) -> Batches:
        """The batches of the first elements, from `step` on."""
        filling = Filling(self.most, self.max_count, self.padded, self._width(context))
        if is_last:
            return filling.batches(sizes)
        sizes = sizes[: max(filling.width, len(sizes) - self._spared(context))]
        batches = filling.batches(sizes)
        steps = max(1, int(steps_in_all := filling.steps_in(batches, sizes)))
        if self._has_peers(context):
            # Ending at a multiple of a power of two, windows of about one length end together.
            steps -= (step + steps) % (1 << steps.bit_length() - 1)
        if len(batches) <= steps * filling.width:
            return batches
        return filling.of_first(sizes, steps, steps_in_all)


def at_next_pass(end: Position) -> Position:
    """Where `FilledBatches` starts again after `end`, so that its steps go on being counted."""
    return end and [None, 0, end[2]]
