"""Finding the work that several ranks or lanes will each do, and what the user can do about it."""

import math
from collections.abc import Iterator

import numpy as np

from mploader.graph.node import Node, walk, with_inputs
from mploader.ops.ignore_errors import IgnoreErrors
from mploader.ops.shuffle.buffer import BufferShuffle
from mploader.plan.lane_sharding import generator_warning, in_lanes
from mploader.plan.nodes.lane_steps import LaneSteps
from mploader.plan.nodes.lanes import Lanes
from mploader.plan.nodes.rank_share import RankShare
from mploader.plan.nodes.remainder import Fillers
from mploader.sources.file_source import FileSource
from mploader.sources.formats.images.folder import ImageFolder
from mploader.sources.records.blocks import BlockReader
from mploader.terminal import printable

_WORTH_SHARING_BYTES = 1 << 24
_MOST_NAMED = 3
_TOLERATED_READS = 3


def repeated_work(root: Node) -> list[str]:
    """`root` is one rank's pipeline."""
    nodes = list(walk(root.input if isinstance(root, Fillers) else root))
    if steps := next((node for node in nodes if isinstance(node, LaneSteps)), None):
        lanes = next(node for node in nodes if isinstance(node, Lanes))
        return [*_of_lanes(lanes.count, steps), *_of_blocks(lanes, steps.world_size)]
    shares = [node for node in nodes if isinstance(node, RankShare) and not node.indexed]
    repeated = [node for share in shares for node in walk(share) if _does_work(node)]
    if not repeated:
        return []
    labels = list(dict.fromkeys(printable(node.label) for node in repeated))
    named = ", ".join(labels[:_MOST_NAMED]) + " and more" * (len(labels) > _MOST_NAMED)
    size = shares[0].world_size
    remedy = _with_lanes(nodes[-1], size)
    if any(isinstance(node, IgnoreErrors) and node.input.indexed for node in nodes):
        remedy = "ignore_errors(replace=True) keeps the dataset indexed, and so divides it."
    return [f"every rank runs {named} on all of the data: {size:,} times the work in all. {remedy}"]


def _with_lanes(root: Node, size: int) -> str:
    try:
        lanes = in_lanes(_unshared(root), size, None, allow_uneven=False)
    except ValueError as error:
        return f"To end the pipeline with .lanes({size}) would divide it, but {error}"
    remedy = f"End the pipeline with .lanes({size}), or a multiple of that, to divide it."
    if any(isinstance(node, BufferShuffle) for node in walk(root)):
        remedy += " Each lane has its own shuffle buffer, so make that smaller."
    return f"{remedy} {generator_warning(lanes) or ''}".rstrip()


def _unshared(node: Node) -> Node:
    if isinstance(node, RankShare):
        return node.input
    return with_inputs(node, map(_unshared, node.inputs))


def _does_work(node: Node) -> bool:
    return node.fn is not None or isinstance(node, (FileSource, ImageFolder))


def _of_lanes(count: int, steps: LaneSteps) -> Iterator[str]:
    size = steps.world_size
    if size > steps.groups:
        below = count // size * size
        better = " or ".join(f"lanes({each})" for each in (below, below + size) if each)
        yield (
            f"{size:,} ranks cannot share {count:,} lanes evenly, so each lane is run by "
            f"{size // steps.groups:,} ranks: {size // steps.groups:,} times the work in all. Use "
            f"a world size that divides {count:,} or, in a run that starts anew, {better}."
        )


def _of_blocks(lanes: Lanes, world_size: int) -> Iterator[str]:
    for node in walk(lanes) if lanes.count > _TOLERATED_READS else ():
        if not isinstance(node, BlockReader):
            continue
        size, each_cut = _cost_of_a_cut(node)
        read = size + (lanes.count - 1) * each_cut
        if read > max(_TOLERATED_READS * size, _WORTH_SHARING_BYTES):
            most = 1 + int((_TOLERATED_READS - 1) * size / each_cut)
            pieces = math.ceil((lanes.count - 1) / (_TOLERATED_READS - 1))
            better = most // world_size * world_size
            fewer = f"In a run that starts anew, use lanes({better}), or w" if better else "W"
            yield (
                f"{lanes.count:,} lanes read the files of {printable(node.label)} about "
                f"{read / size:.3g} times a pass, since lanes that share a file or row group each read "
                f"all of it. {fewer}rite the data as {pieces:,} or more files or row groups of "
                "about one size and one compression."
            )


def _cost_of_a_cut(source: BlockReader) -> tuple[int, float]:
    """The bytes of its files, and how many one more lane adds to the reads, on average."""
    sizes, cost = np.array([file.size for file in source.file_list]), 0.0
    for blocks, weights in source.groups():
        if not weights.can_enter:
            # A cut falls into a block in proportion to its weight, and has that read once more.
            fractions = weights.values / weights.values.sum()
            cost += float(sizes[blocks.files].sum() * (fractions @ fractions))
    return int(sizes.sum()), cost
