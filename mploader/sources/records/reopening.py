"""A source in a lane closes between its chunks, where to stay open takes more than its room.

That is a resume at the source's own position, so no function runs twice and no order changes.
"""

from collections.abc import Callable
from contextlib import closing

import numpy as np

from mploader.graph import Chunk, Chunks, Context, Position
from mploader.graph.chunk import join
from mploader.graph.cursor import Cursor, Pause, Reading
from mploader.graph.lane import Held, Room

_LEAST_SAVED_BYTES = 3 << 16
_MOST_READ_FOR_EACH_SAVED = 4
"""Each opening may read so many bytes again, for each that closing frees."""
_MOST_READ_FOR_EACH_GIVEN = 128
"""And so many for each that it gives, so that the work never grows with the square of a block's size."""

Open = Callable[[Position, Context], Cursor]


def within_room(open: Open, position: Position, context: Context) -> Cursor:
    """The cursor that `open` gives, which tells its context's room what it holds."""
    if context.room is None:
        return open(position, context)
    return _reopening(open, position, context, context.room.divided(1))


def _is_worth_closing(held: Held | None, room: Room) -> bool:
    return (
        held is not None
        and held.nbytes > max(room.nbytes, _LEAST_SAVED_BYTES)
        and held.reopening <= _MOST_READ_FOR_EACH_SAVED * held.nbytes
        and held.reopening <= _MOST_READ_FOR_EACH_GIVEN * max(room.nbytes, held.element)
    )


def _reopening(open: Open, position: Position, context: Context, room: Room) -> Chunks:
    context, was_closed = context._replace(room=room), False
    ready: list[Chunk] = []  # A variable would hold a chunk for as long as the lane is idle.
    while True:
        with closing(open(position, context)) as cursor, closing(room):
            ended = yield from _until_full(cursor, ready, context, was_closed)
        if not ended:
            position, was_closed = ready[0].end()(), True
        if ready:
            yield ready.pop()
        if ended:
            return


def _until_full(
    cursor: Cursor, ready: list[Chunk], context: Context, was_closed: bool
) -> Reading[bool]:
    """Passes chunks on while the cursor may stay open, and then leaves a roomful in `ready`.

    Returns whether that is all.
    """
    room, size = context.room, 0
    assert room is not None
    for item in cursor:
        closes = _is_worth_closing(room.own, room)
        if isinstance(item, Pause) or not item:
            # At a pause other lanes have their turns, and they would all be open at once.
            if context.execution.limits.one_at_a_time or not (closes or was_closed or ready):
                yield item
            continue
        ready.append(item)
        del item
        if ready[-1].fatal_row() is not None or not (closes or size):
            if size:
                ready[:] = [join(ready)]
            size, was_closed = 0, False
            yield ready.pop()
        elif (size := size + ready[-1].nbytes) >= room.nbytes:
            ready[:] = [_copied(ready, room.nbytes / size)]
            return False
    ready[:] = [_copied(ready, 1)] if ready else []
    return True


def _copied(chunks: list[Chunk], fraction: float) -> Chunk:
    """The first of their elements. A view would keep all that it was cut from."""
    chunk = join(chunks)
    chunk = chunk.take(np.arange(max(1, int(len(chunk) * fraction))))
    return chunk.holding(chunk.column.materialized(np.empty), chunk.failed)
