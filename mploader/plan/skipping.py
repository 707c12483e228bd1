"""The bare pipeline, which `skip` runs: the same positions, without the work that only makes values."""

import dataclasses
import weakref

from mploader.graph.node import Identity, Node, is_costly, walk
from mploader.ops.batch import Batch
from mploader.plan.nodes.blank import Blank, BlankBatch
from mploader.plan.nodes.rank_share import RankShare
from mploader.plan.stripping import Stripping
from mploader.sources.memory.from_generator import FromGenerator
from mploader.sources.memory.range import Range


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
