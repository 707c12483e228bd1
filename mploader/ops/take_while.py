"""`take_while`."""

from mploader.functions.seeded_calls import test_each
from mploader.graph import Chunk, Context
from mploader.graph.kernel import Kernel, Last
from mploader.graph.node import Traits


class TakeWhile(Kernel):
    """Any split may find the end. The exchange heeds the first that does, and drops the rest."""

    kind = "take_while"
    traits = Traits(keeps_elements=True)
    lanes_advice = "use filter, or pick from the source before it becomes a stream"
    never_ends = False

    def apply(self, chunk: Chunk, context: Context) -> Chunk | Last:
        chunk, verdicts = test_each(self, context, chunk, self.fn)
        return chunk if verdicts.all() else Last(chunk.slice(0, int(verdicts.argmin())))
