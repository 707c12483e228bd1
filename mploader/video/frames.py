"""`read_frames`, `RandomClip` and `probe`: which frames a call means."""

from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mploader import arguments
from mploader.data.columns.types import Array
from mploader.io.damage import Damage
from mploader.video.decoding import decode
from mploader.video.index import Video, opened
from mploader.video.scaling import Size, checked_size, shape_of, to_rgb


class VideoInfo(NamedTuple):
    duration: float
    """Seconds from the start of the first frame to the end of the last."""
    fps: float
    """Frames a second; their mean, if the rate varies."""
    frames: int
    height: int
    width: int


def probe(source: Any) -> VideoInfo:
    """A video's `duration` in seconds, `fps`, number of `frames`, `height` and `width`.

    They come from the file's index and headers, and describe what `read_frames` gives.

    >>> probe("clip.mp4")
    VideoInfo(duration=2.0, fps=30.0, frames=60, height=48, width=64)
    """
    with opened(source) as (video, _):
        return VideoInfo(video.duration, video.fps, len(video.packets), video.height, video.width)


def read_frames(
    source: Any,
    *,
    indices: Any = None,
    times: Any = None,
    count: int | None = None,
    size: Any = None,
) -> Array:
    """Frames as a `uint8` array of frames x height x width x RGB, upright and in square pixels.

    Give one of `indices`, `times` and `count`, or none for all frames. Frames come in the order
    asked for, and may be asked for twice.

    Args:
        source: Bytes, a path, a URL, an open file, or a dict of `bytes` and `path`.
        indices: Frames' numbers in the order shown, from 0. Negative ones count from the end.
        times: Seconds from the first frame. Each gives the frame that is on screen then. A frame
            that starts up to a millisecond later counts, since timestamps are often rounded.
        count: So many frames, spread evenly from the first to the last.
        size: The shorter side, or a height and a width to stretch the frames to.

    Raises:
        SourceError: If the video is damaged, or ends before an index or a time.

    >>> read_frames("clip.mp4", times=[0.5, 0.0, 1.5], size=24).shape
    (3, 24, 32, 3)
    """
    if sum(each is not None for each in (indices, times, count)) > 1:
        raise ValueError("give only one of indices, times and count")
    size = checked_size(size)
    if indices is not None:
        indices = _numbers("indices", indices, "iu", "integers")
    if times is not None:
        times = _numbers("times", times, "iuf", "seconds").astype(float)
        if not (times >= 0).all():
            raise ValueError(f"times must be at least 0, not {times.min()}")
    if count is not None:
        count = arguments.integer("count", count, least=1)
    with opened(source) as (video, file):
        total = len(video.packets)
        if indices is not None:
            if len(outside := indices[(indices >= total) | (indices.astype(float) < -total)]):
                raise Damage(f"it has {total:,} frames, so there is no frame {outside[0]:,}")
            indices = indices.astype(np.int64) % total
        elif times is not None:
            if (latest := times.max(initial=0)) > video.duration + video.rounding:
                raise Damage(f"it lasts {video.duration:.3f} s, so it has no frame at {latest:g} s")
            indices = video.frames_at(times)
        else:
            indices = np.linspace(0, total - 1, count or total).round().astype(np.int64)
        return _frames(video, file, indices, size)


def _numbers(name: str, values: Any, kinds: str, what: str) -> Array:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise TypeError(f"{name} must be a list of {what}, not {values!r}")
    return array


def _frames(video: Video, file: BinaryIO, indices: Array, size: Size) -> Array:
    shape = shape_of(video, size)
    result = np.empty((len(indices), *shape, 3), np.uint8)
    order = np.argsort(indices)
    distinct, firsts = np.unique(indices[order], return_index=True)
    places = np.split(order, firsts)[1:]
    for frame, rows in zip(decode(video, file, distinct), places, strict=True):
        result[rows] = to_rgb(video, frame, shape)
    return result


class RandomClip:
    """A clip from a random place in a video, as `read_frames` gives it. Call it with `(source, rng)`.

    Every frame from which the clip fits is as likely a start. A video that is too short for the clip
    raises a `SourceError`.

    Args:
        frames: How many frames a clip has.
        stride: Takes every so many frames.
        fps: Takes the frames that are on screen so many times a second, whatever the video's own
            rate. `stride` then counts those.
        size: The shorter side, or a height and a width to stretch the frames to.
        keyframes: Starts only on keyframes and on the first frame. Nothing before the clip is
            decoded then, which is faster, but a video has fewer different clips.

    >>> clip = RandomClip(8, stride=4, size=(32, 32))
    >>> clip("clip.mp4", np.random.default_rng(0)).shape
    (8, 32, 32, 3)
    """

    def __init__(
        self,
        frames: int,
        *,
        stride: int = 1,
        fps: float | None = None,
        size: Any = None,
        keyframes: bool = False,
    ) -> None:
        self._frames = arguments.integer("frames", frames, least=1)
        self._stride = arguments.integer("stride", stride, least=1)
        self._fps = None if fps is None else arguments.amount("fps", fps)
        if self._fps == 0:
            raise ValueError("fps must be above 0")
        self._size, self._keyframes = checked_size(size), bool(keyframes)

    def __call__(self, source: Any, rng: np.random.Generator) -> Array:
        with opened(source) as (video, file):
            starts = self._starts(video)
            start = starts[rng.integers(len(starts))]
            steps = np.arange(self._frames) * self._stride
            if self._fps is None:
                return _frames(video, file, start + steps, self._size)
            indices = video.frames_at(video.times[start] + steps / self._fps)
            return _frames(video, file, indices, self._size)

    def _starts(self, video: Video) -> Array:
        span, total = (self._frames - 1) * self._stride, len(video.packets)
        if self._fps is None:
            fitting, need = total - span, f"{span + 1:,} frames"
        else:
            latest = video.duration - video.rounding - span / self._fps
            fitting, need = (
                int(np.searchsorted(video.times, latest)),
                f"over {span / self._fps:.3f} s",
            )
        if fitting < 1:
            raise Damage(
                f"it is too short: it has {total:,} frames in {video.duration:.3f} s, and a clip needs "
                f"{need}. Ask for a shorter clip, or leave such videos out with ignore_errors()"
            )
        if self._keyframes:
            return np.union1d(0, np.flatnonzero(video.track.is_key[video.packets[:fitting]]))
        return np.arange(fitting)
