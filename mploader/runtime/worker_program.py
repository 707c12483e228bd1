"""Splits, and the code that runs them inside a worker."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from mploader.data.columns.convert import to_columns
from mploader.data.columns.copying import own_objects
from mploader.data.columns.types import Allocate, Column
from mploader.data.elements import tensors
from mploader.data.elements.structure import Layout
from mploader.errors import PicklingError
from mploader.functions.awaiting import awaited
from mploader.functions.generators import reduce_global_generator
from mploader.functions.library_objects import reduce_library_object
from mploader.graph import Chunk, Context, Failure, Position, positions
from mploader.graph.chunk import EMPTY, join
from mploader.graph.context import Execution, Notice
from mploader.graph.cursor import Cursor, Pause, only
from mploader.graph.failure import Severity, is_shortage, preview
from mploader.graph.kernel import Chain
from mploader.graph.labels import Labels
from mploader.graph.lane import Lane, Room
from mploader.graph.measuring.chunk_sizing import Limits
from mploader.graph.measuring.heartbeat import Heartbeat
from mploader.graph.measuring.op_timing import OpClock, OpTimer
from mploader.graph.node import MAX_LENGTH, Identity, Node, walk
from mploader.graph.numbering import number_ops, with_bare_ops
from mploader.graph.origins import Locations, locate, locations_of, remember_locations
from mploader.io.remote.access import Access
from mploader.plan.nodes.lanes import WholeLane
from mploader.store.memory_cache import set_cache_keys
from mploader_workers.protocol import Clone
from mploader_workers.serialization.job import Part
from mploader_workers.serialization.pickling import Sealed
from mploader_workers.transport.channel import Payload, Serialized

if TYPE_CHECKING:
    from mploader.runtime.module_variables import Variable

TRANSPORT = "(sending results)"
_MOST_OF_A_REPLY = Column, partial, Labels, Chunk, Layout

SentTotals = tuple[int, float, int, list[tuple[float, int]], int, int, int]
"""An op's number, and the fields of its `OpTotals`."""


class Split(NamedTuple):
    """Kernels to apply to rows `start` to `stop` of an indexed node, or else of `chunk`.

    Nodes are named by their index in `nodes_to_run`.
    """

    kernels: tuple[int, ...]
    base: int | None
    chunk: Chunk | None
    start: int
    stop: int
    inners: list[Position]
    seed: int
    pass_key: int
    branch: int
    lane: Lane
    chunk_bytes: int
    wanted_bytes: int
    """How much a split should make. Outside lanes, one reply may have a chunk more."""
    turn_seconds: float
    budget: int
    single_turns: int = 0
    """For how many turns to reply after every element."""
    locations: Locations | None = None
    room: Room | None = None

    def payload(self, allocate: Allocate) -> tuple[Any, ...]:
        """A plain tuple, since those pickle several times faster."""
        if self.chunk is None:
            return tuple(self)
        rest = self.chunk.slice(self.start, self.stop).at(positions.counted(self.start))
        return tuple(
            self._replace(chunk=for_transport(rest, allocate), locations=locations_of(rest.origins))
        )


class Reply(NamedTuple):
    """What came of one turn. `stopped` says that the whole stream ends with this split."""

    chunk: Chunk
    finished: bool
    stopped: bool
    op_totals: list[SentTotals]
    notices: list[Notice]
    locations: Locations
    traffic: dict[str, int]
    unopened: str | None = None
    """Why the split could not be unpickled. Only the coordinator then knows what its ops are."""

    @property
    def is_fatal(self) -> bool:
        return self.chunk.fatal_row() is not None


def for_transport(chunk: Chunk, allocate: Allocate) -> Chunk:
    column = own_objects(to_columns(chunk.column), only_repeated=True)
    return chunk.holding(column.materialized(allocate), chunk.failed)


def maker_of(top: Node) -> str:
    """The op to name when a split's output is at fault: the last that made elements."""
    nodes = list(walk(top))
    makers = [node for node in nodes if node.fn is not None and not node.traits.keeps_elements]
    return (makers or nodes)[-1].label


class _Unopened(Exception):
    """A split cannot be unpickled."""


class Program:
    """The job that workers run: a pipeline, of which they are sent splits."""

    def __init__(
        self,
        root: Node,
        worker_init: Callable[[int], object] | None,
        access: Access,
        cache_keys: dict[Identity, str],
        variables: list[Variable],
    ) -> None:
        # Workers import this module, and planning would bring every op that it knows.
        from mploader.plan.skipping import bare, nodes_to_run

        self.nodes: list[Any] = nodes_to_run(root)  # Inputs first, so pickling does not go deep.
        self._bare = bare(root)
        self._recursion_limit = sys.getrecursionlimit()
        self._worker_init = worker_init
        self.access = access
        self._cache_keys, self._variables = cache_keys, variables

    def __getstate__(self) -> dict[str, Any]:
        parts = [(Part(f"the op {node.label}"), node) for node in self.nodes]
        parts += [(Part("worker_init"), self._worker_init), (Part("the loader"), None)]
        return {"_parts": parts} | vars(self)

    @staticmethod
    def reduce(value: Any) -> Any:
        if not isinstance(value, _MOST_OF_A_REPLY):
            for reduce in (tensors.reduce_tensor, reduce_global_generator, reduce_library_object):
                if (reduction := reduce(value)) is not NotImplemented:
                    return reduction
        return NotImplemented

    def start(self, index: int, heartbeat: Any) -> None:
        sys.setrecursionlimit(self._recursion_limit)
        self.ops = number_ops(self.nodes[-1])
        set_cache_keys(self.nodes[-1], self.ops, self._cache_keys)
        self.all_ops = with_bare_ops(self.ops, self._bare)
        self.clock = OpClock(Heartbeat(heartbeat))
        self.clock.heartbeat.claim_process()
        self.transport = OpTimer(TRANSPORT)
        self.access = copy.copy(self.access)  # Without the counts that a fork has inherited.
        self.access.claim_thread()
        for variable in self._variables:
            variable.restore()
        if self._worker_init is not None:
            awaited(self._worker_init(index))

    def open(self, task: int, opening: Serialized) -> OpenSplit:
        return OpenSplit(self, task, opening)

    def take_op_totals(self) -> list[SentTotals]:
        taken = [
            (op.number, op.timer.take_totals())
            for op in self.ops.values()
            if op.timer.totals.seconds
        ]
        return [
            (n, t.seconds, t.elements, t.slowest, t.tokens, t.padding, t.taken) for n, t in taken
        ]


class OpenSplit:
    """A split that a worker has open."""

    def __init__(self, program: Program, task: int, opening: Serialized) -> None:
        self._program = program
        self._task = task
        self._opening: Serialized | None = opening
        self._locations: Locations = {}
        self._execution = Execution(program.clock, in_worker=True, unsent_locations=self._locations)
        self._chain = Chain()
        self._cursor: Cursor | None = None
        self._top: Node | None = None
        self._made, self._expands = 0, False
        self._unsent: list[Chunk] = []

    @property
    def _label(self) -> str:
        return maker_of(self._top) if self._top else "a worker"

    def _open(self, split: Split) -> Cursor:
        program = self._program
        self._execution.limits = Limits(split.chunk_bytes, split.turn_seconds, budget=split.budget)
        self._single_turns = split.single_turns
        remember_locations(split.locations or {})
        context = Context(
            split.seed,
            split.pass_key,
            split.branch,
            program.all_ops,
            self._execution,
            lane=split.lane,
            room=split.room,
        )
        kernels = [program.nodes[number] for number in split.kernels]
        self._expands, self._stop = any(kernel.traits.expands for kernel in kernels), split.stop
        self._on_demand = any(isinstance(kernel, WholeLane) for kernel in kernels)
        # A split may run a little over, in bytes as in time, so as to end in one reply.
        is_roomy = not self._on_demand and split.room is None
        self._reply_bytes = context.chunk_bytes + (split.wanted_bytes if is_roomy else 0)
        self._top = kernels[-1] if kernels else program.nodes[split.base or 0]
        source: Cursor
        if split.base is None:
            source = only(split.chunk or EMPTY)
        else:
            base = program.nodes[split.base]
            source = context.open_range(base, range(split.start, split.stop, base.indices().step))
        return self._chain.open(kernels, source, context, split.inners)

    def advance(self, send: Callable[[Payload], None], clone: Clone) -> bool:
        program, chunks = self._program, list[Chunk]()
        program.clock.heartbeat.start_task(self._task)
        program.clock.switch(program.transport)
        try:
            finished = self._work(chunks)
        except _Unopened as error:
            refusal = Reply(EMPTY, True, True, [], [], {}, {}, str(error))
            send(lambda _: tuple(refusal))
            return True
        except BaseException as error:
            finished = True
            chunks.append(
                Chunk.of_failure(Failure(error, Severity.FATAL, f"in {self._label}"), None)
            )
        chunk = join(chunks)
        chunk = chunk.failing({row: f.portable(clone) for row, f in chunk.failures().items()})
        if self._expands:  # Such positions have many parts, and are seldom read.
            chunk = chunk.at(Sealed(chunk.positions))
        stopped = self._cursor is None or self._chain.stopped
        rest = (
            finished,
            stopped,
            program.take_op_totals(),
            self._execution.take_notices(),
            dict(self._locations),
            program.access.take_traffic(),
        )
        self._locations.clear()
        try:
            send(lambda allocate: (for_transport(chunk, allocate), *rest))
        except Exception as error:
            salvaged = self._salvage(chunk, error, clone)
            send(lambda _: (salvaged, *rest))
        return finished

    def _work(self, chunks: list[Chunk]) -> bool:
        if self._opening is not None:
            opening, self._opening = self._opening, None
            try:
                split = Split(*opening.open())
            except Exception as error:
                if is_shortage(error):
                    raise
                raise _Unopened(f"{type(error).__name__}: {error}") from None
            self._cursor = self._open(split)
            del split  # Its chunk holds a lease on the ring.
        assert self._cursor is not None
        limits, size = self._execution.limits, 0
        limits.one_at_a_time, self._single_turns = self._single_turns > 0, self._single_turns - 1
        deadline = perf_counter() + 2 * limits.turn_seconds
        enough = 2 * self._made + 1 if self._on_demand else MAX_LENGTH
        unsent, self._unsent = self._unsent, []
        for item in chain(unsent, self._cursor):
            if isinstance(item, Chunk) and len(item):
                nbytes = item.nbytes
                chunks.append(self._fitting(item, nbytes, self._reply_bytes - size))
                size += nbytes
                self._made += len(chunks[-1])
            if (
                item is Pause.WAITING  # For threads, which another split may give more to do.
                or size >= self._reply_bytes
                or self._made >= enough
                or perf_counter() > deadline
                or (limits.one_at_a_time and (chunks or self._locations))
            ):
                # Finding the end now spares the coordinator a turn that would bring nothing.
                return not self._expands and bool(chunks) and chunks[-1].end()() >= self._stop
        return True

    def _fitting(self, chunk: Chunk, nbytes: int, room: int) -> Chunk:
        """Rings hold about two replies for each lane, so what is too much for one waits for the next."""
        if not self._on_demand or nbytes <= room:
            return chunk
        if (count := 1 + len(chunk) * room // nbytes) >= len(chunk):
            return chunk
        self._unsent.append(chunk.slice(count, len(chunk)))
        return chunk.slice(0, count)

    def _salvage(self, chunk: Chunk, error: Exception, clone: Clone) -> Chunk:
        """The chunk up to its first element that cannot be pickled, and a failure for that."""
        for row, element in enumerate(chunk.column.rows()):
            try:
                clone(element)
            except Exception as reason:
                where = locate(self._label, int(chunk.origins[row]))
                return chunk.slice(0, row + 1).failing({row: unsendable(element, reason, where)})
        failure = Failure(error, Severity.FATAL, f"while sending the results of {self._label}")
        return Chunk.of_failure(failure.portable(clone), None)

    def close(self) -> None:
        if self._cursor is not None:
            with suppress(Exception):  # From a `finally` in a generator whose output nobody wants.
                self._cursor.close()


def unsendable(element: Any, reason: Exception, where: str) -> Failure:
    error = PicklingError(
        f"an element made {where} cannot be sent between processes: {reason}. It is "
        f"{preview(element)}. Return arrays, numbers, text or other picklable values, "
        "or use workers=0."
    )
    return Failure(error, Severity.FATAL)
