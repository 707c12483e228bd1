"""Known ways to lose time, each with a cure that the op in question accepts."""

from collections.abc import Iterator

from mploader.graph.node import Node, walk
from mploader.ops.batch import PaddedBatch
from mploader.ops.batched import BatchedMap
from mploader.ops.filter import Filter
from mploader.ops.map import Map
from mploader.ops.sequences.bucket import Bucket
from mploader.ops.sequences.by_size import BatchBySize, FilledBatches
from mploader.ops.sequences.pack import BestFit, NextFit, Packing
from mploader.ops.shuffle.blocks import ShuffleBlocks, ShuffleRuns
from mploader.ops.shuffle.buffer import BufferShuffle
from mploader.ops.shuffle.full import Shuffle
from mploader.ops.threaded import MOST_THREADS, Threaded
from mploader.plan.nodes.bundle import Unbundle
from mploader.plan.nodes.lanes import LaneShare
from mploader.sources.file_source import FileSource
from mploader.sources.memory.from_source import FromSource
from mploader.sources.records.blocks import BlockReader
from mploader.tools.profiling.stats import Figures
from mploader.tools.profiling.tables import duration, percent, size
from mploader.tools.profiling.units import ELEMENT, SAMPLE, one

_CHEAP_CALL_SECONDS = 30e-6
_WORTH_NAMING = 0.15
_MUCH_PADDING = 0.1
_SMALL_REQUEST_BYTES = 1 << 18
_THREADS = 64
_IF_SAFE = "is thread-safe and draws from no global random generator"
_COLLATING = ("batch", "bucket_by_sequence_length", "batch_by_size")


def is_dropin(nodes: list[Node]) -> bool:
    return nodes[0].kind == "sampler"


def _method(node: Node) -> str | None:
    """That by which the user added it. Other methods are made of maps too."""
    return None if node.identity.call is None else node.identity.call.method


def advice(run: Figures, ops: list[Figures], nodes: list[Node], bound: str) -> Iterator[str]:
    """`ops` has the figures of each of the `nodes`."""
    pairs = list(zip(ops, nodes, strict=True))
    top, slowest = max(pairs, key=lambda pair: pair[0]["seconds"])
    if bound == "waiting":
        if run["remote"]["requests"]:
            yield _of_remote_reads(run, nodes)
        if cure := _for_waiting(top["name"], slowest, nodes):
            yield cure
    cheap = [op for op, node in pairs if _is_cheap_by_row(op, node)]
    if bound != "consumer" and sum(op["share"] for op in cheap) > _WORTH_NAMING:
        for op in cheap:
            yield (
                f"{op['name']} is called for each row, and takes only "
                f"{duration(op['seconds_per_element'])} {one(op['unit'])}. If its function can be "
                "written for arrays, pass batched=True: it then gets many rows in one call."
            )
    for op, node in pairs:
        is_slow = bound != "consumer" and op["share"] > _WORTH_NAMING
        if is_slow and isinstance(node, BufferShuffle) and (cure := _without_buffer(node)):
            yield f"{op['name']} draws from its buffer one by one. {cure}"
        if (fraction := op["padding"] / max(1, op["padding"] + op["tokens"])) > _MUCH_PADDING:
            cure = _less_padding(node.batch if isinstance(node, Unbundle) else node)
            yield f"{percent(fraction)} of what {op['name']} gives is padding. {cure}".rstrip()


def _is_cheap_by_row(op: Figures, node: Node) -> bool:
    return (
        type(node) in (Map, Filter)
        and _method(node) == node.kind
        and not node.traits.random
        and op["unit"] in (SAMPLE, ELEMENT)
        and op["seconds_per_element"] < _CHEAP_CALL_SECONDS
    )


def _for_waiting(name: str, node: Node, nodes: list[Node]) -> str | None:
    method, threads = _method(node), f"threads={_THREADS}"
    if is_dropin(nodes):
        return "Raise num_workers: workers that wait need no core each."
    if node.fn is None or method in ("pack", "window"):
        return None
    if isinstance(node, Threaded) and method == node.kind:
        if node.threads == MOST_THREADS:
            return None
        return (
            f"{name} makes {node.threads:,} call(s) at once in each worker. If what it waits for "
            f"can serve more, pass threads={min(4 * node.threads, MOST_THREADS)} to it."
        )
    if isinstance(node, BatchedMap):
        return f"With batched=True, {name} makes one call at a time. Use more workers than cores."
    if isinstance(node, FromSource):
        return (
            f"If the source of {name} {_IF_SAFE}, read it with "
            f"Dataset.range(len(source)).map(source.__getitem__, {threads}), so that its waits overlap."
        )
    if isinstance(node, Map) and node.seed_globals:
        return (
            f"With seed_globals, {name} makes one call at a time. If it is thread-safe, use "
            f"random_map(fn, {threads}), and draw from the generator that it passes."
        )
    if isinstance(node, Map) and method in _COLLATING:
        return (
            f"If the collate function {_IF_SAFE}, write {method}(..., collate=list)"
            f".map(collate, {threads}), so that its waits overlap."
        )
    if method == node.kind and method in ("map", "random_map"):
        return f"If {name} {_IF_SAFE}, pass {threads} to it, so that its waits overlap."
    if method == "from_generator":
        return (
            f"Have the generator yield only keys, and fetch them in a map(fn, {threads}) after it."
        )
    return f"{name} makes one call at a time. Do its waiting in a map(fn, {threads}) before it."


def _of_remote_reads(run: Figures, nodes: list[Node]) -> str:
    remote, cures = run["remote"], []
    each = remote["bytes"] / remote["requests"]
    sources = [node for node in nodes if isinstance(node, FileSource) and node.is_remote]
    by_blocks = {node.traits.helper or node.input for node in nodes if _shuffles_blocks(node)}
    shuffled = {below for node in nodes if isinstance(node, Shuffle) for below in walk(node)}
    if each < _SMALL_REQUEST_BYTES and (
        source := next(filter(shuffled.__contains__, sources), None)
    ):
        cures.append(
            "shuffle() reads one row at a time; in its place, put shuffle_blocks() straight "
            f"after {source.label}."
        )
    elif each < _SMALL_REQUEST_BYTES:
        cures.append("If the files are small, join them into larger shards.")
    elif source := next(
        (s for s in sources if isinstance(s, BlockReader) and s not in by_blocks), None
    ):
        cures.append(
            "Use more workers or, if the order may change, put shuffle_blocks() straight "
            f"after {source.label}, which reads several blocks at once."
        )
    else:
        cures.append("More workers make more requests at once.")
    cache = "MPLOADER_CACHE_DIR" if is_dropin(nodes) else "Loader(cache_dir=...)"
    return (
        f"Remote reads bring {size(remote['bytes'] / run['seconds'])} a second, {size(each)} a "
        f"request, with {remote['retries']:,} retries. {cures[0]} With {cache}, each file is "
        "fetched only once."
    )


def _shuffles_blocks(node: Node) -> bool:
    return isinstance(node, (ShuffleBlocks, ShuffleRuns))


def _without_buffer(buffer: Node) -> str | None:
    """None if its elements come from a generator or from inner datasets, which only a buffer can mix."""
    node = buffer.input
    while not (node.indexed or isinstance(node, (BlockReader, ShuffleBlocks))):
        if isinstance(node, LaneShare):
            node = node.inputs[-1]
        elif len(node.inputs) == 1 and not (node.traits.expands or node.traits.helper):
            node = node.input
        else:
            return None
    if _shuffles_blocks(node):
        return (
            "Leave it out, and give shuffle_blocks() a larger window, which mixes in the workers."
        )
    if isinstance(node, BlockReader):
        return f"In its place, put shuffle_blocks() straight after {node.label}, which mixes in the workers."
    if node.cardinality < 0:
        return "In its place, call shuffle() without a size before the dataset is made endless."
    return f"In its place, call shuffle() without a size straight after {node.label}: it needs no buffer."


def _less_padding(node: Node) -> str:
    if isinstance(node, Packing):
        limit = " If rows are full at max_segments, raise it." if node.max_segments else ""
        if isinstance(node, NextFit):
            return f'Pass mode="best_fit" to pack, or mode="concatenate" if documents may be cut.{limit}'
        if isinstance(node, BestFit):
            return (
                f'Give pack a larger window, or mode="concatenate" if documents may be cut.{limit}'
            )
        return limit.lstrip()
    if isinstance(node, PaddedBatch):
        return "In its place, use batch_by_size, which puts similar lengths together, or pack."
    if isinstance(node, Bucket):
        return "Give bucket_by_sequence_length more boundaries, and no fixed padded_shapes."
    if isinstance(node, FilledBatches) and not node.padded and node.max_count:
        return "Give batch_by_size a larger max_count, or a smaller max_total."
    if isinstance(node, FilledBatches) and not node.padded:
        return "Give batch_by_size a larger window, or a max_total that holds more elements."
    if isinstance(node, BatchBySize):
        return "Give batch_by_size a larger window, so that it sorts more together."
    return ""  # An op of an inner dataset has padded, and we do not know which.
