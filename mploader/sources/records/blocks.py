"""Sources that are streams: kernels over the numbers of the blocks that their files are cut into."""

from bisect import bisect_left, bisect_right
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

from mploader.checkpoint.fingerprint import check_content_hashes
from mploader.checkpoint.old.positions import block_position
from mploader.checkpoint.position_shapes import COUNT, anything, fits
from mploader.errors import CheckpointError
from mploader.graph import Chunk, Chunks, Context, Position, Reader, positions
from mploader.graph.cursor import Cursor, Reading
from mploader.graph.kernel import Kernel, Transformed
from mploader.graph.lane import Lane
from mploader.graph.node import LaneSharder, Node, Traits
from mploader.sources.file_source import FileSource
from mploader.sources.memory.range import Range
from mploader.sources.records.reopening import within_room

_MOST_PREFETCHED, _PREFETCHED_BYTES = 8, 1 << 23
_LEAST_SPLITS = 16


def over_blocks(count: int) -> tuple[Node]:
    return (Range(count=count, name="parts of files"),)


class BlockShare(NamedTuple):
    """A lane's blocks. Of each, it has every `step`-th row after the first `skip`."""

    blocks: range
    skip: int = 0
    step: int = 1


class RowSharder:
    """Picks a lane's rows out of a block that it shares, as they go by."""

    def __init__(self, skip: int, step: int) -> None:
        self._skip, self.step = skip, step

    def own_rows(self, count: int) -> slice:
        """Its own among the next `count`."""
        own = slice(self._skip, count, self.step)
        self._skip = (self._skip - count) % self.step
        return own


def _rows_to_skip(step: int, row: int, after: bool) -> int:
    return step - 1 if after else 0


def is_block_position(position: Position) -> bool:
    shape = [COUNT, COUNT, anything, COUNT]
    return position is None or any(fits(position, shape[:length]) for length in (2, 3, 4))


class BlockReader(FileSource, Kernel):
    """Its inner position is an offset in the block, and the size and content hash of its file.

    Those guard the file in use, wherever the source stands. In a block that lanes share, the number
    of rows before this lane's next comes last.
    """

    counts: list[int]
    """The number of blocks of each file."""

    @cached_property
    def traits(self) -> Traits:
        return Traits(costly=True, expands=True, unbounded=True, may_run_early=not self.is_remote)

    def prefetch(self, index: int, block: int, offset: int | None, context: Context) -> None:
        """Starts to fetch what `read_block` will read of a remote file."""
        raise NotImplementedError

    def follows_on(self, index: int, block: int) -> bool:
        """Whether the request for the block before goes on through this one."""
        return False

    def is_quick_to_reopen(self, index: int) -> bool:
        """Whether a block of this file opens at any position with nothing before that read."""
        return False

    def next_cut(self, index: int) -> int:
        if not self.is_remote:
            return index
        return self._cuts[bisect_left(self._cuts, min(index, self.block_count))]

    @cached_property
    def _cuts(self) -> list[int]:
        """A split takes whole requests, and several small ones, so that it can make them early."""
        cuts, size, most = [0], 0, min(_MOST_PREFETCHED, self.block_count // _LEAST_SPLITS)
        for number in range(self.block_count):
            block = self.locate(number)
            if (
                number
                and not self.follows_on(*block)
                and (size >= _PREFETCHED_BYTES or number - cuts[-1] >= most)
            ):
                cuts.append(number)
                size = 0
            size += self.block_size(*block)[0]
        return [*cuts, self.block_count]

    def _prefetch_after(self, reader: Reader, share: BlockShare, context: Context) -> Reading[None]:
        """The next request, and further ones for as long as they are small."""
        size = 0
        yield from reader.fill(_MOST_PREFETCHED)
        for number in reader.peek().slice(0, min(reader.available, _MOST_PREFETCHED)).column.rows():
            if number >= len(share.blocks) or size >= min(
                _PREFETCHED_BYTES, 4 * context.chunk_bytes
            ):
                break
            block = self.locate(share.blocks[number])
            size += self.block_size(*block)[0]
            if not self.follows_on(*block):
                self.prefetch(*block, None, context)

    def read_block(
        self, index: int, block: int, offset: int | None, sharder: RowSharder, context: Context
    ) -> Chunks:
        """The elements of one block of file `index`. Their positions are offsets in the block."""
        raise NotImplementedError

    def block_size(self, index: int, block: int) -> tuple[int, float]:
        """About how many bytes it has, and how many lie between two offsets. The file alone decides."""
        raise NotImplementedError

    def with_separate_blocks(self) -> "BlockReader":
        """The same source, with blocks that can each be read without any part of another."""
        return self

    @cached_property
    def _firsts(self) -> list[int]:
        return [0, *accumulate(self.counts)]

    @property
    def block_count(self) -> int:
        return self._firsts[-1]

    def locate(self, number: int) -> tuple[int, int]:
        """A block's file, and its number in that."""
        index = bisect_right(self._firsts, number) - 1
        return index, number - self._firsts[index]

    def in_lanes(self, lanes: LaneSharder) -> Node:
        return self.with_separate_blocks()

    def share_of(self, lane: Lane) -> BlockShare:
        first, count = (lane.number - lane.passes) % lane.total, self.block_count
        if count >= lane.total or not count:
            return BlockShare(range(first, count, lane.total))
        skip, block = divmod(first, count)
        return BlockShare(range(block, block + 1), skip, len(range(block, lane.total, count)))

    def position_shape(self, position: Position) -> Any:
        return [self.input, is_block_position]

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        share = self.share_of(context.lane)
        while numbers := (yield from reader.read(1)):
            if (number := int(numbers.column.rows()[0])) >= len(share.blocks):
                return True
            outer = positions.within(numbers.positions, 0)
            with Reader(self.open_block(share.blocks[number], share, inner, context)) as rows:
                # A lane may be long in coming to its second block, or never do so.
                if self.is_remote and (context.lane.total == 1 or (number and inner is None)):
                    self.prefetch(*self.locate(share.blocks[number]), inner and inner[0], context)
                    yield from self._prefetch_after(reader, share, context)
                yield from rows.relay(partial(positions.listed, outer))
            inner = None
        return None

    def open_block(
        self, number: int, share: BlockShare, inner: Position, context: Context
    ) -> Cursor:
        """The lane's rows of one block, from an inner position on, and with inner positions."""
        return within_room(partial(self._own_rows, number, share), inner, context)

    def _own_rows(
        self, number: int, share: BlockShare, inner: Position, context: Context
    ) -> Chunks:
        index, block = self.locate(number)
        file = self.file_list[index]
        sample = self.sample_of([file])
        fresh: list[Any] = [None, file.size, sample, share.skip]
        saved = block_position(inner or [], sample)
        offset, size, content_hash, skip = saved + fresh[len(saved) :]
        try:
            if size != file.size:
                raise CheckpointError(
                    f"{file} had {size:,} bytes when the state was saved, and now has {file.size:,}"
                )
            check_content_hashes([sample], [content_hash])
        except CheckpointError as error:
            yield Chunk.of_misfit(str(error))
            return
        guards = [positions.fixed(size), positions.fixed(sample)]
        guards += [partial(_rows_to_skip, share.step)] if share.step > 1 else []
        sharder = RowSharder(skip % share.step, share.step)
        with Reader(self.read_block(index, block, offset, sharder, context)) as rows:
            yield from rows.relay(lambda offsets: positions.listed(offsets, *guards))
