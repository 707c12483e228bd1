"""`mploader.torch.DataLoader`."""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import data

from mploader.coordinator import checkpoint
from mploader.coordinator.delivery import Delivery, Elements
from mploader.coordinator.engine import Engine
from mploader.coordinator.pools import Settings
from mploader.core.errors import CheckpointError, Error
from mploader.core.output import Output
from mploader.sharing import control
from mploader.torch.generators import Generators, States, samplers
from mploader.torch.output import PinnedOutput
from mploader.torch.pipeline import Desk, WorkerStart, pipeline
from mploader.torch.sampling import Sampling


class DataLoader(data.DataLoader):  # type: ignore[misc]
    """Takes the arguments of `torch.utils.data.DataLoader`, and runs on mploader's engine.

    It adds `state_dict` and `load_state_dict`. docs/pytorch.md lists every difference.
    """

    _workers: _Workers | None = None
    _progress: _Progress | None = None
    _loaded: dict[str, Any] | None = None

    def __iter__(self) -> _Batches:
        generators = Generators(self)
        # A trainer may make an iterator, drop it unread, and make another.
        unspent = None if self._progress is None else self._progress.unspent
        loaded, self._loaded = self._loaded or unspent, None
        if loaded is not None and loaded["epoch"] is not None:
            progress = _Progress.resumed(self, generators, loaded["epoch"])
            generators.write(loaded["generators"])
        else:
            generators.write(loaded["generators"] if loaded else {})
            progress = _Progress(self, generators)
        progress.unspent = loaded and loaded | (
            {"epoch": None} if progress.sampling.is_spent else {}
        )
        workers = self._workers
        if workers is None or workers.count != self.num_workers:
            workers = _Workers(self, progress.sampling.orders.seed)
        self._workers = workers if self.persistent_workers else None
        self._progress = progress
        return _Batches(self, workers, progress)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as plain JSON data."""
        if self._loaded is not None:
            return checkpoint.seal(self._loaded)
        progress, states = self._progress, Generators(self).read()
        used = progress.start if progress else states
        return checkpoint.seal(
            {
                "outline": self._outline(),
                "generators": {name: states[name] for name in used},
                "epoch": None if progress is None or progress.finished else progress.save(),
            }
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next `iter` continue from `state`, and put back the generators that it draws from."""
        fields = checkpoint.unseal(state, ("outline", "generators", "epoch"))
        if fields["outline"] != self._outline():
            raise CheckpointError(
                "the state is from a different DataLoader.\n"
                f"  saved: {fields['outline']}\n  now:   {self._outline()}"
            )
        if self._progress is not None:
            self._progress.stale = True
        self._loaded = fields

    def _outline(self) -> str:
        text = f"batch_size={self.batch_size}, drop_last={self.drop_last}"
        if isinstance(self.dataset, data.IterableDataset):
            # Each worker iterates its own copy, so their number decides the order.
            return f"an iterable dataset, {text}, num_workers={max(1, self.num_workers)}"
        sampler = self._index_sampler
        sizes = [_length(self.dataset), _length(sampler)]
        return f"{sizes[0]} samples in {sizes[1]} batches, {text}"

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value for key, value in vars(self).items() if key not in ("_workers", "_progress")
        }


def _length(sized: Any) -> int | str:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return "uncounted"


class _Workers:
    """An engine, which ends when the last holder of this lets go."""

    def __init__(self, loader: DataLoader, seed: int) -> None:
        self.count = loader.num_workers
        self.desk = Desk()
        self.delivery: Delivery | None = None
        start = WorkerStart(loader.dataset, self.count, loader.worker_init_fn, seed)
        context = loader.multiprocessing_context
        forks = context.get_start_method() == "fork" if context else sys.platform == "linux"
        settings = Settings(
            timeout=loader.timeout or None,
            worker_init=start,
            start_method="fork" if forks else "forkserver",
            output=_output(loader),
            lazy_inline=True,
            resizable=not isinstance(loader.dataset, data.IterableDataset),
            name=type(loader.dataset).__name__,
        )
        self.engine = Engine(pipeline(loader, self.desk, start), self.count, settings)
        control.announce(self.engine)
        self.close = weakref.finalize(self, self.engine.close)


def _output(loader: DataLoader) -> Output | None:
    if loader.pin_memory and not torch.accelerator.is_available():
        warnings.warn("pin_memory is set, but there is no accelerator to pin for", stacklevel=4)
    elif loader.pin_memory and torch.accelerator.current_accelerator().type != "mps":
        return PinnedOutput()
    return None


class _Progress:
    """How an epoch began and how far it has come: enough to begin it again and skip to here."""

    def __init__(self, loader: DataLoader, generators: Generators) -> None:
        self.finished = self.stale = False
        self.is_iterable = isinstance(loader.dataset, data.IterableDataset)
        self.unspent: dict[str, Any] | None = None
        """The state that it was loaded from, until a batch is asked for."""
        self.position: Any = None
        self._epochs = [getattr(sampler, "epoch", None) for sampler in _with_epochs(loader)]
        before = generators.read()
        # The same draws in the same order as torch makes, so that a seed gives torch's order.
        replicas = range(max(1, loader.num_workers))
        self.sampling = Sampling(replicas if self.is_iterable else loader._index_sampler)
        seed = torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        self.sampling.orders.seed = int(seed)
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
            "witness": sampling.witness(),
            "position": position,
        }

    @classmethod
    def resumed(
        cls, loader: DataLoader, generators: Generators, saved: dict[str, Any]
    ) -> _Progress:
        for sampler, epoch in zip(_with_epochs(loader), saved["sampler epochs"], strict=False):
            if epoch is not None:
                sampler.set_epoch(epoch)
        generators.write(saved["start"])
        progress = cls(loader, generators)
        progress.position = saved["position"] if progress.is_iterable else saved["delivered"]
        for _ in range(saved["delivered"]):
            progress.sampling.advance()
        # Ranks commonly all load the state that one of them saved.
        sharded = any(
            getattr(s, "num_replicas", getattr(s, "num_processes", 1)) > 1 for s in samplers(loader)
        )
        if progress.sampling.witness() != saved["witness"] and not sharded:
            raise CheckpointError(
                "the sampler does not give the order that it gave when the state was saved; have "
                "it draw from a torch.Generator in its `generator` attribute, or follow `set_epoch`"
            )
        return progress


def _with_epochs(loader: DataLoader) -> list[Any]:
    return [sampler for sampler in samplers(loader) if hasattr(sampler, "set_epoch")]


class _Batches:
    def __init__(self, loader: DataLoader, workers: _Workers, progress: _Progress) -> None:
        self._loader, self._workers, self._progress = loader, workers, progress
        if workers.delivery is not None:
            workers.delivery.end(None)
        workers.desk.orders = progress.sampling.orders
        engine = workers.engine
        delivery = workers.delivery = engine.deliver(0, progress.position)
        progress.position = delivery.position
        self._elements = Elements(delivery, workers)

    def __iter__(self) -> _Batches:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        progress = self._progress
        progress.unspent = None
        if progress.stale:
            raise Error("the DataLoader has loaded a state since this iterator was made")
        try:
            batch = next(self._elements)
        except StopIteration:
            progress.finished = True
            if not self._loader.persistent_workers:
                self._workers.close()
            error, progress.sampling.error = progress.sampling.error, None
            if error is not None:
                raise error from error.__cause__
            raise
        except Exception:
            self._advance()
            raise
        self._advance()
        return batch

    def _advance(self) -> None:
        if not self._progress.is_iterable:
            self._progress.sampling.advance()
