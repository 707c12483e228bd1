"""`shuffle` without a buffer: a full permutation of an indexed dataset."""

from functools import cached_property
from typing import Any

from mploader.graph import Context, Request, Started
from mploader.graph.node import Indexed, Node, Traits, is_endless
from mploader.ops.needs_index import not_indexed
from mploader.order import hashing


class Reordering(Node):
    """What all kinds of shuffle have in common."""

    kind = "shuffle"

    seed: int | None = None
    reshuffle: bool = True

    @property
    def traits(self) -> Traits:
        return Traits(random=True, keeps_elements=True, keeps_length=True)

    @property
    def reshuffles(self) -> bool:
        return self.reshuffle

    @cached_property
    def end_is_reshuffled(self) -> bool:
        return self.reshuffle or self.input.end_is_reshuffled

    def order_seed(self, context: Context, pass_keys: Any) -> Any:
        return hashing.digest(
            context.entropy(self, self.seed), pass_keys if self.reshuffle else 0, 1
        )


class Shuffle(Reordering, Indexed):
    shown = ("seed", "reshuffle")

    def check(self) -> None:
        if not self.input.indexed:
            raise not_indexed(
                self.input, "shuffle()", "give shuffle a buffer_size", "call shuffle_blocks()"
            )
        if is_endless(self):
            raise ValueError(
                "shuffle() cannot permute an endless dataset; "
                "give shuffle a buffer_size, or move it before repeat()"
            )

    def get(self, request: Request, context: Context) -> Started:
        seeds = self.order_seed(context, request.pass_keys)
        indices = hashing.permute(request.indices, self.cardinality, seeds)
        return context.start(self.input, request.at(indices))
