"""What stands in a bare pipeline for the ops that only make values. See `plan/skipping.py`."""

import numpy as np

from mploader.data.columns.types import SCALARS, Column, Dense
from mploader.graph import Chunk, Context, Position, Reader
from mploader.graph.kernel import Kernel, Transformed
from mploader.graph.node import Traits
from mploader.ops.batch import Batch, Counts, each_count


def blanked(chunk: Chunk) -> Chunk:
    """With its positions and failures, and no values."""
    return chunk.holding(_blanks(len(chunk))).failing(chunk.failures())


def _blanks(count: int) -> Column:
    return Dense(np.zeros(count, bool), SCALARS)


class Blank(Kernel):
    """Lets go of values where they were made, so that workers do not send them."""

    kind = "skip"
    traits = Traits(keeps_length=True)

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        while available := (yield from reader.fill()):
            yield blanked(reader.take(available))
        return None


class BlankBatch(Batch):
    """Cuts where a batch would, and stacks nothing."""

    kind = "skip"

    @property
    def traits(self) -> Traits:
        return Traits(granule=self.size)

    def _stack_one(self, column: Column) -> bool:
        return False

    def _stack_many(self, column: Column, counts: Counts, context: Context) -> Column:
        return _blanks(len(each_count(counts, len(column))))
