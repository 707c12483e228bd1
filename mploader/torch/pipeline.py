"""What a DataLoader does, as a pipeline."""

import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from mploader.checkpoint.position_shapes import COUNT
from mploader.data.columns.convert import concat
from mploader.data.columns.types import Column, Indices, Rows
from mploader.data.elements.copying import plain_copy
from mploader.data.elements.sharing import is_held, repeats_memory
from mploader.functions.awaiting import awaited
from mploader.functions.calls import Function, call_each, failure_at
from mploader.functions.captured_generators import Captured
from mploader.functions.collector import only_next
from mploader.functions.draws import GLOBALS_LOCK, DrawWatch, Reachable, seeder
from mploader.functions.read_faults import RaisingReadFaults
from mploader.functions.seeded_calls import call_and_copy, detached, learn, reachable_from
from mploader.graph import Chunk, Chunks, Context, Failure, Position, positions
from mploader.graph.cursor import Pause
from mploader.graph.kernel import Elementwise
from mploader.graph.node import Node, Stream, Traits
from mploader.ops.interleave import Interleave, InterleaveCalls
from mploader.order import hashing
from mploader.torch import datapipes, internals
from mploader.torch.collation import as_default, is_default
from mploader.torch.group import rank_and_size

_DRAWS_AT_ONCE = 64


@dataclass
class Draws:
    """What the sampler has given in one epoch, by number. The consumer's thread adds and removes."""

    seed: int = 0
    shared_seed: int | None = None
    is_first: bool = True
    """Whether the workers were started for this epoch, and so with its seed."""
    items: dict[int, Any] = field(default_factory=dict)
    count: int = 0
    complete: bool = False


class SamplerHolder:
    """Holds the current epoch's draws. Workers get an empty one."""

    draws = Draws()

    def __reduce__(self) -> tuple[Any, ...]:
        return SamplerHolder, ()


class FromSampler(Stream):
    """Gives `(draw, seed, shared_seed, is_first)` for each draw."""

    kind = "sampler"
    traits = Traits(may_run_early=False)

    holder: SamplerHolder

    def position_shape(self, position: Position) -> Any:
        return COUNT

    def stream(self, context: Context, position: Position) -> Chunks:
        draws, start = self.holder.draws, position or 0
        while not (draws.complete and start >= draws.count):
            stop = min(draws.count, start + context.execution.limits.elements(_DRAWS_AT_ONCE))
            if start >= stop:
                yield Pause.WAITING
                continue
            seeds = draws.seed, draws.shared_seed, draws.is_first
            rows = [(draws.items.get(number), *seeds) for number in range(start, stop)]
            numbers = np.arange(start, stop)
            yield Chunk(Rows(rows), numbers.view(np.uint64), numbers, positions.counted(start))
            start = stop


class Fetch(Elementwise):
    """Reads and collates a batch of the map-style dataset `fn`, under a seed of its own."""

    kind = "DataLoader"

    collate_fn: Any
    batched: bool

    @cached_property
    def gives_batches(self) -> bool:
        return self.batched

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        habits, reachable = context.op(self).timer.habits, reachable_from(self, context)
        rows = zip(chunk.origins.tolist(), chunk.column.rows(), strict=True)
        with GLOBALS_LOCK:
            watch = DrawWatch(reachable, None)
            try:
                seed_all = seeder(watch.seeded)
                batches = [
                    self._batch(n, draw, seed, seed_all, context) for n, (draw, seed, *_) in rows
                ]
            finally:
                has_made_a_generator = learn(habits, watch, reachable)
        if has_made_a_generator:
            return self.apply(chunk, context)
        failed = any(type(b) is Rows and type(b.items[0]) is Failure for b in batches)
        return chunk.holding(concat(batches), failed)

    def _batch(
        self, number: int, draw: Any, seed: int, seed_all: Function, context: Context
    ) -> Column:
        indices = list(draw) if self.batched else [draw]
        origins = _origins(indices, number)
        first = int(origins[0]) if indices else number
        wanted, habits = (
            Chunk(Rows(indices), origins.view(np.uint64), origins),
            context.op(self).timer.habits,
        )
        # Ranks often share a seed, but they do not share indices.
        words = hashing.digest(seed, number, first, np.arange(3)).tolist()
        try:
            with RaisingReadFaults():
                seed_all(words)
                if self.batched and getattr(self.fn, "__getitems__", None):
                    return self._collated(self.fn.__getitems__(draw), context)
                read = self.fn.__getitem__
                if habits.returns_held and self.batched:
                    read = partial(call_and_copy, read)
                samples = call_each(self, context, wanted, read, unpack=False)
                for failure in samples.failures().values():
                    return Rows([failure])
                if habits.returns_held or not repeats_memory(samples.column.rows()):
                    return self._collated(samples.column.rows(), context)
                habits.returns_held = True
                return self._batch(number, draw, seed, seed_all, context)
        except BaseException as error:
            return Rows([failure_at(self, context, error, first).noting("which starts the batch")])

    def _collated(self, samples: Any, context: Context) -> Column:
        """A batch may wait while others are read, so it must share nothing with the dataset."""
        waits = context.execution.copies_objects
        awaited(samples)
        if self.batched and is_default(samples, self.collate_fn):
            is_fresh = not (waits and is_held(samples, []))
            return as_default(samples) if is_fresh else as_default(samples).materialized(np.empty)
        batch = [awaited(self.collate_fn(samples if self.batched else samples[0]))]
        return Rows([detached(batch, (samples,))] if waits else batch)


def _origins(keys: list[Any], batch: int) -> Indices:
    """Keys that are no 64-bit integers are named by their batch."""
    if all(issubclass(kind, (int, np.integer)) for kind in set(map(type, keys))):
        with suppress(OverflowError):
            return np.array(keys, np.int64)
    return np.full(len(keys), batch)


@dataclass
class WorkerStart:
    """Sets a process up as torch does its workers."""

    dataset: Any
    count: int
    init_fn: Any
    seed: int = 0
    ranks: tuple[int, int] = field(default_factory=rank_and_size)

    def __call__(self, index: int) -> None:
        internals.keep_out_of_dev_shm()
        self.reseed(self.seed, index)
        datapipes.take_share(self.dataset, self.ranks, index, max(self.count, index + 1))
        if self.init_fn is not None:
            awaited(self.init_fn(index))

    def reseed(self, base_seed: int, index: int) -> None:
        seed = base_seed + index
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        np.random.seed(internals.numpy_seed(base_seed, index))
        internals.set_worker_info(index, max(self.count, index + 1), seed, self.dataset)


@dataclass
class WorkerPass:
    """One worker's pass over an iterable dataset."""

    start: WorkerStart
    batch_size: int | None
    drop_last: bool
    collate_fn: Any

    def __call__(
        self, index: int, seed: int, shared_seed: int | None, is_first: bool
    ) -> Iterator[Any]:
        if self.start.count and not is_first:
            self.start.reseed(seed, index)
        if self.start.count:
            self._seed_transforms(seed, index)
        datapipes.apply_seed(self.start.dataset, shared_seed)
        samples = only_next(iter(self.start.dataset))
        if self.batch_size is None:
            yield from map(self.collate_fn, samples)
            return
        samples = map(plain_copy, samples)  # A generator may fill one buffer again and again.
        while len(batch := list(islice(samples, self.batch_size))) == self.batch_size:
            yield self.collate_fn(batch)
        if batch and not self.drop_last:
            yield self.collate_fn(batch)

    def _seed_transforms(self, seed: int, index: int) -> None:
        """Or each worker would repeat the others' draws.

        A generator of the dataset's own is left alone: workers often share out an order drawn from it.
        """
        dataset = self.start.dataset
        held = Reachable({"dataset": dataset}, _is_a_transforms).held
        held |= Reachable({"collate_fn": self.collate_fn}).held
        seeder(held)(hashing.digest(seed, index, np.arange(3)).tolist())


def _is_a_transforms(found: Captured) -> bool:
    is_code = isinstance(found.holder, (FunctionType, MethodType, BuiltinMethodType, partial, type))
    return callable(found.holder) and not is_code


class OnItsOwnWorker(InterleaveCalls):
    is_seeded = replays = False  # The drop-in's states have checks of their own.

    @cached_property
    def gives_batches(self) -> bool:
        return self.fn.batch_size is not None

    def worker_for(self, chunk: Chunk) -> int:
        return int(chunk.origins[0])


def pipeline(loader: Any, holder: SamplerHolder, start: WorkerStart) -> Node:
    draws = (FromSampler(holder=holder),)
    if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        batched = loader.batch_sampler is not None
        return Fetch(inputs=draws, fn=loader.dataset, collate_fn=loader.collate_fn, batched=batched)
    worker_pass = WorkerPass(start, loader.batch_size, loader.drop_last, loader.collate_fn)
    kernel = OnItsOwnWorker(fn=worker_pass, name=f"DataLoader({type(loader.dataset).__name__})")
    return Interleave(inputs=draws, kernel=kernel, cycle_length=max(1, start.count), block_length=1)
