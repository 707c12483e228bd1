"""`mploader.torch.DataLoader`."""

from __future__ import annotations

import copy
import dataclasses
import sys
import warnings
import weakref
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any, Generic, TypeVar

import torch
from torch.utils import data

from mploader import arguments, versions
from mploader.errors import CheckpointError, Error
from mploader.graph.lineage import Origin
from mploader.runtime.delivery.epochs import Moment
from mploader.runtime.delivery.iterator import Delivery, Elements
from mploader.runtime.delivery.output import Output
from mploader.runtime.engine import Engine
from mploader.runtime.pool.autoscaler import PoolSize
from mploader.runtime.pool.starting import Settings
from mploader.tools.sharing import control
from mploader.torch import datapipes, internals
from mploader.torch.generators import Generators
from mploader.torch.group import rank_and_size
from mploader.torch.output import PinnedOutput
from mploader.torch.pipeline import Draws, SamplerHolder, WorkerStart, pipeline
from mploader.torch.progress import Progress
from mploader.torch.states import fields_of, named_state, plain_state
from mploader.torch.tracing import origins_of, sampling_from, uncollated

_Batch = TypeVar("_Batch", covariant=True)


class DataLoader(data.DataLoader, Generic[_Batch]):  # type: ignore[misc]
    """A replacement for `torch.utils.data.DataLoader` that can resume inside an epoch.

    It is a subclass of torch's loader, and takes the same arguments. It runs on mploader's workers,
    so a worker that dies is replaced, and the random transforms of a map-style dataset give the
    same results at any `num_workers`. It adds `state_dict`, `load_state_dict` and `trace`. The
    manual's page "Coming from PyTorch" lists every difference.

    Examples:
        >>> from mploader.torch import DataLoader
        >>> list(DataLoader(range(4), batch_size=2))
        [tensor([0, 1]), tensor([2, 3])]
    """

    _running: _Running | None = None
    _progress: Progress | None = None
    _loaded: dict[str, Any] | None = None
    _sized: tuple[int, PoolSize] | None = None
    """The last `num_workers`, and what `mploader resize` has made of it."""

    def __iter__(self) -> _Batches:
        versions.require("torch", "mploader.torch.DataLoader")
        if self.num_workers and self.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0 when there are workers")
        # A trainer may make an iterator, drop it unread, and make another.
        unspent = None if self._progress is None else self._progress.unspent
        loaded, self._loaded = self._loaded or unspent, None
        progress = Progress.starting(self, Generators(self), loaded)
        progress.unspent = loaded and loaded | (
            {"epoch": None} if progress.sampling.is_spent else {}
        )
        if not self.num_workers:
            datapipes.take_share(self.dataset, rank_and_size())
        running = self._running
        is_first = running is None or running.num_workers != self.num_workers
        if running is None or is_first:
            count: int | None = self.num_workers
            if self._sized is not None and self._sized[0] == count:
                count = self._sized[1].choice
            running = _start(self, count, progress.sampling.draws.seed)
            self._sized = self.num_workers, running.engine.size
        progress.sampling.draws.is_first = is_first
        self._running = running if self.persistent_workers else None
        self._progress = progress
        return _Batches(self, running, progress)

    def state_dict(self) -> dict[str, Any]:
        """Returns this rank's position after the last batch that you took, as plain JSON data.

        The state includes the random generators that the sampler draws from.

        Examples:
            >>> import json
            >>> from mploader.torch import DataLoader
            >>> loader = DataLoader(range(6), batch_size=2)
            >>> next(iter(loader))
            tensor([0, 1])
            >>> with open("state.json", "w") as file:
            ...     json.dump(loader.state_dict(), file)
        """
        return named_state(self._state_at(Moment.NOW))

    def _state_at(self, moment: Moment) -> dict[str, Any]:
        progress, is_over = self._progress, moment is Moment.NEXT_EPOCH
        if self._loaded is not None:
            return plain_state(self._loaded | ({"epoch": None} if is_over else {}))
        states, epoch = Generators(self).read(), None
        if progress is not None and not (is_over or (progress.finished and moment is Moment.NOW)):
            epoch = progress.save(progress.locate(moment is Moment.BEFORE_LATEST))
        used = progress.start | progress.first if progress else states
        generators = {name: states[name] for name in used}
        return plain_state({"outline": self._outline(), "generators": generators, "epoch": epoch})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop over the loader continue from a saved position.

        That loop also restores the random generators that the sampler draws from. They include
        torch's global generator, unless you gave the loader a `generator`.

        Args:
            state: What `state_dict` returned.

        Raises:
            CheckpointError: If the state is damaged, or comes from a loader with another length or
                batch size.

        Examples:
            >>> from mploader.torch import DataLoader
            >>> loader = DataLoader(range(6), batch_size=2)
            >>> next(iter(loader))
            tensor([0, 1])
            >>> resumed = DataLoader(range(6), batch_size=2)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> list(resumed)
            [tensor([2, 3]), tensor([4, 5])]
        """
        fields = fields_of(state, self)
        if fields["outline"] != self._outline():
            pairs = zip_longest(str(fields["outline"]).split(", "), self._outline().split(", "))
            then, now = next(pair for pair in pairs if pair[0] != pair[1])
            raise CheckpointError(
                f"the state is from a different DataLoader: it had {then}, and this has {now}"
            )
        if not (
            Generators(self).can_write(fields["generators"])
            and Progress.can_resume(self, fields["epoch"])
        ):
            raise CheckpointError(
                "the state is damaged: its generators or its position are not whole"
            )
        if self._progress is not None:
            self._progress.stale = True
        self._loaded = fields

    def trace(self, steps: int = 1) -> list[list[Origin]]:
        """Tells which samples of a map-style dataset the next batches are made of.

        It starts at the position that `state_dict` would save, and stops at the end of that epoch.
        The loader does not move.

        Args:
            steps: How many batches to trace.

        Returns:
            A list of `mploader.Origin` for each batch. An origin's `record` is the index that the
            sampler gave, and its `value` is the sample.

        Examples:
            >>> from mploader.torch import DataLoader
            >>> (origins,) = DataLoader(["a", "b", "c"], batch_size=2).trace()
            >>> [(origin.record, origin.value) for origin in origins]
            [(0, 'a'), (1, 'b')]
        """
        return self._trace(arguments.integer("steps", steps, least=0))

    def _trace(self, steps: int, skip: int = 0) -> list[list[Origin]]:
        if isinstance(self.dataset, data.IterableDataset):
            raise TypeError(
                "trace names a sample by its sampler's index, and an iterable dataset has none. Read "
                "its files with a source of mploader.Dataset, whose Loader traces files and records"
            )
        progress, count = self._progress, skip + steps
        is_open = self._loaded is None and progress is not None and not progress.finished
        if progress is not None and is_open and progress.sampling.has_drawn(count):
            sampling = progress.sampling
        else:
            sampling = sampling_from(self, self._state_at(Moment.NOW), count)
        numbers = range(sampling.delivered + skip, sampling.delivered + count)
        if sampling.error is not None and sampling.draws.count < numbers.stop:
            raise sampling.error
        items = {
            n: sampling.draws.items[n]
            for n in numbers[: max(0, sampling.draws.count - numbers.start)]
        }
        if not items:
            return []
        draws = dataclasses.replace(
            sampling.draws, items=items, count=max(items) + 1, complete=True
        )
        pairs = zip(items.values(), _samples(self, draws), strict=True)
        return [origins_of(self, draw, samples) for draw, samples in pairs]

    def _outline(self) -> str:
        text = f"batch_size={self.batch_size}, drop_last={self.drop_last}"
        if isinstance(self.dataset, data.IterableDataset):
            # Each worker iterates its own copy, so their number decides the order.
            return f"an iterable dataset, {text}, num_workers={max(1, self.num_workers)}"
        sampler = internals.index_sampler(self)
        sizes = [_length(self.dataset), _length(sampler)]
        return f"{sizes[0]} samples in {sizes[1]} batches, {text}"

    def __getstate__(self) -> dict[str, Any]:
        running = ("_running", "_progress", "_sized")
        return {key: value for key, value in vars(self).items() if key not in running}


def started_copy(loader: DataLoader[Any], workers: int) -> tuple[Engine, DataLoader[Any]]:
    """For our own tools: a copy with so many workers, which it keeps from epoch to epoch."""
    other, depth = copy.copy(loader), loader.prefetch_factor or 2
    other.__dict__.update(num_workers=workers, persistent_workers=True, prefetch_factor=depth)
    return iter(other)._engine, other


def _samples(loader: DataLoader[Any], draws: Draws) -> list[Any]:
    """For each draw, under its batch's seed. A worker reads them if any would, after `worker_init_fn`."""
    other = copy.copy(loader)
    vars(other).update(collate_fn=uncollated, pin_memory=False)
    running = _start(other, min(1, loader.num_workers), draws.seed)
    try:
        return list(Elements(running.deliver(draws, min(draws.items)), running))
    finally:
        running.engine.close()


def _length(sized: Any) -> int | str:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return "uncounted"


class _Running:
    """An engine that runs one epoch at a time. Its workers end when this is dropped."""

    def __init__(self, engine: Engine, holder: SamplerHolder, num_workers: int) -> None:
        self.engine, self.num_workers, self._holder = engine, num_workers, holder
        self._delivery: Delivery | None = None
        weakref.finalize(self, engine.close)

    def deliver(self, draws: Draws, position: Any) -> Delivery:
        if self._delivery is not None:
            self._delivery.end(None)
        self._holder.draws = draws
        self._delivery = self.engine.deliver(0, position)
        return self._delivery


def _start(loader: DataLoader[Any], count: int | None, seed: int) -> _Running:
    start = WorkerStart(loader.dataset, loader.num_workers, loader.worker_init_fn, seed)
    context = loader.multiprocessing_context
    forks = context.get_start_method() == "fork" if context else sys.platform == "linux"
    settings = Settings(
        timeout=loader.timeout or None,
        worker_init=start,
        start_method="fork" if forks else "forkserver",
        output=_output(loader),
        torch_like_inline=True,
        follows_changes=False,  # As in torch, persistent workers keep their copy of the dataset.
        resizable=not isinstance(loader.dataset, data.IterableDataset),
        name=type(loader.dataset).__name__,
    )
    holder = SamplerHolder()
    engine = Engine(pipeline(loader, holder, start), count, settings)
    return _Running(engine, holder, loader.num_workers)


def _output(loader: DataLoader[Any]) -> Output | None:
    if loader.pin_memory and not torch.accelerator.is_available():
        warnings.warn("pin_memory is set, but there is no accelerator to pin for", stacklevel=4)
    elif loader.pin_memory and torch.accelerator.current_accelerator().type != "mps":
        return PinnedOutput()
    return None


class _Batches:
    def __init__(self, loader: DataLoader[Any], running: _Running, progress: Progress) -> None:
        self._loader, self._engine, self._progress = loader, running.engine, progress
        self._delivery = running.deliver(progress.sampling.draws, progress.position)
        control.announce(self._engine)
        progress.locate = self._delivery.position
        self._elements = Elements(self._delivery, running)
        self._given, self._promised = 0, internals.promised_length(loader)

    def __iter__(self) -> _Batches:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        progress = self._progress
        progress.unspent = None
        if progress.stale:
            raise Error("the DataLoader has loaded a state since this iterator was made")
        if not progress.finished:
            progress.draw_on_demand()
        try:
            batch = next(self._elements)
        except StopIteration:
            progress.finished = True
            if not self._loader.persistent_workers:
                self._engine.close()
            error, progress.sampling.error = progress.sampling.error, None
            if error is not None:
                raise error from error.__cause__
            raise
        finally:
            # By the position, which passes a failed batch only if the consumer reads on.
            done = 0 if progress.is_iterable else self._delivery.position() or 0
            while progress.sampling.delivered < done:
                progress.sampling.advance()
        self._given += 1
        if (
            self._promised is not None
            and self._given > self._promised
            and self._loader.num_workers > 1
        ):
            raise Error(
                f"the iterable dataset's length was reported as {self._promised:,}, but it has given "
                "more. Each worker has a copy of it, so have them share it out by get_worker_info(). "
                "If they do, correct its __len__, or remove that."
            )
        return batch
