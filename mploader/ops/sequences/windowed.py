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
from mploader.graph.chunk import EMPTY, join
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
    counts_outputs: ClassVar[bool] = False
    """Whether its position has a third number, which goes up by one with each arranged element."""

    window: int

    def reach(self, context: Context) -> int:
        """How many elements it looks at together."""
        return self.window

    def first_count(self, context: Context) -> int:
        return 0

    def arrange(self, chunk: Chunk, context: Context) -> Chunk:
        """What comes of a window's sound elements. It needs `members`, but no positions."""
        raise NotImplementedError

    def arrange_first(
        self, chunk: Chunk, context: Context, count: int, is_last: bool
    ) -> tuple[Chunk, int]:
        """In place of `arrange`: what comes of its first elements, and how many those are.

        The others begin the next window.
        """
        return self.arrange(chunk, context), len(chunk)

    def position_shape(self, position: Position) -> Any:
        return [self.input, COUNT, COUNT] if self.counts_outputs else [self.input, COUNT]

    def stream(self, context: Context, position: Position) -> Chunks:
        check = Check(self.part_of or self.called, position)
        return check.guarding(self._arranged(context, check))

    def _arranged(self, context: Context, check: Check) -> Chunks:
        start, done, count = [*(check.own or (None, 0)), 0][:3]
        size, count, rest = self.reach(context), count or self.first_count(context), EMPTY
        with context.read_into_buffer(self, start, size) as reader:
            after = reader.position
            while (yield from reader.fill(size - len(rest))) or rest:
                before, chunk = after, join([rest, reader.take(size - len(rest))])
                counts = [count] * self.counts_outputs
                if (fatal := chunk.fatal_row()) is not None:
                    here = followed_by(before, done, *counts)
                    yield chunk.slice(fatal, fatal + 1).at(positions.between(here, here))
                    return
                arranged, end = self._of_window(chunk, context, count, len(chunk) < size)
                rest, after = EMPTY, reader.position
                if end < len(chunk):
                    rest, after = chunk.slice(end, len(chunk)), chunk.slice(end - 1, end).end()
                failed = [chunk.take(np.array([row])) for row in chunk.failures() if row < end]
                made, failures, count = (
                    join([*failed, arranged]),
                    len(failed),
                    count + len(arranged),
                )
                del chunk, failed, arranged  # An idle lane would hold the window twice.
                words = words_of(made)
                check.compare(zlib.crc32(words.data))
                located = partial(_position, before, after, words, counts, failures)
                yield made.at(positions.stepped(located)).after_replay(done)
                done = 0

    def _of_window(
        self, chunk: Chunk, context: Context, count: int, is_last: bool
    ) -> tuple[Chunk, int]:
        """As `arrange_first`, for a chunk that may have failures."""
        if not (sound := chunk.without_failures()):
            return EMPTY, len(chunk)
        arranged, used = self.arrange_first(sound, context, count, is_last)
        if used == len(sound):
            return arranged, len(chunk)
        return arranged, int(np.delete(np.arange(len(chunk)), list(chunk.failures()))[used])


def _position(
    before: LazyPosition,
    after: LazyPosition,
    words: Keys,
    counts: list[int],
    failures: int,
    done: int,
) -> Position:
    """The check is of what has come of the window, which also shows a change in any size."""
    later = [count + max(0, done - failures) for count in counts]
    if done in (0, len(words)):
        return [after() if done else before(), 0, *later]
    loss, reached = Loss(records_in(words[done:])), followed_by(after, 0, *later)
    return Replay(BUFFER, [before(), done, *counts], zlib.crc32(words.data), loss, reached)
