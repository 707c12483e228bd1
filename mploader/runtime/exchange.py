"""The exchange: the only cursor that knows of workers.

It cuts its input into splits, has the scheduler find workers for them, and gives back their chunks
in the order of the splits.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from mploader.checkpoint.replay.record import INNER_KINDS, Replay
from mploader.graph import Chunk, Context, Position, Reader
from mploader.graph.cursor import Cursor, Pause
from mploader.graph.kernel import nest, peel
from mploader.graph.measuring.chunk_sizing import seconds_for_inputs
from mploader.graph.node import MAX_LENGTH, Node
from mploader.graph.positions import LazyPosition, Positions
from mploader.plan.nodes.exchange import Exchange
from mploader.plan.nodes.lanes import WholeLane
from mploader.plan.skipping import nodes_to_run
from mploader.runtime.scheduler import TURNS_PER_WORKER, Scheduler
from mploader.runtime.task import Stage, Task
from mploader.runtime.worker_program import Reply, Split

_STRAGGLING_SECONDS = 0.2
_PIECES_PER_WORKER = 4


class Exchanges:
    """Runs the exchanges of a plan of `root`. Implements `Workers`."""

    def __init__(self, root: Node, scheduler: Scheduler, wake: Callable[[], None]) -> None:
        self.scheduler, self.wake = scheduler, wake
        self.numbers = {node: number for number, node in enumerate(nodes_to_run(root))}
        self._stages: dict[Exchange, Stage] = {}
        self.overloaded: set[Node] = set()

    @property
    def count(self) -> int:
        return self.scheduler.pool_size

    @property
    def capacity(self) -> int:
        return TURNS_PER_WORKER * self.count

    def stage(self, node: Exchange) -> Stage:
        if node not in self._stages:
            runs_once = any(kernel.traits.runs_once for kernel in node.kernels)
            on_demand = any(isinstance(kernel, WholeLane) for kernel in node.kernels)
            self._stages[node] = Stage(
                node.expands,
                runs_once,
                on_demand,
                not node.undivided,
                node.has_threads,
                max(seconds_for_inputs(node.spread), node.least_turn_seconds),
                any(kernel.traits.holds_blocks for kernel in node.kernels),
            )
        return self._stages[node]

    def open(
        self, exchange: Exchange, context: Context, position: Position, source: Cursor | None = None
    ) -> Cursor:
        if exchange.inputs:
            source = context.open(exchange.input, peel(exchange.expands, position)[0])
        return ExchangeCursor(self, exchange, source, context, position)


class ExchangeCursor:
    def __init__(
        self,
        owner: Exchanges,
        node: Exchange,
        source: Cursor | None,
        context: Context,
        position: Position,
    ) -> None:
        self._owner, self._node, self._context = owner, node, context
        self._scheduler, self._stage = owner.scheduler, owner.stage(node)
        start, self._inners = peel(node.expands, position)
        self._next_index = 0 if source else start or 0
        self._source = Reader(source) if source else None
        self._tasks: deque[Task] = deque()
        self._closed = False
        self._cut_splits()

    def __iter__(self) -> ExchangeCursor:
        return self

    def __next__(self) -> Chunk | Pause:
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
        return Pause.WAITING if pause is None else pause

    def _pass_on(self, task: Task, reply: Reply) -> Chunk:
        node, chunk = self._node, reply.chunk
        self._context.execution.notices += reply.notices
        if (fed := task.split.chunk) is not None:
            chunk = chunk.at(
                partial(_translated, node.expands, chunk.positions, fed.positions, len(fed))
            )
        if reply.stopped or reply.is_fatal:
            self.close()
        elif task.straggled_seconds > _STRAGGLING_SECONDS and not (
            task.finished
            or task.results
            or task.last_crash is not None  # New splits would start their count of deaths anew.
            or node.undivided
            or (node.has_threads and task.rows <= node.least_rows)
        ):
            self._cut_again(task)
        else:
            self._cut_splits()
        return chunk

    def _cut_again(self, task: Task) -> None:
        """The first split keeps one worker busy while others idle: cuts it anew, if it can be."""
        node, split = self._node, task.remainder()
        rows = range(split.start, split.stop, node.stride)
        if node.next_cut(split.start + node.stride) < split.stop:
            self._scheduler.drop(self._tasks.popleft())
            later, self._tasks = self._tasks, deque()
            # The first row goes alone, since it may be the one that expands too far.
            size = -(-len(rows) // (_PIECES_PER_WORKER * self._scheduler.pool_size))
            self._inners = split.inners
            self._stage.forget_costs()
            wanted = (node.next_cut(row) for row in rows[1 :: max(size, node.least_rows)])
            for start, stop in pairwise(sorted({split.start, *wanted, split.stop})):
                self._submit(split.chunk, start, stop, len(range(start, stop, node.stride)))
            self._tasks += later
        else:
            self._owner.overloaded.add(node)

    def _cut_splits(self) -> Pause | None:
        """Cuts the splits that are wanted. Returns the input's pause if that stopped it."""
        node, source = self._node, self._source
        if source is not None and source.ended:
            return None
        while not self._closed and (not self._tasks or self._scheduler.wants(self._stage)):
            wanted = max(self._stage.sizer.size, node.least_rows)
            size, pause = MAX_LENGTH if node.undivided else wanted * node.stride, None
            if source is None:
                assert node.base is not None
                rest = node.base.indices(self._next_index)
                if not rest:
                    break
                # Splits shrink towards the end, so that all workers finish together.
                rows = rest[: min(wanted, -(-len(rest) // self._scheduler.pool_size))]
                self._next_index = node.next_cut(rows.stop)
                rows = range(rows.start, min(self._next_index, rest.stop), rest.step)
                self._submit(None, rows.start, rows.stop, len(rows))
                continue
            while source.available < size and not source.drained and pause is None:
                pause = source.poll()
            whole = source.available - (0 if source.drained else source.available % node.stride)
            if pause is not None and node.has_threads and self._tasks:
                return pause  # A short split would leave threads idle.
            if chunk := source.take(min(size, whole)):
                self._submit(chunk, 0, len(chunk), -(-len(chunk) // node.stride))
            if pause is not None or source.ended:
                return pause
        return None

    def _submit(self, chunk: Chunk | None, start: int, stop: int, rows: int) -> None:
        node, context, numbers = self._node, self._context, self._owner.numbers
        # Lanes and undivided splits are open side by side, and may each have replies waiting.
        scheduler, is_alone = self._scheduler, not node.undivided and context.room is None
        split = Split(
            tuple(numbers[kernel] for kernel in node.kernels),
            None if node.base is None else numbers[node.base],
            chunk,
            start,
            stop,
            self._inners,
            context.seed,
            context.pass_key,
            context.branch,
            context.lane,
            context.bytes_for_each_stream(scheduler.chunk_bytes),
            context.bytes_for_each_stream(
                scheduler.split_bytes(node.chunks_a_split) if is_alone else scheduler.chunk_bytes
            ),
            # A block that is slow enough to go alone has no use for a long turn.
            max(scheduler.turn_seconds, node.least_turn_seconds if rows > 1 else 0),
            scheduler.budget,
            room=context.room and context.room.unused(),
        )
        self._inners = [None] * len(node.kernels)
        size = chunk.nbytes * (stop - start) // len(chunk) if chunk else 0
        home = node.kernels[0].worker_for(chunk) if chunk else None
        self._tasks.append(Task(self._stage, split, rows, size, home))
        scheduler.submit(self._tasks[-1])

    def close(self) -> None:
        self._closed = True
        while self._tasks:
            self._scheduler.drop(self._tasks.pop())
        if self._source is not None:
            self._source.close()


def _translated(
    expands: Sequence[bool], local: Positions, fed: Positions, fed_rows: int, row: int, after: bool
) -> Position:
    """Workers count the rows of the chunk that they were sent. This restores the real positions."""
    return _restored(expands, partial(local, row, after), fed, fed_rows, after)


def _restored(
    expands: Sequence[bool], local: LazyPosition, fed: Positions, fed_rows: int, after: bool
) -> Position:
    count, inners = peel(expands, local())
    for number, inner in enumerate(inners):
        if type(inner) is Replay and inner.kind in INNER_KINDS:
            reached = partial(_restored, expands[:number], inner.reached, fed, fed_rows, True)
            inners[number] = replace(inner, reached=reached)
    count = count or 0
    between_elements = after and all(inner is None for inner in inners)
    if count and (between_elements or count == fed_rows):
        return nest(expands, fed(count - 1, True), inners)
    return nest(expands, fed(count, False), inners)
