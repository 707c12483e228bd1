"""Resuming under another size of the final `batch`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mploader.checkpoint.fingerprint import fingerprint_of
from mploader.checkpoint.outline import Op
from mploader.errors import CheckpointError
from mploader.graph import Position
from mploader.graph.kernel import Elementwise
from mploader.graph.node import Node, parameters
from mploader.ops.batch import Batch
from mploader.plan.nodes.lanes import IndexedLanes, Lanes

_MOST_NAMED = 6


class Resizing(NamedTuple):
    """A stream's position is that of the batch's input, and needs no change."""

    batch: Batch
    saved_size: int

    def position(self, saved: Position) -> Position:
        if not (self.batch.indexed and saved):
            return saved
        rows, size = saved * self.saved_size, self.batch.size
        if 0 <= self.batch.input.cardinality <= rows:
            return self.batch.cardinality
        if rows % size:
            raise CheckpointError(
                f"the state was saved after {rows:,} elements, in batches of {self.saved_size}, and no "
                f"batch of {size} starts there; sizes that would do include {_divisors_near(rows, size)}"
                f'. Or pass on_change="continue", to pass over the {-rows % size:,} before the next batch'
            )
        return rows // size


def resizing(root: Node, fingerprint: str, saved: Sequence[Op]) -> Resizing | None:
    """How to load a state whose pipeline differs only in that size, if this one's does."""
    batch = root
    while isinstance(batch, (Elementwise, IndexedLanes, Lanes)):
        batch = batch.input
    if not isinstance(batch, Batch):
        return None
    # The fingerprint tells which of the state's sizes, if any, was that of this batch.
    for size in dict.fromkeys(op.size for op in reversed(saved)):
        if size is not None and _fingerprint_at(root, batch, size) == fingerprint:
            return Resizing(batch, size)
    return None


def _fingerprint_at(root: Node, batch: Batch, size: int) -> str:
    then = parameters(batch) | {"size": size}
    return fingerprint_of(root, lambda node: then if node is batch else parameters(node))


def _divisors_near(number: int, size: int) -> str:
    small = [n for n in range(1, min(math.isqrt(number), 1 << 20) + 1) if not number % n]
    nearest = sorted({*small, *(number // n for n in small)}, key=lambda n: abs(math.log(n / size)))
    return ", ".join(map(str, sorted(nearest[:_MOST_NAMED])))
