"""MP3, Opus, M4A and the sound of a video, through PyAV.

Timestamps are too coarse or too uneven to place a frame by, and a count of samples can only start at
the beginning. So frames follow one another, but for one whose timestamp is a whole number of frames
from the start. That one is *on the grid*, and is placed there. Its place does not depend on what was
decoded before it, so a decode that seeks agrees with a whole one from such a frame on.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np

from mploader.audio import headers
from mploader.data.columns.types import Array
from mploader.io.damage import Damage
from mploader.media.containers import av, open_container

_PRE_ROLL = {
    **dict.fromkeys(["aac", "ac3", "eac3", "mp2"], 8192),
    **dict.fromkeys(["alac", "flac"], 0),
    "mp3": 14 * 1152,
    "opus": 48_000,
}
"""For the codecs whose frames are of one size: the samples after which a decoder has settled."""
_LOW_RATE_MP3_PRE_ROLL = 90 * 576
"""At 8 kbit/s, the bits of a frame may lie 85 frames back."""
_JITTER = 0.1
"""In seconds. A timestamp that is further off marks a gap."""
_MOST_DRIFT = 0.01
"""How much faster than the clock a recorder may have sampled."""
_MOST_SILENCE = 3600
_SECOND_TRY = 8
"""How many seconds further back a seek goes, if it came to no frame on the grid."""

Placed = Iterator[tuple[int, Any]]
"""Frames, each after the number of its first sample."""


def _decoder_of(stream: Any) -> Any:
    decoder = stream.codec_context
    # In Opus's mode for speech, FFmpeg's own decoder holds samples back, and loses the last ones.
    if decoder.name == "opus" and "libopus" in av.codecs_available:
        decoder = av.CodecContext.create("libopus", "r")
        decoder.extradata = stream.codec_context.extradata
        decoder.options = {"request_sample_fmt": "flt"}
    decoder.thread_count = 1
    return decoder


def _one_after_another(frames: Iterable[Any], at: int) -> Placed:
    for frame in frames:
        yield at, frame
        at += frame.samples


class FfmpegTrack:
    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self._file = file
        headers.check_container(file, size)
        has_xing = headers.check_xing(file, start, size)
        trimmed = headers.trimmed_vorbis(file, start)
        self._open()
        self._format = self._container.format.name.split(",")[0]
        self._has_length = self._format == "mov" or (self._format == "mp3" and has_xing)
        self.rate, self.channels = int(self._stream.rate or 0), int(self._stream.channels)
        self._tick = float(self._stream.time_base * self.rate)
        """In samples."""
        self._hidden = 0
        """So many of the first samples are not to be heard. FFmpeg's timestamps then go back."""
        if trimmed is not None:
            packets = islice(self._packets(), trimmed.packets)
            self._hidden = max(
                0, sum(each.samples for each in self._decoded(packets)) - trimmed.samples
            )
            self._reopen()

    def _open(self) -> None:
        self._container = open_container(self._file)
        if not self._container.streams.audio:
            self.close()
            raise Damage("it has no audio stream")
        self._stream = self._container.streams.audio[0]
        if self._stream.codec_context is None:
            self.close()
            raise Damage("FFmpeg has no decoder for its sound")
        self._decoder = _decoder_of(self._stream)
        cover = av.stream.Disposition.attached_pic
        videos = (each for each in self._container.streams.video if not each.disposition & cover)
        self._picture = next(videos, None)

    def close(self) -> None:
        self._container.close()

    def length(self) -> int:
        stream = self._stream
        begins = stream.start_time or 0
        if self._has_length and stream.duration:
            return self._lead(begins) + round(float(stream.duration) * self._tick)
        if self._format in ("matroska", "ogg") and self._container.duration:
            self._seek(begins + int(self._container.duration / av.time_base / stream.time_base))
        if (end := self._last_packets_end()) is None:
            self._reopen()
            end = self._last_packets_end() or 0
        return self._lead(begins) + end - round(begins * self._tick)

    def _last_packets_end(self) -> int | None:
        end = None
        for packet in self._packets():
            if packet.pts is not None:
                end = round((packet.pts + (packet.duration or 0)) * self._tick)
        return end

    def read(self, start: int, stop: int) -> Array:
        pieces, silence = [np.empty((self.channels, 0), np.float32)], 0
        for at, frame in self._frames_from(start):
            if (gap := min(at, stop) - start) > 0:
                if (silence := silence + gap) > _MOST_SILENCE * self.rate:
                    raise Damage(
                        "its timestamps are damaged: they leave over an hour without sound"
                    )
                pieces.append(np.zeros((self.channels, gap), np.float32))
                start += gap
            if (end := min(at + self._size_of(frame), stop)) > start:
                pieces.append(self._samples_of(frame)[:, start - at : end - at])
                start = end
            if start >= stop:
                break
        return np.concatenate(pieces, axis=1)

    def _frames_from(self, start: int) -> Placed:
        """The frames from one that begins no later than `start`, or from the first."""
        frames = self._decoded(self._packets())
        head = list(islice(frames, 2))
        if not head:
            return iter(())
        if self._hidden:
            return _one_after_another(chain(head, frames), -self._hidden)
        # The first frame has lost the encoder's delay, so the second sets the grid.
        first = head[0].samples
        pts = head[1].pts if len(head) > 1 else None
        if pts is None:
            pts = (self._stream.start_time or 0) + first / self._tick
        at = self._lead(pts - first / self._tick)
        self._origin, self._origin_pts = at + first, pts
        codec = self._stream.codec_context.codec.canonical_name
        if codec in _PRE_ROLL and (self._format != "ogg" or codec == "opus"):
            self._grid = head[-1].samples
        else:  # Vorbis has frames of many sizes, and FLAC in Ogg has wrong timestamps after a seek.
            self._grid = int(codec.startswith("pcm") and self._tick <= 1)
        is_low = codec == "mp3" and self.rate < 32_000
        settling = start - (_LOW_RATE_MP3_PRE_ROLL if is_low else _PRE_ROLL.get(codec, 0))
        target = settling - 2 * head[-1].samples
        if not self._grid or target < self._origin + self.rate:
            return self._placed(chain(head, frames), at)
        for place in (target, target - _SECOND_TRY * self.rate):
            if place > self._origin and (placed := self._after_seek(place, settling)) is not None:
                return placed
        self._reopen()
        return self._placed(self._decoded(self._packets()), at)

    def _after_seek(self, target: int, settling: int) -> Placed | None:
        """None if no frame from `target` to `settling` is on the grid."""
        pts = int(self._origin_pts + (target - self._origin) / self._tick)
        self._seek(pts)
        packets, earlier, later = self._packets(), None, None
        for packet in packets:
            if earlier is not None and packet.pts is not None and packet.pts > pts:
                later = packet
                break
            earlier = packet
        if earlier is None:
            return None
        frames = self._decoded(chain([earlier], [] if later is None else [later], packets))
        for frame in frames:
            if frame.pts is None or self._by_timestamp(frame) > settling:
                break
            if (at := self._on_grid(frame)) is not None:
                return self._placed(chain([frame], frames), at)
        return iter(()) if later is None else None  # Without a later packet, the sound is over.

    def _placed(self, frames: Iterable[Any], at: int) -> Placed:
        for frame in frames:
            if frame.pts is not None and at >= self._origin:
                stamped, on_grid = self._by_timestamp(frame), self._on_grid(frame)
                if stamped < at - _JITTER * self.rate - _MOST_DRIFT * abs(at):
                    raise Damage(f"its timestamps go back, at {at / self.rate:g} s")
                if on_grid is not None:
                    at = on_grid
                elif stamped > at + _JITTER * self.rate:
                    at = stamped
            yield at, frame
            at += frame.samples

    def _by_timestamp(self, frame: Any) -> int:
        return int(self._origin + round((frame.pts - self._origin_pts) * self._tick))

    def _on_grid(self, frame: Any) -> int | None:
        if not self._grid:
            return None
        stamped = self._by_timestamp(frame)
        nearest: int = self._origin + round((stamped - self._origin) / self._grid) * self._grid
        return nearest if abs(nearest - stamped) <= max(1, self._tick) else None

    def _lead(self, pts: float) -> int:
        """The samples from the start of the picture to `pts`, where the sound starts."""
        if self._picture is None or self._picture.start_time is None:
            return 0
        picture = self._picture.start_time * self._picture.time_base * self.rate
        lead: int = round(pts * self._tick - picture)
        return 0 if abs(lead) <= self._tick + 0.5 else lead

    def _reopen(self) -> None:
        """A seek to the start would not take the encoder's delay off again."""
        self.close()
        self._open()

    def _seek(self, pts: int) -> None:
        stream = self._stream
        if self._format == "matroska" and self._picture is not None:  # Only that has an index.
            stream, pts = self._picture, int(pts * stream.time_base / self._picture.time_base)
        self._container.seek(pts, stream=stream)
        self._decoder.flush_buffers()

    def _packets(self) -> Iterator[Any]:
        if self._format == "mov":
            for stream in self._container.streams:
                if stream.index != self._stream.index:
                    stream.discard = av.stream.Discard.all
        for packet in self._container.demux(self._stream):
            if packet.is_corrupt and self._format not in ("mp3", "aac"):
                raise Damage("the file is cut off or damaged: a packet of its sound is not whole")
            if packet.size:
                yield packet

    def _decoded(self, packets: Iterator[Any]) -> Iterator[Any]:
        for packet in packets:
            try:
                yield from self._decoder.decode(packet)
            except av.InvalidDataError as error:
                # In a bare stream, tags at the end arrive as a last packet.
                if self._format not in ("mp3", "aac") or next(packets, None) is not None:
                    raise Damage(
                        "a frame of its sound is damaged. If it was joined from several files, "
                        f"{headers.ENCODE_AGAIN}"
                    ) from error
        yield from self._decoder.decode(None)

    def _size_of(self, frame: Any) -> int:
        """Without the padding of an MP4 file's last frame, which FFmpeg leaves in."""
        stream = self._stream
        if self._format == "mov" and stream.duration and frame.pts is not None:
            left = round(((stream.start_time or 0) + stream.duration - frame.pts) * self._tick)
            if 0 < left < frame.samples:
                return int(left)
        return int(frame.samples)

    def _samples_of(self, frame: Any) -> Array:
        if (shape := (frame.layout.nb_channels, frame.rate)) != (self.channels, self.rate):
            raise Damage(
                f"it changes from {self.channels} channels at {self.rate} Hz to {shape[0]} at "
                f"{shape[1]} Hz; convert it to one format"
            )
        values: Array = frame.to_ndarray()
        if not frame.format.is_planar:
            values = values.reshape(-1, self.channels).T
        samples = values.astype(np.float32, copy=False)
        if values.dtype.kind != "f":
            samples /= 1 << 8 * values.itemsize - 1
            samples -= values.dtype.kind == "u"
        return samples
