"""Files of records as a stream, which needs no scan."""

import numpy as np

from mploader.columns.types import Rows
from mploader.determinism.origins import file_origins
from mploader.graph import Chunk, Chunks, Context, Request, positions
from mploader.graph.cursor import Pause
from mploader.graph.node import Node
from mploader.sources.file_source import FileSource
from mploader.sources.io.files import File
from mploader.sources.records.blocks import BlockReader, over_blocks
from mploader.sources.records.file_reader import FileReader
from mploader.sources.records.format import NO_STOP, Format

# Checkpoints count blocks, so these two are fixed for good.
BLOCK_BYTES = 1 << 21
_FEW_FILES = 8


def from_records(files: tuple[File, ...], format: Format, name: str | None) -> Node:
    """Where a worker must walk a file to find a block's first record, only a few files are split."""
    split = format.finds_start or len(files) <= _FEW_FILES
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

    def file_reader(self, index: int, context: Context) -> FileReader:
        readers = context.op(self).memo
        if index not in readers:
            readers[index] = FileReader(self.file_list[index], self.format)
        reader: FileReader = readers[index]
        return reader


class RecordStream(BlockReader, RecordSource):
    """A block is a range of bytes or a whole file, and a place in it is an offset in the file."""

    def read_block(self, index: int, block: int, offset: int | None, context: Context) -> Chunks:
        reader = self.file_reader(index, context)
        stop = NO_STOP if block == self.counts[index] - 1 else (block + 1) * BLOCK_BYTES
        start = block * BLOCK_BYTES if offset is None else offset
        for raw in reader.read(start, stop, exact=offset is not None):
            if not raw.starts:
                yield Pause.BUSY
                continue
            elements, failed = reader.decode(raw.records, raw.starts)
            starts = np.array(raw.starts)
            origins = file_origins(index, starts)
            keys = Request(origins, context.pass_key).keys(context)
            yield Chunk(
                Rows(elements), keys, origins, positions.bounded(starts, np.array(raw.ends)), failed
            )
