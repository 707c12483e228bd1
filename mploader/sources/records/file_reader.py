"""Reading one file of records: from any offset, and with errors that give the line or record."""

from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import cached_property
from itertools import compress
from typing import Any

from mploader.graph import Failure
from mploader.sources.io.compression import compression_hint
from mploader.sources.io.damage import Damage, source_error
from mploader.sources.io.files import File
from mploader.sources.records.format import NO_STOP, Decoder, Format, RawRecords


class Broken(Exception):
    """The record of a file that cannot be read any further."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)  # In `args`, since pickling drops a `__cause__`.
        self.error = error


def _broken(error: Exception, offset: int) -> RawRecords:
    return RawRecords([Broken(error)], [offset], [NO_STOP])


class FileReader:
    """One process's knowledge of one file."""

    def __init__(self, file: File, format: Format) -> None:
        self.file, self.format = file, format
        # Offsets at which a record starts, and how many lines or records come before each.
        self._offsets, self._numbers = [0], [0]
        # A file that cannot seek is always read from its start, and counted along the way.
        self._latest = RawRecords([], [], []), 0

    @cached_property
    def _decoder(self) -> Decoder:
        return self.format.decoder(self.file)

    def _all_records(self, start: int, stop: int, skim: bool) -> Generator[RawRecords, None, None]:
        """Like `Format.read`, but ending in a Broken record where that would raise."""
        offset = start
        try:
            self._decoder  # noqa: B018
            with self.format.open(self.file) as data:
                for raw in self.format.read(self.file, data, start, stop, skim):
                    yield raw
                    offset = raw.ends[-1]
        except Exception as error:
            yield _broken(error, offset)

    def read(
        self, start: int, stop: int, *, skim: bool = False, exact: bool = False
    ) -> Iterator[RawRecords]:
        """The records that are elements. `start` may be anywhere, unless it is `exact`."""
        if start >= NO_STOP:  # A resume from after a Broken record.
            return
        if not self.format.can_seek(self.file):
            begin = 0
        elif start and not (exact or self.format.finds_start):
            begin, _ = self._find(start)
            if isinstance(begin, Exception):
                yield _broken(begin, start)
                return
        else:
            begin = start
        if begin >= stop:
            return
        number = 0
        for raw in self._all_records(begin, stop, skim):
            self._latest = raw, number
            number += sum(raw.spans) if raw.spans else len(raw.starts)
            if type(raw.records[0]) is not Broken:
                yield self._elements(raw, start)
            elif not self._reported(raw, stop):
                yield raw

    def _reported(self, broken: RawRecords, stop: int) -> bool:
        """Whether another block of the file will meet the same damage, and is the one to say so."""
        if not isinstance(broken.records[0].error, Damage):
            return False
        return broken.starts[0] >= stop or (broken.starts[0] > 0 and "_decoder" not in vars(self))

    def _elements(self, raw: RawRecords, start: int) -> RawRecords:
        _, is_element, header = self._decoder
        skipped = bisect_left(raw.starts, max(start, header))
        fields = [field[skipped:] for field in raw[:3]]
        if is_element is not None:
            keep = [isinstance(record, Exception) or is_element(record) for record in fields[0]]
            if not all(keep):
                fields = [list(compress(field, keep)) for field in fields]
        return RawRecords(*fields)

    def _find(self, offset: int) -> tuple[Any, int]:
        """Where to read from for the first record from `offset` on, and the number before it.

        That is short of `offset` only after the last record, or one too long to have a known end.
        """
        known = bisect_right(self._offsets, offset) - 1
        start, number = self._offsets[known], self._numbers[known]
        if start == offset:
            return start, number
        with closing(self._all_records(start, offset, skim=True)) as groups:
            for raw in groups:
                if type(raw.records[0]) is Broken:
                    # The block that holds damage reports it. Trouble in reaching the file is ours too.
                    error = raw.records[0].error
                    return (NO_STOP if isinstance(error, Damage) else error), number
                start = raw.ends[-1]
                number += sum(raw.spans) if raw.spans else len(raw.starts)
                if start > self._offsets[-1]:
                    self._offsets.append(start)
                    self._numbers.append(number)
        return start, number

    def _number_at(self, offset: int) -> int:
        if self.format.can_seek(self.file):
            return self._find(offset)[1]
        raw, number = self._latest
        row = bisect_left(raw.starts, offset)
        return number + (sum(raw.spans[:row]) if raw.spans else row)

    def decode(self, records: list[Any], starts: list[int]) -> tuple[list[Any], bool]:
        """The elements, and whether some of them are failures."""
        if not any(issubclass(kind, Exception) for kind in set(map(type, records))):
            with suppress(Exception):
                return list(map(self._decoder.decode, records)), False
        elements = []
        for record, start in zip(records, starts, strict=True):
            try:
                element = record if isinstance(record, Exception) else self._decoder.decode(record)
            except Exception as error:
                element = error
            elements.append(
                self._failure(element, start) if isinstance(element, Exception) else element
            )
        return elements, True

    def _failure(self, error: Exception, offset: int) -> Failure:
        place = f"{self.file}, {self.format.unit} {self._number_at(offset) + 1}"
        if not isinstance(error, Broken):
            return Failure(source_error(place, error))
        result = source_error(place, error.error)
        hint = ""
        if offset == 0 and self.file.compression is None:
            with suppress(Exception), self.file.open() as data:
                hint = compression_hint(data.read(16))
        elif offset == 0 and isinstance(error.error, OSError):
            hint = f"if it is not {self.file.compression}-compressed, pass compression=None"
        advice = f"; {hint}" if hint and hint not in str(result) else ""
        return Failure(type(result)(f"{result}{advice}. The rest of the file cannot be read."))
