"""What all sources over a list of files have in common."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mploader.checkpoint.file_hashes import FileHashes
from mploader.checkpoint.fingerprint import ContentHash, HasContentHash
from mploader.data.columns.convert import concat, concat_in_order
from mploader.data.columns.types import Column, Indices, Rows
from mploader.graph import Chunk, Context, Request
from mploader.graph.chunk import EMPTY
from mploader.graph.lineage import IndexedFiles
from mploader.graph.node import Indexed, Traits
from mploader.graph.origins import Location
from mploader.io.damage import is_read_error, is_transient, source_failure
from mploader.io.files import File, fingerprint
from mploader.io.remote.access import REQUESTS_AT_ONCE

# Fetching for an epoch that may never be asked for would cost money.
REMOTE_TRAITS = Traits(costly=True, at_once=REQUESTS_AT_ONCE, may_run_early=False)


class Versioned(NamedTuple):
    """The dataset on the Hub that a source reads. See `checkpoint/commits.py`."""

    name: str
    """What states know it by."""
    commit: str
    at: Callable[[str], Any]
    """Makes the source at another commit."""


class FileSource(HasContentHash):
    shown: ClassVar[tuple[str, ...]] = ("files",)

    file_list: tuple[File, ...]
    hub: Versioned | None = None

    @property
    def traits(self) -> Traits:
        return REMOTE_TRAITS if self.is_remote else Traits(costly=True)

    @property
    def files(self) -> str:
        return fingerprint([file.size for file in self.file_list])

    @cached_property
    def is_remote(self) -> bool:
        return any(file.remote is not None for file in self.file_list)

    @property
    def settings(self) -> str:
        """The options that change its elements, but that released fingerprints leave out."""
        return ""

    def content_hashes(self, brief: bool) -> list[ContentHash]:
        return [self.sample_of(self.file_list, brief)]

    def sample_of(self, files: Sequence[File], brief: bool = True) -> FileHashes:
        return FileHashes.of([file.path for file in files], files.__getitem__, brief, self.settings)

    def _in_files(self, firsts: Indices, indices: list[int]) -> Iterator[tuple[str, int]]:
        """As `find_records`, given the index of each file's first record."""
        for index, owner in zip(
            indices, np.searchsorted(firsts, indices, "right") - 1, strict=True
        ):
            yield str(self.file_list[owner]), index - int(firsts[owner])


class RowFiles(FileSource, Indexed, IndexedFiles):
    """Files whose numbers of rows are known, and in which any row can be reached."""

    shown: ClassVar[tuple[str, ...]] = ("files", "count")
    record_word = "row"

    def row_counts(self) -> list[int]:
        raise NotImplementedError

    @property
    def row_bytes(self) -> int:
        """Decides the order of `shuffle_blocks`."""
        raise NotImplementedError

    def rows_of(self, index: int, rows: Indices, context: Context) -> tuple[Column, bool]:
        """Rows of one file, and whether some are failures."""
        try:
            return self.read_rows(index, rows, context), False
        except Exception as error:
            if len(rows) == 1 or is_transient(error):
                return Rows([source_failure(self.file_list[index], error)] * len(rows)), True
            # Only damaged rows may fail, whichever others were asked for with them.
            halves = [self.rows_of(index, half, context) for half in np.array_split(rows, 2)]
            failed = any(failed for _, failed in halves)
            if not (failed or is_read_error(error)):
                raise  # No row is at fault, so the code that reads many at once is.
        return Rows([row for half, _ in halves for row in half.rows()]), failed

    def read_rows(self, index: int, rows: Indices, context: Context) -> Column:
        raise NotImplementedError

    @cached_property
    def _firsts(self) -> Indices:
        return np.cumsum([0, *self.row_counts()])

    @cached_property
    def cardinality(self) -> int:
        return int(self._firsts[-1])

    @property
    def count(self) -> int:
        return self.cardinality

    def get(self, request: Request, context: Context) -> Chunk:
        indices, firsts = request.indices, self._firsts
        if not len(indices):
            return EMPTY
        ends = np.searchsorted(firsts, [indices.min(), indices.max()], side="right") - 1
        first, last = ends.tolist()
        if first == last:
            column, failed = self.rows_of(first, indices - firsts[first], context)
        else:
            column, failed = self._rows_of_several(indices, context)
        if not context.is_inner(self):
            return Chunk.of(column, request.labels(context), failed=failed)
        origins = self._origins_in_files(indices, context)
        return Chunk(column, request.keys(context), origins, failed=failed)

    def find_records(self, indices: list[int]) -> Iterator[tuple[str, int]]:
        return self._in_files(self._firsts, indices)

    def _rows_of_several(self, indices: Indices, context: Context) -> tuple[Column, bool]:
        order = np.argsort(indices)
        rising = indices[order]
        owners = np.searchsorted(self._firsts, rising, side="right") - 1
        rows = rising - self._firsts[owners]
        cuts = [0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(rows)]
        parts = [self.rows_of(int(owners[a]), rows[a:b], context) for a, b in pairwise(cuts)]
        columns, failed = zip(*parts, strict=True)
        if np.array_equal(rising, indices):
            return concat(columns), any(failed)
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        return concat_in_order(columns, back), any(failed)

    def _origins_in_files(self, indices: Indices, context: Context) -> Indices:
        owners = np.searchsorted(self._firsts, indices, side="right") - 1
        origins = indices - self._firsts[owners] + 1
        for index in np.unique(owners).tolist():
            here, location = owners == index, Location(str(self.file_list[index]), "row")
            origins[here] = context.origins_in(location, origins[here])
        return origins


def read_spans(file: File, starts: Indices, sizes: Indices | int) -> bytearray:
    """Their bytes in a row. Spans that follow one another are read together."""
    ends = starts + sizes
    cuts = np.flatnonzero(starts != np.append(-1, ends[:-1]))
    lasts = np.append(cuts[1:], len(starts)) - 1
    return bytearray().join(file.read_ranges(starts[cuts].tolist(), ends[lasts].tolist()))
