"""`from_arrow`."""

import copy
import struct
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.convert import concat_in_order
from mploader.data.columns.types import Column, Indices, Rows
from mploader.graph import Context
from mploader.graph.node import HasSchema, Traits
from mploader.io.damage import Damage, is_transient, reaching, require, source_error, source_failure
from mploader.io.files import File, are_worth_mapping
from mploader.io.placeholders import explained
from mploader.io.remote.access import side_by_side
from mploader.io.remote.file_system import Options
from mploader.order.constants import BLOCK_BYTES
from mploader.sources.file_source import RowFiles
from mploader.sources.formats.arrow.folders import find_arrow
from mploader.sources.formats.arrow.index import Batches, Structure, index_batches
from mploader.sources.formats.arrow.messages import Message, read_headers
from mploader.sources.formats.arrow.reader import BatchReader
from mploader.sources.formats.parquet.folders import Listing
from mploader.sources.formats.parquet.row_group import errors_of_files
from mploader.sources.formats.parquet.schemas import Unified
from mploader.sources.formats.parquet.selection import Query, Selection, Wanted
from mploader.terminal import printable

_KEPT_PART_OF_BUDGET = 4
_MOST_ROWS_DECOMPRESSED_FOR_EACH = 16


class _Surveyed(NamedTuple):
    structure: Structure | None
    messages: list[Message]
    fault: Damage | None
    """Why the rest of the file cannot be read."""


def from_arrow(
    paths: Any, columns: Sequence[str] | None, options: Options, name: str | None
) -> "Arrow":
    require("pyarrow", "pyarrow", "from_arrow")
    listing, formatted = find_arrow(paths, options, columns is not None)
    return from_arrow_files(listing, columns, name, formatted)


def from_arrow_files(
    listing: Listing,
    columns: Sequence[str] | None,
    name: str | None,
    formatted: Collection[str] | None = None,
) -> "Arrow":
    """Without `columns`, it gives those that are `formatted`, in the files' order; or else all."""
    files, partitions = listing.files, listing.partitions
    surveyed = side_by_side(partial(_survey, {}), files)
    alike = defaultdict[Structure, dict[int, list[Message]]](dict)
    for number, (structure, messages, _) in enumerate(surveyed):
        if structure is not None:
            alike[structure][number] = messages
    examples = {structure: files[next(iter(own))] for structure, own in alike.items()}
    unified = Unified([(each.schema, file) for each, file in examples.items()], partitions.schema)
    if columns is None and formatted:
        names = unified.schema.names
        columns = [*(each for each in names if each in formatted), *sorted({*formatted} - {*names})]
    selections, indexed, query = [], [], None
    for structure, own in alike.items():
        with reaching(examples[structure]):
            query = query or Query(
                Wanted(columns, None, {}, False, True, None), unified, partitions
            )
            selections.append(Selection(query, structure.schema, partitions, set()))
            indexed.append(index_batches(structure, own, selections[-1].stored_names))
    return Arrow(
        file_list=tuple(files),
        selections=tuple(selections),
        record_batches=tuple(indexed),
        faults={number: each.fault for number, each in enumerate(surveyed) if each.fault},
        name=name,
    )


def _survey(known: dict[Any, Structure], file: File) -> _Surveyed:
    structure, messages = None, list[Message]()
    try:
        with file.raw() as stream:
            schema, headers = read_headers(file, stream)
            key = schema.arrow.serialize().to_pybytes(), schema.dictionary_ids
            structure = known.get(key) or known.setdefault(key, Structure(schema))
            messages.extend(map(structure.check, headers))
    except Exception as error:
        if is_transient(error):
            raise source_error(file, error) from error
        cause = error if structure else explained(file, error)
        if isinstance(cause, struct.error):
            cause = Damage("it is damaged: a header points outside itself")
        elif not isinstance(cause, Damage):
            cause = Damage(f"{type(cause).__name__}: {cause}")
        return _Surveyed(structure, messages, copy.copy(cause))
    return _Surveyed(structure, messages, None)


class Arrow(RowFiles, HasSchema):
    """A file that is unreadable or cut off has one failure after the rows that it gives."""

    kind = "from_arrow"

    selections: tuple[Selection, ...]
    """One for each schema that is stored."""
    record_batches: tuple[Batches, ...]
    """Those of each selection."""
    faults: dict[int, Damage]
    """By the number of the file."""

    @property
    def traits(self) -> Traits:
        """Each column and each file of a step has a fixed cost."""
        return super().traits._replace(batched=True)

    @cached_property
    def _places(self) -> Indices:
        """For each file: which of `record_batches` has its rows, the first of them there, and how many."""
        places = np.zeros((len(self.file_list), 3), np.int64)
        for number, batches in enumerate(self.record_batches):
            files, starts = np.unique(batches.files, return_index=True)
            bounds = batches.firsts[np.append(starts, -1)]
            places[files] = np.transpose(
                [np.full(len(files), number), bounds[:-1], np.diff(bounds)]
            )
        return places

    def row_counts(self) -> list[int]:
        return [rows + (n in self.faults) for n, rows in enumerate(self._places[:, 2].tolist())]

    @property
    def row_bytes(self) -> int:
        """Low enough for a block of `shuffle_blocks` to hold the longest compressed batch."""
        lengths = [np.diff(each.firsts)[each.codecs != b""] for each in self.record_batches]
        longest = max((int(each.max(initial=1)) for each in lengths), default=1)
        mean = sum(file.size for file in self.file_list) // max(1, self.count)
        return min(mean, BLOCK_BYTES // longest)

    @property
    def schema(self) -> Any:
        return self.selections[0].query.schema if self.selections else None

    def read_rows(self, index: int, rows: Indices, context: Context) -> Column:
        return self._take(np.full(len(rows), index), rows, context)

    def _rows_of_several(self, indices: Indices, context: Context) -> tuple[Column, bool]:
        """From all of their files at once, unless a file is at fault."""
        files = np.searchsorted(self._firsts, indices, "right") - 1
        try:
            return self._take(files, indices - self._firsts[files], context), False
        except errors_of_files() as error:
            if self.is_remote and is_transient(error):  # Its retries have been used up.
                return Rows([source_failure(self.label, error)] * len(indices)), True
        return super()._rows_of_several(indices, context)

    def _take(self, files: Indices, rows: Indices, context: Context) -> Column:
        numbers, firsts, counts = self._places[files].T
        if (is_fault := rows >= counts).any():
            raise copy.copy(self.faults[int(files[is_fault][0])])
        reader, columns, picks = self._reader(context), list[Column](), []
        for number in np.unique(numbers).tolist():
            here, selection = np.flatnonzero(numbers == number), self.selections[number]
            arrays = reader.take(self.record_batches[number], (firsts + rows)[here])
            stored = dict(zip(selection.stored_names, arrays, strict=True))
            unified = selection.arrays_of(stored, len(here), files[here])
            columns.append(selection.column(unified, len(here)))
            picks.append(here)
        if reader.rows_decompressed_again > _MOST_ROWS_DECOMPRESSED_FOR_EACH * reader.rows_taken:
            context.warn("compressed Arrow files", self._decompression_advice(reader.room))
        if len(columns) == 1:
            return columns[0]
        return concat_in_order(columns, np.argsort(np.concatenate(picks)))

    def _reader(self, context: Context) -> BatchReader:
        memo, execution = context.op(self).memo, context.execution
        key = execution.in_worker, execution.limits.budget // _KEPT_PART_OF_BUDGET
        if key not in memo:
            sizes = [file.size for file in self.file_list]
            may_map = execution.in_worker and not self.is_remote and are_worth_mapping(sizes)
            memo[key] = BatchReader(self.file_list, may_map, key[1])
        reader: BatchReader = memo[key]
        return reader

    def _decompression_advice(self, room: int) -> str:
        return (
            f"{printable(self.label)} decompresses whole record batches again and again, for a few "
            f"rows of each, since they do not fit in the {room / 2**20:,.1f} MiB that a process keeps. "
            'Write the files with compression="uncompressed", use shuffle_blocks() in place of '
            "shuffle() or give it a smaller window, or give the Loader more memory="
        )
