"""Where a DataLoader stands in an epoch, and how to get there again."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import data

from mploader.errors import CheckpointError
from mploader.graph.saving.position_shapes import COUNT, fits
from mploader.torch import internals
from mploader.torch.generators import Generators, States, samplers
from mploader.torch.pipeline import SamplerSlot, WorkerStart, pipeline
from mploader.torch.sampling import Sampling


class Progress:
    """How an epoch began and how far it has come: enough to begin it again and skip to here."""

    def __init__(self, loader: Any, generators: Generators) -> None:
        self.finished = self.stale = False
        self.is_iterable = isinstance(loader.dataset, data.IterableDataset)
        self.unspent: dict[str, Any] | None = None
        """The state that it was loaded from, until a batch is asked for."""
        self.position: Any = None
        self._epochs = [getattr(sampler, "epoch", None) for sampler in _with_epochs(loader)]
        before = generators.read()
        # The same draws in the same order as torch makes, so that a seed gives torch's order.
        passes = range(max(1, loader.num_workers))
        self.sampling = Sampling(passes if self.is_iterable else internals.index_sampler(loader))
        seed = torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        self.sampling.draws.seed = int(seed)
        self.sampling.fill()
        after = generators.read()
        self.start: States = {name: state for name, state in before.items() if state != after[name]}

    def save(self) -> dict[str, Any]:
        sampling = self.sampling
        position = self.position() if self.is_iterable and callable(self.position) else None
        return {
            "start": self.start,
            "sampler epochs": [epoch if type(epoch) is int else None for epoch in self._epochs],
            "delivered": sampling.delivered,
            "witness": sampling.checksum(),
            "position": position,
        }

    @staticmethod
    def can_resume(loader: Any, saved: Any) -> bool:
        """Whether `saved` has the form that `save` gives it, or is None."""
        shapes = {
            "start": Generators(loader).can_write,
            "sampler epochs": lambda epochs: (
                type(epochs) is list and all(e is None or type(e) is int for e in epochs)
            ),
            "delivered": COUNT,
            "witness": COUNT,
            "position": pipeline(
                loader, SamplerSlot(), WorkerStart(loader.dataset, loader.num_workers, None)
            ),
        }
        return saved is None or (
            type(saved) is dict
            and all(key in saved and fits(saved[key], shape) for key, shape in shapes.items())
        )

    @classmethod
    def resumed(cls, loader: Any, generators: Generators, saved: dict[str, Any]) -> Progress:
        for sampler, epoch in zip(_with_epochs(loader), saved["sampler epochs"], strict=False):
            if epoch is not None:
                sampler.set_epoch(epoch)
        generators.write(saved["start"])
        progress = cls(loader, generators)
        progress.position = saved["position"] if progress.is_iterable else saved["delivered"]
        for _ in range(saved["delivered"]):
            if progress.sampling.is_spent:
                break
            progress.sampling.advance()
        # Ranks commonly all load the state that one of them saved.
        sharded = any(
            getattr(s, "num_replicas", getattr(s, "num_processes", 1)) > 1 for s in samplers(loader)
        )
        if progress.sampling.checksum() != saved["witness"] and not sharded:
            raise CheckpointError(
                "the sampler does not give the order that it gave when the state was saved; have "
                "it draw from a torch.Generator of its own in its `generator` attribute, or follow "
                "`set_epoch`"
            )
        return progress


def _with_epochs(loader: Any) -> list[Any]:
    return [sampler for sampler in samplers(loader) if hasattr(sampler, "set_epoch")]
