"""Sources that are streams: kernels over the numbers of the blocks that their files are cut into."""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate
from typing import Any

from mploader.errors import CheckpointError
from mploader.graph import Chunk, Chunks, Context, Position, Reader, positions
from mploader.graph.fingerprint import check_evidence
from mploader.graph.kernel import Kernel, Transformed
from mploader.graph.node import Node, Traits
from mploader.graph.position_shapes import COUNT, anything, fits, optional
from mploader.sources.file_source import FileSource
from mploader.sources.memory.range import Range


def over_blocks(count: int) -> tuple[Node]:
    return (Range(count=count, name="parts of files"),)


class BlockReader(FileSource, Kernel):
    """Its inner position is a place in the block, and the size and evidence of its file.

    Those guard the file in use, wherever the source stands. Format 1 has no evidence.
    """

    traits = Traits(costly=True, expands=True, unbounded=True)

    counts: list[int]
    """The number of blocks of each file."""

    def read_block(self, index: int, block: int, place: int | None, context: Context) -> Chunks:
        """The elements of one block of file `index`. Their positions are places in the block."""
        raise NotImplementedError

    @cached_property
    def _firsts(self) -> list[int]:
        return [0, *accumulate(self.counts)]

    def position_shape(self, position: Position) -> Any:
        return [
            self.input,
            optional(
                lambda inner: fits(inner, [COUNT, COUNT]) or fits(inner, [COUNT, COUNT, anything])
            ),
        ]

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        while block := (yield from reader.read(1)):
            number = int(block.column.rows()[0])
            index = bisect_right(self._firsts, number) - 1
            file, outer = self.file_list[index], positions.within(block.positions, 0)
            sample = self.sample_of([file])
            (place, size, *evidence), inner = inner or (None, file.size), None
            try:
                if size != file.size:
                    raise CheckpointError(
                        f"{file} had {size:,} bytes when the state was saved, and now has {file.size:,}"
                    )
                check_evidence([sample], evidence or [sample])
            except CheckpointError as error:
                yield Chunk.of_misfit(str(error))
                return True
            guards = positions.fixed(size), positions.fixed(sample)
            with Reader(
                self.read_block(index, number - self._firsts[index], place, context)
            ) as rows:
                while chunk := (yield from rows.read()):
                    yield chunk.at(
                        positions.listed(outer, positions.listed(chunk.positions, *guards))
                    )
        return None
