"""`weighted_sample`."""

import hashlib
from functools import cached_property
from typing import Any

import numpy as np

from mploader import arguments
from mploader.data.columns.types import Array
from mploader.graph import Context, Request, Started
from mploader.graph.node import Indexed, Node, Traits
from mploader.ops.split import check_fixed_order
from mploader.order import hashing
from mploader.order.shuffles import weighted_indices


class WeightedSample(Indexed):
    """Each draw is in a pass of its own, so that two of one element are augmented differently."""

    kind = "weighted_sample"
    shown = ("weights", "count", "seed")
    end_is_reshuffled = True
    count: int
    traits = Traits(random=True, keeps_elements=True)
    weights: str
    """A hash of them."""
    totals: Array
    """Their running sum, as a fraction of the whole."""
    seed: int | None

    @classmethod
    def of(
        cls, node: Node, weights: Any, count: int | None, seed: int | None, name: str | None
    ) -> Node:
        check_fixed_order(node, "weighted_sample")
        values = np.asarray(weights, "<f8")
        if values.shape != (node.cardinality,):
            raise ValueError(
                f"the dataset's {node.cardinality:,} elements need a weight each, not an array of shape "
                f"{values.shape}; from weights by class, pass weights[labels]"
            )
        if not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
            raise ValueError("weights must be finite, not negative, and not all 0")
        totals = np.cumsum(values / values.max())
        return cls(
            inputs=(node,),
            weights=f"#{hashlib.sha256(values.tobytes()).hexdigest()[:8]}",
            totals=totals / totals[-1],
            count=len(values) if count is None else arguments.integer("count", count, least=0),
            seed=seed,
            name=name,
        )

    @cached_property
    def cardinality(self) -> int:
        return self.count

    def get(self, request: Request, context: Context) -> Started:
        draws = hashing.digest(context.entropy(self, self.seed), request.pass_keys, request.indices)
        indices = weighted_indices(self.totals, draws)
        return context.start(self.input, Request(indices, hashing.mix(draws)))
