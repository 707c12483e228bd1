"""Reading the footers of Parquet files, and choosing by them the row groups and bytes to read."""

import os
import threading
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from mploader.errors import SourceError
from mploader.graph import Context
from mploader.io.damage import Damage, lasting
from mploader.io.files import File
from mploader.io.placeholders import explained
from mploader.io.remote.access import side_by_side
from mploader.io.remote.downloads import ByteRange, merged
from mploader.io.remote.fetching import streams_within
from mploader.io.remote.hub_cache import kept as kept_on_machine
from mploader.sources.formats.parquet.filters import Pruning
from mploader.sources.formats.parquet.folders import Listing
from mploader.sources.formats.parquet.schemas import Unified
from mploader.sources.formats.parquet.selection import Query, Selection, Wanted
from mploader.terminal import printable

_FIRST_TAIL_BYTES = 1 << 12
_MERGED_GAP_BYTES = 1 << 12
_LEAST_AHEAD_BYTES = 1 << 17


class RowGroup(NamedTuple):
    rows: int
    nbytes: int
    is_ruled_out: bool = False
    """It stays a block even so, or the order would depend on how well pyarrow reads statistics."""
    needs_nan: bool = False
    """Whether its statistics rule out all of its rows but those with a NaN."""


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


class _Opened(NamedTuple):
    schema: Any
    groups: list[RowGroup]


class _Survey:
    """Reads footers, but not those of files whose partition the filters rule out."""

    def __init__(self, opener: Any, filters: Any, listing: Listing) -> None:
        self._opener, self._filters, self._listing = opener, filters, listing
        self._known: dict[bytes, tuple[Any, Pruning | None]] = {}
        """For each schema, one copy of it to keep, and its pruning if the filters fit it."""
        self._first_pruning: Pruning | None = None
        self._lock = threading.Lock()

    def _learn(self, schema: Any) -> tuple[Any, Pruning | None]:
        # pandas' notes differ from file to file, and not every type can be hashed.
        schema = schema.remove_metadata()
        key = schema.serialize().to_pybytes()
        with self._lock:
            if (known := self._known.get(key)) is None:
                try:
                    has_filter, partitions = self._filters is not None, self._listing.partitions
                    pruning = Pruning(self._filters, schema, partitions) if has_filter else None
                except Damage:  # They may fit the unified schema, which then tests every row.
                    pruning = None
                self._first_pruning = self._first_pruning or pruning
                known = self._known[key] = schema, pruning
            return known

    def may_have_rows(self, number: int) -> bool:
        """Once any schema is known, so that the files that are ruled out need not be opened."""
        return self._first_pruning is None or self._first_pruning.may_have_rows(number)

    def open_if_needed(self, number: int) -> _Opened | SourceError | None:
        return self.open(number) if self.may_have_rows(number) else None

    def open(self, number: int) -> _Opened | SourceError:
        file = self._listing.files[number]
        try:
            with footer_of(file) as stream:
                parquet = self._opener(stream)
                (schema, pruning), footer = self._learn(parquet.schema_arrow), parquet.metadata
                usual = with_nan = set(range(footer.num_row_groups))
                if pruning is not None and pruning.uses_statistics:
                    usual, with_nan = pruning.groups_with_rows(stream, number)
            groups = []
            for index, group in enumerate(map(footer.row_group, range(footer.num_row_groups))):
                needs_nan = index in with_nan and index not in usual
                is_ruled_out = index not in usual and not needs_nan
                groups.append(
                    RowGroup(group.num_rows, group.total_byte_size, is_ruled_out, needs_nan)
                )
            return _Opened(schema, groups)
        except Exception as error:
            is_note = os.path.basename(file.path).startswith("_")
            return lasting(
                f"{file} (to leave out such files, pass their folder)" if is_note else file,
                explained(file, error),
            )


def survey_files(
    listing: Listing, wanted: Wanted, opener: Any
) -> tuple[list[File], list[Footer | SourceError]]:
    """The files that the filters leave, and each one's footer or why it cannot be read."""
    survey, numbers = _Survey(opener, wanted.filters, listing), range(len(listing.files))
    found = [survey.open(0), *side_by_side(survey.open_if_needed, numbers[1:])]
    # A file may have been opened before any schema could rule it out.
    kept = {n: each for n, each in enumerate(found) if each is not None and survey.may_have_rows(n)}
    if not kept:
        first = {name: own[0] for name, own in listing.partitions.slice(0, 1).to_pydict().items()}
        raise SourceError(
            f"filters rule out all {len(numbers):,} files; the first has {printable(first)}"
        )
    footers = _footers(kept, kept, listing, wanted)
    if not selections_of(footers) and wanted.unify and len(kept) < len(numbers):
        # A column that is named may be in no other files than those that are ruled out.
        every = dict(enumerate(side_by_side(survey.open, numbers)))
        footers = _footers(kept, every, listing, wanted)
    files = [listing.files[number] for number in kept]
    has_arguments = wanted.filters is not None or wanted.fill_nulls
    if has_arguments and not selections_of(footers) and isinstance(footers[0], Footer):
        raise SourceError(f"{files[0]}: {footers[0].selection}")
    return files, footers


def _footers(
    kept: dict[int, _Opened | SourceError],
    with_columns: dict[int, _Opened | SourceError],
    listing: Listing,
    wanted: Wanted,
) -> list[Footer | SourceError]:
    """Files of one schema share a selection."""
    partitions, schemas = listing.partitions, list[tuple[Any, object]]()
    only_in_paths, seen = set(partitions.schema.names), set[tuple[int, int]]()
    for number, each in with_columns.items():
        declared = listing.declared[number]
        if isinstance(each, _Opened) and (id(each.schema), id(declared)) not in seen:
            seen.add((id(each.schema), id(declared)))
            schemas.append((each.schema if declared is None else declared, listing.files[number]))
            only_in_paths.difference_update(each.schema.names)

    @cache
    def unified_query() -> Query:
        return Query(wanted, Unified(schemas, partitions.schema), partitions)

    def selection_for(schema: Any) -> Selection | Damage:
        try:
            if wanted.unify:
                query = unified_query()
            else:
                query = Query(
                    wanted, Unified([(schema, "the file")], partitions.schema), partitions
                )
            return Selection(query, schema, partitions, only_in_paths)
        except Damage as error:
            return error

    stored = {id(each.schema): each.schema for each in kept.values() if isinstance(each, _Opened)}
    selections = {key: selection_for(schema) for key, schema in stored.items()}
    return [
        Footer(each.groups, selections[id(each.schema)], number)
        if isinstance(each, _Opened)
        else each
        for number, each in kept.items()
    ]


def selections_of(footers: Sequence[Footer | SourceError]) -> list[Selection]:
    found = dict.fromkeys(footer.selection for footer in footers if isinstance(footer, Footer))
    return [selection for selection in found if isinstance(selection, Selection)]


def footer_of(file: File) -> Any:
    """A stream that ends as the file does. pyarrow would fetch 64 kB, whatever the footer's size."""
    import pyarrow

    if file.remote is None:
        return file.raw()
    # Each rank reads every footer, which would soon use up the Hub's limit of requests.
    fetch, is_on_hub = partial(_tail_of, file), file.system.repository is not None
    return pyarrow.BufferReader(
        kept_on_machine("footer", file.identity, fetch) if is_on_hub else fetch()
    )


def _tail_of(file: File) -> bytes:
    start = max(0, file.size - _FIRST_TAIL_BYTES)
    (tail,) = file.read_ranges([start], [file.size])
    first = file.size - 8 - int.from_bytes(tail[-8:-4], "little")
    if tail.endswith(b"PAR1") and 0 <= first < start:
        tail = file.read_ranges([first], [start])[0] + tail
    return b"PAR1" + tail


def column_chunks(footer: Any, group: int, names: list[str]) -> Iterator[tuple[str, int, Any]]:
    """For each leaf of the columns named: its column's name, its own number, and its metadata."""
    row_group, wanted = footer.row_group(group), set(names)
    for number, chunk in enumerate(map(row_group.column, range(row_group.num_columns))):
        name = chunk.path_in_schema
        while name not in wanted and "." in name:
            name = name.rpartition(".")[0]
        if name in wanted:
            yield name, number, chunk


def column_spans(
    file: File, footer: Any, group: int, names: list[str], context: Context
) -> list[ByteRange]:
    """Neighbouring small columns make one request. Columns are read side by side, so large ones cannot."""
    if file.remote is None:
        return []
    ranges = []
    for _, _, chunk in column_chunks(footer, group, names):
        start = min(filter(None, [chunk.data_page_offset, chunk.dictionary_page_offset]), default=0)
        ranges.append((start, min(file.size, start + chunk.total_compressed_size)))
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
