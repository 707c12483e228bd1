"""`filter`."""

import numpy as np

from mploader.functions.seeded_calls import test_each
from mploader.graph import Chunk, Context
from mploader.graph.kernel import Kernel
from mploader.graph.node import Traits


class Filter(Kernel):
    kind = "filter"
    traits = Traits(keeps_elements=True)
    runs_in_lanes = True

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        chunk, verdicts = test_each(self, context, chunk, self.fn)
        kept = np.flatnonzero(verdicts)
        return chunk if len(kept) == len(chunk) else chunk.take(kept)
