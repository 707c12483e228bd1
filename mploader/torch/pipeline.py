"""What a DataLoader does, as a pipeline."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import worker

from mploader.core import keys, randomness, trail
from mploader.core.calls import call_each, failure_at
from mploader.core.chunk import WAITING, Chunk
from mploader.core.columns import Column, Rows
from mploader.core.cursor import Chunks
from mploader.core.failure import Failure
from mploader.core.kernel import Elementwise
from mploader.core.node import Node
from mploader.core.packing import concat
from mploader.core.scope import Scope
from mploader.core.trail import Position
from mploader.ops.interleave import Expansion, Interleave
from mploader.torch.collation import collated, keep_out_of_dev_shm

_ORDERS_AT_ONCE = 64


@dataclass
class Orders:
    """One epoch's work by number, which the consumer's thread adds to and takes from."""

    seed: int = 0
    is_first: bool = True
    """Whether the workers were started for this epoch, and so with its seed."""
    items: dict[int, Any] = field(default_factory=dict)
    count: int = 0
    complete: bool = False


class Desk:
    """Where the current epoch's orders lie. Workers get an empty one."""

    orders = Orders()

    def __reduce__(self) -> tuple[Any, ...]:
        return Desk, ()


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FromDesk(Node):
    """Gives `(seed, is_first, order)` for each order."""

    kind = "sampler"
    may_run_early = False

    desk: Desk

    def stream(self, scope: Scope, position: Position) -> Chunks:
        orders, start = self.desk.orders, position or 0
        while not (orders.complete and start >= orders.count):
            stop = min(orders.count, start + (1 if scope.run.careful else _ORDERS_AT_ONCE))
            if start >= stop:
                yield WAITING
                continue
            rows = [(orders.seed, orders.is_first, orders.items.get(n)) for n in range(start, stop)]
            numbers = np.arange(start, stop)
            yield Chunk(Rows(rows), numbers.view(np.uint64), numbers, trail.counted(start))
            start = stop


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Fetch(Elementwise):
    """Reads and collates a batch of a map-style dataset, under a seed of that batch's own."""

    kind = "DataLoader"

    dataset: Any
    collate_fn: Any
    batched: bool

    @property
    def function(self) -> Any:
        return self.dataset

    def apply(self, chunk: Chunk, scope: Scope) -> Chunk:
        with randomness.globals_kept():
            rows = zip(chunk.origins.tolist(), chunk.column.rows(), strict=True)
            batches = [self._batch(number, seed, order, scope) for number, (seed, _, order) in rows]
        failed = any(
            isinstance(batch, Rows) and type(batch.items[0]) is Failure for batch in batches
        )
        return chunk.holding(concat(batches), failed)

    def _batch(self, number: int, seed: int, order: Any, scope: Scope) -> Column:
        indices = list(order) if self.batched else [order]
        numeric = all(issubclass(kind, (int, np.integer)) for kind in set(map(type, indices)))
        origins = (
            np.array(indices, np.int64) if numeric and indices else np.full(len(indices), number)
        )
        first = int(origins[0]) if indices else number
        # Ranks often share a seed, but they do not share indices.
        randomness.seed_globals(keys.digest(seed, number, first, np.arange(3)))
        try:
            if self.batched and getattr(self.dataset, "__getitems__", None):
                return collated(self.dataset.__getitems__(order), self.collate_fn)
            wanted = Chunk(Rows(indices), origins.view(np.uint64), origins)
            samples = call_each(
                self, scope, wanted, lambda _: self.dataset.__getitem__, unpack=False
            )
            for failure in samples.failures().values():
                return Rows([failure])
            rows = samples.column.rows()
            return (
                collated(rows, self.collate_fn)
                if self.batched
                else Rows([self.collate_fn(rows[0])])
            )
        except BaseException as error:
            return Rows([failure_at(self, scope, error, first).noting("which starts the batch")])


@dataclass
class WorkerStart:
    """Sets a process up as torch does its workers."""

    dataset: Any
    count: int
    init_fn: Any
    seed: int = 0

    def __call__(self, index: int) -> None:
        keep_out_of_dev_shm()
        self.reseed(self.seed, index)
        if self.init_fn is not None:
            self.init_fn(index)

    def reseed(self, base_seed: int, index: int) -> None:
        seed = base_seed + index
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        np.random.seed(worker._generate_state(base_seed, index))
        count = max(self.count, index + 1)
        worker._worker_info = worker.WorkerInfo(
            id=index, num_workers=count, seed=seed, dataset=self.dataset
        )


@dataclass
class Replica:
    """One worker's pass over an iterable dataset."""

    start: WorkerStart
    batch_size: int | None
    drop_last: bool
    collate_fn: Any

    def __call__(self, seed: int, is_first: bool, index: int) -> Iterator[Any]:
        if self.start.count and not is_first:
            self.start.reseed(seed, index)
        samples = iter(self.start.dataset)
        if self.batch_size is None:
            yield from map(self.collate_fn, samples)
            return
        while len(batch := list(islice(samples, self.batch_size))) == self.batch_size:
            yield self.collate_fn(batch)
        if batch and not self.drop_last:
            yield self.collate_fn(batch)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class OnItsOwnWorker(Expansion):
    pinned = True


def pipeline(loader: Any, desk: Desk, start: WorkerStart) -> Node:
    orders = (FromDesk(desk=desk),)
    if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        batched = loader.batch_sampler is not None
        return Fetch(
            inputs=orders, dataset=loader.dataset, collate_fn=loader.collate_fn, batched=batched
        )
    replica = Replica(start, loader.batch_size, loader.drop_last, loader.collate_fn)
    kernel = OnItsOwnWorker(fn=replica, name=f"DataLoader({type(loader.dataset).__name__})")
    return Interleave(
        inputs=orders, kernel=kernel, cycle_length=max(1, start.count), block_length=1
    )
