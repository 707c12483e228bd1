"""One rank's batches, from a `Loader` or from a map-style dataset."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from accelerate.data_loader import BatchSamplerShard, SeedableRandomSampler
from accelerate.utils import synchronize_rng_states
from torch.utils import data

from mploader.checkpoint.trainer_states import State, own_state, state_at
from mploader.loader import Loader
from mploader.runtime.delivery.epochs import Moment
from mploader.runtime.session import Session
from mploader.torch import DataLoader
from mploader.torch.generators import Generators, samplers

_SEEDED_BY_EPOCH = (
    data.SequentialSampler,
    SeedableRandomSampler,
    data.BatchSampler,
    BatchSamplerShard,
)


class Step(NamedTuple):
    batch: Any
    real_rows: int | None = None
    """How many of its first rows count, if the others are there only to keep the ranks in step."""


class Batches:
    loader: Any
    order_follows_epoch: bool
    """Whether an epoch's number is enough to give its samples again, with no state."""

    def __len__(self) -> int:
        return len(self.loader)

    def steps(self, epoch: int) -> Iterator[Step]:
        raise NotImplementedError

    def state(self, is_over: bool) -> State:
        """Unless the epoch is over, one step has been taken ahead, and is not to count."""
        return state_at(self.loader, Moment.NEXT_EPOCH if is_over else Moment.BEFORE_LATEST)

    def load(self, states: list[State]) -> None:
        """From those of all ranks, takes up what later epochs depend on."""
        self.go_on_from(states)

    def go_on_from(self, states: list[State]) -> None:
        """Has the next `steps` start inside their epoch."""
        self.loader.load_state_dict(own_state(states))


class PipelineBatches(Batches):
    order_follows_epoch = True

    def __init__(self, loader: Loader, length: Callable[[int, Any], int] | None = None) -> None:
        """`length` is for a loader that cannot tell its own. It takes the rules and commits."""
        self.loader, self._length = loader, length

    def __len__(self) -> int:
        if self._length is None:
            return len(self.loader)
        own = Session.of(self.loader).pipeline
        return self._length(own.rules, tuple(own.commits.items()))

    def steps(self, epoch: int) -> Iterator[Step]:
        self.loader.set_epoch(epoch)
        return (Step(batch, 0 if self.loader.padding else None) for batch in self.loader)


class SampledBatches(Batches):
    """`shard` is Accelerate's own loader, whose samplers the drop-in uses too."""

    def __init__(self, loader: DataLoader[Any], shard: Any) -> None:
        self.loader, self._shard = loader, shard
        self.order_follows_epoch = all(type(each) in _SEEDED_BY_EPOCH for each in samplers(loader))

    def steps(self, epoch: int) -> Iterator[Step]:
        shard = self._shard
        if shard.rng_types is not None:
            synchronize_rng_states(shard.rng_types, shard.synchronized_generator)
        shard.set_epoch(epoch)
        for sampler in samplers(self.loader):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        return map(Step, self.loader)

    def load(self, states: list[State]) -> None:
        Generators(self.loader).write(own_state(states)["generators"])
