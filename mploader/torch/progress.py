"""Where a DataLoader stands in an epoch, and how to get there again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import data

from mploader.checkpoint.old.dropin import predates_pulls, replay_far_ahead
from mploader.checkpoint.position_shapes import COUNT, fits
from mploader.errors import CheckpointError
from mploader.sources.memory.hashes import data_of, memory_hash
from mploader.torch import datapipes, internals
from mploader.torch.generators import Generators, States, samplers
from mploader.torch.group import rank_and_size
from mploader.torch.pipeline import SamplerHolder, WorkerStart, pipeline
from mploader.torch.sampling import Sampling, checksum_of, distance_ahead


class Progress:
    """How an epoch began and how far it has come: enough to begin it again and skip to here."""

    def __init__(self, loader: Any, generators: Generators, saved: Any = None) -> None:
        self.finished = self.stale = False
        self.is_iterable = isinstance(loader.dataset, data.IterableDataset)
        self.unspent: dict[str, Any] | None = None
        """The state that it was loaded from, until a batch is asked for."""
        self.position: Any = None
        """Where its iterator starts."""
        self.locate: Callable[[bool], Any] = lambda before_latest: None
        self.start: States = {}
        self.first: States = {}
        """The generators that `iter` drew from, and those that a first draw after it did, as they were."""
        self._loader, self._generators = loader, generators
        # For each epoch, since programs reorder their datasets between those.
        held = None if self.is_iterable else data_of(loader.dataset)
        self._data_hash = memory_hash(held, "the DataLoader's dataset")
        self._epochs = self._first_epochs = self._sampler_epochs()
        is_old = saved is not None and predates_pulls(saved)
        with self._noting(self.start):
            # The same draws in the same order as torch makes, so that a seed gives torch's order.
            shared_seed = None if is_old else datapipes.shared_seed(loader)
            passes = range(max(1, loader.num_workers))
            sampler = passes if self.is_iterable else internals.index_sampler(loader)
            self.sampling = Sampling(sampler, None if is_old else distance_ahead(loader))
            seed = torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            self.sampling.draws.seed, self.sampling.draws.shared_seed = int(seed), shared_seed
            if saved is None or is_old:
                self.sampling.fill()
            else:
                self.sampling.replay(saved["pulls at the start"], 0)
        self._pulls_at_start = self.sampling.pulls

    def _sampler_epochs(self) -> list[int | None]:
        epochs = [getattr(sampler, "epoch", None) for sampler in _with_epochs(self._loader)]
        return [epoch if type(epoch) is int else None for epoch in epochs]

    @contextmanager
    def _noting(self, used: States) -> Iterator[None]:
        before = self._generators.read()
        yield
        after = self._generators.read()
        used.update({name: state for name, state in before.items() if state != after[name]})

    def draw_on_demand(self) -> None:
        """Before a batch is taken. A sampler that is not read ahead has not given its indices yet."""
        sampling = self.sampling
        if not sampling.pulls:
            self._first_epochs = self._sampler_epochs()
            with self._noting(self.first):
                sampling.pull()
        elif sampling.draws.count <= sampling.delivered and not self.is_iterable:
            sampling.pull()

    def save(self, position: Any) -> dict[str, Any]:
        return {
            "start": self.start,
            "sampler epochs": self._epochs,
            "pulls at the start": self._pulls_at_start,
            "first": self.first,
            "first sampler epochs": self._first_epochs,
            "pulls": self.sampling.pulls,
            "delivered": 0 if self.is_iterable else position or 0,
            "witness": self.sampling.checksum,
            "position": position if self.is_iterable else None,
            "rank": list(rank_and_size()),
            "data": str(self._data_hash),
        }

    @staticmethod
    def can_resume(loader: Any, saved: Any) -> bool:
        """Whether `saved` has the structure that `save` gives it, or is None."""
        if type(saved) is not dict:
            return saved is None
        start, can_write = (
            WorkerStart(loader.dataset, loader.num_workers, None),
            Generators(loader).can_write,
        )
        shapes = {
            "start": can_write,
            "sampler epochs": _are_epochs,
            "delivered": COUNT,
            "witness": COUNT,
            "position": pipeline(loader, SamplerHolder(), start),
        }
        if not predates_pulls(saved):
            shapes |= {"pulls": COUNT, "pulls at the start": COUNT, "first": can_write}
            shapes |= {"first sampler epochs": _are_epochs}
        return all(key in saved and fits(saved[key], shape) for key, shape in shapes.items())

    @classmethod
    def starting(cls, loader: Any, generators: Generators, state: Any) -> Progress:
        """That of a new iterator, which goes on from `state` if there is one."""
        if state is None or state["epoch"] is None:
            generators.write(state["generators"] if state else {})
            return cls(loader, generators)
        progress = cls._resumed(loader, generators, state["epoch"])
        generators.write(state["generators"])
        progress.sampling.fill()
        return progress

    @classmethod
    def _resumed(cls, loader: Any, generators: Generators, saved: dict[str, Any]) -> Progress:
        _set_epochs(loader, saved["sampler epochs"])
        generators.write(saved["start"])
        progress = cls(loader, generators, saved)
        sampling = progress.sampling
        progress.position = saved["position"] if progress.is_iterable else saved["delivered"]
        if not predates_pulls(saved):
            if saved["pulls"] and not sampling.pulls:
                _set_epochs(loader, saved["first sampler epochs"])
                generators.write(saved["first"])
                progress.draw_on_demand()
            sampling.replay(saved["pulls"], saved["delivered"])
            checksum = sampling.checksum
        else:
            checksum = replay_far_ahead(sampling, saved["delivered"], checksum_of)
        # Ranks commonly all load the state that one of them saved.
        rank, size = rank_and_size()
        is_anothers = (size == 1 or saved.get("rank") != [rank, size]) and any(
            getattr(s, "num_replicas", getattr(s, "num_processes", 1)) > 1 for s in samplers(loader)
        )
        if saved.get("rank") == [rank, size] and (
            difference := progress._data_hash.difference(saved.get("data", ""))
        ):
            raise CheckpointError(f"the data has changed since the state was saved: {difference}")
        if checksum != saved["witness"] and not (is_anothers or progress.is_iterable):
            raise CheckpointError(
                "the sampler does not give the order that it gave when the state was saved; have "
                "it draw from a torch.Generator of its own in its `generator` attribute, or follow "
                "`set_epoch`"
            )
        return progress


def _are_epochs(epochs: Any) -> bool:
    return type(epochs) is list and all(epoch is None or type(epoch) is int for epoch in epochs)


def _with_epochs(loader: Any) -> list[Any]:
    return [sampler for sampler in samplers(loader) if hasattr(sampler, "set_epoch")]


def _set_epochs(loader: Any, epochs: list[int | None]) -> None:
    for sampler, epoch in zip(_with_epochs(loader), epochs, strict=False):
        if epoch is not None:
            sampler.set_epoch(epoch)
