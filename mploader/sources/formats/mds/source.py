"""`from_mds`: indexed if no shard is compressed, and else a stream with a block for each shard."""

import dataclasses
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from mploader.checkpoint.fingerprint import ContentHash, ValueHash
from mploader.data.columns.types import Column, Indices, Rows
from mploader.errors import ElementError
from mploader.graph import Context
from mploader.graph.node import Node
from mploader.io.byte_stream import ByteStream
from mploader.io.damage import Damage, is_read_error, is_transient, reaching, source_failure
from mploader.io.files import File
from mploader.io.placeholders import explained
from mploader.io.recent import Recent
from mploader.io.remote.access import side_by_side
from mploader.io.remote.file_system import Options
from mploader.sources.file_source import FileSource, RowFiles
from mploader.sources.formats.mds.shard import HEAD_BYTES, Shard, sample_decoder, wrong_offsets
from mploader.sources.records.blocks import over_blocks
from mploader.sources.records.file_reader import FileReader
from mploader.sources.records.format import Decoder, Format, RawRecords, grouped
from mploader.sources.records.stream import RecordStream

_KIND = "from_mds"
_BOUNDS = struct.Struct("<2I")
_PAGE_SAMPLES = 1024
_pages = Recent(lambda: 8192)
"""Pieces of shards' tables of offsets, in 32 MiB. With those, a sample takes one read."""


def from_mds(path: Any, options: Options, wanted: tuple[str, ...] | None, name: str | None) -> Node:
    from mploader.sources.formats.mds.index import list_shards  # Workers have no use for msgspec.

    files, shards, digest = list_shards(path, options, wanted)
    if not any(file.compression for file in files):
        for file, shard in zip(files, shards, strict=True):
            if not shard.samples:  # It is never read, so a wrong count would pass unseen.
                with reaching(file):
                    _checked_first_offset(file, shard)
        return IndexedMds(file_list=files, shards=shards, digest=digest, name=name)
    return StreamedMds(
        inputs=over_blocks(len(files)),
        file_list=files,
        counts=[1] * len(files),
        format=_Samples(shard=shards[0]),
        shards=shards,
        digest=digest,
        name=name,
    )


class _Mds(FileSource):
    shards: tuple[Shard, ...]
    digest: str

    def content_hashes(self, brief: bool) -> list[ContentHash]:
        change = f"the index that lists {self.file_list[0]} has other counts or hashes"
        return [*super().content_hashes(brief), ValueHash.of(self.digest, change)]


class IndexedMds(_Mds, RowFiles):
    kind = _KIND

    def row_counts(self) -> list[int]:
        return [shard.samples for shard in self.shards]

    @property
    def row_bytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards) // max(1, self.count)

    def rows_of(self, index: int, rows: Indices, context: Context) -> tuple[Column, bool]:
        return self._rows_of_several(rows + self._firsts[index], context)

    def _rows_of_several(self, indices: Indices, context: Context) -> tuple[Column, bool]:
        """A shuffle takes few samples from each shard, so remote shards are asked side by side."""
        owners = np.searchsorted(self._firsts, indices, side="right") - 1
        rows, by_shard = (indices - self._firsts[owners]).tolist(), defaultdict(list)
        for at, index in enumerate(owners.tolist()):
            by_shard[index].append(at)
        each: Any = side_by_side if self.is_remote else map
        wanted = [[rows[at] for at in ats] for ats in by_shard.values()]
        fetched = each(partial(self._records, context), by_shard, wanted)
        elements, failed = list[Any]([None] * len(rows)), False
        for (index, ats), records in zip(by_shard.items(), fetched, strict=True):
            decode = sample_decoder(self.shards[index].columns)
            for at, record in zip(ats, records, strict=True):
                try:
                    if not isinstance(record, Exception):
                        elements[at] = decode(record)
                        continue
                except (Damage, ElementError, MemoryError) as error:
                    record = error
                where = f"{self.file_list[index]}, sample {rows[at] + 1}"
                elements[at], failed = source_failure(where, record), True
        return Rows(elements), failed

    def _records(self, context: Context, index: int, rows: list[int]) -> list[Any]:
        """The bytes of each, or why it has none."""
        file, shard = self.file_list[index], self.shards[index]
        try:
            first, pages = self._first_offset(index, context), self._pages(index, rows, context)
            spans = [
                _BOUNDS.unpack_from(pages[row // _PAGE_SAMPLES], row % _PAGE_SAMPLES * 4)
                for row in rows
            ]
            sound = [(start, end) for start, end in spans if first <= start < end <= file.size]
            records = file.read_ranges(*zip(*sound, strict=True)) if sound else []
        except Exception as error:
            if not (is_read_error(error) or is_transient(error)):
                raise
            return [error] * len(rows)
        if len(sound) == len(spans):
            return records
        found = dict(zip(sound, records, strict=True))
        return [
            found.get(span)
            or (_cut_off(file, shard) if file.size < span[1] <= shard.nbytes else wrong_offsets())
            for span in spans
        ]

    def _first_offset(self, index: int, context: Context) -> int:
        """Each process checks a shard against the index once."""
        if index not in (known := context.op(self).memo):
            known[index] = _checked_first_offset(self.file_list[index], self.shards[index])
        return int(known[index])

    def _pages(self, index: int, rows: list[int], context: Context) -> dict[int, bytes]:
        op, file, end = context.op(self), self.file_list[index], self.shards[index].table_end

        def read(numbers: list[int]) -> dict[int, bytes]:
            starts = [4 + 4 * _PAGE_SAMPLES * number for number in numbers]
            ends = [min(end, start + 4 * (_PAGE_SAMPLES + 1)) for start in starts]
            return dict(zip(numbers, file.read_ranges(starts, ends), strict=True))

        def page(number: int) -> bytes:
            # One that was kept a moment ago may have made room for another.
            return fresh.get(number) or read([number])[number]

        numbers = {row // _PAGE_SAMPLES for row in rows}
        lacking = [number for number in numbers if not _pages.has(op, (index, number))]
        fresh = read(lacking) if lacking else {}
        return {n: _pages.get(op, (index, n), partial(page, n)) for n in numbers}


def _checked_first_offset(file: File, shard: Shard) -> int:
    if file.size < HEAD_BYTES:
        raise _cut_off(file, shard)
    try:
        first = shard.first_offset(file.read_ranges([0], [HEAD_BYTES])[0])
    except Damage as damage:
        raise explained(file, damage) from None
    if first > file.size:
        raise _cut_off(file, shard)
    shard.check_settings(file.read_ranges([shard.table_end - 4], [first])[0])
    return first


def _cut_off(file: File, shard: Shard) -> Damage:
    return Damage(f"the file is cut off; it has {file.size:,} of {shard.nbytes:,} bytes")


@dataclass(frozen=True, kw_only=True)
class _Samples(Format):
    """Those of one shard, from its start."""

    kind = _KIND
    unit = "sample"

    shard: Shard

    def can_seek(self, file: File) -> bool:
        return False

    def read(
        self, file: File, data: ByteStream, start: int, stop: int, skim: bool
    ) -> Iterator[RawRecords]:
        try:
            yield from grouped(self._samples(data), data)
        except OSError as error:
            if error.errno or is_transient(error) or not file.compression:
                raise
            # An OSError would get the advice to pass `compression`, which the index decides here.
            raise Damage(f"it cannot be unpacked as {file.compression}: {error}") from error

    def _samples(self, data: ByteStream) -> Iterator[tuple[bytes, int, int]]:
        shard, head = self.shard, data.exactly(HEAD_BYTES, "its header")
        first = shard.first_offset(head)
        table = head[4:] + data.exactly(shard.table_end - HEAD_BYTES, "its table of offsets")
        shard.check_settings(table[-4:] + data.exactly(first - shard.table_end, "its settings"))
        for (start,), (end,) in pairwise(struct.iter_unpack("<I", table)):
            if not start < end <= shard.nbytes:
                raise wrong_offsets()
            yield data.exactly(end - start, "a sample"), start, end
        if data.read(1):  # Reaching the end is also what checks the compressor's checksum.
            raise Damage("there is more in it after its last sample")

    def decoder(self, file: File) -> Decoder:
        return Decoder(sample_decoder(self.shard.columns))


class StreamedMds(_Mds, RecordStream):
    @cached_property
    def cardinality(self) -> int:
        return sum(shard.samples for shard in self.shards)

    def file_reader(self, index: int) -> FileReader:
        own: Any = {"shard": self.shards[index]}
        return FileReader(self.file_list[index], dataclasses.replace(self.format, **own))
