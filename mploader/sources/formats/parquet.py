"""`from_parquet`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from mploader.columns.arrow import from_arrow
from mploader.columns.types import Column, Record, Rows
from mploader.determinism.record_ids import record_ids
from mploader.elements.structure import Layout
from mploader.errors import SourceError
from mploader.graph import Chunk, Chunks, Context, Request, positions
from mploader.graph.chunk_sizing import CHUNK_ELEMENTS
from mploader.graph.node import Node
from mploader.graph.origins import Place
from mploader.sources.formats.column_names import column_index
from mploader.sources.io.damage import lasting, require, source_failure
from mploader.sources.io.files import File
from mploader.sources.io.recent import Recent
from mploader.sources.records.blocks import BlockReader, RowDealer, over_blocks

_READ_BUFFER_BYTES = 1 << 20
_FOOTERS_AT_ONCE = 16

_footers = Recent(lambda: 4)  # One may take megabytes.


class RowGroup(NamedTuple):
    rows: int
    nbytes: int


def _rows_in(groups: Sequence[RowGroup] | SourceError) -> int:
    """A file that cannot be read has one failure."""
    return 1 if isinstance(groups, SourceError) else sum(group.rows for group in groups)


def from_parquet(files: tuple[File, ...], columns: Sequence[str] | None, name: str | None) -> Node:
    opener = require("pyarrow.parquet", "pyarrow", "from_parquet").ParquetFile

    def groups_of(file: File) -> list[RowGroup] | SourceError:
        try:
            with file.raw() as stream:
                footer = opener(stream).metadata
                groups = map(footer.row_group, range(footer.num_row_groups))
                return [RowGroup(group.num_rows, group.total_byte_size) for group in groups]
        except Exception as error:
            return lasting(file, error)

    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as threads:
        groups = list(threads.map(groups_of, files))
    counts = [len(rows) if isinstance(rows, list) else 1 for rows in groups]
    return Parquet(
        inputs=over_blocks(sum(counts)),
        file_list=files,
        counts=counts,
        groups=groups,
        columns=columns,
        opener=opener,
        name=name,
    )


class Parquet(BlockReader):
    """A block is a row group, and a place in it is a count of rows."""

    kind = "from_parquet"

    groups: list[list[RowGroup] | SourceError]
    """For each file, its row groups; or why its footer cannot be read."""
    columns: Sequence[str] | None
    opener: Any
    """pyarrow's class. Holding it has pyarrow imported once, before workers are forked."""

    @cached_property
    def cardinality(self) -> int:
        return self._rows_before[-1]

    def _group(self, index: int, block: int) -> RowGroup:
        groups = self.groups[index]
        return groups[block] if isinstance(groups, list) else RowGroup(1, 1)

    def block_size(self, index: int, block: int) -> tuple[int, float]:
        rows, nbytes = self._group(index, block)
        return nbytes, max(1, nbytes) / max(1, rows)

    def read_block(
        self, index: int, block: int, place: int | None, dealer: RowDealer, context: Context
    ) -> Chunks:
        groups, file = self.groups[index], self.file_list[index]
        size = self._group(index, block).rows
        first = _rows_in(groups[:block]) if isinstance(groups, list) else 0
        row, wanted = 0, place or 0

        def chunk_of(column: Column, failed: bool = False) -> Chunk:
            numbers = first + row + np.arange(len(column))
            keys = Request(record_ids(index, numbers), context.pass_key).keys(context)
            origins = numbers + self._rows_before[index]
            if context.is_inner(self):
                origins = context.origins_in(Place(str(file), "row"), numbers + 1)
            return Chunk(column, keys, origins, positions.counted(row), failed)

        if wanted >= size:
            return
        try:
            if not isinstance(groups, list):
                raise SourceError(str(groups))
            for column in self._batches(file, index, block, context):
                chunk = chunk_of(column)
                row += len(chunk)
                chunk = chunk.after_replay(wanted - row + len(chunk))
                if dealer.step > 1:
                    chunk = chunk.take(np.arange(len(chunk))[dealer.deal(len(chunk))])
                yield chunk
        except Exception as error:
            failure = source_failure(f"{file}, rows {first + row + 1} to {first + size}", error)
            yield chunk_of(Rows([failure]), True).at(positions.counted(row, size - row))

    @cached_property
    def _rows_before(self) -> list[int]:
        return [0, *accumulate(map(_rows_in, self.groups))]

    def _batches(self, file: File, index: int, group: int, context: Context) -> Any:
        with file.raw() as stream:
            footer = _footers.get(context.op(self), index, lambda: self.opener(stream).metadata)
            parquet = self.opener(
                stream,
                metadata=footer,
                buffer_size=_READ_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            own = parquet.schema_arrow.names
            keys = tuple(own if self.columns is None else self.columns)
            names = [own[column_index(own, key)] for key in keys]
            info = parquet.metadata.row_group(group)
            row_bytes = max(1, info.total_byte_size // max(1, info.num_rows))
            # Fixed by the file, so that damage costs the same rows whatever the budget.
            size = max(1, min(CHUNK_ELEMENTS, _READ_BUFFER_BYTES // row_bytes))
            for batch in parquet.iter_batches(size, [group], names, use_threads=False):
                fields = [from_arrow(batch.column(name)) for name in names]
                yield Record(Layout(dict, keys), fields, batch.num_rows)
