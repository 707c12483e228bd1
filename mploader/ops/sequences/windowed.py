"""Ops that take so many elements at a time, and make something else of them."""

from functools import partial
from typing import Any

import numpy as np

from mploader.checkpoint.position_shapes import COUNT
from mploader.graph import Chunk, Chunks, Context, Position, positions
from mploader.graph.chunk import join
from mploader.graph.node import Stream
from mploader.graph.positions import LazyPosition

LONGEST_WINDOW = 1 << 24


class Windowed(Stream):
    """Its position is `[input position at a window's start, outputs delivered of that window]`.

    A window's failures come first. If one cut the window short, nothing else of it is given, since
    a resume would find the window whole and arrange it in another way.
    """

    window: int

    def arrange(self, chunk: Chunk, context: Context) -> Chunk:
        """What comes of a window's sound elements. Its positions do not matter."""
        raise NotImplementedError

    def position_shape(self, position: Position) -> Any:
        return [self.input, COUNT]

    def stream(self, context: Context, position: Position) -> Chunks:
        start, done = position or (None, 0)
        with context.read_into_buffer(self, start, self.window) as reader:
            while (yield from reader.fill(self.window)):
                before, chunk = reader.position, reader.take(self.window)
                if (fatal := chunk.fatal_row()) is not None:
                    here = partial(_position, before, before, done + 1, done)
                    yield chunk.slice(fatal, fatal + 1).at(positions.between(here, here))
                    return
                parts = [chunk.take(np.array([row])) for row in chunk.failures()]
                if sound := chunk.without_failures():
                    parts.append(self.arrange(sound, context))
                made = join(parts)
                located = partial(_position, before, reader.position, len(made))
                yield made.at(positions.stepped(located)).after_replay(done)
                done = 0


def _position(before: LazyPosition, after: LazyPosition, count: int, done: int) -> Position:
    return [after(), 0] if done == count else [before(), done]
