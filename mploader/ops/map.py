"""`map` and `random_map`."""

from mploader.graph import Chunk, Context
from mploader.graph.kernel import Elementwise
from mploader.graph.node import Traits
from mploader.graph.user_calls import call_each, call_seeded, call_with_generator


class Map(Elementwise):
    kind = "map"
    shown = ("seed_globals",)

    seed_globals: bool = False

    @property
    def traits(self) -> Traits:
        return Traits(random=self.seed_globals)

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        if self.seed_globals:
            return call_seeded(self, context, chunk, self.fn)
        return call_each(self, context, chunk, self.fn)


class RandomMap(Elementwise):
    kind = "random_map"
    shown = ("seed",)

    seed: int | None = None

    @property
    def traits(self) -> Traits:
        return Traits(random=True)

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        return call_with_generator(self, context, chunk, self.fn, self.seed)
