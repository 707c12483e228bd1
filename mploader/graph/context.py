"""What a node needs in order to run, and how it runs its inputs: timed, and in steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from mploader.checkpoint.replay.attempts import Attempts, first_alike
from mploader.data.columns.types import Indices
from mploader.graph import lineage, positions
from mploader.graph.chunk import Chunk
from mploader.graph.cursor import Chunks, Cursor, Pause, Reader
from mploader.graph.failure import Failure
from mploader.graph.labels import Labels, Listed, Numbered
from mploader.graph.lane import ONLY_LANE, Held, Lane, Need, Room
from mploader.graph.look_ahead import Pending, Started, Starts, finished, look_ahead, then
from mploader.graph.measuring.chunk_sizing import Limits, Steps
from mploader.graph.measuring.op_timing import OpClock, TimedCursor, TimedPending
from mploader.graph.node import Indexed, Node, Stream, rows_at_once
from mploader.graph.numbering import Op, Ops, number_ops
from mploader.graph.origins import Location, Locations, origins_in, remember_locations
from mploader.graph.positions import Position
from mploader.order import hashing
from mploader.order.hashing import Keys
from mploader.order.keys import function_entropy, key_of_epoch, lane_seed, op_entropy

_FULL_SIZE_STREAMS = 16
_CHUNKS_A_ROOM = 4
_LEAST_CHUNK_BYTES = 1 << 14
"""For the sake of a room. A cursor takes as much itself, so smaller chunks would only cost time."""


class Notice(NamedTuple):
    """Something to tell the user: a warning, given once for its `topic`, or a skipped failure."""

    text: str
    topic: str | None = None


class Workers(Protocol):
    """What runs the exchanges of a plan."""

    overloaded: set[Node]
    """The exchanges in which a single input has kept the consumer waiting while workers idled."""
    wake: Callable[[], None]
    """From any thread: has a cursor that is waiting asked again."""

    @property
    def count(self) -> int: ...

    @property
    def capacity(self) -> int: ...

    def open(
        self, exchange: Any, context: Context, position: Position, source: Cursor | None = None
    ) -> Cursor:
        """A cursor over an exchange, or over its kernels applied to `source`."""


@dataclass
class Execution:
    """Shared by all the cursors of one epoch in the coordinator, or of one split in a worker."""

    clock: OpClock = field(default_factory=OpClock)
    limits: Limits = field(default_factory=Limits)
    workers: Workers | None = None
    notices: list[Notice] = field(default_factory=list)
    copies_objects: bool = True
    """If not, the consumer gets the very objects that the user's code has returned."""
    in_worker: bool = False
    unsent_locations: Locations = field(default_factory=dict)
    """In a worker: those that the coordinator may not know yet."""
    is_trace: bool = False
    """If so, nothing that outlives it may change, and little of each stream is wanted."""
    has_lineage: bool = False
    """Whether origins know all of their records; see `graph/lineage.py`."""

    @property
    def capacity(self) -> int:
        """How many splits can make headway before they are read."""
        return 0 if self.workers is None else self.workers.capacity

    def take_notices(self) -> list[Notice]:
        notices, self.notices = self.notices, []
        return notices


class Context(NamedTuple):
    """`pass_key` tells epochs, passes and inner datasets apart; `branch`, the inputs of a mix."""

    seed: int
    pass_key: int
    branch: int
    ops: Ops
    execution: Execution
    fan_in: int = 1
    """How many streams are being read side by side, of which this is one."""
    lane: Lane = ONLY_LANE
    ramps_up: bool = False
    """Whether little of this stream may be wanted, so that work on it should start in small steps."""
    room: Room | None = None
    """In lanes: how much this stream may hold while its lane is idle."""

    @classmethod
    def of_epoch(cls, seed: int, epoch: int, ops: Ops, execution: Execution) -> Context:
        return cls(seed, key_of_epoch(epoch), 0, ops, execution)

    def at_first_epoch(self) -> Context:
        return self._replace(pass_key=key_of_epoch(0), branch=0, lane=self.lane._replace(passes=0))

    def in_pass(self, pass_key: int, number: int) -> Context:
        lane = self.lane._replace(passes=self.lane.passes + number)
        return self._replace(pass_key=pass_key, lane=lane)

    def in_lane(self, lane: Lane) -> Context:
        return self._replace(lane=lane)

    def of_lane(self, seed: int) -> int:
        return lane_seed(seed, self.lane.number)

    def on_branch(self, index: int) -> Context:
        """The context of one of several inputs whose elements end up in the same stream."""
        return self._replace(branch=hashing.digest(self.branch, index))

    def inside(self, outer: Node, root: Node, key: int) -> Context:
        """The context of the inner dataset that `outer` made from the element with `key`."""
        ops = number_ops(root, self.op(outer).timer, self.op(outer).is_replayed)
        return self._replace(pass_key=hashing.digest(key), branch=0, ops=ops, lane=ONLY_LANE)

    def side_by_side(self, count: int) -> Context:
        """The context of `count` streams that are open at once, and so must each hold less."""
        room = self.room and self.room.divided(count)
        return self._replace(fan_in=self.fan_in * count, room=room)

    def bytes_for_each_stream(self, chunk_bytes: int) -> int:
        return max(1, chunk_bytes * _FULL_SIZE_STREAMS // max(_FULL_SIZE_STREAMS, self.fan_in))

    def _fitted(self, nbytes: int) -> int:
        if self.room is None:
            return nbytes
        return min(nbytes, max(_LEAST_CHUNK_BYTES, self.room.nbytes // _CHUNKS_A_ROOM))

    @property
    def chunk_bytes(self) -> int:
        return self._fitted(self.bytes_for_each_stream(self.execution.limits.chunk_bytes))

    @property
    def read_bytes(self) -> int:
        """How much of a file to read at once."""
        return self._fitted(self.bytes_for_each_stream(self.execution.limits.chunk_bytes) // 4)

    def is_inner(self, node: Node) -> bool:
        """Whether the node is in a dataset that a user's function has returned."""
        timer = self.op(node).timer
        return timer.payer is not timer

    def numbered(
        self, numbers: range | Indices, first_id: int = 0, first_origin: int = 0
    ) -> Labels:
        """The labels of a source's rows in this pass, whose ids and origins go up with `numbers`."""
        return Numbered(numbers, hashing.digest(self.pass_key, self.branch), first_id, first_origin)

    def origins_in(self, location: Location, numbers: Indices) -> Indices:
        origins, locations = origins_in(location, numbers)
        self.note_locations(locations)
        return origins

    def note_locations(self, locations: Locations) -> None:
        remember_locations(locations)
        if self.execution.in_worker:
            self.execution.unsent_locations.update(locations)

    def op(self, node: Node) -> Op:
        return self.ops[node.identity]

    def entropy(self, node: Node, seed: int | None) -> int:
        return op_entropy(self.seed, seed, self.op(node).place)

    def function_entropy(self, node: Node) -> int:
        return function_entropy(self.seed, self.op(node).function_place)

    def warn(self, topic: str, text: str) -> None:
        """Warns in the user's process, wherever this runs, and only once for each topic."""
        notices = self.execution.notices
        if all(notice.topic != topic for notice in notices):
            notices.append(Notice(text, topic))

    def report_skipped(self, failure: Failure) -> None:
        self.execution.notices.append(Notice(str(failure)))

    def start(self, node: Node, request: Request) -> Started:
        """Elements of an indexed node, which are pending if threads are at work on them."""
        assert isinstance(node, Indexed)
        timer, clock = self.op(node).timer, self.execution.clock
        previous = clock.switch(timer)
        try:
            started = node.get(request, self)
        finally:
            clock.switch(previous)
        if self.execution.has_lineage and not node.inputs:
            started = lineage.of_source(node, self, finished(started), request.indices.tolist())
        if isinstance(started, Pending):
            return TimedPending(started, timer, clock)
        timer.totals.elements += len(started)
        return started

    def fetch(self, node: Node, request: Request) -> Chunk:
        """As `start`, but it waits for them."""
        return finished(self.start(node, request))

    def read(self, node: Node, position: Position = None) -> Reader:
        """A reader of any node."""
        return Reader(self.open(node, position), position)

    def read_into_buffer(self, op: Node, position: Position, size: int) -> Reader:
        """A reader of the input of an op that keeps up to `size` elements of it."""
        cursor = self.side_by_side(1).keeping(op, self.open(op.input, position), size)
        return Reader(cursor, position)

    def keeping(self, op: Node, cursor: Cursor, size: int) -> Cursor:
        """The same chunks, of whose elements `op` keeps `size`. This stream's room is told so."""
        if self.room is None:
            return cursor
        need = Need(f"the {size:,} elements that {op.label} keeps in each", "have it keep fewer")
        return _noting(cursor, self.room, need, size)

    def open(self, node: Node, position: Position = None) -> Cursor:
        if type(position) is Attempts:
            return first_alike(position, partial(self.read, node), self.warn)
        if node.indexed:
            return self.open_range(node, node.indices(position or 0))
        assert isinstance(node, Stream)
        return self.timed(node, node.stream(self, position))

    def open_range(self, node: Node, indices: range) -> Chunks:
        steps, has_ended = self.steps(node), True

        def measured(items: Cursor) -> Chunk | Pause | None:
            nonlocal has_ended
            if has_ended:
                steps.begin()
            item = next(items, None)
            if has_ended := isinstance(item, Chunk):
                steps.end(len(item), item.nbytes)
            return item

        with closing(look_ahead(self._starts(node, indices, steps), self.execution)) as items:
            yield from iter(partial(measured, items), None)

    def _starts(self, node: Node, indices: range, steps: Steps) -> Starts:
        while wanted := indices[: steps.size()]:
            indices = indices[len(wanted) :]
            numbers = np.arange(len(wanted), dtype=np.int64) * wanted.step + wanted.start
            locate = partial(Chunk.at, new=positions.counted(wanted.start, wanted.step))
            yield then(locate, self.start(node, Request(numbers, self.pass_key))), 1

    def timed(self, node: Node, cursor: Cursor) -> Cursor:
        return TimedCursor(cursor, self.op(node).timer, self.execution.clock)

    def steps(self, node: Node) -> Steps:
        sizer = self.op(node).timer.sizer
        return Steps(
            sizer,
            self.execution.limits,
            self.chunk_bytes,
            self.ramps_up,
            node.traits.batched,
            rows_at_once(node),
            node.spread,
        )


def _noting(cursor: Cursor, room: Room, need: Need, size: int) -> Chunks:
    """The same chunks. The room is told how large the first `size` of their elements are."""
    count = nbytes = 0

    def noted(item: Chunk | Pause) -> Chunk | Pause:
        nonlocal count, nbytes
        if count < size and isinstance(item, Chunk) and item:
            count, nbytes = count + len(item), nbytes + item.nbytes
            room.note(Held(need, nbytes * min(count, size) // count))
        return item

    with closing(cursor), closing(room):
        yield from map(noted, cursor)


class Request(NamedTuple):
    """Elements wanted from an indexed node: their indices, and one pass key for all or one for each."""

    indices: Indices
    pass_keys: int | Keys

    def at(self, indices: Indices) -> Request:
        """Another index for each element."""
        return Request(indices, self.pass_keys)

    def select(self, rows: Indices, indices: Indices) -> Request:
        """`indices`, each in the pass of one of this request's rows."""
        return Request(
            indices, self.pass_keys if isinstance(self.pass_keys, int) else self.pass_keys[rows]
        )

    def by_pass(self) -> Iterator[tuple[int, Indices]]:
        """Each pass key, and the rows that are in it."""
        if isinstance(self.pass_keys, int):
            yield self.pass_keys, np.arange(len(self.indices))
        else:
            for pass_key in np.unique(self.pass_keys).tolist():
                yield pass_key, np.flatnonzero(self.pass_keys == np.uint64(pass_key))

    def labels(self, context: Context) -> Labels:
        """Those that a source gives to these elements, if it knows them by index."""
        if isinstance(self.pass_keys, int):
            return Numbered(self.indices, hashing.digest(self.pass_keys, context.branch), 0, 0)
        return Listed(self.keys(context), self.indices)

    def keys(self, context: Context, ids: Indices | None = None) -> Keys:
        """The keys that a source gives to these elements, which it knows by index or by `ids`."""
        ids = self.indices if ids is None else ids
        result: Keys = hashing.derive(hashing.derive(self.pass_keys, context.branch), ids)
        return result
