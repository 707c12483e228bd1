"""`shuffle` with a buffer."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.columns.copying import detached_rows
from mploader.columns.types import Indices, Rows
from mploader.determinism import hashing
from mploader.graph import Chunk, Chunks, Context, Position, positions
from mploader.graph.chunk import EMPTY
from mploader.graph.node import MAX_LENGTH, Stream
from mploader.graph.positions import LazyPosition
from mploader.graph.saving.position_shapes import COUNT
from mploader.ops.shuffle import Reordering

_SWEEP_EVERY = 4
_LEAST_ANCHOR_GAP = 1024
_DRAINED_AT_ONCE = 256
_EMPTY_PLACE = -MAX_LENGTH


class BufferShuffle(Reordering, Stream):
    """Each new element takes the place of one in the buffer, which goes out.

    The place is a hash of the step, except that every fourth step sweeps through all places in a
    random order. So nothing stays for more than four times the buffer's size, and replaying that
    many elements rebuilds the buffer. The position is an `_Anchor` that far back, and the number
    of outputs since. Failures are not buffered.
    """

    shown = ("size", "seed", "reshuffle")

    size: int

    def position_shape(self, position: Position) -> Any:
        return [self.input, COUNT, COUNT]

    def stream(self, context: Context, position: Position) -> Chunks:
        start, read, skip = position or (None, 0, 0)
        buffer = _Buffer(
            self.size, context.of_lane(self.order_seed(context, context.pass_key)), read
        )
        gap = max(self.size, _LEAST_ANCHOR_GAP)
        anchors = deque([_Anchor(positions.lazy(start), read, 0)])
        sent = 0

        def placed(chunk: Chunk) -> Chunk:
            nonlocal sent
            first, sent = sent, sent + len(chunk)
            chunk = chunk.at(positions.stepped(partial(_position, anchors[0], first)))
            chunk = chunk.after_replay(skip - first)
            if read and (chunk.origins == _EMPTY_PLACE).any():
                return Chunk.of_misfit(
                    f"the input of {self.label} is not the one that the state was saved with"
                )
            return chunk

        with context.read(self.input, start) as reader:
            while chunk := (yield from reader.read(gap - buffer.read % gap)):
                first = 0
                for row in [*chunk.failures(), len(chunk)]:
                    yield placed(buffer.swap(chunk.slice(first, row)))
                    if row < len(chunk):
                        yield placed(chunk.slice(row, row + 1))
                    first = row + 1
                if buffer.read % gap == 0 and buffer.read > anchors[-1].read:
                    anchors.append(_Anchor(positions.lazy(reader.position()), buffer.read, sent))
                while (
                    len(anchors) > 1 and anchors[1].read <= buffer.read - _SWEEP_EVERY * self.size
                ):
                    anchors.popleft()
        for chunk in buffer.drain(context.chunk_bytes):
            yield placed(chunk)


class _Anchor(NamedTuple):
    """A place in the input, with the number of elements read and sent out before it."""

    mark: LazyPosition
    read: int
    sent: int


def _position(anchor: _Anchor, sent: int, rows: int) -> Position:
    return [anchor.mark(), anchor.read, sent + rows - anchor.sent]


class _Buffer:
    """Holds (element, key, origin). After a resume, places not yet refilled hold nothing."""

    def __init__(self, size: int, seed: int, read: int) -> None:
        self.read = read
        self._size, self._seed = size, seed
        self._held: list[tuple[Any, int, int]] = [(None, 0, _EMPTY_PLACE)] * min(read, size)

    def _places(self, steps: Indices) -> list[int]:
        places = (hashing.digest(self._seed, steps) % np.uint64(self._size)).view(np.int64)
        sweeps, phase = np.divmod(steps, _SWEEP_EVERY)
        if (sweeping := phase == _SWEEP_EVERY - 1).any():
            order = hashing.digest(self._seed, -1)
            places[sweeping] = hashing.permute(sweeps[sweeping] % self._size, self._size, order)
        result: list[int] = places.tolist()
        return result

    def swap(self, chunk: Chunk) -> Chunk:
        held = self._held
        items = list(
            zip(
                detached_rows(chunk.column),
                chunk.keys.tolist(),
                chunk.origins.tolist(),
                strict=True,
            )
        )
        room = self._size - len(held)
        held += items[:room]
        self.read += len(items)
        items = items[room:]
        if items:
            stop = self.read - self._size
            for row, place in enumerate(self._places(np.arange(stop - len(items), stop))):
                items[row], held[place] = held[place], items[row]
        return _as_chunk(items)

    def drain(self, chunk_bytes: int) -> Iterator[Chunk]:
        count = len(self._held)
        if not count:
            return
        order = hashing.permute(np.arange(count), count, hashing.digest(self._seed, -2)).tolist()
        left = [self._held[place] for place in reversed(order)]
        self._held, step = [], 1
        while left:
            chunk = _as_chunk([left.pop() for _ in range(min(step, len(left)))])
            step = max(1, min(4 * step, _DRAINED_AT_ONCE, step * chunk_bytes // chunk.nbytes))
            yield chunk


def _as_chunk(items: list[tuple[Any, int, int]]) -> Chunk:
    if not items:
        return EMPTY
    rows, element_keys, origins = zip(*items, strict=True)
    return Chunk(Rows(list(rows)), np.array(element_keys, np.uint64), np.array(origins, np.int64))
