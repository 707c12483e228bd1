"""A stream that has two plans, and the change from one to the other."""

from mploader.graph import Chunk, Context, Position, positions
from mploader.graph.cursor import Cursor, Pause
from mploader.graph.node import MAX_LENGTH, Identity, Node, Stream
from mploader.plan.nodes.exchange import EXCHANGES


class Alternatives(Stream):
    """Two plans of one stream. A position means the same in both, so either can go on from the other.

    `whole` sends less between processes. It applies until it leaves workers idle: because there are
    more than `most_workers`, or because one of its inputs is too much for one worker.
    """

    kind = "alternatives"

    identity: Identity = EXCHANGES
    whole: Node
    divided: Node
    most_workers: int = MAX_LENGTH

    def plan_for(self, workers: int, is_overloaded: bool = False) -> Node:
        return self.divided if is_overloaded or workers > self.most_workers else self.whole

    def stream(self, context: Context, position: Position) -> Cursor:
        return _Reopening(self, context, position)


class _Reopening:
    """Changes plan by opening the other one at its position. The rest of the pipeline stays open.

    It never changes back: `divided` suits any pool, and each opening may have to refill buffers.
    """

    def __init__(self, node: Alternatives, context: Context, position: Position) -> None:
        self._node, self._context = node, context
        self._position = positions.lazy(position)
        self._open()

    def _plan(self) -> Node:
        workers = self._context.execution.workers
        assert workers is not None
        return self._node.plan_for(workers.count, self._node.whole in workers.overloaded)

    def _open(self) -> None:
        plan = self._plan()
        self._cursor = self._context.open(plan, self._position())
        self._may_change = plan is self._node.whole

    def __iter__(self) -> Cursor:
        return self

    def __next__(self) -> Chunk | Pause:
        if self._may_change and self._plan() is self._node.divided:
            self._cursor.close()
            self._open()
        item = next(self._cursor)
        if self._may_change and isinstance(item, Chunk) and len(item):
            # A fatal failure has no position to go on from.
            self._position, self._may_change = item.end(), item.fatal_row() is None
        return item

    def close(self) -> None:
        self._cursor.close()
