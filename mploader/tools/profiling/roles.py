"""What the profiler's advice must know of each op."""

from typing import NamedTuple

from mploader.graph.node import Node, walk
from mploader.ops.filter import Filter
from mploader.ops.map import Map
from mploader.ops.shuffle.buffer import BufferShuffle

_BATCHING = {
    "batch",
    "padded_batch",
    "ragged_batch",
    "rebatch",
    "batch_by_size",
    "bucket_by_sequence_length",
    "bucket batches",
    "DataLoader",
}


class Role(NamedTuple):
    kind: str
    gives: str
    """"sample", "batch", or "element" in a pipeline that does not show which."""
    takes: str
    calls_by_row: bool
    """Whether it has a form with `batched=True`."""
    is_buffer: bool = False


def roles(root: Node) -> list[Role]:
    """In the order of `Stats.ops`."""
    nodes = list(walk(root))
    single = "sample" if any(node.kind in _BATCHING for node in nodes) else "element"
    found: dict[Node, Role] = {}
    for node in nodes:
        takes = found[node.input].gives if node.inputs else single
        gives = takes
        if node.kind in _BATCHING and getattr(node, "batched", True):
            gives = "batch"
        elif node.kind == "unbatch":
            gives = single
        if node.kind == "DataLoader":
            takes = gives
        by_row = type(node) in (Map, Filter) and takes != "batch" and not node.traits.random
        found[node] = Role(node.kind, gives, takes, by_row, isinstance(node, BufferShuffle))
    return list(found.values())
