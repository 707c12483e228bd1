"""Files of records as a stream, which needs no scan."""

import dataclasses
from collections import defaultdict

import numpy as np

from mploader.graph import Chunk, Chunks, Context, Request, lineage, positions
from mploader.graph.cursor import Pause
from mploader.graph.labels import Labels, Listed, Paired
from mploader.graph.node import Node
from mploader.io import recent
from mploader.io.files import File
from mploader.io.remote.downloads import ByteRange
from mploader.io.remote.fetching import streams_within
from mploader.order.constants import BLOCK_BYTES, FEW_FILES
from mploader.order.keys import record_ids
from mploader.order.shares import Weights
from mploader.sources.file_source import FileSource
from mploader.sources.records.blocks import BlockReader, over_blocks
from mploader.sources.records.counting import ByOffset, counted
from mploader.sources.records.file_reader import Broken, FileReader, remote_bytes_ahead
from mploader.sources.records.format import NO_STOP, OVERSHOOT_BYTES, Format, RawRecords
from mploader.sources.records.shares import BlockPart, Blocks, Group, RowSharder

_BLOCKS_A_REQUEST = 32


def from_records(files: tuple[File, ...], format: Format, name: str | None) -> Node:
    """Where a worker must walk a file to find a block's first record, only a few files are split."""
    split = format.finds_start or len(files) <= FEW_FILES
    counts = [
        max(1, -(-f.size // BLOCK_BYTES)) if split and format.can_seek(f) else 1 for f in files
    ]
    return RecordStream(
        inputs=over_blocks(sum(counts)), file_list=files, counts=counts, format=format, name=name
    )


class RecordSource(FileSource):
    format: Format

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.format.kind

    @property
    def settings(self) -> str:
        return self.format.settings

    def file_reader(self, index: int) -> FileReader:
        return FileReader(self.file_list[index], self.format)


class RecordStream(BlockReader, RecordSource):
    """A block is a range of bytes or a whole file, and an offset in it counts the file's bytes."""

    def with_separate_blocks(self) -> BlockReader:
        counts = self.counts if self.format.finds_start else [1] * len(self.file_list)
        return dataclasses.replace(
            self, inputs=over_blocks(sum(counts)), counts=counts, separate=True
        )

    def groups(self) -> list[Group]:
        """A byte of one compression says nothing of a byte of another, so each has its own group."""
        found = defaultdict[str | None, list[int]](list)
        for index, file in enumerate(self.file_list):
            found[file.compression].append(index)
        return list(map(self._group, found.values()))

    def _group(self, indices: list[int]) -> Group:
        blocks, files = Blocks.of(indices, self.counts), [self.file_list[i] for i in indices]
        lasts = np.array([file.size for file in files]) - (np.diff(blocks.firsts) - 1) * BLOCK_BYTES
        can_enter = self.format.finds_start and self.format.can_seek(files[0])
        # Some lane must get an empty file too, since it may be damaged.
        values = np.maximum(1, lasts)
        return Group(
            blocks, Weights(blocks.total, BLOCK_BYTES, blocks.firsts[1:] - 1, values, can_enter)
        )

    def _span(self, part: BlockPart) -> tuple[int, int]:
        """The offsets between which its records start."""
        first, (start, stop, _) = part.block * BLOCK_BYTES, part.portion
        if stop is None and part.block == self.counts[part.file] - 1:
            return first + start, NO_STOP
        return first + start, first + (BLOCK_BYTES if stop is None else stop)

    def _request_end(self, index: int, block: int) -> int:
        """The number of the first block that the request for this one does not cover."""
        if not self.format.finds_start:
            return self.counts[index]
        return block + 1 if self.separate else (block // _BLOCKS_A_REQUEST + 1) * _BLOCKS_A_REQUEST

    def follows_on(self, part: BlockPart) -> bool:
        index, block, _ = part
        is_remote = self.file_list[index].remote is not None
        return is_remote and block > 0 and self._request_end(index, block - 1) > block

    def is_quick_to_reopen(self, index: int) -> bool:
        return self.file_list[index].remote is None and self.format.can_seek(self.file_list[index])

    def prefetch(self, part: BlockPart, offset: int | None, context: Context) -> None:
        index, block, _ = part
        file, stop = self.file_list[index], self._request_end(index, block)
        start = self._span(part)[0] if offset is None else offset
        if file.remote is None or file.compression == "zip" or start >= NO_STOP:
            return
        if offset is None and block and not self.format.finds_start:
            return  # Where its first record starts is known only to the reader of the block before.
        start = max(0, start - 1) if self.format.can_seek(file) else 0
        last = part._replace(block=min(stop, self.counts[index]) - 1)
        end = min(file.size, self._span(last)[1] + OVERSHOOT_BYTES)
        goes_on, ahead = block < last.block, remote_bytes_ahead(context)
        streams = streams_within(context.room)
        file.prefetch([ByteRange(start, end, ahead, BLOCK_BYTES * goes_on, goes_on, streams)])

    def part_size(self, part: BlockPart) -> tuple[int, float]:
        start, stop = self._span(part)
        return min(stop, self.file_list[part.file].size) - start, 1.0

    def fraction_before(self, part: BlockPart, offset: int) -> float:
        if self.file_list[part.file].compression is not None:
            return 0
        return (offset - self._span(part)[0]) / max(1, self.part_size(part)[0])

    def read_block(
        self, part: BlockPart, offset: int | None, sharder: RowSharder, context: Context
    ) -> Chunks:
        index, (start, stop) = part.file, self._span(part)
        reader = recent.metadata.get(context.op(self), index, lambda: self.file_reader(index))
        start = start if offset is None else offset
        self.prefetch(part, offset, context)
        if context.execution.has_lineage and not self.format.can_seek(reader.file):
            records = counted(reader, start, stop, context)
        else:
            records = reader.read_within_room(start, stop, offset is not None, context)
        for raw in records:
            if sharder.spacings and raw.records and type(raw.records[0]) is not Broken:
                raw = raw.select(sharder.own_rows(len(raw.starts)))
            if not raw.records:
                yield Pause.BUSY
                continue
            labels = _labels(raw, index, reader, context)
            yield Pause.BUSY  # A chance to send the file's name, before a record can cause a crash.
            column, failed = reader.decode(raw, context)
            located = positions.bounded(raw.starts, raw.ends)
            yield self._traced(Chunk.of(column, labels, located, failed), raw, reader.file, context)

    def _traced(self, chunk: Chunk, raw: RawRecords, file: File, context: Context) -> Chunk:
        if raw.indices is not None:
            return lineage.of_source(self, context, chunk, raw.indices, lineage.InFile(str(file)))
        find = ByOffset(self.identity, file, self.format)
        return lineage.of_source(self, context, chunk, raw.starts, find)


def _labels(raw: RawRecords, index: int, reader: FileReader, context: Context) -> Labels:
    """A record's key comes of its offset, and its origin of its number, or else of its offset too."""
    starts, has_numbers = raw.starts, raw.numbers is not None
    numbers, location = starts if raw.numbers is None else raw.numbers, reader.location(has_numbers)
    outer_starts, outer_numbers = starts[[0, -1]], numbers[[0, -1]]
    first_id, last_id = (record_ids(index, outer_starts) - outer_starts).tolist()
    first, last = (context.origins_in(location, outer_numbers) - outer_numbers).tolist()
    if (
        first_id != last_id or first != last
    ):  # Ids wrap around, and a large file has several locations.
        keys = Request(record_ids(index, starts), context.pass_key).keys(context)
        return Listed(keys, context.origins_in(location, numbers))
    of_keys = context.numbered(starts, first_id, first)
    if not has_numbers:
        return of_keys
    in_a_row = range(int(numbers[0]), int(numbers[-1]) + 1)
    rows = in_a_row if len(in_a_row) == len(numbers) else numbers
    return Paired(of_keys, context.numbered(rows, first_origin=first))
