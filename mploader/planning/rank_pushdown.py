"""Moving the choice of a rank's elements down a pipeline."""

from mploader.graph.kernel import Elementwise
from mploader.graph.node import Node, with_inputs
from mploader.ops.rank_share import RankShare
from mploader.ops.zip import Zip


def for_rank(node: Node, rank: int, world_size: int, keep: bool) -> Node:
    """Picks the rank's elements as early as possible, so that later ops see only those."""
    if world_size == 1:
        return node
    if not node.indexed and isinstance(node, (Elementwise, Zip)):
        return with_inputs(node, (for_rank(child, rank, world_size, keep) for child in node.inputs))
    return RankShare(inputs=(node,), rank=rank, world_size=world_size, keep=keep)
