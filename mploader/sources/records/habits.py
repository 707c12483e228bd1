"""Telling a file that is written in another way than it is read from one with a damaged record.

The file's start decides, so that every worker, block and resume comes to the same answer.
"""

import re
from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from typing import NamedTuple

from mploader.io.damage import is_read_error, is_transient
from mploader.io.files import File
from mploader.io.recent import Recent
from mploader.sources.records.format import Format

_MOST_BYTES, _MOST_SIGNS = 16 << 20, 100

BINARY = re.compile(rb"[\x00-\x08\x0e-\x19]")
"""Bytes that damage leaves, and that text has in no encoding that extends ASCII."""

Judge = Callable[[bytes], bool | None]
"""Whether a record has a trait or shows its opposite. None if it shows neither."""

_tallies = Recent(lambda: 1024)


class Tally(NamedTuple):
    having: int
    lacking: int

    @property
    def is_habit(self) -> bool:
        return self.having > max(1, self.lacking)


def tally(format: Format, file: File, trait: Hashable, judge: Judge, first: int = 0) -> Tally:
    """Of the first records, from the offset `first` on, that `judge` can tell anything from."""

    def count() -> Tally:
        verdicts = map(judge, _sound_records(format, file, first))
        signs = list(islice((each for each in verdicts if each is not None), _MOST_SIGNS))
        return Tally(signs.count(True), signs.count(False))

    return _tallies.get(format, (file.path, trait), count)


def _sound_records(format: Format, file: File, first: int) -> Iterator[bytes]:
    try:
        with format.open(file, peek=True) as data:
            for raw in format.read(file, data, 0, _MOST_BYTES, False):
                for record, start in zip(raw.records, raw.starts.tolist(), strict=True):
                    if start >= first and type(record) is bytes:
                        yield record
    except Exception as error:
        # Damage further on is reported when it is reached. An outage must not sway the count.
        if is_transient(error) or not is_read_error(error):
            raise
