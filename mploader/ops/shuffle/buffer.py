"""`shuffle` with a buffer."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader import arguments
from mploader.checkpoint.position_shapes import COUNT
from mploader.checkpoint.replay.checks import Mark, Span, Trail
from mploader.checkpoint.replay.members import records_in, records_of
from mploader.checkpoint.replay.record import BUFFER, Loss
from mploader.data.columns.types import Array, Indices, Rows
from mploader.graph import Chunk, Chunks, Context, Position, positions
from mploader.graph.chunk import EMPTY, plain_members
from mploader.graph.node import MAX_LENGTH, UNKNOWN, Stream
from mploader.graph.positions import LazyPosition
from mploader.ops.shuffle.buffer_slots import Slots, grown, new_slots
from mploader.ops.shuffle.full import Reordering
from mploader.order.constants import LEAST_ANCHOR_GAP, SWEEP_EVERY
from mploader.order.hashing import Keys
from mploader.order.shuffles import buffer_slots, drain_order

_DRAINED_AT_ONCE = 1 << 14
_NO_SLOT = -1
_BLANK = -MAX_LENGTH


class BufferShuffle(Reordering, Stream):
    """Each new element replaces one in the buffer, which goes out.

    Nothing stays for more than four times the buffer's size (see `order/shuffles.py`), so replaying
    that many elements rebuilds the buffer. The position is an `_Anchor` that far back, and the number
    of outputs since. Failures are not buffered.
    """

    shown = ("size", "seed", "reshuffle")
    runs_in_lanes = replays = True

    size: int

    def position_shape(self, position: Position) -> Any:
        return [self.input, COUNT, COUNT]

    def stream(self, context: Context, position: Position) -> Chunks:
        trail = Trail(self.label, position)
        return trail.guarding(self._shuffled(context, trail))

    def _shuffled(self, context: Context, trail: Trail) -> Chunks:
        start, read, skip = trail.own or (None, 0, 0)
        buffer = _Buffer(
            self.size, context.of_lane(self.order_seed(context, context.pass_key)), read
        )
        gap, reach = max(self.size, LEAST_ANCHOR_GAP), SWEEP_EVERY * self.size
        anchors = deque([_Anchor(positions.lazy(start), read, 0, trail.start)])
        sent = 0

        def with_positions(span: Span, chunk: Chunk, drains: bool = False) -> Chunk:
            nonlocal sent
            oldest, horizon = anchors[0], buffer.read - reach
            while len(anchors) > 1 and anchors[1].read <= horizon:
                anchors.popleft()
            first, sent = sent, sent + len(chunk)
            step = _Step(
                oldest, anchors[0], horizon, span, drains, sent, buffer.records, chunk.members
            )
            chunk = chunk.at(positions.stepped(partial(_position, step, len(chunk))))
            chunk = chunk.after_replay(skip - first)
            if read and (chunk.origins == _BLANK).any():
                return Chunk.of_misfit(
                    f"the input of {self.label} is not the one that the state was saved with"
                )
            return chunk

        with context.read_into_buffer(self, start, self.size) as reader:
            while chunk := (yield from reader.read(gap - buffer.read % gap)):
                first = 0
                for row in [*chunk.failures(), len(chunk)]:
                    if first < row:
                        span = trail.add(chunk.slice(first, row))
                        yield with_positions(span, buffer.swap(chunk.slice(first, row)))
                    if row < len(chunk):
                        failed = chunk.slice(row, row + 1)
                        yield with_positions(trail.add(failed), failed)
                    first = row + 1
                if buffer.read % gap == 0 and buffer.read > anchors[-1].read:
                    here = positions.lazy(reader.position())
                    anchors.append(_Anchor(here, buffer.read, sent, trail.mark))
            span = trail.end(reader.position)
        for chunk in buffer.drain(context.chunk_bytes):
            yield with_positions(span, chunk, drains=True)


class _Anchor(NamedTuple):
    """A position in the input, with the number of elements read and sent out before it."""

    position: LazyPosition
    read: int
    sent: int
    mark: Mark


class _Step(NamedTuple):
    """Where a shuffle stands after a chunk. Unless it drains, each row of that needed one of the span."""

    old_anchor: _Anchor
    anchor: _Anchor
    horizon: int
    """Nothing that was read before so many elements is still in the buffer."""
    span: Span
    drains: bool
    sent: int
    records: int
    members: Keys | None
    """Those of the chunk."""


def _position(step: _Step, count: int, rows: int) -> Position:
    left = count - rows
    unread = 0 if step.drains else left
    taken = len(step.span.words) - unread
    anchor = step.anchor if step.anchor.read <= step.horizon - unread else step.old_anchor
    going = left if step.members is None else records_in(step.members[rows:])
    loss = Loss(step.records + going - records_in(step.span.words[taken:]))
    own = [anchor.position(), anchor.read, step.sent - left - anchor.sent]
    return step.span.replay(BUFFER, own, anchor.mark, taken, loss, 0, 0)


class _Buffer:
    """Each index names a slot, which holds its element. After a resume, those not yet refilled name none.

    New elements go into spare slots, and those of the elements that leave become spare.
    """

    def __init__(self, size: int, seed: int, read: int) -> None:
        self.read, self.records = read, 0
        self._size, self._seed = size, seed
        self._slots: Indices = np.full(min(read, size), _NO_SLOT)
        self._spare: Indices = np.zeros(0, np.int64)
        self._slot_count = 0
        self._elements: Slots | None = None
        self._labels: Array = np.zeros((0, 2), np.int64)
        """The key and the origin in each slot."""
        self._members: Keys | None = None

    def _used(self) -> Indices:
        slots = self._slots[: min(self.read, self._size)]
        return np.compress(slots != _NO_SLOT, slots)

    def _put(self, chunk: Chunk) -> Indices:
        reused, self._spare = self._spare[: len(chunk)], self._spare[len(chunk) :]
        fresh = self._slot_count + np.arange(len(chunk) - len(reused))
        slots, self._slot_count = np.concatenate([reused, fresh]), self._slot_count + len(fresh)
        self._elements = (self._elements or new_slots(chunk.column, self._used)).put(
            slots, chunk.column
        )
        self._labels = grown(self._labels, slots)
        self._labels[slots, 0], self._labels[slots, 1] = chunk.keys.view(np.int64), chunk.origins
        if self._members is None and chunk.members is not None:
            self._members = plain_members(self._labels[:, 0].view(np.uint64))
        if self._members is not None:
            self._members = grown(self._members, slots)
            self._members[slots] = chunk.all_members()
        self.records += records_of(chunk)
        return slots

    def _pop(self, slots: Indices) -> Chunk:
        filled = slots != _NO_SLOT
        if not filled.all():
            return self._with_blanks(self._pop(slots[filled]) if filled.any() else EMPTY, filled)
        assert self._elements is not None
        self._spare = np.concatenate([self._spare, slots])
        keys, origins = self._labels.take(slots, axis=0).T.copy()
        members = None if self._members is None else self._members[slots]
        chunk = Chunk(self._elements.pop(slots), keys.view(np.uint64), origins, members=members)
        self.records -= records_of(chunk)
        return chunk

    @staticmethod
    def _with_blanks(chunk: Chunk, filled: Array) -> Chunk:
        """A replay drops these rows, so any value will do for them."""
        if not chunk:
            chunk = Chunk(Rows([None]), np.zeros(1, np.uint64), np.zeros(1, np.int64))
        chunk = chunk.take(np.maximum(0, np.cumsum(filled) - 1))
        chunk.origins = np.where(filled, chunk.origins, _BLANK)
        return chunk

    def swap(self, chunk: Chunk) -> Chunk:
        slots, held = self._put(chunk), min(self.read, self._size)
        self.read += len(chunk)
        if room := min(self._size - held, len(chunk)):
            self._slots = grown(self._slots, np.array([held + room - 1]))
            self._slots[held : held + room], slots = slots[:room], slots[room:]
        if not len(slots):
            return EMPTY
        stop = self.read - self._size
        steps = np.arange(stop - len(slots), stop)
        return self._pop(self._exchange(buffer_slots(steps, self._size, self._seed), slots))

    def _exchange(self, indices: Indices, slots: Indices) -> Indices:
        """Gives each index its new slot, one after another, and returns those that they had."""
        count = len(indices)
        # Sorting one array of numbers is ten times as fast as a stable argsort.
        indices, steps = np.divmod(np.sort(indices * count + np.arange(count)), count)
        slots, before = slots[steps], self._slots[indices]
        again = np.flatnonzero(indices[1:] == indices[:-1])
        before[again + 1] = slots[again]
        self._slots[np.delete(indices, again)] = np.delete(slots, again)
        leaving = np.empty_like(before)
        leaving[steps] = before
        return leaving

    def drain(self, chunk_bytes: int) -> Iterator[Chunk]:
        if not (count := min(self.read, self._size)):
            return
        left, step = self._slots[drain_order(count, self._seed)], 1
        while len(left):
            chunk, left = self._pop(left[:step]), left[step:]
            self._spare = self._spare[:0]
            step = max(1, min(4 * step, _DRAINED_AT_ONCE, step * chunk_bytes // chunk.nbytes))
            yield chunk
        self._elements = None  # It refers back to us, and should not wait for the collector.


def slot_count(buffer_size: int) -> int:
    """tf.data spells a buffer of the whole dataset as its cardinality, even an unknown one."""
    size = MAX_LENGTH if buffer_size == UNKNOWN else buffer_size
    return min(arguments.integer("buffer_size", size, least=1), MAX_LENGTH // 8)
