"""Splits, and the code that runs them inside a worker."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any, NamedTuple

from mploader.core import meter, tensors, trail
from mploader.core.captures import reduce_global_generator
from mploader.core.chunk import EMPTY, Chunk, join
from mploader.core.columns import Allocate
from mploader.core.cursor import Cursor, only
from mploader.core.errors import PicklingError
from mploader.core.failure import Failure, preview
from mploader.core.kernel import Chain
from mploader.core.meter import Board, Gauge, Meter, Tally
from mploader.core.node import Node
from mploader.core.ownership import own_objects
from mploader.core.packing import pack
from mploader.core.scope import Run, Scope, number_ops
from mploader.core.trail import Position
from mploader_workers.channel import Parcel, Payload
from mploader_workers.protocol import Clone

TRANSPORT = "(sending results)"


class Split(NamedTuple):
    """Kernels to apply to rows `start` to `stop` of an indexed node, or else of `chunk`.

    Nodes are named by their place in the pipeline's `walk`.
    """

    kernels: tuple[int, ...]
    base: int | None
    chunk: Chunk | None
    start: int
    stop: int
    inners: list[Position]
    seed: int
    turn: int
    branch: int
    chunk_bytes: int
    turn_seconds: float
    careful_turns: int = 0

    def payload(self, allocate: Allocate) -> tuple[Any, ...]:
        """A plain tuple, since those pickle several times faster."""
        if self.chunk is None:
            return tuple(self)
        rest = self.chunk.slice(self.start, self.stop).along(trail.counted(self.start))
        return tuple(self._replace(chunk=for_transport(rest, allocate)))


class Reply(NamedTuple):
    """What came of one turn. `stopped` says that the whole stream ends with this split."""

    chunk: Chunk
    finished: bool
    stopped: bool
    tallies: list[tuple[int, float, int, list[tuple[float, int]]]]
    skipped: list[str]


def for_transport(chunk: Chunk, allocate: Allocate) -> Chunk:
    column = own_objects(pack(chunk.column), only_repeated=True)
    return chunk.holding(column.placed(allocate), chunk.failed)


class Program:
    """The job that workers run: a pipeline, of which they are sent splits."""

    def __init__(self, root: Node, worker_init: Callable[[int], object] | None) -> None:
        self._root = root
        self._worker_init = worker_init

    @staticmethod
    def reduce(value: Any) -> Any:
        reduction = tensors.reduce_tensor(value)
        return reduce_global_generator(value) if reduction is NotImplemented else reduction

    def start(self, index: int, board: Any) -> None:
        self.nodes: list[Any] = list(self._root.walk())
        self.ops = number_ops(self._root)
        self.meter = Meter(Board(board))
        self.transport = Gauge(TRANSPORT)
        if self._worker_init is not None:
            self._worker_init(index)

    def open(self, task: int, parcel: Parcel) -> SplitCursor:
        return SplitCursor(self, task, parcel)

    def take_tallies(self) -> list[tuple[int, float, int, list[tuple[float, int]]]]:
        tallies = []
        for op in self.ops.values():
            tally = op.gauge.tally
            if tally.seconds:
                tallies.append((op.number, tally.seconds, tally.elements, tally.slowest))
                op.gauge.tally = Tally()
        return tallies


class SplitCursor:
    """A split that a worker has open."""

    def __init__(self, program: Program, task: int, parcel: Parcel) -> None:
        self._program = program
        self._task = task
        self._parcel: Parcel | None = parcel
        self._run = Run(program.meter)
        self._chain: Chain | None = None
        self._top: Node | None = None

    @property
    def _label(self) -> str:
        """The op to name when the split's output is at fault: the last that made elements."""
        nodes = list(self._top.walk()) if self._top else []
        makers = [node for node in nodes if node.function is not None and node.kind != "filter"]
        return (makers or nodes)[-1].label if nodes else "a worker"

    def _open(self, split: Split) -> Chain:
        program = self._program
        self._run.chunk_bytes = split.chunk_bytes
        self._careful_turns = split.careful_turns
        self._run.turn_seconds = split.turn_seconds
        scope = Scope(split.seed, split.turn, split.branch, program.ops, self._run)
        kernels = [program.nodes[number] for number in split.kernels]
        self._stop = None if any(kernel.expands for kernel in kernels) else split.stop
        self._top = kernels[-1] if kernels else program.nodes[split.base or 0]
        source: Cursor
        if split.base is None:
            source = only(split.chunk or EMPTY)
        else:
            source = program.nodes[split.base].between(scope, split.start, split.stop)
        return Chain(kernels, source, scope, split.inners)

    def advance(self, send: Callable[[Payload], None], clone: Clone) -> bool:
        program, parts = self._program, list[Chunk]()
        program.meter.board.slots[meter.TASK] = self._task
        program.meter.switch(program.transport)
        try:
            finished = self._work(parts)
        except BaseException as error:
            finished = True
            parts.append(Chunk.of_failure(Failure(error, f"in {self._label}", fatal=True), None))
        chunk = join(parts)
        chunk = chunk.failing({row: f.portable(clone) for row, f in chunk.failures().items()})
        stopped = self._chain is None or self._chain.stopped
        rest = finished, stopped, program.take_tallies(), self._run.skipped
        self._run.skipped = []
        try:
            send(lambda allocate: (for_transport(chunk, allocate), *rest))
        except Exception as error:
            salvaged = self._salvage(chunk, error, clone)
            send(lambda _: (salvaged, *rest))
        return finished

    def _work(self, parts: list[Chunk]) -> bool:
        if self._parcel is not None:
            parcel, self._parcel = self._parcel, None
            self._chain = self._open(Split(*parcel.open()))
        assert self._chain is not None
        run, size = self._run, 0
        run.careful, self._careful_turns = self._careful_turns > 0, self._careful_turns - 1
        deadline = perf_counter() + 2 * run.turn_seconds  # A split may run a little over.
        for chunk in self._chain.cursor:
            if len(chunk):
                parts.append(chunk)
                size += chunk.nbytes
            if size >= run.chunk_bytes or perf_counter() > deadline or (run.careful and parts):
                # Finding the end now spares the coordinator an order for an empty turn.
                last = chunk.trail(len(chunk) - 1, True) if self._stop and len(chunk) else -1
                return self._stop is not None and last >= self._stop
        return True

    def _salvage(self, chunk: Chunk, error: Exception, clone: Clone) -> Chunk:
        """The chunk up to its first element that cannot be pickled, and a failure for that."""
        for row, element in enumerate(chunk.column.rows()):
            try:
                clone(element)
            except Exception as reason:
                where = meter.locate(self._label, int(chunk.origins[row]))
                return chunk.slice(0, row + 1).failing({row: unsendable(element, reason, where)})
        failure = Failure(error, f"while sending the results of {self._label}", fatal=True)
        return Chunk.of_failure(failure.portable(clone), None)

    def close(self) -> None:
        if self._chain is not None:
            with suppress(Exception):  # From a `finally` in a generator whose output nobody wants.
                self._chain.cursor.close()


def unsendable(element: Any, reason: Exception, where: str) -> Failure:
    error = PicklingError(
        f"an element made {where} cannot be sent between processes: {reason}. It is "
        f"{preview(element)}. Return arrays, numbers, text or other picklable values, "
        "or use workers=0."
    )
    return Failure(error, fatal=True)
