"""`shuffle` with a buffer."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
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
from mploader.graph.labels import Listed
from mploader.graph.node import MAX_LENGTH, UNKNOWN, Stream
from mploader.graph.positions import LazyPosition
from mploader.ops.shuffle.buffer_slots import ArraySlots, Slots, Swap, grown, new_slots
from mploader.ops.shuffle.full import Reordering
from mploader.order.constants import LEAST_ANCHOR_GAP, SWEEP_EVERY
from mploader.order.hashing import Keys
from mploader.order.shuffles import buffer_slots, drain_order

_DRAINED_AT_ONCE = 1 << 14
_DRAWN_AT_ONCE = 1 << 14
"""So that the arrays of the draws stay in the cache."""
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
        seed = context.of_lane(self.order_seed(context, context.pass_key))
        buffer = _Buffer(self.size, seed, read, context.execution.has_lineage)
        gap, reach = max(self.size, LEAST_ANCHOR_GAP), SWEEP_EVERY * self.size
        anchors, sent = [_Anchor(positions.lazy(start), read, 0, trail.start)], 0

        def swapped(run: Chunk) -> Chunk:
            span = trail.add(run)
            anchors.extend(_anchors_in(span, trail.mark, gap, buffer.read, sent, buffer.room))
            return with_positions(span, buffer.swap(run))

        def with_positions(span: Span, chunk: Chunk, drains: bool = False) -> Chunk:
            nonlocal sent
            horizon = buffer.read - reach
            needed = anchors[: _latest_before(anchors, horizon) + 1]
            del anchors[: len(needed) - 1]
            first, sent = sent, sent + len(chunk)
            step = _Step(needed, horizon, span, drains, sent, buffer.records, chunk.members)
            chunk = chunk.at(positions.stepped(partial(_position, step, len(chunk))))
            chunk = chunk.after_replay(skip - first)
            if read and (chunk.origins == _BLANK).any():
                return Chunk.of_misfit(
                    f"the input of {self.label} is not the one that the state was saved with"
                )
            return chunk

        with context.read_into_buffer(self, start, self.size) as reader:
            while chunk := (yield from reader.read()):
                first = 0
                for row in [*chunk.failures(), len(chunk)]:
                    if first < row:
                        yield swapped(chunk.slice(first, row))
                    if row < len(chunk):
                        failed = chunk.slice(row, row + 1)
                        yield with_positions(trail.add(failed), failed)
                    first = row + 1
            span = trail.end(reader.position)
        for chunk in buffer.drain(context.chunk_bytes):
            yield with_positions(span, chunk, drains=True)


class _Anchor(NamedTuple):
    """A position in the input, with the number of elements read and sent out before it."""

    position: LazyPosition
    read: int
    sent: int
    mark: Mark


def _anchors_in(
    span: Span, end: Mark, gap: int, read: int, sent: int, room: int
) -> Iterator[_Anchor]:
    """One for each `gap` elements, in a run whose first `room` elements make none go out."""
    count, mark, done = len(span.words), span.start, 0
    for rows in range(gap - read % gap, count + 1, gap):
        between = Span(mark, span.words[done:rows], span.positions)
        mark, done = end if rows == count else between.mark(rows - done), rows
        here: LazyPosition = partial(span.positions, rows - 1, True)
        if count < 2 * gap:  # It will outlast many runs, and must not keep all of this one's.
            here = positions.lazy(here())
        yield _Anchor(here, read + rows, sent + max(0, rows - room), mark)


def _latest_before(anchors: list[_Anchor], read: int) -> int:
    """The number of the last one that has read no more than that, or else of the first."""
    return max(0, bisect_right(anchors, read, key=attrgetter("read")) - 1)


class _Step(NamedTuple):
    """Where a shuffle stands after a chunk. Unless it drains, each row of that needed one of the span."""

    anchors: list[_Anchor]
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
    anchor = step.anchors[_latest_before(step.anchors, step.horizon - unread)]
    going = left if step.members is None else records_in(step.members[rows:])
    loss = Loss(step.records + going - records_in(step.span.words[taken:]))
    own = [anchor.position(), anchor.read, step.sent - left - anchor.sent]
    return step.span.replay(BUFFER, own, anchor.mark, taken, loss, 0, 0)


class _Buffer:
    """Each index names a slot, which holds its element. After a resume, those not yet refilled name none.

    A run of new elements goes into spare slots. The draws for all of it are made on slot numbers, and
    one gather then takes out the elements that leave, whose slots become spare.
    """

    def __init__(self, size: int, seed: int, read: int, has_lineage: bool = False) -> None:
        self.read, self.records = read, 0
        self._size, self._seed = size, seed
        self._slots: Indices = np.full(min(read, size), _NO_SLOT)
        self._spare: Indices = np.zeros(0, np.int64)
        self._slot_count = 0
        self._elements: Slots | None = None
        self._keys = ArraySlots(np.uint64)
        self._origins = ArraySlots(object if has_lineage else np.int64)
        self._members: ArraySlots | None = None

    @property
    def room(self) -> int:
        """How many more elements it takes before one goes out."""
        return max(0, self._size - self.read)

    def swap(self, run: Chunk) -> Chunk:
        used = partial(_all_but, self._spare, self._slot_count)
        slots = self._take_spare(len(run))
        leaving = self._draw(slots)
        is_filled = leaving != _NO_SLOT
        swap = Swap(
            slots, leaving if is_filled.all() else leaving[is_filled], self._slot_count, used
        )
        if self._members is None and run.members is not None:
            self._members = ArraySlots(np.uint64)
            self._members.array = plain_members(self._keys.array)
        members = None if self._members is None else self._members.exchange(swap, run.all_members())
        keys, origins = (
            self._keys.exchange(swap, run.keys),
            self._origins.exchange(swap, run.origins),
        )
        self._elements, column = (self._elements or new_slots(run.column)).swap(swap, run.column)
        self._spare = np.concatenate([self._spare, swap.leaving])
        self.records += records_of(run)
        return self._given(Chunk(column, keys, origins, members=members), is_filled)

    def drain(self, chunk_bytes: int) -> Iterator[Chunk]:
        if not (count := min(self.read, self._size)):
            return
        left, step = self._slots[drain_order(count, self._seed)], 1
        while len(left):
            is_filled = left[:step] != _NO_SLOT
            filled, left = left[:step][is_filled], left[step:]
            column = self._elements.pop(filled) if self._elements else EMPTY.column
            keys, origins = self._keys.take(filled), self._origins.take(filled)
            members = None if self._members is None else self._members.take(filled)
            chunk = self._given(Chunk(column, keys, origins, members=members), is_filled)
            step = max(1, min(4 * step, _DRAINED_AT_ONCE, step * chunk_bytes // chunk.nbytes))
            yield chunk

    def _take_spare(self, count: int) -> Indices:
        """In rising order, in which writing to them takes a third less time."""
        slots, self._spare = np.sort(self._spare[:count]), self._spare[count:]
        if (first := self._slot_count) < (stop := first + count - len(slots)):
            slots, self._slot_count = np.concatenate([slots, np.arange(first, stop)]), stop
        return slots

    def _draw(self, slots: Indices) -> Indices:
        """Takes in the elements of these slots, and returns the slots of those that leave."""
        held, filling = min(self.read, self._size), min(self.room, len(slots))
        self.read += len(slots)
        self._slots = grown(self._slots, held + filling)
        self._slots[held : held + filling], slots = slots[:filling], slots[filling:]
        leaving, first = np.empty_like(slots), self.read - self._size - len(slots)
        for start in range(0, len(slots), _DRAWN_AT_ONCE):
            stop = min(len(slots), start + _DRAWN_AT_ONCE)
            indices = buffer_slots(first + start, first + stop, self._size, self._seed)
            self._exchange(indices, slots[start:stop], leaving[start:stop])
        return leaving

    def _exchange(self, indices: Indices, slots: Indices, leaving: Indices) -> None:
        """Gives each index its new slot, one after another. `leaving` gets those that they had."""
        bits = (len(indices) - 1).bit_length()
        # Sorting one array of numbers is ten times as fast as a stable argsort.
        pairs = indices << bits | np.arange(len(indices))
        pairs = np.sort(pairs.astype(np.int32) if self._size << bits <= 1 << 31 else pairs)
        pairs = pairs.astype(np.int64, copy=False)
        indices, steps = pairs >> bits, pairs & ((1 << bits) - 1)
        slots, before = slots.take(steps, mode="wrap"), self._slots.take(indices, mode="wrap")
        again = np.flatnonzero(indices[1:] == indices[:-1])
        before[1:][again] = slots.take(again, mode="wrap")
        self._slots[indices] = slots  # Where an index comes again, NumPy keeps the last value.
        leaving[steps] = before

    def _given(self, chunk: Chunk, is_filled: Array) -> Chunk:
        self.records -= records_of(chunk)
        return _with_blanks(chunk if len(chunk) else EMPTY, is_filled)


def _all_but(spare: Indices, count: int) -> Indices:
    return np.delete(np.arange(count), spare)


def _with_blanks(chunk: Chunk, is_filled: Array) -> Chunk:
    """With a row for each index that named no slot. A replay drops those, so any value will do."""
    if len(chunk) == len(is_filled):
        return chunk
    if not chunk:
        chunk = Chunk(Rows([None]), np.zeros(1, np.uint64), np.zeros(1, np.int64))
    chunk = chunk.take(np.maximum(0, np.cumsum(is_filled) - 1))
    origins = np.where(is_filled, chunk.origins, _BLANK)
    return Chunk.of(chunk.column, Listed(chunk.keys, origins), members=chunk.members)


def slot_count(buffer_size: int) -> int:
    """tf.data spells a buffer of the whole dataset as its cardinality, even an unknown one."""
    size = MAX_LENGTH if buffer_size == UNKNOWN else buffer_size
    return min(arguments.integer("buffer_size", size, least=1), MAX_LENGTH // 8)
