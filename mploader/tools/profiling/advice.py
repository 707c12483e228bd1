"""Known ways to lose time, each with the call that cures it."""

from collections.abc import Iterator
from typing import NamedTuple

from mploader.graph.node import Node, walk
from mploader.ops.filter import Filter
from mploader.ops.map import Map
from mploader.ops.shuffle.buffer import BufferShuffle
from mploader.tools.profiling.stats import Figures
from mploader.tools.profiling.tables import duration, percent, size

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
_CHEAP_CALL_SECONDS = 30e-6
_WORTH_NAMING = 0.15
_MUCH_PADDING = 0.1
_SMALL_REQUEST_BYTES = 1 << 18


class Role(NamedTuple):
    """What the advice must know of an op."""

    kind: str
    gives: str
    """"sample", "batch", or "element" in a pipeline that does not show which."""
    takes: str
    calls_by_row: bool
    """Whether `batched=True` could give its function many rows at a time."""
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


def advice(run: Figures, ops: list[Figures], roles: list[Role], bound: str) -> Iterator[str]:
    top, role = max(zip(ops, roles, strict=True), key=lambda pair: pair[0]["seconds"])
    if bound == "waiting" and run["remote"]["requests"]:
        yield _of_remote_reads(run)
    elif bound == "waiting" and role.kind in ("map", "random_map"):
        yield f"If {top['name']} is thread-safe, pass threads=64 to it, so that its waits overlap."
    cheap = [
        op
        for op, role in zip(ops, roles, strict=True)
        if role.calls_by_row and op["seconds_per_element"] < _CHEAP_CALL_SECONDS
    ]
    if bound != "consumer" and sum(op["share"] for op in cheap) > _WORTH_NAMING:
        for op in cheap:
            yield (
                f"{op['name']} is called for each row, and takes only "
                f"{duration(op['seconds_per_element'])}. If it can work on arrays, pass "
                "batched=True: it then gets many rows in one call."
            )
    for op, role in zip(ops, roles, strict=True):
        if bound != "consumer" and role.is_buffer and op["share"] > _WORTH_NAMING:
            yield (
                f"{op['name']} draws its rows one by one. After a file source, shuffle_blocks() "
                "mixes whole runs of them, in the workers."
            )
        if (fraction := op["padding"] / max(1, op["padding"] + op["tokens"])) > _MUCH_PADDING:
            yield f"{percent(fraction)} of what {op['name']} gives is padding. {_less_padding(role)}"


def _of_remote_reads(run: Figures) -> str:
    remote = run["remote"]
    each = remote["bytes"] / remote["requests"]
    cure = "Read more files at once, with shuffle_blocks() and lanes(n), or more workers."
    if each < _SMALL_REQUEST_BYTES:
        cure = "Read more at a time: shuffle_blocks() for shuffle(), and shards for small files."
    return (
        f"Remote reads bring {size(remote['bytes'] / run['seconds'])} a second, {size(each)} a "
        f"request, with {remote['retries']:,} retries. {cure} Loader(cache_dir=...) fetches each "
        "file only once."
    )


def _less_padding(role: Role) -> str:
    if role.kind.startswith("pack"):
        return 'Use pack(mode="best_fit"), or mode="concatenate" if documents may be cut.'
    if role.kind == "padded_batch":
        return "Use batch_by_size, which puts similar lengths together, or pack."
    return "Sort more together, with a larger window= or more bucket boundaries."
