"""Reading the footers of Parquet files, and choosing by them the row groups and bytes to read."""

import os
import threading
import warnings
from collections.abc import Container, Sequence
from typing import Any, NamedTuple, cast

from mploader.errors import SourceError
from mploader.graph import Context
from mploader.io.damage import Damage, lasting
from mploader.io.files import File
from mploader.io.remote.access import side_by_side
from mploader.io.remote.downloads import ByteRange, merged
from mploader.io.remote.fetching import streams_within
from mploader.io.remote.file_system import Options
from mploader.sources.formats.parquet.folders import Partition, find_parquet
from mploader.sources.formats.parquet.selection import (
    Selection,
    Wanted,
    partition_table,
)
from mploader.terminal import printable

_FIRST_TAIL_BYTES = 1 << 12
_MERGED_GAP_BYTES = 1 << 12
_LEAST_AHEAD_BYTES = 1 << 17


class RowGroup(NamedTuple):
    rows: int
    nbytes: int
    is_ruled_out: bool = False
    """It stays a block even so, or the order would depend on how well pyarrow reads statistics."""


class Footer(NamedTuple):
    groups: list[RowGroup]
    selection: Selection | Damage
    partition: int


def rows_in(footer: Footer | SourceError, groups: int | None = None) -> int:
    """A file that cannot be read has one failure."""
    return (
        1
        if isinstance(footer, SourceError)
        else sum(group.rows for group in footer.groups[:groups])
    )


class _Survey:
    """Reads footers. Files of one schema share a selection."""

    def __init__(self, opener: Any, wanted: Wanted, partitions: list[Partition]) -> None:
        self._opener, self._wanted, self._partitions = opener, wanted, partition_table(partitions)
        self._selections: list[tuple[Any, Selection | Damage]] = []
        self._lock = threading.Lock()

    def _selection(self, schema: Any) -> Selection | Damage:
        with self._lock:
            for known in reversed(self._selections):
                if known[0].equals(schema):
                    return cast("Selection | Damage", known[1])
            selection: Selection | Damage
            try:
                selection = Selection(self._wanted, schema, self._partitions)
            except Damage as error:
                selection = error
            self._selections.append((schema, selection))
            return selection

    def footer(self, number: int, file: File) -> Footer | SourceError | None:
        """None if the filters rule out its partition."""
        try:
            if not self.may_have_rows(number):
                return None
            with footer_of(file) as stream:
                parquet = self._opener(stream)
                selection, footer = self._selection(parquet.schema_arrow), parquet.metadata
                kept: Container[int] = range(footer.num_row_groups)
                if isinstance(selection, Selection) and selection.tests_rows:
                    kept = selection.groups_with_rows(stream, number)
            groups = enumerate(map(footer.row_group, range(footer.num_row_groups)))
            sizes = [
                RowGroup(group.num_rows, group.total_byte_size, i not in kept)
                for i, group in groups
            ]
            return Footer(sizes, selection, number) if self.may_have_rows(number) else None
        except Exception as error:
            is_note = os.path.basename(file.path).startswith("_")
            return lasting(
                f"{file} (to leave out such files, pass their folder)" if is_note else file, error
            )

    def may_have_rows(self, number: int) -> bool:
        """Once any schema is known, so that the files that are ruled out need not be opened."""
        known = next((each for _, each in self._selections if isinstance(each, Selection)), None)
        return known is None or not self._wanted.has_filter or known.may_have_rows(number)


def survey_files(
    paths: Any, options: Options, hive: bool, wanted: Wanted, opener: Any
) -> tuple[list[File], list[Footer | SourceError]]:
    """The files that the filters leave, and each one's footer or why it cannot be read."""
    files, partitions, left_out = find_parquet(paths, options, hive)
    survey = _Survey(opener, wanted, partitions)
    first = survey.footer(0, files[0])
    found = [first, *side_by_side(survey.footer, range(1, len(files)), files[1:])]
    # A damaged file may have been opened before any schema could rule it out.
    kept = [
        (files[number], footer)
        for number, footer in enumerate(found)
        if isinstance(footer, Footer) or (footer is not None and survey.may_have_rows(number))
    ]
    if not kept:
        raise SourceError(
            f"filters rule out all {len(files):,} files; the first has {partitions[0]}"
        )
    files, footers = [file for file, _ in kept], [footer for _, footer in kept]
    _check(files[0], footers, wanted, left_out)
    return files, footers


def selections_of(footers: Sequence[Footer | SourceError]) -> list[Selection]:
    found = dict.fromkeys(footer.selection for footer in footers if isinstance(footer, Footer))
    return [selection for selection in found if isinstance(selection, Selection)]


def _check(
    first: File, footers: Sequence[Footer | SourceError], wanted: Wanted, left_out: list[str]
) -> None:
    selections = selections_of(footers)
    if (
        not selections
        and (wanted.has_filter or wanted.fill_nulls)
        and isinstance(footers[0], Footer)
    ):
        raise SourceError(f"{first}: {footers[0].selection}")
    if wanted.columns is None and (
        lost := [key for key in left_out if not any(key in each.schema for each in selections)]
    ):
        warnings.warn(
            f"the paths have the partition column(s) {printable(lost)}, which these rows lack. Pass the "
            'folder, or partitioning="hive".',
            stacklevel=5,
        )
    if flat := [name for selection in selections for name in selection.flat_tensors]:
        warnings.warn(
            f"the tensor column {printable(repr(flat[0]))} comes as flat lists. "
            "To keep its shape and dtype, pass arrays=True.",
            stacklevel=5,
        )


def footer_of(file: File) -> Any:
    """A stream that ends as the file does. pyarrow would fetch 64 kB, whatever the footer's size."""
    import pyarrow

    if file.remote is None:
        return file.raw()
    start = max(0, file.size - _FIRST_TAIL_BYTES)
    (tail,) = file.read_ranges([start], [file.size])
    first = file.size - 8 - int.from_bytes(tail[-8:-4], "little")
    if tail.endswith(b"PAR1") and 0 <= first < start:
        tail = file.read_ranges([first], [start])[0] + tail
    return pyarrow.BufferReader(b"PAR1" + tail)


def column_spans(
    file: File, footer: Any, group: int, names: list[str], context: Context
) -> list[ByteRange]:
    """Neighbouring small columns make one request. Columns are read side by side, so large ones cannot."""
    if file.remote is None:
        return []
    row_group, wanted, ranges = footer.row_group(group), set(names), []
    for column in map(row_group.column, range(row_group.num_columns)):
        parts = column.path_in_schema.split(".")
        if any(".".join(parts[:count]) in wanted for count in range(1, len(parts) + 1)):
            start = min(
                filter(None, [column.data_page_offset, column.dictionary_page_offset]), default=0
            )
            ranges.append((start, min(file.size, start + column.total_compressed_size)))
    room = 4 * context.chunk_bytes
    ahead = (
        room
        if sum(end - start for start, end in ranges) <= room
        else max(_LEAST_AHEAD_BYTES, room // len(ranges))
    )
    return [
        ByteRange(
            start,
            end,
            ahead,
            keep=ahead if end - start <= ahead else 0,
            streams=streams_within(context.room),
        )
        for start, end in merged(ranges, _MERGED_GAP_BYTES, ahead)
        if start < end
    ]
