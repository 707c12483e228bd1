"""`split` up to format 2: consecutive ranges of one permutation, which depends on the length."""

from mploader.checkpoint.fingerprint import fingerprint_of
from mploader.checkpoint.old.nodes import recast
from mploader.data.columns.types import Indices
from mploader.graph.node import Node, walk
from mploader.ops.split import SplitPart, counts_of
from mploader.order.hashing import digest, permute

resumed_splits: set[tuple[str, str, int]] = set()
"""Those of which this process has resumed a part by the old rule.

Their other parts must follow, or a validation set would be drawn anew from the training set.
"""


def splits_in(root: Node) -> set[tuple[str, str, int]]:
    """Equal for all parts of a split, and for the same split made again."""
    parts = (node for node in walk(root) if isinstance(node, SplitPart))
    return {(fingerprint_of(part.input), str(part.sizes), part.seed) for part in parts}


class PermutedPart(SplitPart):
    shown = ("start", "count", "seed")

    def members_at(self, indices: Indices) -> Indices:
        seed = digest(self.seed % (1 << 64), 5)
        return permute(indices + self.start, self.input.cardinality, seed)


def old_split(node: Node) -> Node:
    """Its counts are exact, and its input may be a part whose own count has changed for that reason."""
    if not isinstance(node, SplitPart):
        return node
    counts = counts_of(node.sizes, node.input.cardinality)
    start, count = sum(counts[: node.number]), counts[node.number]
    return recast(node, PermutedPart, start=start, count=count, members=None)
