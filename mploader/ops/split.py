"""`split`: disjoint parts of an indexed dataset, whose members no epoch and no loader's seed can change."""

import math
import numbers
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from mploader import arguments
from mploader.graph import Context, Request, Started
from mploader.graph.node import Indexed, Node, Traits, is_endless, walk
from mploader.ops.ignore_errors import ReplaceErrors
from mploader.ops.repeat import Repeat
from mploader.order.shuffles import split_members
from mploader.terminal import printable

_STREAM_ADVICE = "move it before that op, or pick by file or with filter"


class SplitPart(Indexed):
    """The indices from `start` on, in one fixed permutation of its input."""

    kind = "split"
    shown = ("start", "count", "seed")
    count: int
    traits = Traits(keeps_elements=True)
    start: int
    seed: int

    @cached_property
    def cardinality(self) -> int:
        return self.count

    def get(self, request: Request, context: Context) -> Started:
        indices = split_members(request.indices + self.start, self.input.cardinality, self.seed)
        return context.start(self.input, request.at(indices))


def check_fixed_order(root: Node, op: str, also: tuple[type[Node], ...] = ()) -> None:
    """Raises unless each index stands for the same sample in every epoch."""
    for node in walk(root):
        label = printable(node.label)
        if not node.indexed:
            raise ValueError(
                f"{op} needs an indexed dataset, and {label} makes this one a stream; {_STREAM_ADVICE}"
            )
        if isinstance(node, also) or node.draws_order:
            label = "sample_from_datasets" if node.kind == "weighted_choices" else label
            raise ValueError(
                f"{op} must come before {label}, after which an index is no longer one sample"
            )
    if is_endless(root):
        raise ValueError(f"{op} needs a finite dataset; move it before repeat()")


def split(node: Node, sizes: Sequence[Any], seed: int) -> list[Node]:
    check_fixed_order(node, "split", also=(ReplaceErrors, Repeat))
    counts = _counts(sizes, node.cardinality)
    starts = accumulate(counts, initial=0)
    return [
        SplitPart(inputs=(node,), start=start, count=count, seed=seed)
        for start, count in zip(starts, counts, strict=False)
    ]


def _counts(sizes: Any, total: int) -> list[int]:
    if isinstance(sizes, (numbers.Number, str)):
        raise TypeError(
            f"sizes must be a list of counts or of fractions, such as [0.9, 0.1], not {sizes!r}"
        )
    sizes = list(sizes)
    if all(isinstance(size, numbers.Integral) for size in sizes):
        counts = [arguments.integer("a size", size, least=0) for size in sizes]
        if sum(counts) != total:
            raise ValueError(
                f"the sizes add up to {sum(counts):,}, and the dataset has {total:,} elements"
            )
        return counts
    fractions = [arguments.amount("a size", size) for size in sizes]
    if not math.isclose(sum(fractions), 1, abs_tol=1e-6):
        raise ValueError(f"fractions must add up to 1, and these add up to {sum(fractions):g}")
    ends = [*(min(total, round(end * total)) for end in accumulate(fractions[:-1])), total]
    counts = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    if any(fraction and not count for fraction, count in zip(fractions, counts, strict=True)):
        raise ValueError(
            f"the dataset's {total:,} element(s) are too few for the fractions {fractions}"
        )
    return counts
