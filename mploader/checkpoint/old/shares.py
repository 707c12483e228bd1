"""Format 2 gives lane l of n blocks l, l + n and so on, whatever their sizes."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

from mploader.graph.lane import Lane
from mploader.graph.node import Node
from mploader.graph.positions import Positions
from mploader.order import hashing
from mploader.order.shares import WHOLE, Portion, Spacing
from mploader.sources.records.blocks import BlockReader
from mploader.sources.records.shares import BlockPart, Blocks, BlockShare, Group, RowSharder, Shares


def old_shares(node: Node) -> Node:
    if isinstance(node, BlockReader):
        return dataclasses.replace(node, sharing=_SharesByCount)
    return node


class _SharesByCount(Shares):
    def of(self, lane: Lane, seed: int | None, groups: Callable[[], list[Group]]) -> BlockShare:
        return _StridedShare(self.blocks, lane, seed)


class _StridedShare(BlockShare):
    """With fewer blocks than lanes, it has every `step`-th row of one block, after the first `skip`."""

    def __init__(self, blocks: Blocks, lane: Lane, seed: int | None) -> None:
        first, count = (lane.number - lane.passes) % lane.total, blocks.total
        self._blocks, self._seed, self._skip, self._step = blocks, seed, 0, 1
        if 0 < count < lane.total:
            self._skip, first = divmod(first, count)
            self._step = len(range(first, lane.total, count))
        self._numbers = range(first, count, lane.total)
        self.count = len(self._numbers)

    def parts(self, start: int, count: int) -> list[BlockPart]:
        numbers = np.array(self._numbers[start : start + count])
        if len(numbers) and self._seed is not None:
            numbers = hashing.permute(numbers, self._blocks.total, self._seed)
        portion = Portion(spacings=(Spacing(self._step, self._skip),)) if self._step > 1 else WHOLE
        return [self._blocks.part(number, portion) for number in numbers.tolist()]

    def mixing_seed(self, start: int) -> int:
        return int(hashing.digest(self._seed, self._numbers[start], self._skip))

    def sharder(self, part: BlockPart, position: int | None) -> RowSharder:
        skip = self._skip if position is None else position % self._step
        return _StridedRows((Spacing(self._step, skip),) if self._step > 1 else ())


class _StridedRows(RowSharder):
    """Its position is the number of rows before this lane's next."""

    def positions(self) -> list[Positions]:
        return [partial(_rows_to_skip, spacing.times) for spacing in self.spacings]


def _rows_to_skip(step: int, row: int, after: bool) -> int:
    return step - 1 if after else 0
