"""Sources that are streams: kernels over the numbers of the blocks that their files are cut into."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from mploader.checkpoint.file_hashes import FileHashes, FileInUse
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
from mploader.sources.records.shares import BlockPart, Blocks, BlockShare, Group, RowSharder, Shares

_MOST_PREFETCHED, _PREFETCHED_BYTES = 8, 1 << 23
_LEAST_SPLITS = 16


def over_blocks(count: int) -> tuple[Node]:
    return (Range(count=count, name="parts of files"),)


def _in_use(sample: FileHashes, start: int, scale: float, offset: int | None) -> FileInUse:
    return FileInUse(sample, start + int((offset or 0) * scale))


def is_block_position(position: Position) -> bool:
    shape = [COUNT, COUNT, anything, COUNT]
    return position is None or any(fits(position, shape[:length]) for length in (2, 3, 4))


class BlockReader(FileSource, Kernel):
    """Its inner position is an offset in the block, and the size and content hash of its file.

    Those guard the file in use, wherever the source stands. In a block that lanes share, the position
    of the `RowSharder` comes last.
    """

    counts: list[int]
    """The number of blocks of each file."""
    separate: bool = False
    """Whether neighbouring blocks, which one request could fetch, are read at different times."""
    sharing: type[Shares] = Shares
    """The rule by which lanes get its blocks."""

    @cached_property
    def traits(self) -> Traits:
        return Traits(costly=True, expands=True, unbounded=True, may_run_early=not self.is_remote)

    def prefetch(self, part: BlockPart, offset: int | None, context: Context) -> None:
        """Starts to fetch what `read_block` will read of a remote file."""
        raise NotImplementedError

    def follows_on(self, part: BlockPart) -> bool:
        """Whether the request for the block before goes on through this one."""
        return False

    def is_quick_to_reopen(self, index: int) -> bool:
        """Whether a block of this file opens at any position with nothing before that read."""
        return False

    def next_cut(self, index: int) -> int:
        if not self.is_remote:
            return index
        count = self.block_count
        return min(count, self._cuts[bisect_left(self._cuts, min(index, count))])

    @cached_property
    def _cuts(self) -> Sequence[int]:
        """A split takes whole requests, and several small ones, so that it can make them early."""
        cuts, size, most = [0], 0, min(_MOST_PREFETCHED, self.block_count // _LEAST_SPLITS)
        if self.separate:  # Each lane has other blocks under these numbers, so go by the mean size.
            mean = 1 + sum(file.size for file in self.file_list) // self.block_count
            step = max(1, min(most, _PREFETCHED_BYTES // mean))
            return range(0, self.block_count + step, step)
        for number in range(self.block_count):
            part = self._blocks.part(number)
            if (
                number
                and not self.follows_on(part)
                and (size >= _PREFETCHED_BYTES or number - cuts[-1] >= most)
            ):
                cuts.append(number)
                size = 0
            size += self.part_size(part)[0]
        return [*cuts, self.block_count]

    def _prefetch_after(self, reader: Reader, share: BlockShare, context: Context) -> Reading[None]:
        """The next request, and further ones for as long as they are small."""
        size = 0
        yield from reader.fill(_MOST_PREFETCHED)
        numbers = reader.peek().slice(0, min(reader.available, _MOST_PREFETCHED)).column.rows()
        for part in share.parts(int(numbers[0]), len(numbers)) if numbers else ():
            if size >= min(_PREFETCHED_BYTES, 4 * context.chunk_bytes):
                break
            size += self.part_size(part)[0]
            if not self.follows_on(part):
                self.prefetch(part, None, context)

    def read_block(
        self, part: BlockPart, offset: int | None, sharder: RowSharder, context: Context
    ) -> Chunks:
        """The elements of one part of a block. Their positions are offsets in the block."""
        raise NotImplementedError

    def part_size(self, part: BlockPart) -> tuple[int, float]:
        """About how many bytes it takes to read, and how many lie between two offsets.

        The file alone decides.
        """
        raise NotImplementedError

    def fraction_before(self, part: BlockPart, offset: int) -> float:
        """About how much of a part lies before an offset. 0 if only reading on could tell."""
        raise NotImplementedError

    def groups(self) -> list[Group]:
        """All of its blocks, with the weights by which lanes share them. The files alone decide."""
        raise NotImplementedError

    def offsets_in_file(self, part: BlockPart) -> tuple[int, float]:
        """About which byte of the file a block's offset 0 is, and how many lie between two offsets."""
        return 0, 1.0

    def with_separate_blocks(self) -> "BlockReader":
        """The same source, with blocks that can each be read without any part of another."""
        return self

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks.of(range(len(self.counts)), self.counts)

    @property
    def block_count(self) -> int:
        return self._blocks.total

    @cached_property
    def _shares(self) -> Shares:
        return self.sharing(self._blocks)

    def in_lanes(self, lanes: LaneSharder) -> Node:
        return self.with_separate_blocks()

    def share_of(self, lane: Lane, seed: int | None = None) -> BlockShare:
        """`seed` is that of the pass's order, if the blocks are shuffled."""
        return self._shares.of(lane, seed, self.groups)

    def fraction_read(self, position: Position, context: Context) -> float:
        """Of this lane's pass."""
        return self.fraction_of(self.share_of(context.lane), position[0] or 0, [position[1]])

    def fraction_of(self, share: BlockShare, first: int, inners: list[Position]) -> float:
        """How much of a share has been read, where its parts from `first` on stand at `inners`."""
        pairs = zip(share.parts(first, len(inners)), inners, strict=False)
        within = [min(1, self.fraction_before(part, inner[0])) for part, inner in pairs if inner]
        return min(1, (first + sum(within)) / max(1, share.count))

    def position_shape(self, position: Position) -> Any:
        return [self.input, is_block_position]

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        share = self.share_of(context.lane)
        while numbers := (yield from reader.read(1)):
            number = int(numbers.column.rows()[0])
            if not (parts := share.parts(number, 1)):
                return True
            outer = positions.within(numbers.positions, 0)
            with Reader(self.open_block(parts[0], share, inner, context)) as rows:
                # A lane may be long in coming to its second block, or never do so.
                if self.is_remote and (context.lane.total == 1 or (number and inner is None)):
                    self.prefetch(parts[0], inner and inner[0], context)
                    yield from self._prefetch_after(reader, share, context)
                yield from rows.relay(partial(positions.listed, outer))
            # A reader that has wanted a whole block is likely to want the next.
            inner, context = None, context._replace(ramps_up=context.ramps_up and bool(inner))
        return None

    def open_block(
        self, part: BlockPart, share: BlockShare, inner: Position, context: Context
    ) -> Cursor:
        """The lane's rows of one block, from an inner position on, and with inner positions."""
        return within_room(partial(self._own_rows, part, share), inner, context)

    def _own_rows(
        self, part: BlockPart, share: BlockShare, inner: Position, context: Context
    ) -> Chunks:
        file = self.file_list[part.file]
        in_use = partial(_in_use, self.sample_of([file]), *self.offsets_in_file(part))
        fresh: list[Any] = [None, file.size, in_use(None), None]
        saved = block_position(inner or [], in_use(None))
        offset, size, content_hash, rows_before = saved + fresh[len(saved) :]
        try:
            if size != file.size:
                raise CheckpointError(
                    f"{file} had {size:,} bytes when the state was saved, and now has {file.size:,}"
                )
            check_content_hashes([in_use(offset)], [content_hash])
        except CheckpointError as error:
            yield Chunk.of_misfit(str(error))
            return
        sharder = share.sharder(part, rows_before)

        def guarded(offsets: positions.Positions) -> positions.Positions:
            guards = positions.fixed(size), positions.applied(in_use, offsets)
            return positions.listed(offsets, *guards, *sharder.positions())

        with Reader(self.read_block(part, offset, sharder, context)) as rows:
            yield from rows.relay(guarded)
