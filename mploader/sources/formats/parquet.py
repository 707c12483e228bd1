"""`from_parquet`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from mploader.columns.types import ARRAYS, SCALARS, Column, Dense, Ragged, Record, Rows, offsets_of
from mploader.determinism.origins import file_origins
from mploader.elements.structure import Layout
from mploader.errors import SourceError
from mploader.graph import Chunk, Chunks, Context, Failure, Request, positions
from mploader.graph.chunk_sizing import CHUNK_ELEMENTS
from mploader.graph.cursor import Pause
from mploader.graph.node import Node
from mploader.sources.formats.column_names import column_index
from mploader.sources.io.damage import require, source_error
from mploader.sources.io.files import File
from mploader.sources.records.blocks import BlockReader, over_blocks

_READ_BUFFER_BYTES = 1 << 20
_FOOTERS_AT_ONCE = 16


def _pyarrow(module: str = "pyarrow") -> Any:
    return require(module, "pyarrow", "from_parquet")


def from_parquet(files: tuple[File, ...], columns: Sequence[str] | None, name: str | None) -> Node:
    opener = _pyarrow("pyarrow.parquet").ParquetFile

    def groups_of(file: File) -> list[int] | SourceError:
        try:
            with file.raw() as stream:
                footer = opener(stream).metadata
                return [footer.row_group(i).num_rows for i in range(footer.num_row_groups)]
        except Exception as error:
            return source_error(file, error)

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

    groups: list[list[int] | SourceError]
    """For each file, the rows in each group; or why its footer cannot be read."""
    columns: Sequence[str] | None
    opener: Any
    """pyarrow's class. Holding it has pyarrow imported once, before workers are forked."""

    @cached_property
    def cardinality(self) -> int:
        return sum(sum(rows) if isinstance(rows, list) else 1 for rows in self.groups)

    def read_block(self, index: int, block: int, place: int | None, context: Context) -> Chunks:
        groups, file = self.groups[index], self.file_list[index]
        size, first = (groups[block], sum(groups[:block])) if isinstance(groups, list) else (1, 0)
        row, wanted = 0, place or 0

        def chunk_of(column: Column, failed: bool = False) -> Chunk:
            origins = first + row + np.arange(len(column))
            keys = Request(file_origins(index, origins), context.pass_key).keys(context)
            return Chunk(
                column, keys, origins + self._rows_before[index], positions.counted(row), failed
            )

        if wanted >= size:
            return
        try:
            if not isinstance(groups, list):
                raise SourceError(str(groups))
            for column in self._batches(file, index, block, context):
                chunk = chunk_of(column)
                row += len(chunk)
                skipped = max(0, wanted - row + len(chunk))
                yield chunk.slice(skipped, len(chunk)) if row > wanted else Pause.BUSY
        except Exception as error:
            place_text = f"{file}, rows {first + row + 1} to {first + size}"
            failure = Failure(
                error if isinstance(error, SourceError) else source_error(place_text, error)
            )
            yield chunk_of(Rows([failure]), True).at(positions.counted(row, size - row))

    @cached_property
    def _rows_before(self) -> list[int]:
        return [0, *accumulate(sum(rows) if isinstance(rows, list) else 1 for rows in self.groups)]

    def _batches(self, file: File, index: int, group: int, context: Context) -> Any:
        footers = context.op(self).memo
        with file.raw() as stream:
            parquet = self.opener(
                stream,
                metadata=footers.get(index),
                buffer_size=_READ_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            footers.clear()
            footers[index] = parquet.metadata
            own = parquet.schema_arrow.names
            keys = tuple(own if self.columns is None else self.columns)
            names = [own[column_index(own, key)] for key in keys]
            info = parquet.metadata.row_group(group)
            row_bytes = max(1, info.total_byte_size // max(1, info.num_rows))
            # Fixed by the file, so that damage costs the same rows whatever the budget.
            size = max(1, min(CHUNK_ELEMENTS, _READ_BUFFER_BYTES // row_bytes))
            for batch in parquet.iter_batches(size, [group], names, use_threads=False):
                fields = [_column(batch.column(name)) for name in names]
                yield Record(Layout(dict, keys), fields, batch.num_rows)


def _column(array: Any) -> Column:
    """Numbers become NumPy scalars, lists of them arrays, structs dicts, and the rest Python's own.

    A value has the same type whether or not there are nulls near it.
    """
    types = _pyarrow().types
    kind = array.type
    if types.is_dictionary(kind):
        return _column(array.dictionary_decode())
    if _is_number(kind):
        blank = False if types.is_boolean(kind) else 0
        filled = array.fill_null(blank) if array.null_count else array
        values = filled.to_numpy(zero_copy_only=False, writable=True)
        return _with_nulls(array, Dense(values, SCALARS))
    if types.is_struct(kind):
        layout = Layout(dict, tuple(field.name for field in kind))
        return _with_nulls(array, Record(layout, list(map(_column, array.flatten())), len(array)))
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if not (is_list and _is_number(kind.value_type)):
        return Rows(array.to_pylist())
    values = array.flatten()
    if values.null_count:
        return Rows([_list_with_gaps(row.values) for row in array])
    lengths = _pyarrow("pyarrow.compute").list_value_length(array).fill_null(0).to_numpy()
    flat = values.to_numpy(zero_copy_only=False, writable=True)
    if len(lengths) and not array.null_count and (lengths == lengths[0]).all():
        return Dense(flat.reshape(len(array), int(lengths[0])), ARRAYS)
    return _with_nulls(array, Ragged(Dense(flat, ARRAYS), offsets_of(lengths)))


def _is_number(kind: Any) -> bool:
    types = _pyarrow().types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _with_nulls(array: Any, column: Column) -> Column:
    if not array.null_count:
        return column
    valid = array.is_valid().to_pylist()
    return Rows(
        [row if present else None for row, present in zip(column.rows(), valid, strict=True)]
    )


def _list_with_gaps(values: Any) -> Any:
    if values is None or values.null_count:
        return values and values.to_pylist()
    return values.to_numpy(zero_copy_only=False, writable=True)
