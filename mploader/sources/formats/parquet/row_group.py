"""Decoding one row group: at once where the budget allows, and else in runs.

The file is read and never mapped. That is within a few percent as fast, each read is checked for a
change to the file, and a file that is cut short cannot kill the process.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from mploader.data.columns.types import Array, Column
from mploader.errors import SourceError
from mploader.graph import Context
from mploader.graph.lane import Held, Need
from mploader.io.damage import Damage, is_transient
from mploader.io.files import File
from mploader.io.recent import Recent
from mploader.io.remote.downloads import ByteRange
from mploader.sources.formats.parquet.dictionary_page import (
    Dictionary,
    dictionary_of,
    size_of_dictionary,
)
from mploader.sources.formats.parquet.int96 import check_microseconds
from mploader.sources.formats.parquet.row_sizes import (
    SHORTEST_RUN_ROWS,
    RowSizes,
    longest_value,
    row_sizes,
)
from mploader.sources.formats.parquet.selection import Selection
from mploader.sources.formats.parquet.survey import column_spans

_READ_BUFFER_BYTES = 1 << 16
"""For each column, where a row group is decoded in runs."""
_LEAST_RUN_BYTES = 1 << 20
_MOST_RUN_ROWS = 1 << 17
_LEAST_RUN_CEILING, _RUN_CEILING = 16 << 20, 64 << 20
"""What the shortest and the longest run may take, if each of their rows is as large as any can be."""
_WORTH_A_COLUMN_BYTES = 1 << 14
"""Each column of a run has a fixed cost, so a wide table gets longer runs."""
_LARGE_DICTIONARY_BYTES = 1 << 15
_CACHED_BYTES = 1 << 19
"""Columns are decoded about so much at a time, so that their pages stay in the core's cache."""

_ROW_GROUPS = Need(
    "open row groups of Parquet",
    "read fewer columns, give shuffle_blocks a smaller window, or write smaller row groups",
)

_decoded_row_bytes = Recent(lambda: 256)
"""For each file, in a list: as last measured. A footer does not tell, where values repeat."""
_surveyed = Recent(lambda: 4096)
"""For each row group, which may be opened many times."""

Run = tuple[Column, Array | None]
"""Rows, and the filter's verdicts on them."""
Runs = Iterator[tuple[int, Callable[[], Run]]]
"""The length of each, and what makes it. One that a resume passes over is never made."""


def errors_of_files() -> tuple[type[Exception], ...]:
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


@dataclass(kw_only=True)
class RowGroupReader:
    file: File
    metadata: Any
    group: int
    selection: Selection
    partition: int
    opener: Any
    max_record_bytes: int
    footer_bytes: int
    """What the metadata takes, unless all readers share it."""
    owner: object
    """What is learned of the file is kept for as long as this lives."""
    context: Context
    _decoded: dict[str, Any] = field(default_factory=dict)
    """The columns that its survey has read as dictionaries."""

    @cached_property
    def spans(self) -> list[ByteRange]:
        return self._spans_of(self.selection.stored_names)

    def _spans_of(self, names: list[str]) -> list[ByteRange]:
        return column_spans(self.file, self.metadata, self.group, names, self.context)

    @cached_property
    def _rows(self) -> int:
        return int(self.metadata.row_group(self.group).num_rows)

    def runs(self, wanted: int) -> Iterator[tuple[int, Column | None, Array | None]]:
        """The first row, the rows and the filter's verdicts of each run. Before `wanted`, only the next row.

        Damage is looked for in runs whose size the file fixes, so that it costs the same rows
        whatever the budget.
        """
        for read in (ways := self._ways_to_read()):
            start = 0
            try:
                for count, make in read():
                    yield (
                        (start, *make()) if start + count > wanted else (start + count, None, None)
                    )
                    start += count
                return
            except errors_of_files() as error:
                if read is ways[-1] or is_transient(error):
                    raise
                wanted = max(wanted, start)

    def _ways_to_read(self) -> list[Callable[[], Runs]]:
        """The fastest that the budget allows, and last that which looks for damage."""
        context, added = self.context, self.selection.added_row_bytes
        sizes = _surveyed.get(self.owner, (self.partition, self.group), self._survey)
        stored = max(1, self.metadata.row_group(self.group).total_byte_size // max(1, self._rows))
        least = min(_LEAST_RUN_BYTES // stored, _LEAST_RUN_CEILING // max(1, sizes.largest + added))
        least = max(1, min(SHORTEST_RUN_ROWS, least))
        is_alone = context.fan_in == 1
        most_bytes = context.chunk_bytes * (2 if is_alone or context.room is None else 1)
        careful = partial(self._in_runs, _RunSizes(least, least, most_bytes))
        if sizes.whole + added * self._rows <= self._room_for_all():
            return [partial(self._at_once, sizes, least, most_bytes), careful]
        self._decoded.clear()
        for_columns = _WORTH_A_COLUMN_BYTES * len(self.selection.stored_names) * is_alone
        usual_bytes = min(most_bytes, max(most_bytes // (2 if is_alone else 4), for_columns))
        most = min(_MOST_RUN_ROWS, usual_bytes // sizes.mean, _RUN_CEILING // (sizes.bound + added))
        if most < 2 * least:
            return [careful]
        return [partial(self._in_runs, _RunSizes(least, most, most_bytes)), careful]

    def _room_for_all(self) -> int:
        """An open reader holds pages and dictionaries, which often take as much as their rows."""
        context = self.context
        if context.room is not None:
            return min(context.room.nbytes, 4 * context.execution.limits.chunk_bytes)
        return context.chunk_bytes * (4 if context.fan_in == 1 else 2)

    def _reader(self, stream: Any, buffer_size: int = _READ_BUFFER_BYTES, **options: Any) -> Any:
        return self.opener(
            stream,
            metadata=self.metadata,
            buffer_size=buffer_size,
            pre_buffer=False,
            page_checksum_verification=True,
            **options,
        )

    def _survey(self) -> RowSizes:
        """Raises if it has values that cannot be read as they are."""
        file, names = self.file, self.selection.stored_names

        def read(columns: list[str], dictionaries: list[int], rows: int) -> Any:
            with file.raw(self.spans, peek=True) as stream:
                parquet = self._reader(stream, read_dictionary=dictionaries)
                yield from parquet.iter_batches(rows, [self.group], columns, use_threads=False)

        def read_bytes(start: int, count: int) -> bytes:
            with file.raw(self.spans, peek=True) as stream:
                stream.seek(start)
                return bytes(stream.read(count))

        def read_times(leaf: str, unit: str) -> Iterator[Any]:
            with file.raw(self._spans_of([leaf]), peek=True) as stream:
                parquet = self._reader(stream, coerce_int96_timestamp_unit=unit)
                rows = SHORTEST_RUN_ROWS
                yield from parquet.iter_batches(rows, [self.group], [leaf], use_threads=False)

        def look(name: str, leaf: int, chunk: Any) -> Dictionary | None:
            if self._is_worth_decoding(name, chunk):
                with suppress(*errors_of_files()):  # The ways to read it will meet that again.
                    array = self._columns([name], 0, [leaf])[name]
                    if (size := len(array.dictionary)) == size_of_dictionary(chunk, read_bytes):
                        self._decoded[name] = array
                        return Dictionary(size, longest_value(array))
            return dictionary_of(chunk, read_bytes)

        is_local = file.remote is None
        sizes = row_sizes(
            self.metadata, self.group, names, self.max_record_bytes, read, look, is_local
        )
        if sizes.has_int96 and self.selection.query.wanted.int96_unit is None:
            check_microseconds(self.metadata, self.group, names, read_times)
        return sizes

    def _is_worth_decoding(self, name: str, chunk: Any) -> bool:
        """A look would unpack a large dictionary twice. Read as codes, a column shows it and cannot grow."""
        stored = chunk.data_page_offset - (chunk.dictionary_page_offset or chunk.data_page_offset)
        row_group, most_codes = self.metadata.row_group(self.group), 4 * chunk.num_values
        return bool(
            stored >= _LARGE_DICTIONARY_BYTES
            and chunk.total_compressed_size - stored <= most_codes
            and row_group.total_byte_size + most_codes <= self._room_for_all()
            and name in self.selection.may_be_coded
            and self.file.remote is None
        )

    def _at_once(self, sizes: RowSizes, least: int, most_bytes: int) -> Runs:
        """The file is closed before the first run, and each run is a view."""
        rows, stored, self._decoded = self._rows, self._decoded, {}
        few = {k: v for k, v in sizes.repeated.items() if k in self.selection.may_be_coded}
        coded, others = {*few, *stored}, [n for n in self.selection.stored_names if n not in stored]
        stored |= self._columns(others, sizes.whole, [leaf for leaf, _ in few.values()])
        # pyarrow would merge a value that the writer has listed twice, and leave the codes as they are.
        if any(len(stored[name].dictionary) < size for name, (_, size) in few.items()):
            raise Damage("a dictionary has a value twice")
        nbytes = sum([array.get_total_buffer_size() for array in stored.values()])
        nbytes += self.selection.added_row_bytes * rows
        self._note(nbytes, nbytes // rows)
        arrays, whole = self.selection.arrays_of(stored, rows, self.partition, coded), None
        if self.selection.query.is_flat:
            whole = self._run(arrays, rows)
            nbytes, arrays = whole[0].nbytes, {}
        del stored
        size = least * math.ceil(rows / least / max(1, math.ceil(nbytes / most_bytes)))
        for start in range(0, rows, size):
            count = min(size, rows - start)
            if whole is None:
                views = {name: array.slice(start, count) for name, array in arrays.items()}
                yield count, partial(self._run, views, count)
            else:
                yield count, partial(_part_of, whole, start, start + count)

    def _run(self, arrays: dict[str, Any], count: int) -> Run:
        return self.selection.column(arrays, count), self.selection.mask(arrays)

    def _columns(
        self, names: list[str], most_in_all: int, dictionaries: list[int]
    ) -> dict[str, Any]:
        stored: dict[str, Any] = {}
        step = max(1, len(names) * _CACHED_BYTES // max(1, most_in_all))
        with self.file.raw(self.spans) as stream:
            parquet = self._reader(stream, buffer_size=0, read_dictionary=dictionaries)
            for first in range(0, len(names), step):
                some = names[first : first + step]
                table = parquet.read_row_group(self.group, some, use_threads=False)
                if table.num_rows != self._rows:
                    raise Damage(f"a column has {table.num_rows:,} rows, and not {self._rows:,}")
                (batch,) = table.combine_chunks().to_batches()
                stored.update(zip(some, map(batch.column, some), strict=True))
        return stored

    def _in_runs(self, sizes: _RunSizes) -> Runs:
        from pyarrow import total_allocated_bytes

        names, before = self.selection.stored_names, total_allocated_bytes()
        decoded = _decoded_row_bytes.get(self.owner, self.partition, lambda: [sizes.nbytes])
        with self.file.raw(self.spans) as stream:
            parquet, first = self._reader(stream), sizes.rows(decoded[0])
            for batch in parquet.iter_batches(first, [self.group], names, use_threads=False):
                stored = dict(zip(names, map(batch.column, names), strict=True))
                arrays = self.selection.arrays_of(stored, batch.num_rows, self.partition)
                nbytes = sum([array.get_total_buffer_size() for array in arrays.values()])
                decoded[0] = nbytes // max(1, batch.num_rows)
                parquet.reader.set_batch_size(sizes.rows(decoded[0]))
                if (room := self.context.room) is not None and room.own is None:
                    # Pages and dictionaries are as large as the writer made them, so we measure.
                    nbytes = max(nbytes, total_allocated_bytes() - before)
                    ahead = (min(s.end - s.start, s.ahead + s.keep) for s in self.spans)
                    self._note(nbytes + sum(ahead), decoded[0])
                yield batch.num_rows, partial(self._run, arrays, batch.num_rows)

    def _note(self, nbytes: int, row_bytes: int) -> None:
        """A row group opens only at its first row. One that is remote is never fetched twice."""
        if (room := self.context.room) is not None:
            reopening = math.inf if self.spans else self._rows * row_bytes + self.footer_bytes
            room.note(Held(_ROW_GROUPS, nbytes + self.footer_bytes, reopening, row_bytes))


def _part_of(run: Run, start: int, stop: int) -> Run:
    column, mask = run
    if stop - start == len(column):
        return run
    return column.slice(start, stop), None if mask is None else mask[start:stop]
