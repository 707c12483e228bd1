"""The second half of `pack`: laying pieces into rows, however they were chosen."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from mploader.data.columns.convert import to_columns
from mploader.data.columns.padding import padding_of
from mploader.data.columns.types import (
    ARRAYS,
    Column,
    Dense,
    Indices,
    Record,
    offsets_of,
)
from mploader.data.elements.structure import Layout
from mploader.errors import ElementError
from mploader.graph import Chunk, Context
from mploader.graph.node import Stream
from mploader.ops.batch import batches_of
from mploader.ops.sequences.padding_counts import count_tokens
from mploader.ops.sequences.pieces import joined, ragged_fields
from mploader.ops.sequences.separators import Sequences, called, check_keys

_BARE_NAMES = ("tokens", "segment_ids", "positions")


class Packing(Stream):
    """What the modes have in common. Its input is made by `pieces_of`."""

    shown: ClassVar[tuple[str, ...]] = ("length",)
    gives_batches = True
    runs_in_lanes = True

    length: int
    padding: Any
    """A number, or a dict of them. It moves no position, so a resume may change it."""
    broadcast: bool

    def rows_of(self, chunk: Chunk, ends: Any, context: Context) -> Chunk:
        """A row of the pieces up to each of `ends`."""

        def one_row(column: Column) -> Any:
            pieces = column.rows()
            return self._laid_out(joined(pieces), np.array([len(pieces)]), context).rows()[0]

        def all_rows(column: Column) -> Column | None:
            # Where dtypes differ, a row's own pieces decide its dtype, whatever the chunk holds.
            sequences = ragged_fields(to_columns(column))
            return self._laid_out(sequences, counts, context) if sequences else None

        counts = ends - np.concatenate([[0], ends[:-1]])
        return batches_of(self, context, chunk, counts, one_row, all_rows)

    def _laid_out(self, sequences: Sequences, counts: Indices, context: Context) -> Record:
        """Rows of so many pieces each."""
        names = _names(sequences)
        if twice := [name for name in names if names.count(name) > 1]:
            raise ElementError(f"pack would make two fields called {twice[0]!r}; rename one")
        check_keys("padding_values", self.padding, sequences.keys())
        bounds, shape, fields = offsets_of(counts), (len(counts), self.length), list[Column]()
        numbers = np.arange(bounds[-1]) - np.repeat(bounds[:-1], counts) + 1
        # The padding of each row counts as one more piece, with the number 0.
        numbers = np.insert(numbers, bounds[1:], 0).astype(np.int32)
        layout = Layout(dict, tuple(sequences))
        padding = padding_of(None, self.padding, self.broadcast)
        for index, (key, field) in enumerate(sequences.items()):
            own, cuts = padding.field(layout, index, "element"), field.offsets[bounds]
            values = own.widened(field.dense.array, called(key))
            rows = own.blank((*shape, *values.shape[1:]), values.dtype, None, called(key))
            for row, (start, stop) in zip(rows, pairwise(cuts.tolist()), strict=True):
                row[: stop - start] = values[start:stop]
            lengths = np.insert(np.diff(field.offsets), bounds[1:], self.length - np.diff(cuts))
            segments = np.repeat(numbers, lengths).reshape(shape)
            starts = (offsets_of(lengths)[:-1] % self.length).astype(np.int32)
            firsts = np.repeat(starts, lengths).reshape(shape)
            positions = np.arange(self.length, dtype=np.int32) - firsts
            positions *= segments > 0
            fields += [Dense(array, ARRAYS) for array in (rows, segments, positions)]
        tokens = int(next(iter(sequences.values())).offsets[bounds[-1]])
        count_tokens(self, context, tokens, len(counts) * self.length)
        return Record(Layout(dict, tuple(names)), fields, len(counts))


def _names(keys: Iterable[Any]) -> list[Any]:
    return [
        name
        for key in keys
        for name in (
            _BARE_NAMES if key is None else (key, f"{key}_segment_ids", f"{key}_positions")
        )
    ]
