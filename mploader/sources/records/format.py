"""What a format of records must provide. `stream.py` and `index.py` make sources of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mploader.data.columns.types import Array, Column, Indices
from mploader.io.byte_stream import ByteStream
from mploader.io.damage import Damage, TooLarge
from mploader.io.files import File

DEFAULT_RECORD_BYTES = 64 << 20
NO_STOP = 1 << 62
OVERSHOOT_BYTES = 1 << 13
"""How far past the end of a block its last line is looked for at first."""
_GROUP_RECORDS = 1024


class Slab(Sequence[Any]):
    """Records that lie side by side in one buffer, and are cut out only if they are needed one by one.

    Record i is `data[bounds[i]:bounds[i + 1]]`, and none is empty.
    """

    def __init__(self, data: bytes, bounds: Indices) -> None:
        self._data, self.bounds = data, bounds

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self._data[self.bounds[rows] : self.bounds[rows + 1]]
        if rows.step == 1:
            return Slab(self._data, self.bounds[rows.start : rows.start + len(rows) + 1])
        return [self[row] for row in rows]

    def __iter__(self) -> Iterator[bytes]:
        data = self._data
        return iter([data[start:stop] for start, stop in pairwise(self.bounds.tolist())])

    def take(self, rows: Indices) -> list[bytes]:
        data, starts, stops = self._data, self.bounds[rows].tolist(), self.bounds[rows + 1].tolist()
        return [data[start:stop] for start, stop in zip(starts, stops, strict=True)]

    def joined(self) -> bytes:
        return self._data[self.bounds[0] : self.bounds[-1]]

    def view(self) -> memoryview:
        """As `joined`, without a copy."""
        return memoryview(self._data)[self.bounds[0] : self.bounds[-1]]

    def may_hold(self, part: bytes) -> bool:
        return self._data.find(part, self.bounds[0], self.bounds[-1]) >= 0

    @property
    def codes(self) -> Array:
        """The whole buffer, which `bounds` refer to."""
        return np.frombuffer(self._data, np.uint8)

    def first_bytes(self) -> Array:
        return self.codes[self.bounds[:-1]]


def joined(records: Sequence[bytes]) -> bytes:
    return records.joined() if isinstance(records, Slab) else b"".join(records)


def are_sound(records: Sequence[Any]) -> bool:
    """Whether none is an exception."""
    return isinstance(records, Slab) or not any(
        issubclass(kind, Exception) for kind in set(map(type, records))
    )


class RawRecords(NamedTuple):
    """Consecutive records: the bytes of each (or its Damage), and where it starts and ends."""

    records: Sequence[Any]
    starts: Indices
    ends: Indices
    spans: Indices | None = None
    """How many lines each takes, where that can be more than one."""
    numbers: Indices | None = None
    """The number of each line or record in the file, from 1, if they have been counted."""
    indices: Indices | None = None
    """In a trace: that of each among the file's elements, if those have been counted."""

    @classmethod
    def of(cls, records: Sequence[Any], starts: Sequence[int], ends: Sequence[int]) -> "RawRecords":
        return cls(records, np.array(starts, np.int64), np.array(ends, np.int64))

    @property
    def end(self) -> int:
        return int(self.ends[-1])

    def select(self, rows: slice | Indices) -> "RawRecords":
        fields: Any = [None if field is None else field[rows] for field in self[1:]]
        if isinstance(rows, slice):
            return RawRecords(self.records[rows], *fields)
        if isinstance(self.records, Slab):
            return RawRecords(self.records.take(rows), *fields)
        return RawRecords([self.records[row] for row in rows.tolist()], *fields)


class Decoder(NamedTuple):
    """How to read one file's records."""

    decode: Callable[[Any], Any]
    is_element: Callable[[Any], object] | None = None
    """False for records to pass over, such as blank lines."""
    suspects: bytes = b""
    """The bytes with which such a record may start."""
    first: int = 0
    """The offset before which all is header."""
    decode_all: Callable[[Sequence[Any]], Column | None] | None = None
    """The same elements as a column, or None for records that must go through `decode`."""


@dataclass(frozen=True, kw_only=True)
class Format(ABC):
    kind: ClassVar[str]
    unit: ClassVar[str] = "record"
    finds_start: ClassVar[bool] = False
    """Whether `read` can start at any offset, and not just at that of a record."""

    max_record_bytes: int = DEFAULT_RECORD_BYTES

    @abstractmethod
    def read(
        self, file: File, data: ByteStream, start: int, stop: int, skim: bool
    ) -> Iterator[RawRecords]:
        """The records that begin from `start` and before `stop`. Raises if it cannot go on.

        With `skim`, only their offsets matter.
        """

    @abstractmethod
    def decoder(self, file: File) -> Decoder: ...

    def pass_over(self, file: File, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Ever later starts of records, after that at `start` and short of `stop`.

        Each comes with the number of lines or records since the one before. It goes only as far as it
        is quicker than a skim.
        """
        return iter(())

    def record_of(self, file: File, data: bytes) -> Any:
        """The record that `read` would give for the bytes between its start and its end."""
        return data

    @property
    def functions(self) -> dict[str, Any]:
        """The user's own, which decoding calls, by name."""
        return {}

    @property
    def settings(self) -> str:
        """The options, apart from limits and conversions, that decide which records are elements."""
        return ""

    @property
    def layout(self) -> tuple[Any, ...]:
        """All the options that decide where its records lie."""
        return self.kind, self.max_record_bytes

    def for_counting(self) -> "Format":
        """The plainest format that numbers records as this one does."""
        return self

    def open(self, file: File, peek: bool = False) -> AbstractContextManager[ByteStream]:
        return file.open(peek)

    def can_seek(self, file: File) -> bool:
        return file.compression is None

    def too_large(self) -> Damage:
        return TooLarge(
            f"the {self.unit} is longer than max_record_bytes={self.max_record_bytes}; "
            "raise that if the file is sound"
        )


def grouped(
    records: Iterator[tuple[Any, int, int] | None], data: ByteStream
) -> Iterator[RawRecords]:
    """Groups (record, start, end). The records before an exception come out before it.

    None makes an empty group, at which a worker can send an error while its record is being skipped.
    """
    group, most_bytes = list[tuple[Any, int, int]](), data.bytes_at_once
    try:
        for item in records:
            if item is None:
                yield (
                    RawRecords.of(*zip(*group, strict=True)) if group else RawRecords.of([], [], [])
                )
                group = []
                continue
            group.append(item)
            if len(group) >= _GROUP_RECORDS or item[2] - group[0][1] >= most_bytes:
                yield RawRecords.of(*zip(*group, strict=True))
                group, most_bytes = [], data.bytes_at_once
    except Exception:
        if group:
            yield RawRecords.of(*zip(*group, strict=True))
        raise
    if group:
        yield RawRecords.of(*zip(*group, strict=True))
