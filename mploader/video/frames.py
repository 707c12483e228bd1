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
    """Reads the length and the size of a video from its index and headers.

    Args:
        source: The video: its bytes, a path, a URL, an open file, or Hugging Face's dict of `bytes`
            and `path`.

    Returns:
        A named tuple of the `duration` in seconds, the mean `fps`, the number of `frames`, and the
        `height` and `width` of the frames that `read_frames` gives.

    Examples:
        >>> from mploader import video
        >>> video.probe("clip.mp4")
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
    """Decodes frames of a video into a `uint8` array of frames x height x width x RGB.

    Choose the frames with one of `indices`, `times` and `count`, or pass none of them to get all
    frames. Frames come in the order that you ask for, and you may ask for one twice. They are
    rotated upright, and scaled to square pixels.

    Args:
        source: The video: its bytes, a path, a URL, an open file, or Hugging Face's dict of `bytes`
            and `path`.
        indices: The numbers of the frames, from 0, in the order in which the video shows them.
            Negative numbers count from the end.
        times: Seconds from the first frame. Each gives the frame that is on screen then. A frame
            that starts up to a millisecond later counts, since timestamps are often rounded.
        count: The number of frames to take, spread evenly from the first to the last.
        size: The length in pixels to scale the shorter side to, or a `(height, width)` to stretch
            the frames to. None keeps the video's size.

    Raises:
        SourceError: If the video is damaged, or ends before an index or a time.

    Examples:
        >>> from mploader import video
        >>> video.read_frames("clip.mp4", times=[0.5, 0.0, 1.5], size=24).shape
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
    """A function for `random_map` that decodes a clip from a random place in a video.

    Call the object with `(source, rng)`. It takes the same sources as `read_frames`, and returns
    the same kind of array. Every start from which the clip fits is equally likely. A video that is
    too short for the clip raises `SourceError`.

    Args:
        frames: The number of frames in a clip.
        stride: The step between the clip's frames: 2 takes every second frame.
        fps: The frame rate to sample at, whatever the video's own rate. `stride` then counts frames
            at this rate. None uses the video's frames as they are.
        size: The length in pixels to scale the shorter side to, or a `(height, width)` to stretch
            the frames to. None keeps the video's size.
        keyframes: Whether clips start only at keyframes and at the first frame. That is faster,
            since nothing before the clip is decoded, but a video then has fewer different clips.

    Examples:
        >>> from mploader import video
        >>> clip = video.RandomClip(8, stride=4, size=(32, 32))
        >>> Dataset.list_files("clip.mp4").random_map(clip)[0].shape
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
