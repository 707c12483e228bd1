"""What a format of records must provide. `records.py` makes sources of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from mploader.sources.damage import Damage
from mploader.sources.files import Bytes, File

DEFAULT_RECORD_BYTES = 64 << 20
NO_STOP = 1 << 62
_RUN_BYTES = 1 << 20
_RUN_RECORDS = 1024


class Run(NamedTuple):
    """Consecutive records: the bytes of each (or its Damage), and where it starts and ends."""

    records: list[Any]
    starts: list[int]
    ends: list[int]
    spans: list[int] | None = None
    """How many lines each takes, where that can be more than one."""


class Decoder(NamedTuple):
    """How to read one file's records."""

    decode: Callable[[Any], Any]
    is_element: Callable[[Any], object] | None = None
    """False for records to pass over, such as blank lines."""
    first: int = 0
    """The offset before which all is header."""


@dataclass(frozen=True, kw_only=True)
class Format(ABC):
    kind: ClassVar[str]
    unit: ClassVar[str] = "record"
    finds_start: ClassVar[bool] = False
    """Whether `runs` can start at any offset, and not just at that of a record."""

    max_record_bytes: int = DEFAULT_RECORD_BYTES

    @abstractmethod
    def runs(self, file: File, data: Bytes, start: int, stop: int, skim: bool) -> Iterator[Run]:
        """The records that begin from `start` and before `stop`. Raises if it cannot go on.

        With `skim`, only their places matter.
        """

    @abstractmethod
    def decoder(self, file: File) -> Decoder: ...

    def record_of(self, file: File, data: bytes) -> Any:
        """The record that `runs` would give for the bytes between its start and its end."""
        return data

    def open(self, file: File) -> AbstractContextManager[Bytes]:
        return file.open()

    def can_seek(self, file: File) -> bool:
        return file.compression is None

    def too_large(self) -> Damage:
        return Damage(
            f"the {self.unit} is longer than max_record_bytes={self.max_record_bytes}; "
            "raise that if the file is sound"
        )


def in_runs(records: Iterator[tuple[Any, int, int]]) -> Iterator[Run]:
    """Groups (record, start, end). The records before an exception come out before it."""
    run = Run([], [], [])
    try:
        for record, start, end in records:
            run.records.append(record)
            run.starts.append(start)
            run.ends.append(end)
            if len(run.starts) >= _RUN_RECORDS or end - run.starts[0] >= _RUN_BYTES:
                yield run
                run = Run([], [], [])
    except Exception:
        if run.starts:
            yield run
        raise
    if run.starts:
        yield run
