"""One rank's batches, from a `Loader` or from a map-style dataset."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from accelerate.data_loader import BatchSamplerShard, SeedableRandomSampler
from accelerate.utils import synchronize_rng_states
from torch.utils import data

from mploader.checkpoint.trainer_states import State, own_state, state_at
from mploader.loader import Loader
from mploader.runtime.delivery.epochs import Moment
from mploader.torch import DataLoader
from mploader.torch.generators import Generators, samplers


class Step(NamedTuple):
    batch: Any
    real_rows: int | None = None
    """How many of its first rows count, if the others are there only to keep the ranks in step."""


class Batches(Protocol):
    loader: Any

    def __len__(self) -> int: ...

    @property
    def order_follows_epoch(self) -> bool:
        """Whether an epoch's number is enough to give its samples again, with no state."""

    def steps(self, epoch: int) -> Iterator[Step]: ...

    def state(self, is_over: bool) -> State:
        """Unless the epoch is over, one step has been taken ahead, and is not to count."""

    def load(self, states: list[State]) -> None:
        """From those of all ranks, takes up what later epochs depend on."""

    def go_on_from(self, states: list[State]) -> None:
        """Has the next `steps` start inside their epoch."""


def moment_of(is_over: bool) -> Moment:
    return Moment.NEXT_EPOCH if is_over else Moment.BEFORE_LATEST


class PipelineBatches:
    order_follows_epoch = True

    def __init__(self, loader: Loader, length: int | None = None) -> None:
        self.loader, self._length = loader, length

    def __len__(self) -> int:
        return len(self.loader) if self._length is None else self._length

    def steps(self, epoch: int) -> Iterator[Step]:
        self.loader.set_epoch(epoch)
        return (Step(batch, 0 if self.loader.padding else None) for batch in self.loader)

    def state(self, is_over: bool) -> State:
        return state_at(self.loader, moment_of(is_over))

    def load(self, states: list[State]) -> None:
        self.loader.load_state_dict(own_state(states))

    go_on_from = load


class SampledBatches:
    """`shard` is Accelerate's own loader, whose samplers the drop-in uses too."""

    def __init__(self, loader: DataLoader[Any], shard: Any) -> None:
        self.loader, self._shard = loader, shard

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def order_follows_epoch(self) -> bool:
        return all(
            type(each)
            in (data.SequentialSampler, SeedableRandomSampler, data.BatchSampler, BatchSamplerShard)
            for each in samplers(self.loader)
        )

    def steps(self, epoch: int) -> Iterator[Step]:
        shard = self._shard
        if shard.rng_types is not None:
            synchronize_rng_states(shard.rng_types, shard.synchronized_generator)
        shard.set_epoch(epoch)
        for sampler in samplers(self.loader):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        return map(Step, self.loader)

    def state(self, is_over: bool) -> State:
        return state_at(self.loader, moment_of(is_over))

    def load(self, states: list[State]) -> None:
        Generators(self.loader).write(own_state(states)["generators"])

    def go_on_from(self, states: list[State]) -> None:
        self.loader.load_state_dict(own_state(states))
