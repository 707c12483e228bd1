"""The cursor: an open stream of chunks.

A cursor never blocks. When it has no element yet it gives a `Pause`, and the op that reads it passes
that on. Most cursors are generators, so `yield from reader.read()` does this for them and they read
like blocking code. Every chunk carries the cursor's state in its positions.

A suspended generator keeps its variables, and a rank may have a thousand lanes suspended. So a cursor
should have no variable for a chunk that it has given.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator
from enum import Enum
from functools import partial
from typing import Protocol, TypeVar

from mploader.graph import positions
from mploader.graph.chunk import EMPTY, Chunk, join
from mploader.graph.positions import LazyPosition, Position, Positions

T = TypeVar("T")
Piece = tuple[Chunk, int, int]
"""The rows of a chunk from one to before another."""


class Pause(Enum):
    BUSY = "work was done, but no element came of it yet"
    WAITING = "nothing more can be done until a worker replies"


Chunks = Generator[Chunk | Pause, None, None]
Reading = Generator[Chunk | Pause, None, T]
"""Passes on pauses for as long as it must, then returns a T."""


class Cursor(Protocol):
    def __iter__(self) -> Cursor: ...

    def __next__(self) -> Chunk | Pause: ...

    def close(self) -> None: ...


def only(chunk: Chunk) -> Chunks:
    """A cursor over one chunk."""
    yield chunk


class Reader:
    """Reads a cursor in pieces of any size. `position` is that after what has been taken."""

    def __init__(self, cursor: Cursor, position: Position = None) -> None:
        self.cursor = cursor
        self.position: LazyPosition = positions.lazy(position)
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

    @property
    def in_one_piece(self) -> int:
        """How many can be taken next without a copy."""
        return len(self._chunks[0]) - self._offset if self._chunks else 0

    def poll(self, convert: Callable[[Chunk], Chunk] | None = None) -> Pause | None:
        """Asks the cursor once. Returns a pause if that brought neither elements nor the end."""
        item = next(self.cursor, None)
        if item is None:
            self.drained = True
        elif isinstance(item, Pause):
            return item
        elif not len(item):
            return Pause.BUSY
        else:
            self._chunks.append(item if convert is None else convert(item))
            self.available += len(item)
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
        pieces = [chunk.slice(start, stop) for chunk, start, stop in self.take_pieces(count)]
        return pieces[0] if len(pieces) == 1 else join(pieces)

    def take_pieces(self, count: int) -> list[Piece]:
        """The same elements, still in the chunks that they came in."""
        pieces, chunks = [], self._chunks
        while count > 0 and chunks:
            first, start = chunks[0], self._offset
            stop = self._offset = min(first.labels.count, start + int(count))
            pieces.append((first, start, stop))
            count, self.available = count - (stop - start), self.available - (stop - start)
            self.position = partial(first.positions, stop - 1, True)
            if stop == first.labels.count:
                chunks.popleft()
                self._offset = 0
        return pieces

    def read(self, limit: int | None = None) -> Reading[Chunk]:
        """Waits for an element, then takes up to `limit`. The chunk is empty only at the end."""
        yield from self.fill()
        return self.take(self.available if limit is None else limit)

    def relay(self, located: Callable[[Positions], Positions]) -> Chunks:
        """All that is left, each chunk with the positions that `located` makes of its own.

        It is the last use of a reader, whose `position` it does not keep up.
        """

        def moved(item: Chunk | Pause) -> Chunk | Pause:
            if isinstance(item, Pause):
                return item
            return item.at(located(item.positions)) if item else Pause.BUSY

        if self.available:
            yield moved(self.take(self.available))
        if not self.drained:
            yield from map(moved, self.cursor)

    def discard(self, count: int) -> Reading[None]:
        """Stops at a fatal failure, which is then the next to be read."""
        while count > 0 and (chunk := (yield from self.read(count))):
            count -= len(chunk)
            if rest := chunk.after_replay(len(chunk)):
                self._chunks = deque([rest])
                self._offset, self.available, self.drained = 0, len(rest), True
                return
            yield Pause.BUSY
