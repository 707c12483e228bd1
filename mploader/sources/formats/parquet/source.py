"""`from_parquet`."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from mploader.checkpoint.file_hashes import FileHashes
from mploader.data.columns.types import Array, Column, Rows
from mploader.data.elements.spec import common
from mploader.errors import SourceError
from mploader.graph import Chunk, Chunks, Context, lineage, positions
from mploader.graph.cursor import Pause
from mploader.graph.labels import Listed
from mploader.graph.node import UNKNOWN, HasSchema
from mploader.graph.origins import Location
from mploader.io.damage import Damage, require, source_failure
from mploader.io.files import File
from mploader.io.recent import Recent
from mploader.io.remote.commits import at_one_commit
from mploader.order.keys import record_ids
from mploader.order.shares import Weights
from mploader.sources.formats.parquet.filters import (
    check_filters,
    filter_settings,
    with_letters_joined,
)
from mploader.sources.formats.parquet.folders import Listing, Paths, find_parquet
from mploader.sources.formats.parquet.row_group import RowGroupReader, errors_of_files
from mploader.sources.formats.parquet.selection import Selection, Wanted
from mploader.sources.formats.parquet.survey import (
    Footer,
    RowGroup,
    footer_of,
    rows_in,
    selections_of,
    survey_files,
)
from mploader.sources.records.blocks import BlockReader, over_blocks
from mploader.sources.records.shares import BlockPart, Blocks, Group, RowSharder

_PARSED_FOR_EACH_STORED = 8
"""A footer's size in memory, and the time that it takes, against its bytes."""
_FOOTERS_KEPT = 16  # One may take megabytes.
_footers = Recent(lambda: _FOOTERS_KEPT)


def from_parquet(
    paths: Paths, wanted: Wanted, max_record_bytes: int, name: str | None
) -> "Parquet":
    require("pyarrow.parquet", "pyarrow", "from_parquet")
    if wanted.filters is not None:
        check_filters(wanted.filters)
    listing = find_parquet(paths._replace(options=at_one_commit(paths.options)))
    arguments = paths._replace(all_files=True), wanted._replace(unify=False), max_record_bytes, name
    with_all_files = partial(from_parquet, *arguments) if listing.follows_log else None
    return from_parquet_files(listing, wanted, max_record_bytes, name, with_all_files)


def from_parquet_files(
    listing: Listing,
    wanted: Wanted,
    max_record_bytes: int,
    name: str | None,
    with_all_files: Callable[[], "Parquet"] | None = None,
) -> "Parquet":
    library = require("pyarrow.parquet", "pyarrow", "from_parquet")
    opener = partial(library.ParquetFile, coerce_int96_timestamp_unit=wanted.int96_unit or "us")
    files, footers = survey_files(listing, wanted, opener)
    counts = [len(footer.groups) if isinstance(footer, Footer) else 1 for footer in footers]
    return Parquet(
        inputs=over_blocks(sum(counts)),
        file_list=tuple(files),
        counts=counts,
        footers=footers,
        wanted_settings=filter_settings(wanted.filters),
        released_settings=filter_settings(with_letters_joined(wanted.filters)),
        max_record_bytes=max_record_bytes,
        opener=opener,
        listing=with_all_files,
        name=name,
    )


class Parquet(BlockReader, HasSchema):
    """A block is a row group, and an offset in it is a count of rows."""

    kind = "from_parquet"

    footers: list[Footer | SourceError]
    """For each file; or why it cannot be read."""
    wanted_settings: str
    released_settings: str
    max_record_bytes: int
    listing: Callable[[], "Parquet"] | None
    """If a Delta table's log has left out files, it makes the source that has those too."""
    opener: Any
    """pyarrow's class. Holding it has pyarrow imported once, before workers are forked."""

    @cached_property
    def cardinality(self) -> int:
        is_filtered = any(selection.tests_rows for selection in selections_of(self.footers))
        return UNKNOWN if is_filtered else sum(map(rows_in, self.footers))

    @property
    def settings(self) -> str:
        return self.wanted_settings

    def sample_of(self, files: Sequence[File], brief: bool = True) -> FileHashes:
        sample = super().sample_of(files, brief)
        return dataclasses.replace(sample, released_settings=self.released_settings)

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

    def fraction_before(self, part: BlockPart, offset: int) -> float:
        return offset / max(1, self._group(part.file, part.block).rows)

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
        row, wanted, location = 0, offset or 0, Location(str(file), "row")
        first_id = int(record_ids(index, np.zeros(1, np.int64))[0])

        def chunk_of(column: Column, failed: bool = False) -> Chunk:
            numbers = range(first + row, first + row + len(column))
            ends = np.array([numbers.start, numbers.stop - 1])
            first_origin, last = (context.origins_in(location, ends + 1) - ends).tolist()
            labels = context.numbered(numbers, first_id, first_origin)
            if first_origin != last:  # A large file has several locations.
                labels = Listed(labels.keys, context.origins_in(location, np.array(numbers) + 1))
            return Chunk.of(column, labels, positions.counted(row), failed)

        if wanted >= size or is_ruled_out:
            return
        try:
            if not isinstance(footer, Footer):
                raise SourceError(str(footer))
            if isinstance(selection := footer.selection, Damage):
                raise Damage(str(selection))
            for start, column, mask in self._open(index, block, selection, context).runs(wanted):
                if column is None:
                    row = max(row, start)
                    yield Pause.BUSY
                    continue
                row = start
                chunk = _own_rows(chunk_of(column), max(0, wanted - start), mask, sharder)
                row += len(column)
                if context.execution.has_lineage:
                    rows = [first + chunk.positions(each, False) for each in range(len(chunk))]
                    chunk = lineage.of_source(self, context, chunk, rows, lineage.InFile(str(file)))
                yield chunk
        except Exception as error:
            failure = source_failure(f"{file}, rows {first + row + 1} to {first + size}", error)
            yield chunk_of(Rows([failure]), True).at(positions.counted(row, size - row))

    def _open(
        self, index: int, block: int, selection: Selection, context: Context
    ) -> RowGroupReader:
        file, is_shared = self.file_list[index], len(self.file_list) <= _FOOTERS_KEPT

        def read() -> Any:
            with footer_of(file) as stream:
                return self.opener(stream).metadata

        metadata = _footers.get(context.op(self), index, read)
        parsed = 0 if is_shared else metadata.serialized_size * _PARSED_FOR_EACH_STORED
        return RowGroupReader(
            file=file,
            metadata=metadata,
            group=block,
            selection=selection,
            partition=cast(Footer, self.footers[index]).partition,
            opener=self.opener,
            max_record_bytes=self.max_record_bytes,
            footer_bytes=parsed,
            owner=context.op(self),
            context=context,
        )

    def prefetch(self, part: BlockPart, offset: int | None, context: Context) -> None:
        index, block, _ = part
        file, footer, group = self.file_list[index], self.footers[index], self._group(index, block)
        if file.remote is None or group.is_ruled_out or (offset or 0) >= group.rows:
            return
        if isinstance(footer, Footer) and isinstance(footer.selection, Selection):
            with suppress(*errors_of_files()):  # Reading the block will meet it again.
                file.prefetch(self._open(index, block, footer.selection, context).spans)


def _own_rows(chunk: Chunk, first: int, mask: Array | None, sharder: RowSharder) -> Chunk:
    """Those from `first` on that pass the filters and are this lane's."""
    if mask is None and not sharder.spacings:
        return chunk.slice(first, len(chunk))
    rows = np.arange(first, len(chunk)) if mask is None else np.flatnonzero(mask[first:]) + first
    rows = rows[sharder.own_rows(len(rows))]
    return chunk if len(rows) == len(chunk) else chunk.take(rows)
