"""The two forms of a source of records: a stream that needs no scan, and one indexed by a scan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mploader.core import meter, trail
from mploader.core.chunk import EMPTY, Chunk
from mploader.core.columns import Rows
from mploader.core.cursor import Chunks
from mploader.core.keys import Indices
from mploader.core.node import Node
from mploader.core.scope import Request, Scope
from mploader.sources.files import File, fingerprint
from mploader.sources.format import NO_STOP, Format
from mploader.sources.parts import PartReader, over_parts
from mploader.sources.reading import FileReader

# Checkpoints count parts, so these two are fixed for good.
PART_BYTES = 1 << 21
_FEW_FILES = 8


def from_records(files: tuple[File, ...], format: Format, name: str | None) -> Node:
    """Where a worker must walk a file to find a part's first record, only a few files are split."""
    split = format.finds_start or len(files) <= _FEW_FILES
    counts = [
        max(1, -(-f.size // PART_BYTES)) if split and format.can_seek(f) else 1 for f in files
    ]
    return Records(
        inputs=over_parts(sum(counts)), files=files, counts=counts, format=format, name=name
    )


def _reader(
    node: Node, files: Sequence[File], format: Format, index: int, scope: Scope
) -> FileReader:
    readers = scope.op(node).memo
    if index not in readers:
        readers[index] = FileReader(files[index], format)
    reader: FileReader = readers[index]
    return reader


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Records(PartReader):
    """A part is a range of bytes or a whole file, and a place in it is an offset in the file."""

    format: Format

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.format.kind

    def read_part(self, index: int, part: int, offset: int | None, scope: Scope) -> Chunks:
        reader = _reader(self, self.files, self.format, index, scope)
        stop = NO_STOP if part == self.counts[index] - 1 else (part + 1) * PART_BYTES
        start = part * PART_BYTES if offset is None else offset
        for run in reader.runs(start, stop, exact=offset is not None):
            if not run.starts:
                yield EMPTY
                continue
            elements, failed = reader.decode(run.records, run.starts)
            starts = np.array(run.starts)
            origins = meter.file_origins(index, starts)
            keys = Request(origins, scope.turn).keys(scope)
            yield Chunk(
                Rows(elements), keys, origins, trail.bounded(starts, np.array(run.ends)), failed
            )

    @cached_property
    def addressable(self) -> Node:
        if not all(map(self.format.can_seek, self.files)):
            return self
        return IndexedRecords(files=self.files, format=self.format, name=self.name)


class _Index(NamedTuple):
    firsts: Indices
    """The number of each file's first record, and then of all records."""
    starts: Indices
    ends: Indices
    damage: dict[int, Exception]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class IndexedRecords(Node):
    files: tuple[File, ...]
    format: Format

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.format.kind

    @property
    def is_costly(self) -> bool:
        return True

    def parameters(self) -> dict[str, Any]:
        return {"files": fingerprint([file.size for file in self.files]), "count": self.cardinality}

    @cached_property
    def indexed(self) -> bool:
        return True

    @cached_property
    def cardinality(self) -> int:
        return len(self._index.starts)

    def count_up_to(self, most: int) -> int:
        if "_index" in vars(self):
            return self.cardinality
        count = 0
        for _, run in self._scan():
            if (count := count + len(run.starts)) >= most:
                break
        return count

    def _scan(self) -> Iterator[tuple[int, Any]]:
        for index, file in enumerate(self.files):
            for run in FileReader(file, self.format).runs(0, NO_STOP, skim=True):
                yield index, run

    @cached_property
    def _index(self) -> _Index:
        counts, damage = np.zeros(len(self.files) + 1, np.int64), dict[int, Exception]()
        starts, ends, total = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], 0
        for index, run in self._scan():
            if any(issubclass(kind, Exception) for kind in set(map(type, run.records))):
                damage |= {
                    total + i: r for i, r in enumerate(run.records) if isinstance(r, Exception)
                }
            starts.append(np.array(run.starts, np.int64))
            ends.append(np.array(run.ends, np.int64))
            counts[index + 1] += len(run.starts)
            total += len(run.starts)
        return _Index(np.cumsum(counts), np.concatenate(starts), np.concatenate(ends), damage)

    def get(self, request: Request, scope: Scope) -> Chunk:
        numbers, firsts = request.indices, self._index.firsts
        owners = np.searchsorted(firsts, numbers, side="right") - 1
        elements: list[Any] = [None] * len(numbers)
        failed = False
        for index in np.unique(owners).tolist():
            rows = np.flatnonzero(owners == index)
            reader = _reader(self, self.files, self.format, index, scope)
            records = self._records(reader.file, numbers[rows])
            decoded, some_failed = reader.decode(
                records, self._index.starts[numbers[rows]].tolist()
            )
            failed |= some_failed
            for row, element in zip(rows.tolist(), decoded, strict=True):
                elements[row] = element
        ids = meter.file_origins(owners, self._index.starts[numbers])
        return Chunk(Rows(elements), request.keys(scope, ids), numbers, failed=failed)

    def _records(self, file: File, numbers: Indices) -> list[Any]:
        _, starts, ends, damage = self._index
        sound = [number for number in numbers.tolist() if number not in damage]
        try:
            data = iter(file.read_ranges(starts[sound].tolist(), ends[sound].tolist()))
            return [
                damage.get(n) or self.format.record_of(file, next(data)) for n in numbers.tolist()
            ]
        except Exception as error:
            return [error] * len(numbers)
