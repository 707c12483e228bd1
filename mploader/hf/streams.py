"""One rank's batches from an iterable dataset.

Each worker reads *rounds* of one batch for each rank, and collates only its own rank's. So all ranks
take equal steps without talking. The global generators are seeded for each round, so a resume needs
only to get past the samples before it.
"""

import copy
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count, cycle, islice
from typing import Any

import numpy as np
import torch
from torch.utils import data

from mploader.checkpoint.trainer_states import State, state_at
from mploader.data.elements.copying import plain_copy
from mploader.errors import CheckpointError
from mploader.functions.awaiting import awaited
from mploader.functions.collector import only_next
from mploader.functions.draws import globals_kept, seed_globals
from mploader.hf.batches import Batches, Step
from mploader.order import hashing
from mploader.runtime.delivery.epochs import Moment
from mploader.torch import DataLoader, internals
from mploader.torch.group import rank_and_size

# The steps of a streaming dataset whose `state_dict` leaves nothing out. A shuffle buffer's does.
_RESUMABLE = {
    "ArrowExamplesIterable",
    "ExamplesIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
}


def _can_seek(dataset: Any) -> bool:
    library = sys.modules.get("datasets")
    if library is None or not issubclass(type(dataset), library.IterableDataset):
        return False
    step = dataset._ex_iterable
    while type(step).__name__ in _RESUMABLE and hasattr(step, "ex_iterable"):
        step = step.ex_iterable
    return type(step).__name__ in _RESUMABLE and dataset._distributed is None


@dataclass(eq=False)
class Rounds(data.IterableDataset):  # type: ignore[misc]
    """Gives `(batch, real rows, worker, the dataset's state as JSON or None)`."""

    dataset: Any
    batch_size: int | None
    drop_last: bool
    collate: Any
    init_fn: Any
    rank: int
    size: int
    seed: int = 0
    marks: dict[str, list[Any]] = field(default_factory=dict)
    """For each worker that resumes: its rounds so far, and the dataset's state after them."""

    def set_up_worker(self, index: int) -> None:
        info = data.get_worker_info()
        internals.set_worker_info(index, info.num_workers, info.seed, self.dataset)
        if self.init_fn is not None:
            awaited(self.init_fn(index))

    def __iter__(self) -> Iterator[Any]:
        worker = 0 if (info := data.get_worker_info()) is None else info.id
        done, state = self.marks.get(str(worker), (0, None))
        dataset, seeks, first = self.dataset, _can_seek(self.dataset), 0
        if seeks and state is not None:
            dataset, first = copy.copy(dataset), done
            dataset.load_state_dict(json.loads(state))
        # The loader skips as many items as it has delivered, whatever they are.
        yield from [None] * first
        rows, samples = self.batch_size or 1, None
        for number in count(first):
            with globals_kept():
                seed_globals(hashing.digest(self.seed, worker, number, np.arange(3)))
                samples = samples or map(plain_copy, only_next(iter(dataset)))
                taken = list(islice(samples, rows * self.size))
                if not taken or (self.drop_last and len(taken) < rows * self.size):
                    return
                seed_globals(hashing.digest(self.seed, worker, number, self.rank, np.arange(3)))
                item = None if number < done else self._own_batch(taken, rows)
            yield item and (*item, worker, json.dumps(dataset.state_dict()) if seeks else None)

    def _own_batch(self, taken: list[Any], rows: int) -> tuple[Any, int | None]:
        start = self.rank * rows
        real = min(rows, max(0, len(taken) - start))
        own = list(islice(cycle(taken), start, start + rows)) if self.size > 1 else taken
        return self.collate(own if self.batch_size else own[0]), real if real < len(own) else None


def _as_it_is(item: Any) -> Any:
    return item


class StreamBatches(Batches):
    """`options` are those of the drop-in that runs the rounds."""

    order_follows_epoch = False

    def __init__(self, rounds: Rounds, options: dict[str, Any]) -> None:
        self._rounds, self._options = rounds, options | {"persistent_workers": False}
        self._marks: dict[str, list[Any]] = {}
        self._loaded: State | None = None
        self.loader = self._loader(rounds)

    def _loader(self, rounds: Rounds) -> DataLoader[Any]:
        # The workers' seeds too must be the same on all ranks, or their orders could differ.
        own = {"generator": torch.Generator().manual_seed(rounds.seed), "collate_fn": _as_it_is}
        return DataLoader(
            rounds, None, **self._options | own | {"worker_init_fn": rounds.set_up_worker}
        )

    def __len__(self) -> int:
        count, step = len(self._rounds.dataset), (self._rounds.batch_size or 1) * self._rounds.size
        return count // step if self._rounds.drop_last else -(-count // step)

    def steps(self, epoch: int) -> Iterator[Step]:
        loaded, self._loaded = self._loaded, None
        if hasattr(self._rounds.dataset, "set_epoch"):
            self._rounds.dataset.set_epoch(epoch)
        self._marks = dict(loaded.get("marks", {})) if loaded else {}
        seed = int(hashing.digest(self._rounds.seed, epoch)) >> 1
        self.loader = self._loader(replace(self._rounds, seed=seed, marks=dict(self._marks)))
        if loaded:
            self.loader.load_state_dict(loaded["loader"])
        return self._noting_marks(iter(self.loader))

    def _noting_marks(self, items: Iterator[Any]) -> Iterator[Step]:
        for batch, real_rows, worker, state in items:
            yield Step(batch, real_rows)
            # Only now, so that the step that has been taken ahead does not count.
            self._marks[str(worker)] = [self._marks.get(str(worker), [0])[0] + 1, state]

    def _outline(self) -> str:
        return f"{self._rounds.size} rank(s) and batches of {self._rounds.batch_size}"

    def state(self, is_over: bool) -> State:
        inside = {"loader": state_at(self.loader, Moment.BEFORE_LATEST), "marks": dict(self._marks)}
        return {"seed": self._rounds.seed, "outline": self._outline()} | ({} if is_over else inside)

    def load(self, states: list[State]) -> None:
        self._rounds.seed = states[0]["seed"]

    def go_on_from(self, states: list[State]) -> None:
        rank, size = rank_and_size()
        if (states[0]["outline"], len(states)) != (self._outline(), size):
            raise CheckpointError(
                f"an iterable dataset resumes inside an epoch only with {states[0]['outline']}, as it was"
            )
        self._loaded = states[rank]
