"""From the weights that users give to `sample_from_datasets` to its inputs and its choices."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mploader import arguments
from mploader.graph.node import Node
from mploader.ops.mix.choices import Phase, WeightedChoices


def scheduled(
    datasets: Sequence[Node], given: Any, seed: int | None
) -> tuple[list[Node], WeightedChoices]:
    """Datasets are put in the order of their first use, so that later phases renumber none."""
    schedule = given if isinstance(given, Mapping) else {0: given}
    phases = {
        arguments.integer("a schedule's first draw", first, least=0): _checked(
            weights, len(datasets)
        )
        for first, weights in schedule.items()
    }
    if 0 not in phases:
        raise ValueError("a schedule must give the weights from draw 0 on, as {0: weights, ...}")
    order: dict[int, None] = {}
    kept: list[Phase] = []
    for first, weights in sorted(phases.items()):
        order |= dict.fromkeys(index for index, weight in enumerate(weights) if weight)
        own = tuple(weights[index] for index in order)
        if not kept or own != kept[-1].weights:
            kept.append(Phase(first, own))
    choices = WeightedChoices(weights=kept[0].weights, later=tuple(kept[1:]), seed=seed)
    return [datasets[index] for index in order], choices


def _checked(weights: Any, count: int) -> list[float]:
    if not isinstance(weights, Iterable):
        raise TypeError(
            f"weights must be a list, or a schedule of lists such as {{0: [1, 1], 1000: [1, 3]}}; "
            f"got {weights!r}"
        )
    shares = [arguments.amount("a weight", weight) for weight in weights]
    if len(shares) != count or not any(shares):
        raise ValueError(f"{count} datasets need as many weights, not all 0; got {shares}")
    return shares
