"""Finding the index of a record in its file, for a trace. Headers and blank lines do not count."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from mploader.data.columns.types import Indices
from mploader.graph import Context
from mploader.graph.node import Identity
from mploader.io.damage import source_error
from mploader.io.files import File
from mploader.io.recent import Recent
from mploader.io.remote.downloads import ByteRange
from mploader.sources.records.file_reader import Broken, FileReader
from mploader.sources.records.format import NO_STOP, OVERSHOOT_BYTES, Format, RawRecords

_LANDMARK_GAP, _AHEAD_BYTES = 1 << 22, 1 << 23

Landmark = tuple[int, int]
"""The offset at which a record starts, and its index."""
_landmarks = Recent(lambda: 4096)
"""For each file, so that to trace many ranks reads it once."""


def counted(reader: FileReader, start: int, stop: int, context: Context) -> Iterator[RawRecords]:
    """The records from `start` on, with `indices`, of a file that must be read from its start anyway."""
    count = 0
    for raw in reader.read(0, stop, context=context) if start < NO_STOP else ():
        raw = raw._replace(indices=np.arange(count, count := count + len(raw.starts)))
        is_broken = bool(raw.records) and type(raw.records[0]) is Broken
        yield raw if is_broken else raw.select(slice(int(np.searchsorted(raw.starts, start)), None))


@dataclass(frozen=True)
class ByOffset:
    """Implements `Find`, for the offsets of records in a file that was entered in the middle."""

    source: Identity
    file: File
    format: Format

    def __hash__(self) -> int:
        return hash((self.source, self.file.path))  # A format may hold lists.

    def __call__(self, offsets: list[int]) -> Iterable[tuple[str, int]]:
        key = self.file.identity, self.format.layout
        known: list[Landmark] = _landmarks.get(self.source, key, lambda: [(0, 0)])
        nearest = {offset: known[bisect_right(known, (offset, NO_STOP)) - 1] for offset in offsets}
        for landmark, group in groupby(offsets, nearest.__getitem__):
            for index in self._indices(landmark, np.array(list(group)), known):
                yield str(self.file), index

    def _indices(self, landmark: Landmark, offsets: Indices, known: list[Landmark]) -> list[int]:
        (start, count), stop, file = landmark, int(offsets[-1]), self.file
        indices = np.full(len(offsets), count)
        end = min(file.size, stop + OVERSHOOT_BYTES)
        file.prefetch([ByteRange(max(0, start - 1), end, _AHEAD_BYTES)])
        for raw in FileReader(file, self.format).read(start, stop, skim=True, exact=True):
            if not raw.records:
                continue
            if type(broken := raw.records[0]) is Broken:
                raise source_error(file, broken.error) from broken.error
            if raw.starts[0] >= known[-1][0] + _LANDMARK_GAP:
                known.append((int(raw.starts[0]), count))
            indices += np.searchsorted(raw.starts, offsets)
            count += len(raw.starts)
        return list(indices.tolist())
