"""What `prepare` returns: batches that tell Accelerate where an epoch ends, and that resume."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from accelerate.state import GradientState
from accelerate.utils import find_batch_size, gather_object, recursively_apply, send_to_device

from mploader import arguments
from mploader.checkpoint.trainer_states import State, from_all_ranks
from mploader.errors import CheckpointError
from mploader.hf.batches import Batches, Step
from mploader.torch.group import rank_and_size
from mploader.torch.stored_layouts import being_loaded

_FORMAT = 3
_KEYS = {"format", "epoch", "stage", "ranks"}
_STAGES = ["start", "inside", "last step"]


class _Loaded(NamedTuple):
    whole: State
    epoch: int
    stage: str
    ranks: list[State]


def _earliest(ranks: list[Any]) -> Any:
    """A rank with fewer batches may have ended an epoch that others are still inside."""
    return min(ranks, key=lambda each: (each["epoch"], _STAGES.index(each["stage"])))


def read_prepared(state: Any) -> _Loaded:
    if not (
        isinstance(state, Mapping) and state.keys() >= _KEYS and state["format"] in (1, _FORMAT)
    ):
        raise CheckpointError(
            "the state is not one of a prepared loader, or is from a newer mploader"
        )
    state = dict(state)
    if state["format"] == 1:  # It has rank 0's epoch and stage for all.
        return _Loaded(state, state["epoch"], state["stage"], state["ranks"])
    try:
        ranks, (rank, size) = json.loads(state["ranks"]), rank_and_size()
        own = ranks[rank] if len(ranks) == size else _earliest(ranks)
        return _Loaded(state, own["epoch"], own["stage"], [each["batches"] for each in ranks])
    except (LookupError, TypeError, ValueError):
        raise CheckpointError("the state is damaged: its ranks' states are not whole") from None


def rows_in(batch: Any) -> int:
    try:
        return int(find_batch_size(batch))
    except (TypeError, ValueError, IndexError):  # Its first value is no tensor with rows.
        return 1


def is_uneven(loader: Any) -> bool:
    """Whether it is one of ours whose batches may have any size, so that Accelerate cannot trim them."""
    return isinstance(loader, PreparedLoader) and loader.remainder < 0


class PreparedLoader:
    """The loader that `prepare` returns. Each loop over it runs the next epoch.

    It reads one batch ahead, so that it can tell Accelerate which batch is the last. After a
    resume, start your loop of epochs at its `epoch`.
    """

    _is_accelerate_prepared = True
    """So `accelerator.prepare` leaves it alone."""

    def __init__(
        self, batches: Batches, accelerator: Any, dataset: Any = None, remainder: int = -1
    ) -> None:
        self.dataset = dataset
        self.epoch = 0
        """The epoch that the next `iter` runs."""
        self.end_of_dataloader, self.remainder = False, -1
        self.real_rows: int | None = None
        self.rows_given = 0
        """Without fillers."""
        self.counts_own_epochs = False
        """Whether `set_epoch` is ignored."""
        self.batches, self._remainder = batches, remainder
        self._device = accelerator.device if accelerator.device_placement else None
        self._non_blocking = accelerator.non_blocking
        self._running: int | None = None
        """The epoch that is under way."""
        self._loaded: _Loaded | None = None

    @property
    def loader(self) -> Any:
        """The `Loader` or `DataLoader` that makes the batches, as for reading its statistics.

        Examples:
            >>> import accelerate, mploader.hf
            >>> batches = Loader(Dataset.range(4).batch(2), workers=0)
            >>> mploader.hf.prepare(accelerate.Accelerator(cpu=True), batches).loader.workers
            0
        """
        return self.batches.loader

    def __len__(self) -> int:
        return len(self.batches)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch that the next loop runs.

        After a state is loaded, setting the state's own epoch keeps the state's position.

        Args:
            epoch: The number of the epoch, from 0.

        Examples:
            >>> import accelerate, mploader.hf
            >>> batches = Loader(Dataset.range(4).batch(2), workers=0)
            >>> loader = mploader.hf.prepare(accelerate.Accelerator(cpu=True), batches)
            >>> loader.set_epoch(3)
            >>> loader.epoch
            3
        """
        if not self.counts_own_epochs:
            self.epoch = arguments.integer("epoch", epoch, least=0)

    def __iter__(self) -> Iterator[Any]:
        loaded, self._loaded, epoch = self._loaded, None, self.epoch
        self.epoch, self._running = epoch + 1, None
        if loaded is not None and loaded.epoch == epoch:
            if loaded.stage == "last step":
                return
            if loaded.stage == "inside":
                self.batches.go_on_from(loaded.ranks)
        steps, gradients = self.batches.steps(epoch), GradientState()
        self.end_of_dataloader, self.remainder = False, self._remainder
        ahead: Step | None = next(steps, None)
        gradients._add_dataloader(self)
        try:
            while ahead is not None:
                batch, self.real_rows = ahead
                self.rows_given += rows_in(batch) if self.real_rows is None else self.real_rows
                if self._device is not None:
                    batch = send_to_device(batch, self._device, non_blocking=self._non_blocking)
                ahead = next(steps, None)
                self._running, self.end_of_dataloader = epoch, ahead is None
                yield batch
            self._running = None
        finally:
            gradients._remove_dataloader(self)

    def state_dict(self) -> State:
        """Returns the positions of all ranks, which must all call this at the same step.

        `accelerator.save_state` calls it for you. The state always has the same keys, and is equal
        on all ranks, so `torch.distributed.checkpoint` can store it too.

        Examples:
            >>> import accelerate, json, mploader.hf
            >>> batches = Loader(Dataset.range(4).batch(2), workers=0)
            >>> loader = mploader.hf.prepare(accelerate.Accelerator(cpu=True), batches)
            >>> with open("state.json", "w") as file:
            ...     json.dump(loader.state_dict(), file)
        """
        if (stored := being_loaded(_KEYS)) is not None:
            return stored.only_layout or dict.fromkeys(_KEYS)
        if self._loaded is not None and self._loaded.epoch == self.epoch:
            return dict(self._loaded.whole)
        stage = "start"
        if self._running is not None:
            stage = "last step" if self.end_of_dataloader else "inside"
        epoch = self.epoch if self._running is None else self._running
        batches = self.batches.state(is_over=stage != "inside")
        ranks = from_all_ranks({"epoch": epoch, "stage": stage, "batches": batches})
        first = _earliest(ranks)
        return {
            "format": _FORMAT,
            "epoch": first["epoch"],
            "stage": first["stage"],
            "ranks": json.dumps(ranks),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop give the rest of the saved epoch, which may be nothing.

        `accelerator.load_state` calls it for you.

        Args:
            state: What `state_dict` returned.

        Examples:
            >>> import accelerate, mploader.hf
            >>> batches = Loader(Dataset.range(6).batch(2), workers=0)
            >>> loader = mploader.hf.prepare(accelerate.Accelerator(cpu=True), batches)
            >>> next(iter(loader))
            tensor([0, 1])
            >>> loader.load_state_dict(loader.state_dict())
            >>> list(loader)
            [tensor([2, 3]), tensor([4, 5])]
        """
        loaded = read_prepared(state)
        self.batches.load(loaded.ranks)
        self._loaded, self.epoch, self._running = loaded, loaded.epoch, None


class GatherForMetrics:
    """For batches of any size, some of them fillers. Accelerate's only cuts the end off equal ones."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._stock: Callable[..., Any] = accelerator.gather_for_metrics

    @classmethod
    def install(cls, accelerator: Any) -> None:
        if not isinstance(accelerator.gather_for_metrics, cls):
            accelerator.gather_for_metrics = cls(accelerator)

    def __call__(self, input_data: Any, use_gather_object: bool = False) -> Any:
        loader = self._accelerator.gradient_state.active_dataloader
        if not is_uneven(loader) or self._accelerator.num_processes == 1:
            return self._stock(input_data, use_gather_object=use_gather_object)
        if use_gather_object or not _is_all_tensors(input_data):
            rows = loader.real_rows
            return gather_object(input_data if rows is None else input_data[:rows])
        return recursively_apply(self._gathered, input_data, loader.real_rows)

    def _gathered(self, tensor: Any, real_rows: int | None) -> Any:
        own = torch.atleast_1d(tensor)[:real_rows]
        counts = self._accelerator.gather(torch.tensor([len(own)], device=own.device)).tolist()
        filled = torch.cat([own, own.new_zeros((max(*counts, 1) - len(own), *own.shape[1:]))])
        parts = self._accelerator.gather(filled).split(len(filled))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def _is_all_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
