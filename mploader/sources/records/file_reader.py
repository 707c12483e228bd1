"""Reading one file of records: from any offset, and with errors that give the line or record."""

import itertools
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Generator, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from mploader.data.columns.types import Column, Rows, offsets_of
from mploader.data.elements.depth import with_whole_stack
from mploader.errors import FunctionError, SourceError
from mploader.functions.draws import Reachable, watched
from mploader.graph import Context, Failure
from mploader.graph.failure import Severity
from mploader.graph.lane import Held, Need
from mploader.graph.origins import Location
from mploader.io.compression import compression_hint, decompressor_bytes
from mploader.io.damage import (
    Damage,
    Refusal,
    failure_for,
    is_transient,
    source_error,
    source_failure,
    unless_unreadable,
)
from mploader.io.files import File
from mploader.io.placeholders import explained
from mploader.sources.records.format import NO_STOP, Decoder, Format, RawRecords, Slab, are_sound

_NOTHING_YET = RawRecords.of([], [], [])
_WORTH_COUNTING_BYTES, _WORTH_FETCHING_BYTES = 1 << 30, 1 << 20
_LEAST_AHEAD_BYTES = 1 << 16
_MEASURED_EVERY = 16
_READER_BYTES = 1 << 16
"""What an open block takes in cursors and buffers, whatever it reads."""
_OPENING_BYTES, _REQUEST_BYTES = 1 << 16, 1 << 24
"""As many as could be read in the time that it takes to open a local file, or a remote one."""

_FEWER_FILES = "open fewer at once, with a smaller window in shuffle_blocks"
_OPEN_FILES = Need("open files, and what is read ahead of them", _FEWER_FILES)
_DECOMPRESSORS = Need("decompressors", f"{_FEWER_FILES}, or decompress the files")


def remote_bytes_ahead(context: Context) -> int:
    ahead = context.bytes_for_each_stream(context.execution.limits.chunk_bytes)
    ahead //= 2 if context.fan_in > 1 else 1
    # Requests are dear, so this may take more of a room than a chunk does.
    return max(_LEAST_AHEAD_BYTES, min(ahead, context.room.nbytes // 2) if context.room else ahead)


class Broken(Exception):
    """The record of a file that cannot be read any further, or at least not up to `stop`."""

    def __init__(self, error: Exception, stop: int) -> None:
        super().__init__(error, stop)  # In `args`, since pickling drops a `__cause__`.
        self.error = error
        # Damage stops the readers of later blocks too. Other trouble may not.
        self.stop = NO_STOP if isinstance(error, Damage) else stop


def _is_reported_once(error: Exception) -> bool:
    """By the block that holds it. A refusal comes from any block, or a resume past it would end quietly."""
    return isinstance(error, Damage) and not isinstance(error, Refusal)


def _broken(error: Exception, offset: int, stop: int) -> RawRecords:
    return RawRecords.of([Broken(error, stop)], [offset], [NO_STOP])


def _span(raw: RawRecords) -> int:
    """How many bytes they take. The last record of a compressed file has no known end."""
    return (int(raw.starts[-1]) if raw.end == NO_STOP else raw.end) - int(raw.starts[0])


class FileReader:
    """One process's knowledge of one file. It holds none of its records."""

    def __init__(self, file: File, format: Format) -> None:
        self.file, self.format = file, format
        # Offsets at which a record starts, and how many lines or records come before each.
        self._landmarks = [(0, 0)]
        self._next: tuple[int, int, int | None] = 0, 0, 0
        """Where the latest read was to stop, the first record from there on, and the number before that."""
        self._expansion, self._decodings = 1.0, itertools.count()
        """In lanes: the size of recent elements, against that of their records."""

    @cached_property
    def _decoder(self) -> Decoder:
        return self.format.decoder(self.file)

    def _all_records(
        self, start: int, stop: int, skim: bool, context: Context | None = None
    ) -> Generator[RawRecords, None, None]:
        """Like `Format.read`, but ending in a Broken record where that would raise."""
        offset = start
        try:
            self._decoder  # noqa: B018
            with self.format.open(self.file) as data:
                if context is not None:
                    data.limit(context)
                for raw in self.format.read(self.file, data, start, stop, skim):
                    offset = raw.end if raw.records else offset
                    yield raw
        except Exception as error:
            yield _broken(error, offset, stop)

    def read(
        self,
        start: int,
        stop: int,
        *,
        skim: bool = False,
        exact: bool = False,
        context: Context | None = None,
    ) -> Iterator[RawRecords]:
        """The records that are elements, in groups that may be empty.

        `start` may be anywhere, unless it is `exact`. `context` bounds how much is read at once.
        """
        if start >= NO_STOP:  # A resume from after a Broken record.
            return
        begin: Any = start
        before: int | None = None
        if not (start and self.format.can_seek(self.file)):
            begin, before = 0, 0
        elif not (exact or self.format.finds_start) and self._next[0] <= start <= self._next[1]:
            _, begin, before = self._next
        elif not (exact or self.format.finds_start):
            for begin, before in self._skim_to(start):  # noqa: B007
                yield _NOTHING_YET
            if isinstance(begin, Exception):
                yield _broken(begin, start, stop)
                return
        if begin >= stop:
            self._next = stop, begin, before
            return
        end = begin
        for raw in self._all_records(begin, stop, skim, context):
            if not raw.records:
                yield raw
                continue
            if before is not None:
                bounds = before + (
                    np.arange(len(raw.starts) + 1) if raw.spans is None else offsets_of(raw.spans)
                )
                raw, before = raw._replace(numbers=bounds[:-1] + 1), int(bounds[-1])
            if type(raw.records[0]) is not Broken:
                end = raw.end
                yield self._elements(raw, start)
                continue
            end = NO_STOP if raw.starts[0] < stop and _is_reported_once(raw.records[0].error) else 0
            if not self._reported(raw, stop):
                yield raw
        if end >= stop:
            self._next = stop, end, before

    def read_within_room(
        self, start: int, stop: int, exact: bool, context: Context
    ) -> Iterator[RawRecords]:
        """As `read`. In a lane, it says what it holds, and gives no more at once than a chunk may have."""
        need, standing, reopening = self._cost_of_staying_open(context)
        for raw in self.read(start, stop, exact=exact, context=context):
            if context.room is None or not raw.records:
                yield raw
                continue
            # A decompressor is always asked for the same amount, and elements may be far larger.
            first, count, nbytes = 0, len(raw.starts), _span(raw)
            while first < count:
                element = max(1, int(nbytes * self._expansion) // count)
                step = min(count - first, max(1, 2 * context.chunk_bytes // element))
                context.room.note(
                    Held(need, standing + nbytes + step * element, reopening, element)
                )
                yield raw if step == count else raw.select(slice(first, first + step))
                first += step

    def _cost_of_staying_open(self, context: Context) -> tuple[Need, int, float]:
        """What it holds besides records, and what it would cost to open it again."""
        file, nbytes, reopening = self.file, _READER_BYTES, _OPENING_BYTES
        if file.remote is not None:
            nbytes, reopening = nbytes + min(file.size, remote_bytes_ahead(context)), _REQUEST_BYTES
        if file.compression is None or context.room is None:
            return _OPEN_FILES, nbytes, reopening if self.format.can_seek(file) else math.inf
        with unless_unreadable(), file.raw(peek=True) as stream:
            nbytes += decompressor_bytes(file.compression, stream, file.size)
        return _DECOMPRESSORS, nbytes, math.inf

    def _reported(self, broken: RawRecords, stop: int) -> bool:
        """Whether another block of the file will meet the same damage, and is the one to say so."""
        if not _is_reported_once(broken.records[0].error):
            return False
        start = int(broken.starts[0])
        return start >= stop or (start > 0 and "_decoder" not in vars(self))

    def _elements(self, raw: RawRecords, start: int) -> RawRecords:
        is_element, suspects = self._decoder.is_element, self._decoder.suspects
        if skipped := int(np.searchsorted(raw.starts, max(start, self._decoder.first))):
            raw = raw.select(slice(skipped, None))
        if is_element is None:
            return raw
        records = raw.records
        if isinstance(records, Slab):
            is_suspect = np.zeros(256, bool)
            is_suspect[list(suspects)] = True
            rows = np.flatnonzero(is_suspect[records.first_bytes()]).tolist()
        else:
            rows = [row for row, record in enumerate(records) if not isinstance(record, Exception)]
        blanks = [row for row in rows if not is_element(records[row])]
        return raw.select(np.delete(np.arange(len(records)), blanks)) if blanks else raw

    def _skim_to(self, offset: int) -> Iterator[tuple[Any, int]]:
        """Ever later starts of records, each with the number before it, up to the first from `offset` on.

        The last is short of `offset` only after the last record, or one too long to have a known end.
        """
        start, number = self._landmarks[bisect_right(self._landmarks, (offset, NO_STOP)) - 1]
        yield start, number
        with unless_unreadable():
            for start, count in self.format.pass_over(self.file, start, offset):  # noqa: B020
                number += count
                yield start, number
        for raw in self._all_records(start, offset, skim=True) if start < offset else ():
            if not raw.records:
                continue
            if type(raw.records[0]) is Broken:
                # The block that holds damage reports it. Trouble in reaching the file is ours too.
                error = raw.records[0].error
                yield (NO_STOP if _is_reported_once(error) else error), number
                return
            start = raw.end
            number += len(raw.starts) if raw.spans is None else int(raw.spans.sum())
            if start > self._landmarks[-1][0]:
                self._landmarks.append((start, number))
            yield start, number

    def name_record(self, offset: int) -> str:
        """The line or record at `offset`, which takes counting those before it."""
        if self.file.remote is not None and offset > _WORTH_FETCHING_BYTES:
            return f"byte {offset}"
        start, number = deque(self._skim_to(offset), maxlen=1)[0]
        return (
            f"byte {offset}" if isinstance(start, Exception) else f"{self.format.unit} {number + 1}"
        )

    def location(self, counted: bool) -> Location:
        """What the numbers of its records refer to, or else their offsets."""
        if counted:
            return Location(str(self.file), self.format.unit)
        return Location(
            str(self.file), "byte", partial(_name_record, self.file, self.format.for_counting())
        )

    def decode(
        self, raw: RawRecords, context: Context, together: bool = True
    ) -> tuple[Column, bool]:
        """The elements, and whether some of them are failures."""
        column, failed = self._decode_watched(raw, together)
        is_due = context.room is not None and next(self._decodings) % _MEASURED_EVERY == 0
        if is_due and not failed and raw.end != NO_STOP:
            self._expansion = column.nbytes / max(1, int((raw.ends - raw.starts).sum()))
        return column, failed

    def _decode_watched(self, raw: RawRecords, together: bool) -> tuple[Column, bool]:
        decode = partial(self._decode, raw, together)
        if not self.format.functions:
            return decode()
        decoded, drawn = watched(decode, Reachable(self.format.functions), is_first=False)
        if not drawn:
            return decoded
        error = FunctionError(
            f"a function of {self.format.kind} drew from {drawn[0]}, which is not seeded there. Let "
            "it convert the text, and draw in a map or a random_map."
        )
        return Rows([Failure(error, Severity.FATAL)] * len(raw.records)), True

    def _decode(self, raw: RawRecords, together: bool) -> tuple[Column, bool]:
        if "_decoder" not in vars(self) and not all(isinstance(r, Exception) for r in raw.records):
            try:
                self._decoder  # noqa: B018
            except Exception as error:
                raw = raw._replace(records=[error] * len(raw.records))
        if are_sound(raw.records):
            decoder = self._decoder
            if (
                together
                and decoder.decode_all
                and (column := decoder.decode_all(raw.records)) is not None
            ):
                return column, False
            return self._decode_sound(raw)
        return Rows([self._decode_one(raw, row) for row in range(len(raw.records))]), True

    def _decode_sound(self, raw: RawRecords) -> tuple[Column, bool]:
        rows, decoded, failed = list[Any](), map(self._decoder.decode, raw.records), False
        while True:
            try:
                rows.extend(decoded)  # After an error it has what came before, and `map` goes on.
                return Rows(rows), failed
            except RecursionError:
                rows.append(self._decode_one(raw, len(rows)))
            except Exception as error:
                rows.append(self._failure(raw, len(rows), error))
            failed = True

    def _decode_one(self, raw: RawRecords, row: int) -> Any:
        if isinstance(record := raw.records[row], Exception):
            return self._failure(raw, row, record)
        try:
            return with_whole_stack(self._decoder.decode, record)
        except Exception as error:
            return self._failure(raw, row, error)

    def _failure(self, raw: RawRecords, row: int, record: Exception) -> Failure:
        cause, offset = record.error if isinstance(record, Broken) else record, int(raw.starts[row])
        if is_transient(cause):
            return source_failure(self.file, cause)
        name = (
            self.name_record(offset)
            if raw.numbers is None
            else f"{self.format.unit} {raw.numbers[row]}"
        )
        if isinstance(record, Broken) and offset == 0 and self._is_binary:
            placeholder = explained(self.file, cause)
            if placeholder is not cause:
                return source_failure(self.file, placeholder)
        error_text = str(source_error(f"{self.file}, {name}", cause))
        if isinstance(record, Broken) and not isinstance(cause, Refusal):
            hint = self._hint(cause) if offset == 0 else ""
            advice = f"; {hint}" if hint and hint not in error_text else ""
            lost = (
                "The rest of the file"
                if record.stop == NO_STOP
                else f"From there to byte {record.stop:,}, it"
            )
            error_text += f"{advice}. {lost} cannot be read."
        return failure_for(SourceError(error_text), cause)

    @property
    def _is_binary(self) -> bool:
        """Formats of text look at what a file starts with themselves, since HTML may be their data."""
        return self.file.compression is not None or self.format.unit != "line"

    def _hint(self, error: Exception) -> str:
        """Why the file cannot be read at all, perhaps."""
        if self.file.compression is None:
            with unless_unreadable(), self.file.open() as data:
                return compression_hint(data.read(16), unreadable=True)
        elif isinstance(error, OSError):
            return f"if it is not {self.file.compression}-compressed, pass compression=None"
        return ""


def _name_record(file: File, format: Format, offset: int) -> str:
    """For an error in the user's own code, which should not wait for a long count."""
    return (
        FileReader(file, format).name_record(offset)
        if offset < _WORTH_COUNTING_BYTES
        else f"byte {offset}"
    )
