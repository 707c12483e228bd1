"""Handing the consumer whole chunks, for `save`."""

from functools import partial

from mploader.data.columns.copying import own_objects
from mploader.data.columns.types import Rows
from mploader.graph import Chunk, Chunks, Context, Position, positions
from mploader.graph.node import Stream


class _Holder(Rows):
    """It has the size of its chunk, so that reading ahead keeps to the budget."""

    __slots__ = ()

    @property
    def nbytes(self) -> int:
        return int(self.items[0].nbytes)


class WholeChunks(Stream):
    """Each element is a chunk of its input, with its positions, up to the first failure."""

    kind = "(to the store)"

    def stream(self, context: Context, position: Position) -> Chunks:
        with context.read(self.input, position) as reader:
            while chunk := (yield from reader.read()):
                count = next(iter(chunk.failures()), len(chunk))
                if sound := chunk.slice(0, count):
                    located = positions.between(partial(sound.positions, 0, False), sound.end())
                    held = _Holder([sound.holding(own_objects(sound.column))])
                    yield Chunk(held, sound.keys[:1], sound.origins[:1], located)
                if count < len(chunk):
                    yield chunk.slice(count, count + 1)
                    return
