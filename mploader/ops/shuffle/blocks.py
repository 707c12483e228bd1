"""`shuffle_blocks`: a file source's blocks in random order, with the rows of a few mixed at a time."""

import math
from bisect import bisect_left
from contextlib import ExitStack
from functools import cached_property, partial
from operator import mul
from typing import Any

import numpy as np

from mploader.checkpoint.position_shapes import COUNT, optional
from mploader.graph import Chunk, Chunks, Context, Position, Reader, Request, Started, positions
from mploader.graph.chunk import EMPTY, join
from mploader.graph.cursor import Pause, Reading
from mploader.graph.kernel import Kernel, Transformed
from mploader.graph.lane import Held, Lane, Need
from mploader.graph.node import Indexed, LaneSharder, Node, SpecOf, Traits
from mploader.ops.shuffle.full import Reordering
from mploader.order import hashing
from mploader.order.constants import BLOCK_BYTES, LEAST_PIECE_BYTES, MOST_PIECE_ROWS
from mploader.order.shuffles import random_order, shuffled_runs
from mploader.sources.file_source import RowFiles
from mploader.sources.formats.images.folder import ImageFolder
from mploader.sources.memory.range import Range
from mploader.sources.records.blocks import BlockReader, is_block_position
from mploader.sources.records.reopening import within_room
from mploader.sources.records.shares import BlockPart, BlockShare
from mploader.terminal import printable

_PIECES = Need("the rows that shuffle_blocks is mixing", "give it a smaller window")
_CHUNKS_AT_ONCE = 3


def shuffle_blocks(source: Node, window: int, seed: int | None, name: str | None) -> Node:
    if isinstance(source, BlockReader):
        source = source.with_separate_blocks()
        windows = Range(count=-(-source.block_count // window), name="windows of blocks")
        return ShuffleBlocks(inputs=(windows,), source=source, window=window, seed=seed, name=name)
    if isinstance(source, (RowFiles, ImageFolder)):
        rows = rows_per_block(source) if isinstance(source, RowFiles) else 1
        return ShuffleRuns(inputs=(source,), rows=rows, window=window, seed=seed, name=name)
    raise ValueError(
        f"shuffle_blocks must come straight after a file source, not after "
        f"{printable(source.label)}; move it there, or use shuffle"
    )


def rows_per_block(source: RowFiles) -> int:
    return max(1, BLOCK_BYTES // max(1, source.row_bytes))


class ShuffleRuns(Reordering, Indexed):
    """For a source that is indexed, and stays so. A block is a run of so many `rows`."""

    kind = "shuffle_blocks"
    shown = ("rows", "window", "seed")
    rows: int
    window: int

    def get(self, request: Request, context: Context) -> Started:
        count, indices = self.cardinality, np.empty_like(request.indices)
        for pass_key, here in request.by_pass():
            seed = self.order_seed(context, pass_key)
            indices[here] = shuffled_runs(
                request.indices[here], count, self.rows, self.window, seed
            )
        return context.start(self.input, request.at(indices))


class ShuffleBlocks(Reordering, Kernel):
    """A kernel over the numbers of windows. It reads a piece of each block, and mixes those.

    Its inner position is `[number of the mix, rows of it delivered, each block's position before it]`.
    """

    kind = "shuffle_blocks"
    shown = ("window", "seed")
    source: BlockReader
    window: int

    @property
    def traits(self) -> Traits:
        return Traits(
            costly=True,
            random=True,
            expands=True,
            unbounded=True,
            holds_blocks=True,
            helper=self.source,
        )

    @cached_property
    def cardinality(self) -> int:
        return self.source.cardinality

    def spec(self, of: SpecOf) -> Any:
        return of(self.source)

    def in_lanes(self, lanes: LaneSharder) -> Node:
        return self  # It finds its own share of the blocks.

    def position_shape(self, position: Position) -> Any:
        blocks = lambda inners: type(inners) is list and all(map(is_block_position, inners))  # noqa: E731
        return [self.input, optional([COUNT, COUNT, blocks])]

    def _share(self, context: Context) -> BlockShare:
        return self.source.share_of(context.lane, self.order_seed(context, context.pass_key))

    def fraction_read(self, position: Position, context: Context) -> float:
        """Of this lane's pass, without the mix that is under way."""
        first, inners = (position[0] or 0) * self.window, position[1][2] if position[1] else []
        return self.source.fraction_of(self._share(context), first, inners)

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        share = self._share(context)
        while numbers := (yield from reader.read(1)):
            first = int(numbers.column.rows()[0]) * self.window
            if not (parts := share.parts(first, self.window)):
                return True
            outer = positions.within(numbers.positions, 0)
            mixes = partial(self._mixes, parts, share, share.mixing_seed(first))
            with Reader(within_room(mixes, inner, context)) as rows:
                yield from rows.relay(partial(positions.listed, outer))
            inner = None
        return None

    def _piece_limits(self, parts: list[BlockPart], lane: Lane) -> tuple[list[int], list[int]]:
        """As ranges of offsets, and in rows. Both follow the parts' sizes, so that all run out together."""
        sizes = list(map(self.source.part_size, parts))
        densities = [part.portion.density for part in parts]
        longest = _piece_bytes(lane)
        largest = max(map(mul, (nbytes for nbytes, _ in sizes), densities)) or 1
        lengths = [max(1, int(longest * nbytes / largest / unit)) for nbytes, unit in sizes]
        kept = list(map(mul, lengths, densities))
        most = max(kept)
        return lengths, [max(1, MOST_PIECE_ROWS * each // most) for each in kept]

    def _mixes(
        self,
        parts: list[BlockPart],
        share: BlockShare,
        seed: int,
        inner: Position,
        context: Context,
    ) -> Chunks:
        number, skip, starts = inner or (0, 0, [None] * len(parts))
        if len(starts) != len(parts):
            yield Chunk.of_misfit(f"the state has other blocks open than {self.label} has")
            return
        lengths, most_rows = self._piece_limits(parts, context.lane)
        left = context.room and context.room.without(len(parts) * _piece_bytes(context.lane))
        each = context._replace(room=left).side_by_side(len(parts))
        is_quick = all(self.source.is_quick_to_reopen(part.file) for part in parts)
        with ExitStack() as stack:
            readers = []
            for part, start in zip(parts, starts, strict=True):
                self.source.prefetch(part, start and start[0], each)
                rows = context.timed(self.source, self.source.open_block(part, share, start, each))
                readers.append(stack.enter_context(Reader(rows, start)))
            while True:
                marks, pieces = [reader.position() for reader in readers], []
                for reader, length, most in zip(readers, lengths, most_rows, strict=True):
                    pieces += yield from _piece(reader, length, most)
                if not (mixed := join(pieces, to_take_from=True)):
                    return
                if (fatal := mixed.fatal_row()) is not None:
                    yield mixed.slice(fatal, fatal + 1).at(positions.fixed(None))
                    return
                del pieces
                order, nbytes = random_order(len(mixed), hashing.digest(seed, number)), mixed.nbytes
                size = _rows_a_chunk(len(mixed), nbytes, context)
                if context.room is not None:
                    reopening = nbytes if is_quick else math.inf
                    context.room.note(Held(_PIECES, nbytes, reopening, nbytes // len(mixed)))
                for first in range(skip, len(mixed), size):
                    located = positions.stepped(partial(_position, number, first, marks))
                    yield mixed.take(order[first : first + size]).at(located)
                number, skip, mixed = number + 1, 0, EMPTY


def _piece_bytes(lane: Lane) -> int:
    """All lanes together hold one block's worth of each, until their pieces reach the least size."""
    return max(LEAST_PIECE_BYTES, BLOCK_BYTES // lane.total)


def _rows_a_chunk(count: int, nbytes: int, context: Context) -> int:
    """Each chunk's gather reads all of the mix into the cache, so they are few, and of one size."""
    most = context.chunk_bytes * (_CHUNKS_AT_ONCE if context.fan_in == 1 else 1)
    return -(-count // -(-nbytes // most))


def _position(number: int, first: int, marks: list[Position], rows: int) -> Position:
    return [number, first + rows, marks]


def _offset(chunk: Chunk, after: bool, row: int) -> int:
    return int(chunk.positions(row, after)[0])


def _piece(reader: Reader, length: int, room: int) -> Reading[list[Chunk]]:
    """The rows of a block that start within `length` of the next one's offset, up to `room` of them."""
    parts, stop = [], 0
    while room and (yield from reader.fill()):
        chunk = reader.peek()
        if chunk.fatal_row() is not None:
            return [chunk]
        stop = stop or _offset(chunk, False, 0) + length
        count = min(room, bisect_left(range(len(chunk)), stop, key=partial(_offset, chunk, False)))
        parts.append(reader.take(count))
        room -= count
        if count < len(chunk) or _offset(chunk, True, count - 1) >= stop:
            break
        yield Pause.BUSY
    return parts
