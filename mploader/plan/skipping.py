"""The bare pipeline, which `skip` runs: the same positions, without the work that only makes values."""

import dataclasses
import weakref

import numpy as np

from mploader.data.columns.types import SCALARS, Column, Dense
from mploader.graph import Chunk, Context, Position, Reader
from mploader.graph.kernel import Kernel, Transformed
from mploader.graph.measuring.op_timing import OpTimer
from mploader.graph.node import Identity, Node, Traits, is_costly, walk
from mploader.graph.numbering import Op, Ops
from mploader.ops.batch import Batch, Counts, each_count
from mploader.plan.nodes.rank_share import RankShare
from mploader.plan.stripping import Stripping
from mploader.sources.memory.from_generator import FromGenerator
from mploader.sources.memory.range import Range


def blanked(chunk: Chunk) -> Chunk:
    """With its positions and failures, and no values."""
    return chunk.holding(_blanks(len(chunk))).failing(chunk.failures())


def _blanks(count: int) -> Column:
    return Dense(np.zeros(count, bool), SCALARS)


class Blank(Kernel):
    """Lets go of values where they were made, so that workers do not send them."""

    kind = "skip"
    traits = Traits(keeps_length=True)

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        while available := (yield from reader.fill()):
            yield blanked(reader.take(available))
        return None


class BlankBatch(Batch):
    """Cuts where a batch would, and stacks nothing."""

    kind = "skip"

    @property
    def traits(self) -> Traits:
        return Traits(granule=self.size)

    def _stack_one(self, column: Column) -> bool:
        return False

    def _stack_many(self, column: Column, counts: Counts, context: Context) -> Column:
        return _blanks(len(each_count(counts, len(column))))


class _ForSkip(Stripping):
    """The nodes that it makes have an identity of their own, so that no op learns its costs from them."""

    def __init__(self) -> None:
        super().__init__()
        self._identity = Identity()

    def stripped(self, node: Node) -> Node:
        if not node.indexed:
            return super().stripped(node)
        if isinstance(node, RankShare):
            return dataclasses.replace(node, inputs=(self(node.input),), identity=self._identity)
        return Range(count=node.cardinality, identity=self._identity)

    def only_cutting(self, batch: Batch, below: Node) -> Node:
        size, drops = batch.size, batch.drop_remainder
        return BlankBatch(inputs=(below,), size=size, drop_remainder=drops, identity=self._identity)

    def kept(self, node: Node) -> Node:
        return Blank(inputs=(node,), identity=self._identity)


_known = weakref.WeakKeyDictionary[Node, Node | None]()


def bare(root: Node) -> Node | None:
    """For a rank's stream. It is the same object each time, since workers know nodes by number.

    The stream has to be opened again after it. So there is none where that would spare only a batch,
    or would call a generator again, which may be draining a queue.
    """
    if root not in _known:
        nodes, stripped = [] if root.indexed else list(walk(root)), None
        if nodes and not any(isinstance(node, FromGenerator) for node in nodes):
            stripped = _ForSkip()(root)
            kept = {node.identity for node in walk(stripped)}
            spared = (node for node in nodes if node.identity not in kept)
            if not any(is_costly(node) and not isinstance(node, Batch) for node in spared):
                stripped = None
        _known.setdefault(root, stripped)
    return _known[root]


def nodes_to_run(root: Node) -> list[Node]:
    """Those of a pipeline and of its bare one, inputs first and `root` last."""
    *nodes, _ = walk(root)
    stripped = bare(root)
    return [*dict.fromkeys([*nodes, *(walk(stripped) if stripped else ())]), root]


def with_bare_ops(ops: Ops, stripped: Node | None) -> Ops:
    """The others keep their places, and so their seeds. Statistics leave out the added ones."""
    added = Op(-1, 0, OpTimer(Blank.kind))
    return {node.identity: added for node in walk(stripped)} | ops if stripped else ops
