"""`lanes`: copies of a pipeline, each over its own share of the sources, that are read round-robin."""

from __future__ import annotations

import dataclasses
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from mploader.checkpoint.replay.attempts import Attempts, chosen_in_lanes
from mploader.data.columns.convert import LARGE_ROW_BYTES, concat_in_order
from mploader.data.columns.types import SCALARS, Dense, Indices, Rows
from mploader.errors import Error
from mploader.graph import (
    Chunk,
    Chunks,
    Context,
    Failure,
    Position,
    Reader,
    Request,
    Started,
    positions,
)
from mploader.graph.chunk import EMPTY
from mploader.graph.cursor import Pause, Piece, only
from mploader.graph.failure import Severity
from mploader.graph.kernel import Delegating, Kernel, Transformed
from mploader.graph.lane import Lane, LaneMark, LaneMarks
from mploader.graph.measuring.chunk_sizing import ramped_size
from mploader.graph.node import (
    INFINITE,
    MAX_LENGTH,
    UNKNOWN,
    Indexed,
    Node,
    SpecOf,
    Traits,
    limit_of,
    walk,
)
from mploader.graph.positions import LazyPosition, Positions
from mploader.ops.slice import Slice
from mploader.plan.nodes.lane_memory import bytes_ahead, check_room, room_of_each
from mploader.sources.memory.range import Range

MOST_LANES = 1 << 16
_NEVER = np.iinfo(np.int64).max
_CHUNKS_AHEAD = 16


class IndexedLanes(Indexed):
    """Sharding an indexed dataset and reading the shares round-robin gives the same dataset."""

    kind = "lanes"
    shown = ("count",)
    traits = Traits(keeps_elements=True, keeps_length=True)
    has_lanes = True
    count: int

    def get(self, request: Request, context: Context) -> Started:
        return context.start(self.input, request)


class WholeLane(Kernel):
    """Runs `body` as the lane whose number it is given. Its inner position is the body's.

    It stays in one worker for long, beside many like it, and works only when it is asked.
    """

    kind = "lane"
    body: Node
    count: int

    @cached_property
    def traits(self) -> Traits:
        early = all(node.traits.may_run_early for node in walk(self.body))
        once = any(node.traits.runs_once for node in walk(self.body))
        return Traits(
            costly=True, expands=True, may_run_early=early, runs_once=once, helper=self.body
        )

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        number = yield from reader.read(1)
        lane, room = (
            Lane(int(number.origins[0]), self.count),
            context.room and context.room.unused(),
        )
        context = context._replace(lane=lane, ramps_up=True, room=room)
        with context.read(self.body, inner) as body:
            if (yield from body.fill()):
                check_room(self, context)
            yield from body.relay(partial(positions.listed, positions.fixed(0)))
        return None


class EndRule(NamedTuple):
    """The error for a lane that ends on a rank that cannot tell the others."""

    message: str
    only_last: bool = False
    """Whether it applies only once none of the rank's lanes is left."""
    before: int = MAX_LENGTH
    """It does not apply past this index in the global stream."""


class Lanes(Delegating):
    """Element j of lane l has the *ordinal* `j * count + l`, and elements come in that order.

    Its position is `LaneMarks`. Lanes run where its cursor does, unless the planner gives it an exchange.
    """

    kind = "lanes"
    shown = ("count",)
    split_is = "one for each lane, which stays whole in one worker"
    has_lanes = True
    kernel: WholeLane
    count: int
    own: range
    """The lanes that this rank runs."""
    end_rule: EndRule | None = None

    @classmethod
    def of(cls, body: Node, count: int, name: str | None = None) -> Lanes:
        kernel = WholeLane(body=body, count=count)
        return cls(inputs=(body,), kernel=kernel, count=count, own=range(count), name=name)

    def with_body(self, body: Node) -> Lanes:
        kernel = dataclasses.replace(self.kernel, body=body)
        return dataclasses.replace(self, inputs=(body,), kernel=kernel)

    @property
    def traits(self) -> Traits:
        return Traits(keeps_elements=True, helper=self.kernel)

    @cached_property
    def cardinality(self) -> int:
        return INFINITE if self.input.cardinality == INFINITE else UNKNOWN

    def read_lane(self, context: Context, lane: int, position: Position) -> Reader:
        number = np.array([lane])
        chunk = Chunk(Dense(number, SCALARS), number.view(np.uint64), number)
        return self.delegate(chunk, context, position)

    def stream(self, context: Context, position: Position) -> Chunks:
        room = room_of_each(len(self.own), context.execution.limits.budget)
        context = context.side_by_side(len(self.own))._replace(room=room)
        marks = position or {}
        tried = {n: m.position for n, m in marks.items() if type(m.position) is Attempts}
        if tried and not context.execution.is_trace:  # There, a lane chooses when it is opened.
            read, at_once = partial(self.read_lane, context), max(1, context.execution.capacity)
            if (chosen := (yield from chosen_in_lanes(tried, read, at_once, context.warn))) is None:
                return
            marks = marks | {n: marks[n]._replace(position=each) for n, each in chosen.items()}
        lanes = _RoundRobin(self, context, marks)
        try:
            yield from lanes.run()
        finally:
            lanes.close()


class _RoundRobin:
    """Opens each lane only when its next element is nearly due, and asks first those that are due first."""

    def __init__(self, node: Lanes, context: Context, marks: LaneMarks) -> None:
        self._node, self._context = node, context
        own = [marks.get(lane, LaneMark()) for lane in node.own]
        self._ordinals = np.array([mark.elements for mark in own]) * node.count + np.array(node.own)
        """That of each lane's next element."""
        self._ready = np.zeros(len(own), np.int64)
        self._alive, self._may_ask = np.ones(len(own), bool), np.ones(len(own), bool)
        self._marks = [positions.lazy([0, mark.position]) for mark in own]
        self._known_ended = [mark.ended for mark in own]
        self._readers: dict[int, Reader] = {}
        self._asked: dict[int, None] = {}
        self._sent = self._most_at_once = self._element_bytes = 0

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def run(self) -> Chunks:
        while self._alive.any():
            capacity = self._context.execution.capacity
            now, span = int(self._ordinals[self._alive].min()), self._span(capacity)
            moved = capacity > 0 and self._ask_ahead(now + span, capacity)
            missing = self._missing()
            first = int(missing.argmin())
            if missing[first] > now:
                # The driver's queue holds several chunks, and they count as reading ahead too.
                most = (span if capacity else self._ordinals_in(self._fitting())) // 4
                yield self._take(min(int(missing[first]), now + max(1, most)))
            elif (pause := self._poll(first)) is not None:
                yield Pause.BUSY if moved else pause
            elif not self._ready[first]:
                yield self._end(first)

    def _missing(self) -> Indices:
        """For each lane, the first ordinal for which it has nothing yet."""
        return np.where(self._alive, self._ordinals + self._ready * self._node.count, _NEVER)

    def _span(self, capacity: int) -> int:
        """How many ordinals to look ahead: little at first, and then up to a chunk or two a lane."""
        lanes, least = int(self._alive.sum()), max(1, capacity)
        wanted = min(ramped_size(self._sent, least), 2 * lanes * self._most_at_once)
        return self._ordinals_in(max(least, min(wanted, self._fitting())))

    def _fitting(self) -> int:
        """How many elements may wait for their turn."""
        limits = self._context.execution.limits
        # What a few workers make in two rounds of turns keeps them busy. More only takes memory.
        chunks = min(_CHUNKS_AHEAD, 2 * self._context.execution.capacity or _CHUNKS_AHEAD)
        nbytes = min(chunks * limits.chunk_bytes, bytes_ahead(limits.budget))
        return nbytes // max(1, self._element_bytes)

    def _ordinals_in(self, elements: int) -> int:
        return elements * self._node.count // int(self._alive.sum())

    def _ask_ahead(self, horizon: int, capacity: int) -> bool:
        """Returns whether any lane has made headway."""
        missing = self._missing()
        due = np.flatnonzero(self._may_ask & (missing < horizon))
        lanes = [*islice(self._asked, capacity), *due[missing[due].argsort()].tolist()]
        return sum(self._poll(lane) is not Pause.WAITING for lane in lanes) > 0

    def _poll(self, lane: int) -> Pause | None:
        reader = self._readers.get(lane) or self._readers.setdefault(lane, self._open(lane))
        before = reader.available
        pause = None if reader.drained else reader.poll(_as_views if len(self._ready) > 1 else None)
        self._ready[lane], self._may_ask[lane] = reader.available, not (pause or reader.drained)
        self._most_at_once = max(self._most_at_once, reader.available - before)
        if pause is None:
            self._asked.pop(lane, None)
        else:
            self._asked[lane] = None
        return pause

    def _open(self, lane: int) -> Reader:
        if self._known_ended[lane]:
            return Reader(only(EMPTY))
        return self._node.read_lane(self._context, self._node.own[lane], self._marks[lane]()[1])

    def _end(self, lane: int) -> Chunk:
        """Passes over a lane from now on. Returns the failure that this brings, if any."""
        self._readers.pop(lane).close()
        self._alive[lane], rule = False, self._node.end_rule
        if (
            rule is None
            or self._ordinals[lane] >= rule.before
            or (rule.only_last and self._alive.any())
        ):
            return EMPTY
        message = f"lane {self._node.own[lane]} has ended, {rule.message}"
        return Chunk.of_failure(Failure(Error(message), Severity.FATAL), None)

    def _take(self, limit: int) -> Chunk:
        """The elements of all ordinals before `limit`."""
        step = self._node.count
        counts = np.where(self._alive, np.maximum(0, -((self._ordinals - limit) // step)), 0)
        lanes = np.flatnonzero(counts)
        picks = np.repeat(lanes, counts[lanes])
        ordinals = (
            self._ordinals[picks]
            + (np.arange(len(picks)) - (np.cumsum(counts) - counts)[picks]) * step
        )
        order = ordinals.argsort()
        before = self._node.own, self._ordinals // step, self._marks.copy(), self._known_ended
        pieces, taken = list[Piece](), {}
        for lane, count in zip(lanes.tolist(), counts[lanes].tolist(), strict=True):
            reader = self._readers[lane]
            pieces += (own := reader.take_pieces(count))
            taken[lane] = [(chunk.positions, start, stop) for chunk, start, stop in own]
            self._marks[lane] = reader.position
        self._ordinals, self._ready = self._ordinals + counts * step, self._ready - counts
        chunk = _in_order(pieces, order)
        self._sent, self._element_bytes = self._sent + len(chunk), chunk.nbytes // len(chunk)
        return chunk.at(positions.stepped(partial(_position, *before, picks[order], taken)))


def _as_views(chunk: Chunk) -> Chunk:
    """Large elements are made once for the chunk, since each round takes only a few of them."""
    row_bytes = chunk.column.nbytes // len(chunk)
    if row_bytes < LARGE_ROW_BYTES:
        return chunk
    return chunk.holding(Rows(chunk.column.rows(), row_bytes), chunk.failed)


def _in_order(pieces: list[Piece], order: Indices) -> Chunk:
    """As `join(...).take(order)`, but with little work for each piece, of which each lane has one."""
    if len(pieces) == 1:
        return pieces[0][0].slice(*pieces[0][1:])
    items, nbytes, members = list[Any](), 0, None
    for chunk, start, stop in pieces:
        if type(column := chunk.column) is not Rows or not column.row_bytes:
            column = concat_in_order([each.column.slice(a, b) for each, a, b in pieces], order)
            break
        items += column.items[start:stop]
        nbytes += column.row_bytes * (stop - start)
    else:
        column = Rows([items[row] for row in order.tolist()], nbytes // len(items))
    keys = np.concatenate([each.labels.keys[a:b] for each, a, b in pieces])
    origins = np.concatenate([each.labels.origins[a:b] for each, a, b in pieces])
    if any(each.members is not None for each, _, _ in pieces):
        members = np.concatenate([each.slice(a, b).all_members() for each, a, b in pieces])[order]
    failed = any(each.failed for each, _, _ in pieces)
    return Chunk(column, keys[order], origins[order], failed=failed, members=members)


def _position(
    own: range,
    elements: Indices,
    marks: list[LazyPosition],
    ended: list[bool],
    picks: Indices,
    taken: dict[int, list[tuple[Positions, int, int]]],
    rows: int,
) -> LaneMarks:
    result = {}
    for lane, count in enumerate(np.bincount(picks[:rows], minlength=len(own)).tolist()):
        position = _after(taken[lane], count) if count else marks[lane]()
        result[own[lane]] = LaneMark(int(elements[lane]) + count, position[1], ended[lane])
    return result


def _after(pieces: list[tuple[Positions, int, int]], count: int) -> Position:
    for located, start, stop in pieces:
        if count <= stop - start:
            return located(start + count - 1, True)
        count -= stop - start
    raise IndexError(count)


class LaneShare(Kernel):
    """Elements `lane`, `lane + lanes` and so on of its second input. The first counts them."""

    kind = "lane's share"
    traits = Traits(costly=True)
    lanes: int

    @classmethod
    def of(cls, indexed: Node, lanes: int) -> LaneShare:
        count = indexed.cardinality
        rounds = Range(count=count if count == INFINITE else -(-count // lanes), name="rounds")
        return cls(inputs=(rounds, indexed), lanes=lanes)

    @cached_property
    def cardinality(self) -> int:
        return self.input.cardinality if self.input.cardinality <= 0 else UNKNOWN

    def spec(self, of: SpecOf) -> Any:
        return of(self.inputs[1])

    @property
    def origins_from(self) -> Node:
        return self.inputs[1]

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        assert isinstance(chunk.column, Dense)
        indices = chunk.column.array * self.lanes + context.lane.number
        indices = indices[indices < limit_of(self.inputs[1].cardinality)]
        if not len(indices):
            return EMPTY
        return context.fetch(self.inputs[1], Request(indices, context.pass_key)).at(chunk.positions)


class LaneRows(Slice):
    """Of a generator, which every lane must run."""

    kind = "lane's rows"

    def first(self, context: Context) -> int:
        return context.lane.number
