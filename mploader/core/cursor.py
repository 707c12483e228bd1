"""The cursor: an open stream of chunks.

A cursor never blocks. When it has no element yet it gives `EMPTY` or `WAITING`, and the op that
reads it passes that on. Most cursors are generators, so `yield from reader.read()` does this for
them and they read like blocking code. Every chunk carries the cursor's state in its trail.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator
from functools import partial
from typing import Protocol, TypeVar

from mploader.core import trail
from mploader.core.chunk import EMPTY, Chunk, join
from mploader.core.trail import Mark, Position

T = TypeVar("T")

Chunks = Generator[Chunk, None, None]
Reading = Generator[Chunk, None, T]
"""Passes on empty chunks for as long as it must, then returns a T."""


class Cursor(Protocol):
    def __iter__(self) -> Cursor: ...

    def __next__(self) -> Chunk: ...

    def close(self) -> None: ...


def only(chunk: Chunk) -> Chunks:
    """A cursor over one chunk."""
    yield chunk


class Reader:
    """Reads a cursor in pieces of any size. `mark` is the position after what has been taken."""

    def __init__(self, cursor: Cursor, position: Position = None) -> None:
        self.cursor = cursor
        self.mark: Mark = trail.marked(position)
        self.available = 0
        self.drained = False
        self._chunks: deque[Chunk] = deque()
        self._offset = 0

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._chunks.clear()
        self.cursor.close()

    @property
    def ended(self) -> bool:
        return self.drained and not self.available

    def poll(self) -> Chunk | None:
        """Asks the cursor once. Returns the empty chunk if that is all it gave."""
        chunk = next(self.cursor, None)
        if chunk is None:
            self.drained = True
        elif len(chunk):
            self._chunks.append(chunk)
            self.available += len(chunk)
        else:
            return chunk
        return None

    def fill(self, count: int = 1) -> Reading[int]:
        """Waits for `count` elements, or for the end. Returns how many are available."""
        while self.available < count and not self.drained:
            if (pause := self.poll()) is not None:
                yield pause
        return self.available

    def peek(self) -> Chunk:
        """All that is available, without taking it."""
        if self._chunks:
            first = self._chunks.popleft()
            self._chunks = deque([join([first.slice(self._offset, len(first)), *self._chunks])])
            self._offset = 0
        return self._chunks[0] if self._chunks else EMPTY

    def take(self, count: int) -> Chunk:
        """Up to `count` of the elements that are available."""
        parts = []
        while count > 0 and self._chunks:
            first = self._chunks[0]
            stop = min(len(first), self._offset + count)
            parts.append(first.slice(self._offset, stop))
            count -= stop - self._offset
            self._offset = stop
            if stop == len(first):
                self._chunks.popleft()
                self._offset = 0
        chunk = join(parts)
        if len(chunk):
            self.available -= len(chunk)
            self.mark = partial(chunk.trail, len(chunk) - 1, True)
        return chunk

    def read(self, limit: int | None = None) -> Reading[Chunk]:
        """Waits for an element, then takes up to `limit`. The chunk is empty only at the end."""
        yield from self.fill()
        return self.take(self.available if limit is None else limit)

    def discard(self, count: int) -> Reading[None]:
        while count > 0 and (chunk := (yield from self.read(count))):
            count -= len(chunk)
            yield EMPTY
