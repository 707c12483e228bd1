"""A video's frames in the order shown, each with its time and its packet. A process keeps the latest."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mploader.data.columns.types import Array
from mploader.io.damage import Damage
from mploader.media.containers import av, open_container
from mploader.media.sources import Source, decoding
from mploader.video import matroska, mp4
from mploader.video.nal_units import NalUnits
from mploader.video.track import Edit, Track, check_count, check_size, cut_off, no_video

_MOST_KEPT, _MOST_KEPT_BYTES = 128, 32 << 20
_MOST_STRETCH = 16
_ROUNDING_SECONDS = 1e-3
"""WebM holds times in milliseconds, and tables of timestamps often hold `float32`."""
# FFmpeg decodes a frame while it opens a file, and would read the header of every fragment again.
_QUICK_OPENING = {"skip_loop_filter": "all", "fflags": "+ignidx"}


class Codec(NamedTuple):
    name: str
    extradata: bytes
    settings: dict[str, Any]
    """The attributes that a decoder is given."""


class Video(NamedTuple):
    """It holds no descriptor and never changes, so threads and forked processes may share it."""

    track: Track
    codec: Codec
    height: int
    width: int
    """Upright, and in square pixels."""
    keys: Array
    """The packets at which decoding can start."""
    packets: Array
    times: Array
    """Seconds from the first frame."""
    duration: float
    fps: float

    @property
    def rounding(self) -> float:
        """How far a time may fall short of the frame that it means."""
        return min(_ROUNDING_SECONDS, 0.25 / self.fps)

    def frames_at(self, times: Array) -> Array:
        return np.asarray(np.searchsorted(self.times, times + self.rounding, "right") - 1)

    @property
    def nbytes(self) -> int:
        arrays = [each for each in (*self.track, *self) if isinstance(each, np.ndarray)]
        return sum(each.nbytes for each in arrays) + len(self.codec.extradata)


_kept: dict[Hashable, tuple[Video, int]] = {}


@contextmanager
def opened(source: Any) -> Iterator[tuple[Video, BinaryIO]]:
    """`Damage` and FFmpeg's errors inside the block become a SourceError that names the file."""
    found = Source.of(source)
    with decoding(found.name, av.FFmpegError), found.open() as file:
        # No lock, which a fork could inherit while it is held. At worst, two threads read one index.
        if (entry := _kept.pop(found.key, None)) is None:
            video = _read(file, found.size)
            entry = video, video.nbytes
            if found.key is not None:
                _make_room(video.nbytes)
        if found.key is not None:
            _kept[found.key] = entry
        yield entry[0], file


def _make_room(total: int) -> None:
    for count, (key, (_, nbytes)) in enumerate(reversed(_kept.copy().items()), 2):
        total += nbytes
        if count > _MOST_KEPT or total > _MOST_KEPT_BYTES:
            _kept.pop(key, None)


def _read(file: BinaryIO, size: int) -> Video:
    track = _track(file, size)
    if not len(track.sizes):
        raise Damage("its video stream has no frames")
    if (end := int((track.offsets.clip(0, size) + track.sizes).max())) > size:
        raise cut_off(end, size)
    codec, height, width = _codec(file, track)
    keys = np.flatnonzero(track.is_key) if track.is_key.any() else np.zeros(1, np.int64)
    packets, ticks, end_tick = _shown(track, _decodable(file, track, codec, int(keys[0])))
    rate, count = track.ticks_a_second, len(packets)
    fps = count * rate / end_tick
    if track.last_duration > 0 and abs((count - 1) * track.last_duration - ticks[-1]) <= 1:
        fps = float(Fraction(rate / track.last_duration).limit_denominator(1001)) or fps
    return Video(track, codec, height, width, keys, packets, ticks / rate, end_tick / rate, fps)


def _track(file: BinaryIO, size: int) -> Track:
    head = file.read(8)
    if head.startswith(matroska.MAGIC):
        return matroska.read_track(file, size)
    if head[4:] in mp4.FIRST_BOXES:
        return mp4.read_track(file, size)
    with open_container(file) as container:
        if not _video_streams(container):
            raise no_video()
        raise Damage(
            f"its format is {container.format.name}, and video is read from MP4, MOV, WebM and MKV "
            "files. Convert it, for example with `ffmpeg -i FILE FILE.mp4`"
        )


def _video_streams(container: Any) -> list[Any]:
    """Not the cover art."""
    cover = av.stream.Disposition.attached_pic
    return [stream for stream in container.streams.video if not stream.disposition & cover]


def _codec(file: BinaryIO, track: Track) -> tuple[Codec, int, int]:
    with open_container(file, **_QUICK_OPENING) as container:
        streams = _video_streams(container)
        if track.stream >= len(streams):
            raise no_video()
        stream = streams[track.stream]
        if (context := stream.codec_context) is None:
            raise Damage("its video is in a codec that PyAV cannot decode")
        names = ["width", "height", "reorder_depth", "bits_per_coded_sample"]
        settings = {name: getattr(context, name) for name in names}
        if context.name not in ("h264", "hevc", "vp8", "vp9", "libdav1d"):
            settings |= _what_older_codecs_need(context)
        codec = Codec(context.name, context.extradata or b"", settings)
        stretch = stream.sample_aspect_ratio or 1
        height, width = context.height, round(context.width * stretch)
    if not 1 / _MOST_STRETCH <= stretch <= _MOST_STRETCH:
        raise Damage(
            f"its header declares pixels that are {float(stretch):g} times as wide as high"
        )
    if min(height, width) < 1:
        raise Damage("the size of its frames is missing or absurd")
    check_size(height, width)
    return (codec, width, height) if track.orientation.transposes else (codec, height, width)


def _what_older_codecs_need(context: Any) -> dict[str, str]:
    try:
        return {
            name: value for name in ("pix_fmt", "codec_tag") if (value := getattr(context, name))
        }
    except UnicodeError as error:
        raise Damage("the name of its codec is damaged") from error


def _decodable(file: BinaryIO, track: Track, codec: Codec, first: int) -> Array:
    """The packets that give frames, by timestamp. Cutting a video may leave some without their past."""
    gives_frame = np.arange(len(track.sizes)) >= first
    gives_frame[list(track.frameless)] = False
    is_leading = track.timestamps < track.timestamps[first]
    if (gives_frame & is_leading).any():
        units = NalUnits.of(codec.name, codec.extradata)
        file.seek(int(track.offsets[first]))
        if not (units and units.is_closed(track.prefix + file.read(int(track.sizes[first])))):
            gives_frame &= ~is_leading
    packets = np.flatnonzero(gives_frame)
    return packets[np.argsort(track.timestamps[packets], kind="stable")]


def _shown(track: Track, packets: Array) -> tuple[Array, Array, float]:
    """The packets that the edit list shows, their ticks from the first, and the tick of the end."""
    stamps = track.timestamps[packets].astype(float)
    parts, ticks, count, end = [], [], 0, 0.0
    for edit in track.edits or [Edit(0, stamps.min(initial=0), math.inf)]:
        first, last = np.searchsorted(stamps, [float(edit.start), float(edit.end)]).tolist()
        if first < last:
            check_count(count := count + last - first)
            parts.append(packets[first:last])
            ticks.append(stamps[first:last] - edit.start + edit.at)
            usual = (stamps[-1] - stamps[0]) / max(1, len(stamps) - 1)
            after = stamps[-1] + (max(0, track.last_duration) or usual or 1)
            end = (
                min(edit.end, stamps[last] if last < len(stamps) else after) - edit.start + edit.at
            )
    if not parts:
        raise Damage("its video stream shows no frames")
    start = ticks[0][0]
    return np.concatenate(parts), np.concatenate(ticks) - start, max(1.0, float(end - start))
