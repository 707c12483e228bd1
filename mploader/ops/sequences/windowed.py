"""Ops that take so many elements at a time, and make something else of them."""

import zlib
from functools import partial
from typing import Any, ClassVar

import numpy as np

from mploader.checkpoint.position_shapes import COUNT
from mploader.checkpoint.replay.checks import Check, followed_by
from mploader.checkpoint.replay.members import records_in, words_of
from mploader.checkpoint.replay.record import BUFFER, Loss, Replay
from mploader.graph import Chunk, Chunks, Context, Position, positions
from mploader.graph.chunk import join
from mploader.graph.node import Stream
from mploader.graph.positions import LazyPosition
from mploader.order.hashing import Keys

LONGEST_WINDOW = 1 << 24


class Windowed(Stream):
    """Its position is `[input position at a window's start, outputs delivered of that window]`.

    A window's failures come first. If one cut the window short, nothing else of it is given, since
    a resume would find the window whole and arrange it in another way.
    """

    replays = True
    called: ClassVar[str]
    """The method that users know it by."""

    window: int

    def arrange(self, chunk: Chunk, context: Context) -> Chunk:
        """What comes of a window's sound elements. It needs `members`, but no positions."""
        raise NotImplementedError

    def position_shape(self, position: Position) -> Any:
        return [self.input, COUNT]

    def stream(self, context: Context, position: Position) -> Chunks:
        check = Check(self.called, position)
        return check.guarding(self._arranged(context, check))

    def _arranged(self, context: Context, check: Check) -> Chunks:
        start, done = check.own or (None, 0)
        with context.read_into_buffer(self, start, self.window) as reader:
            while (yield from reader.fill(self.window)):
                before, chunk = reader.position, reader.take(self.window)
                if (fatal := chunk.fatal_row()) is not None:
                    here = followed_by(before, done)
                    yield chunk.slice(fatal, fatal + 1).at(positions.between(here, here))
                    return
                parts = [chunk.take(np.array([row])) for row in chunk.failures()]
                if sound := chunk.without_failures():
                    parts.append(self.arrange(sound, context))
                made = join(parts)
                del chunk, sound, parts  # An idle lane would hold the window twice.
                words = words_of(made)
                check.compare(zlib.crc32(words.data))
                located = partial(_position, before, reader.position, words)
                yield made.at(positions.stepped(located)).after_replay(done)
                done = 0


def _position(before: LazyPosition, after: LazyPosition, words: Keys, done: int) -> Position:
    """The check is of what has come of the window, which also shows a change in any size."""
    if done in (0, len(words)):
        return [after() if done else before(), 0]
    loss, reached = Loss(records_in(words[done:])), followed_by(after, 0)
    return Replay(BUFFER, [before(), done], zlib.crc32(words.data), loss, reached)
