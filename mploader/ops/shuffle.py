"""`shuffle` without a buffer: a full permutation of an indexed dataset."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mploader.core import keys
from mploader.core.chunk import Chunk
from mploader.core.node import INFINITE, Node, SpecOf
from mploader.core.scope import Request, Scope


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Reordering(Node):
    """What both kinds of shuffle have in common."""

    kind = "shuffle"

    seed: int | None = None
    reshuffle: bool = True

    @property
    def is_random(self) -> bool:
        return True

    @cached_property
    def cardinality(self) -> int:
        return self.input.cardinality

    def spec(self, of: SpecOf) -> Any:
        return of(self.input)

    def order_seed(self, scope: Scope, turns: Any) -> Any:
        return keys.digest(scope.entropy(self, self.seed), turns if self.reshuffle else 0, 1)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Shuffle(Reordering):
    shown = ("seed", "reshuffle")

    @cached_property
    def indexed(self) -> bool:
        return True

    def check(self) -> None:
        if not self.input.indexed:
            culprit = next(node for node in self.input.walk() if not node.indexed)
            raise ValueError(
                f"shuffle() needs an indexed dataset, and {culprit.label} makes this one a stream; "
                "give shuffle a buffer_size, or move it before that op"
            )
        if self.cardinality == INFINITE:
            raise ValueError(
                "shuffle() cannot permute an endless dataset; "
                "give shuffle a buffer_size, or move it before repeat()"
            )

    def get(self, request: Request, scope: Scope) -> Chunk:
        seeds = self.order_seed(scope, request.turns)
        indices = keys.permute(request.indices, self.cardinality, seeds)
        return self.input.fetch(request.at(indices), scope)
