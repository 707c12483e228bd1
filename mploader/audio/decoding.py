"""`decode_audio` and `probe`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from mploader import arguments
from mploader.audio import headers, sndfile
from mploader.data.columns.types import Array
from mploader.io.damage import Damage, require
from mploader.media.sources import Source, decoding

soxr = require("soxr", "soxr", "mploader.audio")

_FOREVER = 1 << 42
_FILTER_REACH = 160
"""How far soxr's filter looks to each side, in samples of the lower rate, with room to spare."""


class Track(Protocol):
    """The sound of an open file. It serves one call of `length` or `read`."""

    rate: int
    channels: int

    def length(self) -> int: ...

    def read(self, start: int, stop: int) -> Array:
        """Channels x samples: fewer where the sound ends, and none past its end."""

    def close(self) -> None: ...


class AudioInfo(NamedTuple):
    duration: float
    """In seconds."""
    rate: int
    """Samples a second."""
    channels: int
    samples: int
    """In each channel."""


def probe(source: Any) -> AudioInfo:
    """Reads the length, the sample rate and the number of channels of a recording.

    Args:
        source: An audio or video file: its bytes, a path, a URL, an open file, or Hugging Face's
            dict of `bytes` and `path`.

    Returns:
        A named tuple of the `duration` in seconds, the `rate` in samples a second, the number of
        `channels`, and the number of `samples` in each channel.

    Examples:
        >>> import numpy as np, soundfile
        >>> from mploader import audio
        >>> soundfile.write("silence.flac", np.zeros((4000, 2)), 8000)
        >>> audio.probe("silence.flac")
        AudioInfo(duration=0.5, rate=8000, channels=2, samples=4000)
    """
    with _opened(source) as track:
        if (length := track.length()) <= 0:
            raise Damage("it has no samples")
        return AudioInfo(length / track.rate, track.rate, track.channels, length)


def decode_audio(
    source: Any,
    *,
    rate: int | None = None,
    mono: bool = True,
    offset: float = 0,
    duration: float | None = None,
) -> Array:
    """Decodes a recording, or a part of it, into an array of `float32` samples.

    A part is the `round(duration * rate)` samples of the whole recording that begin at sample
    `round(offset * rate)`, or fewer if the recording ends first.

    Args:
        source: An audio or video file: its bytes, a path, a URL, an open file, or Hugging Face's
            dict of `bytes` and `path`.
        rate: The number of samples a second to resample to. None keeps the file's rate.
        mono: Whether to average the channels into a one-dimensional array. With False, the array is
            channels x samples.
        offset: Where to start, in seconds.
        duration: How many seconds to decode. None decodes to the end.

    Raises:
        SourceError: If the file is damaged, or ends before `offset`.

    Examples:
        >>> import numpy as np, soundfile
        >>> from mploader import audio
        >>> soundfile.write("silence.flac", np.zeros((48_000, 2)), 48_000)
        >>> audio.decode_audio("silence.flac", rate=16_000, offset=0.25, duration=0.5).shape
        (8000,)
    """
    rate = None if rate is None else arguments.integer("rate", rate, least=1)
    offset = arguments.amount("offset", offset)
    duration = None if duration is None else arguments.amount("duration", duration)
    with _opened(source) as track:
        rate = rate or track.rate
        first = round(min(offset * rate, _FOREVER))
        count = _FOREVER if duration is None else round(min(duration * rate, _FOREVER))
        start, stop = _span(first, first + max(count, 1), rate, track.rate)
        samples = track.read(start, stop)
        if mono:
            samples = _mean(samples)
        if rate != track.rate and samples.size:
            samples = soxr.resample(samples.T, track.rate, rate, "HQ").T
        skipped = first - start * rate // track.rate
        if skipped >= samples.shape[-1]:
            raise Damage(
                f"the offset of {offset:g} s is past the end of its sound"
                if first
                else "it has no samples"
            )
    return np.ascontiguousarray(samples[..., skipped : skipped + count])


def _span(first: int, end: int, rate: int, own_rate: int) -> tuple[int, int]:
    """The file's samples that are needed for those from `first` to `end` at `rate`.

    They include what the filter sees around the edges, and begin where a sample of each rate falls
    on the same instant, so that the result has the phase of a whole decode.
    """
    if rate == own_rate:
        return first, end
    reach = _FILTER_REACH * math.ceil(own_rate / rate)
    start = max(0, first * own_rate // rate - reach)
    return start - start % (own_rate // math.gcd(rate, own_rate)), end * own_rate // rate + reach


def _mean(samples: Array) -> Array:
    """`mean(axis=0)` is many times slower on interleaved channels."""
    total: Array = sum(samples[1:], samples[0])
    return total if len(samples) == 1 else np.divide(total, len(samples), out=total)


@contextmanager
def _opened(source: Any) -> Iterator[Track]:
    found = Source.of(source)
    with ExitStack() as stack:
        stack.enter_context(decoding(found.name, sndfile.soundfile.LibsndfileError))
        file = stack.enter_context(found.open())
        start = headers.after_id3(file, found.size)
        track: Track | None = sndfile.open_track(file, start, found.size)
        if track is None:
            # Loading FFmpeg takes each worker time and memory, which WAV and FLAC are spared.
            from mploader.audio import ffmpeg
            from mploader.media.containers import av

            stack.enter_context(decoding(found.name, av.FFmpegError))
            track = ffmpeg.FfmpegTrack(file, start, found.size)
        stack.enter_context(closing(track))
        headers.check_shape(track.rate, track.channels)
        yield track
