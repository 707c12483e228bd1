"""`sleep`."""

import time

from mploader.functions.calls import call_each
from mploader.graph import Chunk, Context
from mploader.graph.kernel import Elementwise
from mploader.graph.node import Traits


class Sleep(Elementwise):
    kind = "sleep"
    shown = ("microseconds",)
    traits = Traits(costly=True, keeps_elements=True, affects_output=False)

    microseconds: float

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        slept = call_each(self, context, chunk, lambda *_: time.sleep(self.microseconds / 1e6))
        return chunk.failing(slept.failures())
