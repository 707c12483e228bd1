"""The weights of `sample_from_datasets`, and how they change in the course of an epoch."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mploader import arguments
from mploader.checkpoint.fingerprint import HasSchedule
from mploader.graph.lane import Lane
from mploader.graph.node import Node
from mploader.ops.shuffle.blocks import ShuffleBlocks
from mploader.sources.file_source import FileSource
from mploader.sources.memory.from_generator import FromGenerator

_STEP_NAMES = ("collate", "reduce_func")
"""Those that methods give to their own later steps."""


class Phase(NamedTuple):
    """The weights from draw or size `first` on. Inputs past the last of them have weight 0."""

    first: int
    weights: tuple[float, ...]


class Weights(HasSchedule):
    """`weights`, and then those of the `later` phases."""

    weights: tuple[float, ...]
    later: tuple[Phase, ...] = ()
    per_lane: bool = False
    """Whether each lane goes through the schedule by itself, which counts them round-robin."""
    titles: tuple[tuple[str, int | None], ...] = ()
    """For each of the user's datasets: its name, and its number in the mixture if it is ever read."""

    @cached_property
    def phases(self) -> tuple[Phase, ...]:
        return Phase(0, self.weights), *self.later

    def firsts_in(self, lane: Lane) -> list[int]:
        """Where each of the later phases starts, as one lane counts."""
        number, total = (lane.number, lane.total) if self.per_lane else (0, 1)
        return [-((number - phase.first) // total) for phase in self.later]

    def phase_of(self, points: Any, lane: Lane) -> Any:
        return np.searchsorted(self.firsts_in(lane), points, side="right")


def scheduled(
    datasets: Sequence[Node], given: Any, unit: str, default_names: Collection[str]
) -> tuple[list[Node], dict[str, Any]]:
    """The datasets that are read, and the arguments of `Weights`.

    Datasets are put in the order of their first use, so that later phases renumber none.
    """
    schedule = given if isinstance(given, Mapping) else {0: given}
    phases = {
        arguments.integer(f"a schedule's first {unit}", first, least=0): _checked(
            weights, len(datasets)
        )
        for first, weights in schedule.items()
    }
    if 0 not in phases:
        raise ValueError(
            f"a schedule must give the weights from {unit} 0 on, as {{0: weights, ...}}"
        )
    order: dict[int, None] = {}
    kept: list[Phase] = []
    for first, weights in sorted(phases.items()):
        order |= dict.fromkeys(index for index, weight in enumerate(weights) if weight)
        own = tuple(weights[index] for index in order)
        if not kept or own != kept[-1].weights:
            kept.append(Phase(first, own))
    numbers = {index: number for number, index in enumerate(order)}
    titles = tuple(
        (_name_of(node, default_names) or f"dataset {index}", numbers.get(index))
        for index, node in enumerate(datasets)
    )
    fields = {"weights": kept[0].weights, "later": tuple(kept[1:]), "titles": titles}
    return [datasets[index] for index in order], fields


def _checked(weights: Any, count: int) -> list[float]:
    if not isinstance(weights, Iterable):
        raise TypeError(
            f"weights must be a list, or a schedule of lists such as {{0: [1, 1], 1000: [1, 3]}}; "
            f"got {weights!r}"
        )
    checked = [arguments.amount("a weight", weight) for weight in weights]
    if len(checked) != count or not any(checked):
        raise ValueError(f"{count} datasets need as many weights, not all 0; got {checked}")
    return checked


def _name_of(node: Node, default_names: Collection[str]) -> str | None:
    """The last one that the user gave to an op, back to a source or to where datasets are joined."""
    while node.name in (None, *_STEP_NAMES, *default_names):
        if isinstance(node, (FileSource, FromGenerator)) or len(node.inputs) != 1:
            return None
        node = node.source if isinstance(node, ShuffleBlocks) else node.input
    return node.name
