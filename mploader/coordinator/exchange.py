"""The exchange: the only cursor that knows of workers.

It cuts its input into splits, has the scheduler find workers for them, and gives back their chunks
in the order of the splits.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from mploader.coordinator.scheduler import Scheduler, Stage, Task
from mploader.coordinator.splits import Reply, Split
from mploader.coordinator.work import Work
from mploader.core import trail
from mploader.core.chunk import WAITING, Chunk
from mploader.core.cursor import Cursor, Reader
from mploader.core.kernel import Kernel, nest, peel
from mploader.core.meter import Gauge
from mploader.core.node import MAX_LENGTH, Measured, Node
from mploader.core.pace import Pace
from mploader.core.scope import Scope
from mploader.core.trail import Position, Trail

_LONELY_SECONDS = 0.2
_PIECES_PER_WORKER = 4


@dataclass(frozen=True)
class Site:
    """What all the exchanges of a plan share."""

    scheduler: Scheduler
    numbers: dict[Node, int]
    gauge: Gauge


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Exchange(Node):
    """Runs `kernels` in workers, on ranges of an indexed `base` or else on chunks of its input."""

    kind = "exchange"

    site: Site
    kernels: tuple[Kernel, ...]
    base: Node | None = None
    fallback: Node | None = None
    """The same stream with a cut after the `flat_map`, for when that expands too far."""
    undivided: bool = False
    """Whether all of its input must go into one split."""

    @cached_property
    def stage(self) -> Stage:
        return Stage(runs_once=not all(kernel.may_run_early for kernel in self.kernels))

    @cached_property
    def stride(self) -> int:
        """Splits start at multiples of this."""
        return self.base.stride if self.base else max(kernel.granule for kernel in self.kernels)

    @cached_property
    def expands(self) -> list[bool]:
        return [kernel.expands for kernel in self.kernels]

    def open(self, scope: Scope, position: Position = None) -> Cursor:
        if self.fallback is not None and self.stage.outgrown:
            return self.fallback.open(scope, position)
        source = None if self.base else self.input.open(scope, peel(self.expands, position)[0])
        return self.run(source, scope, position)

    def run(self, source: Cursor | None, scope: Scope, position: Position) -> Cursor:
        cursor = ExchangeCursor(self, source, scope, position)
        return Measured(cursor, self.site.gauge, scope.run.meter)


class ExchangeCursor:
    def __init__(
        self, node: Exchange, source: Cursor | None, scope: Scope, position: Position
    ) -> None:
        self._node, self._scope = node, scope
        self._scheduler = node.site.scheduler
        self._mark = trail.marked(position)
        start, self._inners = peel(node.expands, position)
        self._next_index = 0 if source else start or 0
        self._source = Reader(source) if source else None
        self._tasks: deque[Task] = deque()
        self._successor: Cursor | None = None
        self._closed = False
        self._cut_splits()

    def __iter__(self) -> ExchangeCursor:
        return self

    def __next__(self) -> Chunk:
        if self._successor is not None:
            return next(self._successor)
        while self._tasks:
            head = self._tasks[0]
            reply = self._scheduler.read(head)
            if head.finished and not head.results:
                self._scheduler.drop(self._tasks.popleft())
            if reply is not None:
                return self._pass_on(head, reply)
            if not head.finished:
                break
        pause = self._cut_splits()
        if not self._tasks and pause is None:
            raise StopIteration
        if self._tasks:
            self._scheduler.read(self._tasks[0])
        return WAITING if pause is None else pause

    def _pass_on(self, task: Task, reply: Reply) -> Chunk:
        node, chunk = self._node, reply.chunk
        self._scope.run.skipped += reply.skipped
        if (fed := task.work.split.chunk) is not None:
            chunk = chunk.along(
                partial(_translated, node.expands, chunk.trail, fed.trail, len(fed))
            )
        if len(chunk):
            self._mark = partial(chunk.trail, len(chunk) - 1, True)
        if reply.stopped or any(failure.fatal for failure in chunk.failures().values()):
            self.close()
        elif task.lonely_seconds > _LONELY_SECONDS and not (
            task.finished or task.results or node.undivided
        ):
            self._share_out(task.work)
        else:
            self._cut_splits()
        return chunk

    def _share_out(self, work: Work) -> None:
        """The first split keeps one worker busy while others idle: cuts it anew, or the plan."""
        node, split = self._node, work.remainder()
        rows = range(split.start, split.stop, node.stride)
        if len(rows) > 1:
            self._scheduler.drop(self._tasks.popleft())
            later, self._tasks = self._tasks, deque()
            # The first row goes alone, since it may be the one that expands too far.
            size = -(-len(rows) // (_PIECES_PER_WORKER * self._scheduler.workers))
            self._inners, node.stage.pace = split.inners, Pace()
            for piece in [rows[:1], *(rows[i : i + size] for i in range(1, len(rows), size))]:
                self._submit(split.chunk, piece.start, min(piece.stop, split.stop), len(piece))
            self._tasks += later
        elif node.fallback is not None:
            self.close()
            node.stage.outgrown = True
            self._successor = node.fallback.open(self._scope, self._mark())

    def _cut_splits(self) -> Chunk | None:
        """Cuts the splits that are wanted. Returns the input's empty chunk if that stopped it."""
        node, source = self._node, self._source
        while not self._closed and (not self._tasks or self._scheduler.wants(node.stage)):
            size, pause = MAX_LENGTH if node.undivided else node.stage.pace.size * node.stride, None
            if source is None:
                assert node.base is not None
                rest = range(self._next_index, node.base.end, node.stride)
                if not rest:
                    break
                # Splits shrink towards the end, so that all workers finish together.
                rows = rest[: min(node.stage.pace.size, -(-len(rest) // self._scheduler.workers))]
                self._next_index = rows.stop
                self._submit(None, rows.start, min(rows.stop, rest.stop), len(rows))
                continue
            while source.available < size and not source.drained and pause is None:
                pause = source.poll()
            whole = source.available - source.available % node.stride * (not source.drained)
            if chunk := source.take(min(size, whole)):
                self._submit(chunk, 0, len(chunk), -(-len(chunk) // node.stride))
            if pause is not None or source.ended:
                return pause
        return None

    def _submit(self, chunk: Chunk | None, start: int, stop: int, rows: int) -> None:
        node, scope, numbers = self._node, self._scope, self._node.site.numbers
        split = Split(
            tuple(numbers[kernel] for kernel in node.kernels),
            None if node.base is None else numbers[node.base],
            chunk,
            start,
            stop,
            self._inners,
            scope.seed,
            scope.turn,
            scope.branch,
            self._scheduler.chunk_bytes,
            self._scheduler.turn_seconds,
        )
        self._inners = [None] * len(node.kernels)
        work = Work(split, node.expands, rows)
        size = chunk.nbytes * (stop - start) // len(chunk) if chunk else 0
        home = int(chunk.origins[0]) if chunk and node.kernels[0].pinned else None
        self._tasks.append(self._scheduler.submit(node.stage, work, size, home))

    def close(self) -> None:
        self._closed = True
        while self._tasks:
            self._scheduler.drop(self._tasks.pop())
        for cursor in (self._source, self._successor):
            if cursor is not None:
                cursor.close()


def _translated(
    expands: Sequence[bool], local: Trail, fed: Trail, fed_rows: int, row: int, after: bool
) -> Position:
    """Workers count the rows of the chunk that they were sent. This restores the real positions."""
    count, inners = peel(expands, local(row, after))
    count = count or 0
    between_elements = after and all(inner is None for inner in inners)
    outer = (
        fed(count - 1, True)
        if count and (between_elements or count == fed_rows)
        else fed(count, False)
    )
    return nest(expands, outer, inners)
