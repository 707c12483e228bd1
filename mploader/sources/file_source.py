"""What all sources over a list of files have in common."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from mploader.checkpoint.file_hashes import FileHashes
from mploader.checkpoint.fingerprint import ContentHash, HasContentHash
from mploader.data.columns.types import Column, Indices, Rows
from mploader.graph import Chunk, Context, Request
from mploader.graph.chunk import merge
from mploader.graph.node import Indexed, Traits
from mploader.graph.origins import Location
from mploader.io.damage import is_read_error, is_transient, source_failure
from mploader.io.files import File, fingerprint
from mploader.io.remote.access import REQUESTS_AT_ONCE

# Fetching for an epoch that may never be asked for would cost money.
REMOTE_TRAITS = Traits(costly=True, at_once=REQUESTS_AT_ONCE, may_run_early=False)


class FileSource(HasContentHash):
    shown: ClassVar[tuple[str, ...]] = ("files",)

    file_list: tuple[File, ...]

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


class RowFiles(FileSource, Indexed):
    """Files whose numbers of rows are known, and in which any row can be reached."""

    shown: ClassVar[tuple[str, ...]] = ("files", "count")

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
        owners = np.searchsorted(self._firsts, request.indices, side="right") - 1
        keys, parts = request.keys(context), []
        for index in np.unique(owners).tolist():
            here = np.flatnonzero(owners == index)
            rows, origins = request.indices[here] - self._firsts[index], request.indices[here]
            if context.is_inner(self):
                origins = context.origins_in(Location(str(self.file_list[index]), "row"), rows + 1)
            column, failed = self.rows_of(index, rows, context)
            parts.append(Chunk(column, keys[here], origins, failed=failed))
        return merge(parts, owners)


def read_spans(file: File, starts: Indices, sizes: Indices | int) -> bytearray:
    """Their bytes in a row. Spans that follow one another are read together."""
    ends = starts + sizes
    cuts = np.flatnonzero(starts != np.append(-1, ends[:-1]))
    lasts = np.append(cuts[1:], len(starts)) - 1
    return bytearray().join(file.read_ranges(starts[cuts].tolist(), ends[lasts].tolist()))
