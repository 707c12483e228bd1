"""The chunk: a run of consecutive elements. All machinery works on these, not on elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from mploader.data.columns.convert import concat, concat_in_order, concat_to_take_from
from mploader.data.columns.types import Column, Indices, Record, Rows
from mploader.errors import CheckpointError
from mploader.graph import positions
from mploader.graph.failure import Failure, Severity
from mploader.graph.labels import NONE, ROW_BYTES, Labels, Listed, joined
from mploader.graph.positions import LazyPosition, Position, Positions
from mploader.order.hashing import Keys

_NOWHERE = positions.fixed(None)
HASH_BITS, COUNT_BITS = np.uint64(0xFFFFFFFF << 32), np.uint64(0xFFFFFFFF)
_ONE, _ODD = np.uint64(1), np.uint64(0x9E3779B97F4A7C15)


class Chunk:
    """Elements and what travels with them.

    `keys` seed random ops. `origins` number the source elements that they came from, for error
    messages. `labels` has both, at no cost for each row until they are read. `positions` says where
    the elements stand. If `failed`, some may be a `Failure`. `members` stand for the source records
    that each is made of, where that is not one and a resume may have to check it; see
    `checkpoint/replay/members.py`.
    """

    __slots__ = ("column", "failed", "labels", "members", "positions")

    def __init__(
        self,
        column: Column,
        keys: Keys,
        origins: Indices,
        positions: Positions = _NOWHERE,
        failed: bool = False,
        members: Keys | None = None,
    ) -> None:
        self.column = column
        self.labels: Labels = Listed(keys, origins)
        self.positions = positions
        self.failed = failed
        self.members = members

    @staticmethod
    def of(
        column: Column,
        labels: Labels,
        positions: Positions = _NOWHERE,
        failed: bool = False,
        members: Keys | None = None,
    ) -> Chunk:
        chunk = object.__new__(Chunk)
        chunk.column, chunk.labels, chunk.positions = column, labels, positions
        chunk.failed, chunk.members = failed, members
        return chunk

    @classmethod
    def of_failure(cls, failure: Failure, position: Position) -> Chunk:
        keys, origins = np.zeros(1, np.uint64), np.zeros(1, np.int64)
        return cls(Rows([failure]), keys, origins, positions.fixed(position), True)

    @classmethod
    def of_misfit(cls, reason: str) -> Chunk:
        """The end of a stream that finds, only as it runs, that a loaded state is not its own."""
        return cls.of_failure(Failure(CheckpointError(reason), Severity.FATAL), None)

    def __len__(self) -> int:
        return self.labels.count

    def __reduce__(self) -> tuple[Any, ...]:
        members = None if self.members is None else self.members.tobytes()
        return _restore, (self.column, self.labels, self.positions, self.failed, members)

    @property
    def keys(self) -> Keys:
        return self.labels.keys

    @property
    def origins(self) -> Indices:
        return self.labels.origins

    @origins.setter
    def origins(self, origins: Indices) -> None:
        self.labels = Listed(self.keys, origins)

    def all_members(self) -> Keys:
        """Also where each element is one record."""
        return plain_members(self.keys) if self.members is None else self.members

    @property
    def nbytes(self) -> int:
        return self.column.nbytes + ROW_BYTES * self.labels.count

    def holding(self, column: Column, failed: bool = False) -> Chunk:
        """The chunk with each element replaced."""
        return Chunk.of(column, self.labels, self.positions, failed, self.members)

    def as_objects(self) -> Chunk:
        """With structures built once, so that what a function changes in one stays changed."""
        if type(self.column) is not Record:
            return self
        return self.holding(Rows(self.column.rows()), self.failed)

    def at(self, new: Positions) -> Chunk:
        """The chunk with other positions."""
        return Chunk.of(self.column, self.labels, new, self.failed, self.members)

    def end(self) -> LazyPosition:
        """The position after its last element."""
        return partial(self.positions, self.labels.count - 1, True)

    def slice(self, start: int, stop: int) -> Chunk:
        if stop - start == self.labels.count:
            return self
        return Chunk.of(
            self.column.slice(start, stop),
            self.labels.slice(start, stop),
            positions.shifted(self.positions, start),
            self.failed,
            None if self.members is None else self.members[start:stop],
        )

    def fatal_row(self) -> int | None:
        """The first row whose failure ends the stream."""
        if not self.failed:
            return None
        return next((row for row, failure in self.failures().items() if failure.fatal), None)

    def after_replay(self, count: int) -> Chunk:
        """Without its first rows, which were delivered before a resume. A fatal failure was not."""
        fatal = self.fatal_row()
        return self.slice(min(max(0, count), len(self) if fatal is None else fatal), len(self))

    def take(self, rows: Indices) -> Chunk:
        picked = positions.spanning(self.positions, rows, rows)
        members = None if self.members is None else self.members[rows]
        column = self.column.take(rows)
        return Chunk.of(column, self.labels.take(rows), picked, self.failed, members)

    def failures(self) -> dict[int, Failure]:
        """The failed elements, by row."""
        if not self.failed:
            return {}
        return {row: item for row, item in enumerate(self.column.rows()) if type(item) is Failure}

    def failing(self, failures: dict[int, Failure]) -> Chunk:
        """The chunk with failures in place of some rows."""
        if not failures:
            return self
        rows = [failures.get(row, item) for row, item in enumerate(self.column.rows())]
        return self.holding(Rows(rows), failed=True)

    def without_failures(self) -> Chunk:
        if not self.failed:
            return self
        chunk = self.take(np.delete(np.arange(len(self)), list(self.failures())))
        chunk.failed = False
        return chunk


def _restore(
    column: Column, labels: Labels, located: Positions, failed: bool, members: bytes | None
) -> Chunk:
    own = None if members is None else np.frombuffer(members, np.uint64)
    return Chunk.of(column, labels, located, failed, own)


def plain_members(keys: Keys) -> Keys:
    """Those of elements that are one record each."""
    return keys * _ODD & HASH_BITS | _ONE


def _joined_members(chunks: Sequence[Chunk]) -> Keys | None:
    if all(chunk.members is None for chunk in chunks):
        return None
    return np.concatenate([chunk.all_members() for chunk in chunks])


EMPTY = Chunk.of(Rows([]), NONE)


def join(chunks: Sequence[Chunk], *, to_take_from: bool = False) -> Chunk:
    """The chunks one after another. `to_take_from` says that their order is about to change."""
    chunks = [chunk for chunk in chunks if chunk.labels.count]
    if len(chunks) <= 1:
        return chunks[0] if chunks else EMPTY
    starts = [0, *accumulate(map(len, chunks[:-1]))]
    return Chunk.of(
        (concat_to_take_from if to_take_from else concat)([chunk.column for chunk in chunks]),
        joined([chunk.labels for chunk in chunks]),
        positions.joined([chunk.positions for chunk in chunks], starts),
        any(chunk.failed for chunk in chunks),
        _joined_members(chunks),
    )


def merge(chunks: Sequence[Chunk], choices: Indices) -> Chunk:
    """Takes the next element of `chunks[choice]` for each choice, which uses them all up."""
    chunks = [chunk for chunk in chunks if len(chunk)]
    if len(chunks) <= 1:
        return chunks[0] if chunks else EMPTY
    order = np.empty(len(choices), np.int64)
    order[np.argsort(choices, kind="stable")] = np.arange(len(choices))
    members = _joined_members(chunks)
    return Chunk.of(
        concat_in_order([chunk.column for chunk in chunks], order),
        joined([chunk.labels for chunk in chunks]).take(order),
        failed=any(chunk.failed for chunk in chunks),
        members=None if members is None else members[order],
    )
