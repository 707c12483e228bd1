"""`map` and `random_map`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mploader.core import randomness
from mploader.core.calls import Function, call_each
from mploader.core.chunk import Chunk
from mploader.core.kernel import Elementwise
from mploader.core.scope import Scope


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Map(Elementwise):
    kind = "map"
    shown = ("seed_globals",)

    fn: Function
    seed_globals: bool = False

    @property
    def function(self) -> Any:
        return self.fn

    @property
    def is_random(self) -> bool:
        return self.seed_globals

    def apply(self, chunk: Chunk, scope: Scope) -> Chunk:
        if self.seed_globals:
            return randomness.call_seeded(self, scope, chunk, self.fn)
        return call_each(self, scope, chunk, lambda _: self.fn)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RandomMap(Elementwise):
    kind = "random_map"
    shown = ("seed",)

    fn: Function
    seed: int | None = None

    @property
    def function(self) -> Any:
        return self.fn

    @property
    def is_random(self) -> bool:
        return True

    def apply(self, chunk: Chunk, scope: Scope) -> Chunk:
        return randomness.call_with_generator(self, scope, chunk, self.fn, self.seed)
