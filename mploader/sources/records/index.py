"""Files of records as an indexed dataset, which takes a scan to find where each record lies."""

import logging
import math
import time
import zlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mploader.checkpoint.fingerprint import ContentHash, ValueHash
from mploader.data.columns.types import Indices
from mploader.graph import Chunk, Context, Request
from mploader.graph.chunk import merge
from mploader.graph.lineage import IndexedFiles
from mploader.graph.node import Indexed
from mploader.io.damage import Misreading, Refusal, lasting, source_error
from mploader.io.files import File
from mploader.io.remote.access import current, side_by_side
from mploader.io.remote.disk_cache import entry_name
from mploader.io.remote.downloads import ByteRange
from mploader.order.keys import record_ids
from mploader.sources.records.file_reader import Broken
from mploader.sources.records.format import NO_STOP, RawRecords, Slab, are_sound
from mploader.sources.records.stream import RecordSource
from mploader.terminal import printable

log = logging.getLogger("mploader")

SLOW_SCAN_SECONDS = 3.0
_SCANNED_AHEAD_BYTES = 1 << 23
_WORTH_ONE_CALL = 32
"""So many records are parsed one by one in the time that any call of pyarrow takes."""


class _Index(NamedTuple):
    firsts: Indices
    """The number of each file's first record, and then of all records."""
    starts: Indices
    ends: Indices
    damage: dict[int, Exception]


class IndexedRecords(RecordSource, Indexed, IndexedFiles):
    """The scan is made when it is first asked for its length or for an element."""

    shown = ("files", "count")

    @property
    def count(self) -> int:
        return self.cardinality

    @cached_property
    def cardinality(self) -> int:
        return len(self._index.starts)

    def content_hashes(self, brief: bool) -> list[ContentHash]:
        """A position is an index, whose record any change of a length before it may shift."""
        digest = zlib.crc32(self._index.starts.astype("<i8", copy=False).data)
        first = printable(self.file_list[0]) + " or a later file" * (len(self.file_list) > 1)
        starts = ValueHash.of(f"{digest:08x}", f"{first} has records of other lengths")
        return [*super().content_hashes(brief), starts]

    def count_up_to(self, most: int) -> int:
        """The cardinality, or any number from `most` up if it is at least that. May spare a scan."""
        if "_index" in vars(self):
            return self.cardinality
        count = 0
        for _, raw in self._scan():
            if (count := count + len(raw.starts)) >= most:
                break
        return count

    def _scan(self) -> Iterator[tuple[int, RawRecords]]:
        deadline = time.monotonic() + SLOW_SCAN_SECONDS
        for index in range(len(self.file_list)):
            for raw in self._kept_or_scanned(index):
                yield index, raw
                if time.monotonic() > deadline:
                    deadline = math.inf
                    self._explain_scan()

    def _scanned(self, index: int) -> Iterator[RawRecords]:
        file = self.file_list[index]
        file.prefetch([ByteRange(0, file.size, _SCANNED_AHEAD_BYTES)])
        for raw in self.file_reader(index).read(0, NO_STOP, skim=True):
            if raw.records and type(last := raw.records[-1]) is Broken:
                lasting(file, last.error)
            for record in () if are_sound(raw.records) else raw.records:
                # Here, since the count would be wrong, and a shuffle may be long in coming to it.
                error = getattr(record, "error", record)
                if isinstance(error, Refusal) and not isinstance(error, Misreading):
                    raise source_error(file, error) from error
            yield raw

    def _kept_or_scanned(self, index: int) -> Iterator[RawRecords]:
        """The cache keeps the starts and ends of a file's records, if all of them are sound."""
        if (cache := current().cache) is None:
            yield from self._scanned(index)
            return
        try:
            name = entry_name("index", self.file_list[index].identity, self.format.layout)
        except OSError:
            yield from self._scanned(index)  # Which reports it.
            return
        with cache.making("index", name):
            if (kept := cache.get(name)) is not None:
                starts, ends = np.frombuffer(kept, "<i8").reshape(2, -1)
                yield RawRecords(Slab(b"", np.arange(len(starts) + 1)), starts, ends)
                return
            bounds, is_sound = [np.zeros((2, 0), "<i8")], True
            for raw in self._scanned(index):
                bounds.append(np.array([raw.starts, raw.ends], "<i8"))
                is_sound &= are_sound(raw.records)
                yield raw
            if is_sound:
                cache.put(name, np.concatenate(bounds, axis=1).tobytes())

    def _explain_scan(self) -> None:
        log.warning(
            "%s is reading all of its %d file(s), %s bytes, to number their records. shuffle(), "
            "indexing and len() need that, and list() and tqdm() ask for len(). To start at once, "
            "use shuffle_blocks() or give shuffle a buffer_size, and pass iter(dataset) or "
            "iter(loader) to those two.",
            printable(self.label),
            len(self.file_list),
            f"{sum(file.size for file in self.file_list):,}",
        )

    @cached_property
    def _index(self) -> _Index:
        counts, damage = np.zeros(len(self.file_list) + 1, np.int64), dict[int, Exception]()
        starts, ends, total = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], 0
        for index, raw in self._scan():
            if not are_sound(raw.records):
                damage |= {
                    total + i: r for i, r in enumerate(raw.records) if isinstance(r, Exception)
                }
            starts.append(raw.starts)
            ends.append(raw.ends)
            counts[index + 1] += len(raw.starts)
            total += len(raw.starts)
        return _Index(np.cumsum(counts), np.concatenate(starts), np.concatenate(ends), damage)

    def get(self, request: Request, context: Context) -> Chunk:
        numbers, firsts = request.indices, self._index.firsts
        owners = np.searchsorted(firsts, numbers, side="right") - 1
        starts, parts = self._index.starts[numbers], []
        keys = request.keys(context, record_ids(owners, starts))
        readers = context.op(self).memo  # One for each file, since any may be next.
        used = np.unique(owners).tolist()
        rows_of = [np.flatnonzero(owners == index) for index in used]
        read: Any = side_by_side if self.is_remote else map
        fetched = read(
            self._records,
            [self.file_list[index] for index in used],
            [numbers[rows] for rows in rows_of],
        )
        for index, rows, records in zip(used, rows_of, fetched, strict=True):
            reader = readers.get(index) or readers.setdefault(index, self.file_reader(index))
            raw = RawRecords(records, starts[rows], starts[rows])
            column, failed = reader.decode(raw, context, together=len(rows) >= _WORTH_ONE_CALL)
            origins = numbers[rows]
            if context.is_inner(self):
                origins = context.origins_in(reader.location(counted=False), starts[rows])
            parts.append(Chunk(column, keys[rows], origins, failed=failed))
        return merge(parts, owners)

    def find_records(self, indices: list[int]) -> Iterator[tuple[str, int]]:
        return self._in_files(self._index.firsts, indices)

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
