"""The video track of an MP4 or MOV file (ISO/IEC 14496-12), from its index alone.

FFmpeg tells a frame's timestamp only with its data, so asking it would fetch the whole file.
"""

import math
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from mploader.data.columns.types import Array
from mploader.io.damage import Damage
from mploader.media.sources import expect
from mploader.video import track
from mploader.video.track import Edit, Track

FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide", b"pnot", b"styp", b"uuid")
_MOST_INDEX_BYTES = 1 << 28
_NOT_KEY = 0x0101_0000
"""The flags of a fragment's sample that is no sync sample, or depends on others."""
_VISUAL_ENTRY_BYTES = 78


class _Samples(NamedTuple):
    offsets: Array
    sizes: Array
    timestamps: Array
    durations: Array
    is_key: Array
    descriptions: Array


def read_track(file: BinaryIO, size: int) -> Track:
    try:
        return _track(file, size)
    except struct.error as error:
        raise _damaged("a box is too short for its fields") from error


def _damaged(how: str) -> Damage:
    return Damage(f"its index is damaged: {how}")


def _header(data: bytes | memoryview, at: int, room: int) -> tuple[bytes, int, int]:
    """A box's kind, and where its content starts and ends, from the box's start."""
    length, kind = struct.unpack_from(">I4s", data, at)
    start = 16 if length == 1 else 8
    length = struct.unpack_from(">Q", data, at + 8)[0] if length == 1 else length or room
    if length < start:
        raise _damaged("a box is shorter than its header")
    return kind, start, length


def _top_boxes(file: BinaryIO, size: int, wanted: bytes) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while at + 8 <= size:
        file.seek(at)
        kind, start, end = _header(file.read(16), 0, size - at)
        if at + end > size:
            raise track.cut_off(at + end, size)
        if not any(kind):
            raise _damaged(f"there is no box at byte {at:,}")
        if kind == wanted:
            if end > _MOST_INDEX_BYTES:
                raise _damaged(f"it declares a length of {end:,} bytes")
            expect(file, at + start, at + end)
            file.seek(at + start)
            yield at, memoryview(file.read(end - start))
        at += end


def _children(box: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    at = 0
    while at + 8 <= len(box):
        kind, start, end = _header(box, at, len(box) - at)
        yield kind, box[at + start : at + end]
        at += end


def _all(box: memoryview, kind: bytes) -> list[memoryview]:
    return [content for found, content in _children(box) if found == kind]


def _find(box: memoryview, path: bytes) -> memoryview:
    """Empty if there is no such box."""
    for kind in path.split(b"/"):
        box = next((content for found, content in _children(box) if found == kind), box[:0])
    return box


def _need(box: memoryview, path: bytes) -> memoryview:
    if not (found := _find(box, path)):
        raise _damaged(f"it has no {path.decode()} box")
    return found


def _number(box: memoryview, at: int, layout: str = ">I") -> int:
    return int(struct.unpack_from(layout, box, at)[0])


def _after_dates(box: memoryview) -> int:
    """The timescale of a movie or its media, or the number of a track."""
    return _number(box, 20 if box[0] else 12)


def _rows(box: memoryview, at: int, count: int, columns: int, dtype: str = ">u4") -> Array:
    if at + count * columns * np.dtype(dtype).itemsize > len(box):
        raise _damaged(f"a table declares {count:,} entries, and does not hold them")
    return np.frombuffer(box, dtype, count * columns, at).reshape(count, columns).astype(np.int64)


def _table(box: memoryview, columns: int, dtype: str = ">u4") -> Array:
    return _rows(box, 8, _number(box, 4), columns, dtype)


def _expanded(values: Array, counts: Array, total: int) -> Array:
    """Each value as often as it is counted, up to `total`."""
    ends = np.minimum(np.cumsum(counts.clip(0, total)), total)
    if total and not (len(ends) and ends[-1] == total):
        raise _damaged("its tables disagree on the number of frames")
    return np.repeat(values, np.diff(ends, prepend=0))


def _starts(lengths: Array) -> Array:
    starts: Array = np.cumsum(lengths) - lengths
    return starts


def _track(file: BinaryIO, size: int) -> Track:
    _, movie = next(_top_boxes(file, size, b"moov"), (0, None))
    if movie is None:
        raise Damage("it has no index (the moov box), so it is cut off or was never finished")
    videos = [
        trak for trak in _all(movie, b"trak") if bytes(_find(trak, b"mdia/hdlr")[8:12]) == b"vide"
    ]
    if not videos:
        raise track.no_video()
    enabled = [_number(_need(trak, b"tkhd"), 0) & 1 for trak in videos]
    trak = videos[stream := enabled.index(max(enabled))]
    for _, reference in _children(_find(trak, b"mdia/minf/dinf/dref")[8:]):
        if len(reference) > 4 and not reference[3] & 1:
            raise Damage("its frames are in another file, and such references are not followed")
    header, movie_header = _need(trak, b"tkhd"), _need(movie, b"mvhd")
    tables = _need(trak, b"mdia/minf/stbl")
    entries = [entry for _, entry in _children(_need(tables, b"stsd")[8:])]
    rate, movie_rate = _after_dates(_need(trak, b"mdia/mdhd")), _after_dates(movie_header)
    if not (entries and rate and movie_rate):
        raise _damaged("it names no codec, or no timescale")
    track.check_size(_number(entries[0], 26, ">H"), _number(entries[0], 24, ">H"))

    samples = _samples(tables, size)
    if extends := _find(movie, b"mvex"):
        runs = _fragments(file, size, extends, _after_dates(header), samples)
        samples = _Samples(*map(np.concatenate, zip(samples, *runs, strict=True)))
    samples = _Samples(*(column[samples.sizes > 0] for column in samples))
    if len(samples.sizes) and samples.offsets.min() < 0:
        raise _damaged("a frame lies before the file's start")

    turn = _matrix(header, 52 if header[0] else 40)
    turn = turn @ _matrix(movie_header, 48 if movie_header[0] else 36)
    colour = _find(entries[0][_VISUAL_ENTRY_BYTES:], b"colr")
    colour_kind = bytes(colour[:4])
    return Track(
        stream,
        samples.offsets,
        samples.sizes,
        samples.timestamps,
        samples.is_key,
        rate,
        float(samples.durations[-1:].sum()),
        track.orientation_of(turn),
        _number(colour, 8, ">H") if colour_kind in (b"nclx", b"nclc") else track.UNSPECIFIED,
        colour_kind == b"nclx" and _number(colour, 10, "B") >= 0x80,
        tuple(_edits(_find(trak, b"edts/elst"), rate / movie_rate, bool(extends))),
        _setups(entries, samples.descriptions),
    )


def _matrix(header: memoryview, at: int) -> Array:
    return np.array(struct.unpack_from(">9i", header, at), float).reshape(3, 3)[:2, :2]


def _samples(tables: memoryview, file_size: int) -> _Samples:
    fixed_size, count = struct.unpack_from(">II", sizes_box := _need(tables, b"stsz"), 4)
    track.check_count(count, file_size)
    sizes = np.full(count, fixed_size) if fixed_size else _rows(sizes_box, 12, count, 1)[:, 0]

    wide = _find(tables, b"co64")
    chunk_offsets = (_table(wide, 1, ">i8") if wide else _table(_need(tables, b"stco"), 1))[:, 0]
    firsts, lengths, descriptions = _table(_need(tables, b"stsc"), 3).T
    chunks = np.arange(len(chunk_offsets))
    runs = _expanded(np.arange(len(firsts)), np.diff(firsts, append=len(chunks) + 1), len(chunks))
    chunk_of, before = _expanded(chunks, lengths[runs], count), _starts(sizes)
    offsets = chunk_offsets[chunk_of] + before - before[np.searchsorted(chunk_of, chunk_of)]

    counts, durations = _table(_need(tables, b"stts"), 2, ">i4").T
    durations = _expanded(durations, counts, count)
    timestamps = _starts(durations)
    if reordering := _find(tables, b"ctts"):
        counts, delays = _table(reordering, 2, ">i4").T
        timestamps += _expanded(delays, counts, count)

    is_key = np.ones(count, bool)
    if keys := _find(tables, b"stss"):
        is_key = np.isin(np.arange(1, count + 1), _table(keys, 1))
    return _Samples(offsets, sizes, timestamps, durations, is_key, descriptions[runs[chunk_of]])


def _fragments(
    file: BinaryIO, size: int, extends: memoryview, number: int, first: _Samples
) -> Iterator[_Samples]:
    """Runs of other tracks are read too, since the next run may start where they end."""
    defaults = {
        _number(box, 4): struct.unpack_from(">4I", box, 8) for box in _all(extends, b"trex")
    }
    time, total = int(first.durations.sum()), len(first.sizes)
    for start, fragment in _top_boxes(file, size, b"moof"):
        offset = start
        for traf in _all(fragment, b"traf"):
            flags, own = struct.unpack_from(">II", header := _need(traf, b"tfhd"))
            base, at = start if flags & 0x20000 else offset, 8
            if flags & 1:
                base, at = min(size, _number(header, 8, ">Q")), 16
            usual = list(defaults.get(own, (1, 0, 0, 0)))
            for field, flag in enumerate((0x2, 0x8, 0x10, 0x20)):
                if flags & flag:
                    usual[field], at = _number(header, at), at + 4
            if own == number and (begin := _find(traf, b"tfdt")):
                time = _number(begin, 4, ">q" if begin[0] else ">I")
            offset = base
            for box in _all(traf, b"trun"):
                track.check_count(total + _number(box, 4), size)
                run = _run(box, base, offset, time, *usual)
                offset = int(run.offsets[-1] + run.sizes[-1]) if len(run.sizes) else offset
                if own == number:
                    time, total = time + int(run.durations.sum()), total + len(run.sizes)
                    yield run


def _run(box: memoryview, base: int, offset: int, time: int, *usual: int) -> _Samples:
    """`usual` are the description, duration, size and flags of samples that give none."""
    (flags, count), at, first_flags = struct.unpack_from(">II", box), 8, None
    if abs(time) >= 1 << 62:
        raise _damaged("a fragment's time is out of range")
    if flags & 1:
        offset, at = base + _number(box, at, ">i"), at + 4
    if flags & 4:
        first_flags, at = _number(box, at), at + 4
    given = [flags & flag for flag in (0, 0x100, 0x200, 0x400, 0x800)]
    columns = iter(_rows(box, at, count, sum(map(bool, given)), ">i4").T)
    descriptions, durations, sizes, kinds, delays = (
        next(columns) if is_given else np.full(count, value)
        for is_given, value in zip(given, (*usual, 0), strict=True)
    )
    if first_flags is not None:
        kinds[:1] = first_flags
    timestamps, is_key = time + _starts(durations) + delays, kinds & _NOT_KEY == 0
    return _Samples(offset + _starts(sizes), sizes, timestamps, durations, is_key, descriptions)


def _edits(box: memoryview, scale: float, is_fragmented: bool) -> Iterator[Edit]:
    """`scale` turns the movie's ticks into the track's."""
    count, at = _number(box, 4) if box else 0, 0
    for index in range(count):
        layout = ">Qq4x" if box[0] else ">Ii4x"
        length, start = struct.unpack_from(layout, box, 8 + index * struct.calcsize(layout))
        length = int(length * scale + 0.5)
        # The list is written before the fragments, when their length is not known.
        is_open = index == count - 1 and (is_fragmented or not length)
        if start != -1:
            yield Edit(at, start, math.inf if is_open else start + length)
        at += length


def _setups(entries: list[memoryview], descriptions: Array) -> tuple[tuple[int, bytes], ...]:
    if (descriptions == 1).all():
        return ()
    setups = []
    for first in np.flatnonzero(np.diff(descriptions, prepend=-1)).tolist():
        if not 1 <= descriptions[first] <= len(entries):
            raise _damaged("a frame refers to a description that is not there")
        boxes = entries[descriptions[first] - 1][_VISUAL_ENTRY_BYTES:]
        setups.append((first, bytes(_find(boxes, b"avcC") or _find(boxes, b"hvcC"))))
    return tuple(setups)
