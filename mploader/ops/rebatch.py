"""`rebatch`."""

from functools import partial
from typing import Any

from mploader.checkpoint.replay.members import of_all
from mploader.data.columns.form import Form
from mploader.data.columns.stack import stack
from mploader.data.columns.types import Rows
from mploader.graph import Chunk, Chunks, Context, Failure, Position, Reader, lineage, positions
from mploader.graph.node import Node, SpecOf, Stream
from mploader.ops.batch import Batch, RaggedBatch, batch_of, form_of_nulls, padded_spec


class CyclingBatch(Stream):
    """Its position is `[input position, which of the sizes comes next]`."""

    kind = "rebatch"
    shown = ("sizes", "drop_remainder")
    runs_in_lanes = True

    sizes: tuple[int, ...]
    drop_remainder: bool
    form: Form

    def spec(self, of: SpecOf) -> Any:
        return padded_spec(self.input, of, None, None)

    def position_shape(self, position: Position) -> Any:
        return [self.input, range(len(self.sizes))]

    def stream(self, context: Context, position: Position) -> Chunks:
        start, index = position or (None, 0)
        with context.read(self.input, start) as reader:
            while (yield from reader.fill(self.sizes[index])):
                is_short = reader.available < self.sizes[index]
                if self.drop_remainder and is_short and not reader.peek().failures():
                    return
                yield self._batch(reader, index, context)
                index = (index + 1) % len(self.sizes)

    def _batch(self, reader: Reader, index: int, context: Context) -> Chunk:
        before, rows = reader.position, reader.take(self.sizes[index])
        batch = batch_of(self, context, rows, partial(stack, form=self.form))
        following = (index + 1) % len(self.sizes)
        located = positions.listed(
            positions.between(before, reader.position),
            positions.between(positions.lazy(index), positions.lazy(following)),
        )
        failed = type(batch) is Failure
        members = of_all(rows) if context.op(self).is_replayed else None
        made = Chunk(Rows([batch]), rows.keys[:1], rows.origins[:1], located, failed, members)
        return lineage.of_groups(self, context, made, rows, len(rows))


def rebatched(batches: Node, rows: Node, size: int, drop_remainder: bool, name: str) -> Node:
    """For a single size. `rows` are the `batches` taken apart, and stay ragged if those were."""
    common: dict[str, Any] = {"size": size, "drop_remainder": drop_remainder, "name": name}
    if isinstance(batches, RaggedBatch):
        return RaggedBatch(inputs=(rows,), form=batches.form, **common)
    return Batch(inputs=(rows,), form=form_of_nulls(rows), **common)
