"""The video track of a WebM or MKV file (RFC 9559), from a walk over the headers of its blocks.

The format has no index of frames. FFmpeg's own walk passes over damage in silence, after which
every later frame would have another number.
"""

import math
import struct
import zlib
from array import array
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from mploader.io.damage import Damage
from mploader.sources.formats.images.pixels import UPRIGHT, Orientation
from mploader.video import track
from mploader.video.track import Track

MAGIC = b"\x1a\x45\xdf\xa3"
_SEGMENT, _INFO, _TRACKS, _CLUSTER = 0x18538067, 0x1549A966, 0x1654AE6B, 0x1F43B675
_TIMESTAMP, _SIMPLE_BLOCK, _GROUP = 0xE7, 0xA3, 0xA0
_BLOCK, _REFERENCE, _DURATION = 0xA1, 0xFB, 0x9B
_READ = {_INFO, _TRACKS, _TIMESTAMP, _SIMPLE_BLOCK, _BLOCK, _REFERENCE, _DURATION}
_PASSED_OVER = {
    *(0x1A45DFA3, 0x114D9B74, 0x1C53BB6B),  # The file's header, its table of contents, and cues.
    *(0x1941A469, 0x1043A770, 0x1254C367),  # Attachments, chapters and tags.
    *(0xEC, 0xBF, 0xA7, 0xAB, 0x5854),  # Padding, checksums, and notes on a cluster.
    *(0x75A1, 0x75A2, 0xFA, 0xA4, 0xFD, 0x8E),  # The rest of a group.
}
_SCALE, _ENTRY, _NUMBER, _TYPE, _IS_DEFAULT, _CODEC = 0x2AD7B1, 0xAE, 0xD7, 0x83, 0x88, 0x86
_USUAL_DURATION, _VIDEO, _WIDTH, _HEIGHT = 0x23E383, 0xE0, 0xB0, 0xBA
_COLOUR, _MATRIX, _RANGE = 0x55B0, 0x55B1, 0x55B9
_PROJECTION, _SHAPE, _YAW, _ROLL = 0x7670, 0x7671, 0x7673, 0x7675
_ENCODINGS, _ENCODING, _COMPRESSION, _ALGORITHM, _SETTINGS = 0x6D80, 0x6240, 0x5034, 0x4254, 0x4255
_UNKNOWN_LENGTH = -1
_CHECKSUM = b"\xbf\x84"
_WINDOW_BYTES, _HEAD_BYTES, _MOST_HEADER_BYTES = 1 << 18, 32, 1 << 24


def _damaged(where: str) -> Damage:
    return Damage(f"it is damaged or cut off {where}")


def _header(data: bytes, at: int) -> tuple[int, int, int]:
    """An element's kind, where its content starts, and its length. Kind 0 is no element."""
    middle = at + 9 - data[at].bit_length()
    if middle >= len(data) or not data[middle]:
        return 0, len(data), 0
    start = middle + 9 - data[middle].bit_length()
    ones = (1 << 7 * (start - middle)) - 1
    length = int.from_bytes(data[middle:start], "big") & ones
    kind = int.from_bytes(data[at:middle], "big") if start <= len(data) else 0
    return kind, start, _UNKNOWN_LENGTH if length == ones else length


def _children(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        kind, start, length = _header(data, at)
        if not kind or length < 0 or (at := start + length) > len(data):
            raise _damaged("in its header")
        yield kind, data[start:at]


def _find(data: bytes, *path: int) -> bytes:
    for kind in path:
        data = dict(_children(data)).get(kind, b"")
    return data


def _integer(data: bytes, default: int = 0) -> int:
    return int.from_bytes(data[-7:], "big") if data else default


def _elements(file: BinaryIO, size: int) -> Iterator[tuple[int, int, int, bytes]]:
    """Each one's kind, start, length and first bytes. Those inside clusters and groups come in line."""
    at, end, window, window_start = 0, size, b"", 0
    while at < end:
        if min(at + _HEAD_BYTES, size) > window_start + len(window):
            window_start = file.seek(at)
            window = file.read(_WINDOW_BYTES)
        kind, inner, length = _header(window, at - window_start)
        start = window_start + inner
        is_entered = kind in (_SEGMENT, _CLUSTER, _GROUP)
        if not (is_entered or kind in _READ or kind in _PASSED_OVER) or (
            length < 0 and not is_entered
        ):
            raise _damaged(f"at byte {at:,}")
        if start + length > size:
            raise track.cut_off(start + length, size)
        if kind == _SEGMENT and length >= 0:
            end = start + length
        if kind == _CLUSTER and length > 6 and window.startswith(_CHECKSUM, inner):
            _check_cluster(file, start, start + length)
        if kind in _READ:
            yield kind, start, length, window[inner : inner + min(length, 16)]
        at = start if is_entered else start + length


def _check_cluster(file: BinaryIO, start: int, end: int) -> None:
    file.seek(start + len(_CHECKSUM))
    declared, found = int.from_bytes(file.read(4), "little"), 0
    for at in range(file.tell(), end, _WINDOW_BYTES):
        found = zlib.crc32(file.read(min(_WINDOW_BYTES, end - at)), found)
    if found != declared:
        raise Damage(f"it is damaged between bytes {start:,} and {end:,}: their checksum is wrong")


def _headers(file: BinaryIO, size: int) -> tuple[bytes, bytes]:
    found: dict[int, bytes] = {}
    for kind, start, length, _ in _elements(file, size):
        if kind in (_INFO, _TRACKS) and length <= _MOST_HEADER_BYTES:
            file.seek(start)
            found[kind] = file.read(length)
            if len(found) == 2:
                return found[_INFO], found[_TRACKS]
    raise _damaged("before its list of tracks")


def read_track(file: BinaryIO, size: int) -> Track:
    info, tracks = _headers(file, size)
    entries = [entry for kind, entry in _children(tracks) if kind == _ENTRY]
    videos = [entry for entry in entries if _integer(_find(entry, _TYPE)) == 1]
    if not videos:
        raise track.no_video()
    defaults = [_integer(_find(entry, _IS_DEFAULT), 1) for entry in videos]
    entry = videos[stream := defaults.index(max(defaults))]
    picture = _find(entry, _VIDEO)
    track.check_size(_integer(_find(picture, _HEIGHT)), _integer(_find(picture, _WIDTH)))
    numbers = {_integer(_find(each, _NUMBER)) for each in entries}
    number, prefix = _integer(_find(entry, _NUMBER)), _prefix(entry)
    is_vp8 = _find(entry, _CODEC) == b"V_VP8"

    packets, frameless, durations = array("q"), set(), {}
    cluster_time, is_ours = 0, False
    for kind, start, length, head in _elements(file, size):
        if kind == _TIMESTAMP:
            cluster_time = _integer(head)
        elif kind in (_SIMPLE_BLOCK, _BLOCK):
            width = 9 - head[0].bit_length() if head else 9
            own = int.from_bytes(head[:width], "big") ^ 1 << 7 * width
            if own not in numbers or length < width + 3:
                raise _damaged(f"at byte {start:,}")
            if is_ours := own == number and length > width + 3:
                delay, flags, first = struct.unpack_from(">hBB", head, width)
                if flags & 6:
                    raise Damage(f"the block at byte {start:,} is damaged, or holds several frames")
                if is_vp8 and not first & 0x10:
                    frameless.add(len(packets) // 4)
                is_key = kind == _BLOCK or flags >= 0x80
                packets.extend(
                    (start + width + 3, length - width - 3, cluster_time + delay, is_key)
                )
        elif is_ours and kind == _REFERENCE:
            packets[-1] = False
        elif is_ours and kind == _DURATION:
            durations[packets[-2]] = _integer(head)

    offsets, sizes, timestamps, keys = np.array(packets, np.int64).reshape(-1, 4).T.copy()
    nanoseconds = _integer(_find(info, _SCALE)) or 1_000_000
    usual = _integer(_find(entry, _USUAL_DURATION)) / nanoseconds
    last = durations.get(int(timestamps.max(initial=0)), usual)
    return Track(
        stream,
        offsets,
        sizes,
        timestamps,
        keys > 0,
        1e9 / nanoseconds,
        usual if abs(last - usual) <= 1 else last,  # The usual one is not rounded to ticks.
        _orientation(_find(picture, _PROJECTION)),
        _integer(_find(picture, _COLOUR, _MATRIX), track.UNSPECIFIED),
        _integer(_find(picture, _COLOUR, _RANGE)) == 2,
        prefix=prefix,
        frameless=frozenset(frameless),
    )


def _prefix(entry: bytes) -> bytes:
    encoding = _find(entry, _ENCODINGS, _ENCODING)
    if encoding and _integer(_find(encoding, _COMPRESSION, _ALGORITHM)) != 3:
        raise Damage("its frames are encrypted, or compressed a second time")
    return _find(encoding, _COMPRESSION, _SETTINGS)


def _angle(data: bytes) -> float:
    if len(data) not in (4, 8):
        return 0
    degrees = struct.unpack(">f" if len(data) == 4 else ">d", data)[0]
    return math.radians(degrees) if math.isfinite(degrees) else 0


def _orientation(projection: bytes) -> Orientation:
    """A flat picture is mirrored by half a turn of yaw, and then rolled counter-clockwise."""
    if _integer(_find(projection, _SHAPE)):
        return UPRIGHT
    roll, yaw = _angle(_find(projection, _ROLL)), _angle(_find(projection, _YAW))
    cos, sin, sign = math.cos(roll), math.sin(roll), math.copysign(1, math.cos(yaw))
    return track.orientation_of(np.array([[sign * cos, -sign * sin], [sin, cos]]))
