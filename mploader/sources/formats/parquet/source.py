"""`from_parquet`."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np

from mploader.data.columns.types import Array, Column, Rows
from mploader.data.elements.spec import common
from mploader.errors import SourceError
from mploader.graph import Chunk, Chunks, Context, Request, positions
from mploader.graph.chunk_sizing import CHUNK_ELEMENTS
from mploader.graph.cursor import Pause
from mploader.graph.lane import Held, Need
from mploader.graph.node import UNKNOWN, HasSchema
from mploader.graph.origins import Location
from mploader.io.damage import Damage, is_transient, require, source_failure
from mploader.io.recent import Recent
from mploader.io.remote.downloads import ByteRange
from mploader.order.keys import record_ids
from mploader.order.shares import Weights
from mploader.sources.formats.parquet.filters import check_filters, filter_settings
from mploader.sources.formats.parquet.folders import Paths, find_parquet
from mploader.sources.formats.parquet.int96 import check_microseconds
from mploader.sources.formats.parquet.row_sizes import MOST_RUN_ROWS, largest_row_bytes
from mploader.sources.formats.parquet.selection import Selection, Wanted
from mploader.sources.formats.parquet.survey import (
    Footer,
    RowGroup,
    column_spans,
    footer_of,
    rows_in,
    selections_of,
    survey_files,
)
from mploader.sources.records.blocks import BlockReader, over_blocks
from mploader.sources.records.shares import BlockPart, Blocks, Group, RowSharder

_READ_BUFFER_BYTES = 1 << 16
"""For each column."""
_LEAST_RUN_BYTES = 1 << 20
_LEAST_RUN_CEILING, _RUN_CEILING = 16 << 20, 64 << 20
"""What the shortest and the longest run may take, if each of their rows is as large as any can be."""
_DECODED_FOR_EACH_STORED = 4
"""How much larger than in the file a run may be, before it gets fewer rows for that."""
_PARSED_FOR_EACH_STORED = 8
"""A footer's size in memory, and the time that it takes, against its bytes."""

_ROW_GROUPS = Need(
    "open row groups of Parquet",
    "read fewer columns, give shuffle_blocks a smaller window, or write smaller row groups",
)

_FOOTERS_KEPT = 16  # One may take megabytes.
_footers = Recent(lambda: _FOOTERS_KEPT)
_decoded_row_bytes = Recent(lambda: 256)
"""For each file, in a list: as last measured. A footer does not tell, where values repeat."""

_largest_rows = Recent(lambda: 4096)
"""For each row group, which may be opened many times."""
_checked_int96 = Recent(lambda: 4096)


def from_parquet(
    paths: Paths, wanted: Wanted, max_record_bytes: int, name: str | None
) -> "Parquet":
    library = require("pyarrow.parquet", "pyarrow", "from_parquet")
    if wanted.filters is not None:
        check_filters(wanted.filters)
    listing = find_parquet(paths)
    opener = partial(library.ParquetFile, coerce_int96_timestamp_unit=wanted.int96_unit or "us")
    files, footers = survey_files(listing, wanted, opener)
    counts = [len(footer.groups) if isinstance(footer, Footer) else 1 for footer in footers]
    arguments = paths._replace(all_files=True), wanted._replace(unify=False), max_record_bytes, name
    return Parquet(
        inputs=over_blocks(sum(counts)),
        file_list=tuple(files),
        counts=counts,
        footers=footers,
        wanted_settings=filter_settings(wanted.filters),
        max_record_bytes=max_record_bytes,
        opener=opener,
        listing=partial(from_parquet, *arguments) if listing.follows_log else None,
        name=name,
    )


def _errors_of_files() -> tuple[type[Exception], ...]:
    """What a damaged or unreachable file raises, down to values that Python has no object for."""
    from pyarrow import ArrowException

    return ArrowException, Damage, SourceError, OSError, EOFError, ValueError, OverflowError


class _RunSizes(NamedTuple):
    """A run has a multiple of `least` rows, up to `most`, and if it can, `nbytes` once decoded."""

    least: int
    most: int
    nbytes: int

    def rows(self, decoded_row_bytes: int) -> int:
        fitting = min(self.most, self.nbytes // max(1, decoded_row_bytes))
        return self.least * max(1, fitting // self.least)


class Parquet(BlockReader, HasSchema):
    """A block is a row group, and an offset in it is a count of rows."""

    kind = "from_parquet"

    footers: list[Footer | SourceError]
    """For each file; or why it cannot be read."""
    wanted_settings: str
    max_record_bytes: int
    listing: Callable[[], "Parquet"] | None
    """If a Delta table's log has left out files, it makes the source that has those too."""
    opener: Any
    """pyarrow's class. Holding it has pyarrow imported once, before workers are forked."""

    @cached_property
    def cardinality(self) -> int:
        is_filtered = any(selection.tests_rows for selection in selections_of(self.footers))
        return UNKNOWN if is_filtered else self._rows_before[-1]

    @property
    def settings(self) -> str:
        return self.wanted_settings

    @property
    def schema(self) -> Any:
        """Field by field, as far as the files agree."""
        queries = dict.fromkeys(selection.query for selection in selections_of(self.footers))
        schemas = [query.schema for query in queries]
        keys = dict.fromkeys(key for schema in schemas for key in schema)
        return {
            key: common([schema[key] for schema in schemas if key in schema]) for key in keys
        } or None

    def _group(self, index: int, block: int) -> RowGroup:
        footer = self.footers[index]
        return footer.groups[block] if isinstance(footer, Footer) else RowGroup(1, 1)

    def groups(self) -> list[Group]:
        """Row groups weigh their rows. Their bytes depend on the encoding, and on columns that go unread."""
        blocks, counts = Blocks.of(range(len(self.counts)), self.counts), enumerate(self.counts)
        rows = [self._group(index, block).rows for index, count in counts for block in range(count)]
        weights = Weights(len(rows), 1, np.arange(len(rows)), np.maximum(1, rows), can_enter=False)
        return [Group(blocks, weights)] if rows else []

    def part_size(self, part: BlockPart) -> tuple[int, float]:
        rows, nbytes, *_ = self._group(part.file, part.block)
        return nbytes, max(1, nbytes) / max(1, rows)

    def offsets_in_file(self, part: BlockPart) -> tuple[int, float]:
        index, block = part.file, part.block
        each = self.file_list[index].size // self.counts[index]
        return block * each, each / max(1, self._group(index, block).rows)

    def read_block(
        self, part: BlockPart, offset: int | None, sharder: RowSharder, context: Context
    ) -> Chunks:
        index, block, _ = part
        footer, file = self.footers[index], self.file_list[index]
        size, _, is_ruled_out, _ = self._group(index, block)
        first = rows_in(footer, block) if block else 0
        row, wanted = 0, offset or 0

        def chunk_of(column: Column, failed: bool = False) -> Chunk:
            numbers = first + row + np.arange(len(column))
            keys = Request(record_ids(index, numbers), context.pass_key).keys(context)
            origins = numbers + self._rows_before[index]
            if context.is_inner(self):
                origins = context.origins_in(Location(str(file), "row"), numbers + 1)
            return Chunk(column, keys, origins, positions.counted(row), failed)

        if wanted >= size or is_ruled_out:
            return
        try:
            if not isinstance(footer, Footer):
                raise SourceError(str(footer))
            if isinstance(selection := footer.selection, Damage):
                raise Damage(str(selection))
            for start, column, mask in self._runs(index, block, wanted, selection, context):
                if column is None:
                    row = max(row, start)
                    yield Pause.BUSY
                    continue
                row, rows = start, np.arange(max(0, wanted - start), len(column))
                rows = rows if mask is None else rows[mask[rows]]
                rows, chunk = rows[sharder.own_rows(len(rows))], chunk_of(column)
                row += len(column)
                yield chunk if len(rows) == len(chunk) else chunk.take(rows)
        except Exception as error:
            failure = source_failure(f"{file}, rows {first + row + 1} to {first + size}", error)
            yield chunk_of(Rows([failure]), True).at(positions.counted(row, size - row))

    @cached_property
    def _rows_before(self) -> list[int]:
        return [0, *accumulate(map(rows_in, self.footers))]

    def _runs(
        self, index: int, group: int, wanted: int, selection: Selection, context: Context
    ) -> Iterator[tuple[int, Column | None, Array | None]]:
        """The first row, the rows and the filter's verdicts of each run. Before `wanted`, only the next row.

        Damage is looked for in runs whose size the file fixes, so that it costs the same rows
        whatever the budget.
        """
        rows, nbytes, *_ = self._group(index, group)
        row_bytes = max(1, nbytes // max(1, rows))
        measure = partial(self._largest_row, index, group, selection.stored_names, context)
        largest = _largest_rows.get(context.op(self), (index, group), measure)
        largest = max(1, largest + selection.added_row_bytes)
        if selection.query.wanted.int96_unit is None:
            check = partial(self._check_int96, index, group, selection.stored_names, context)
            _checked_int96.get(context.op(self), (index, group), check)
        least = min(CHUNK_ELEMENTS, _LEAST_RUN_BYTES // row_bytes, _LEAST_RUN_CEILING // largest)
        least, room = max(1, least), context.chunk_bytes // (4 if context.fan_in > 1 else 2)
        most = min(MOST_RUN_ROWS, room // row_bytes, _RUN_CEILING // largest)
        for size in dict.fromkeys([least * max(1, most // least), least]):
            start, sizes = 0, _RunSizes(least, size, room * _DECODED_FOR_EACH_STORED)
            try:
                for count, arrays in self._batches(index, group, selection, sizes, context):
                    if start + count <= wanted:
                        yield start + count, None, None
                    else:
                        yield start, selection.column(arrays, count), selection.mask(arrays)
                    start += count
                return
            except _errors_of_files() as error:
                if size == least or is_transient(error):
                    raise
                wanted = max(wanted, start)

    def _metadata(self, index: int, context: Context) -> Any:
        def read() -> Any:
            with footer_of(self.file_list[index]) as stream:
                return self.opener(stream).metadata

        return _footers.get(context.op(self), index, read)

    def prefetch(self, part: BlockPart, offset: int | None, context: Context) -> None:
        index, block, _ = part
        file, footer, group = self.file_list[index], self.footers[index], self._group(index, block)
        if file.remote is None or group.is_ruled_out or (offset or 0) >= group.rows:
            return
        if isinstance(footer, Footer) and isinstance(footer.selection, Selection):
            with suppress(*_errors_of_files()):  # Reading the block will meet it again.
                metadata = self._metadata(index, context)
                file.prefetch(
                    column_spans(file, metadata, block, footer.selection.stored_names, context)
                )

    def _reader(self, stream: Any, footer: Any, **options: Any) -> Any:
        return self.opener(
            stream,
            metadata=footer,
            buffer_size=_READ_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
            **options,
        )

    def _largest_row(self, index: int, group: int, names: list[str], context: Context) -> int:
        footer, file = self._metadata(index, context), self.file_list[index]

        def read(columns: list[str], dictionaries: list[int], rows: int) -> Any:
            with file.raw(column_spans(file, footer, group, names, context), peek=True) as stream:
                parquet = self._reader(stream, footer, read_dictionary=dictionaries)
                yield from parquet.iter_batches(rows, [group], columns, use_threads=False)

        return largest_row_bytes(footer, group, names, self.max_record_bytes, read)

    def _check_int96(self, index: int, group: int, names: list[str], context: Context) -> bool:
        footer, file = self._metadata(index, context), self.file_list[index]

        def read(leaf: str, unit: str) -> Iterator[Any]:
            with file.raw(column_spans(file, footer, group, [leaf], context), peek=True) as stream:
                parquet = self._reader(stream, footer, coerce_int96_timestamp_unit=unit)
                yield from parquet.iter_batches(CHUNK_ELEMENTS, [group], [leaf], use_threads=False)

        return check_microseconds(footer, group, names, read)

    def _batches(
        self, index: int, group: int, selection: Selection, sizes: _RunSizes, context: Context
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """The length and the arrays of each run."""
        from pyarrow import total_allocated_bytes

        footer, file = self._metadata(index, context), self.file_list[index]
        names, partition = selection.stored_names, cast(Footer, self.footers[index]).partition
        spans, before = column_spans(file, footer, group, names, context), total_allocated_bytes()
        decoded = _decoded_row_bytes.get(context.op(self), index, lambda: [sizes.nbytes])
        with file.raw(spans) as stream:
            parquet, first = self._reader(stream, footer), sizes.rows(decoded[0])
            for batch in parquet.iter_batches(first, [group], names, use_threads=False):
                arrays = selection.arrays_of(batch, partition)
                nbytes = sum(array.get_total_buffer_size() for array in arrays.values())
                decoded[0] = nbytes // max(1, batch.num_rows)
                parquet.reader.set_batch_size(sizes.rows(decoded[0]))
                if context.room is not None and context.room.own is None:
                    # Pages and dictionaries are as large as the writer made them, so we measure.
                    nbytes = max(nbytes, total_allocated_bytes() - before)
                    context.room.note(self._held(footer, group, spans, nbytes, decoded[0]))
                yield batch.num_rows, arrays

    def _held(
        self, footer: Any, group: int, spans: list[ByteRange], nbytes: int, row_bytes: int
    ) -> Held:
        """A row group opens only at its first row. One that is remote is never fetched twice."""
        is_shared = len(self.file_list) <= _FOOTERS_KEPT
        parsed = 0 if is_shared else footer.serialized_size * _PARSED_FOR_EACH_STORED
        ahead = sum(min(span.end - span.start, span.ahead + span.keep) for span in spans)
        reopening = math.inf if spans else footer.row_group(group).num_rows * row_bytes + parsed
        return Held(_ROW_GROUPS, nbytes + ahead + parsed, reopening, row_bytes)
