"""`map` and `random_map`."""

from mploader.functions.calls import Function
from mploader.functions.seeded_calls import Again, Calling, Calls
from mploader.graph import Chunk, Context
from mploader.graph.node import Traits
from mploader.order import seeding


class Map(Calling):
    kind = "map"
    shown = ("seed_globals",)

    seed_globals: bool = False

    @property
    def traits(self) -> Traits:
        return Traits(random=self.seed_globals)

    def call_on(self, chunk: Chunk, context: Context, again: Again | None) -> Chunk:
        return Calls(self, context, self.fn).on(chunk, again).results


class RandomMap(Calling):
    kind = "random_map"
    shown = ("seed",)

    seed: int | None = None

    @property
    def traits(self) -> Traits:
        return Traits(random=True)

    def call_on(self, chunk: Chunk, context: Context, again: Again | None) -> Chunk:
        return _WithGenerator(self, context, self.fn).on(chunk, again).results


class _WithGenerator(Calls):
    node: RandomMap

    def function_for(self, chunk: Chunk, is_repeat: bool) -> Function:
        entropy, fn = self.context.entropy(self.node, self.node.seed), self.fn
        generators = seeding.generators(entropy, chunk.without_failures().keys)
        return lambda *element: fn(*element, next(generators))
