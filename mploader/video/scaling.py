"""From a decoded frame to upright RGB of the size asked for."""

import threading
from typing import Any

import numpy as np

from mploader import arguments
from mploader.data.columns.types import Array
from mploader.io.damage import Damage
from mploader.media.containers import MOST_PIXELS, av
from mploader.video.index import Video
from mploader.video.track import UNSPECIFIED

Size = int | tuple[int, int] | None
_LARGEST_SIDE = 8192
_YUV_MATRICES = (1, 4, 5, 6, 7, 9)
_FULL_RANGE = 2
_own = threading.local()


def checked_size(size: Any) -> Size:
    def side(value: Any) -> int:
        return arguments.integer("size", value, least=1, most=_LARGEST_SIDE)

    if not np.ndim(size):
        return None if size is None else side(size)
    if np.shape(size) != (2,):
        raise ValueError(f"size must be the shorter side, or a height and a width, not {size!r}")
    return side(size[0]), side(size[1])


def shape_of(video: Video, size: Size) -> tuple[int, int]:
    if not isinstance(size, int):
        return size or (video.height, video.width)
    shorter = min(video.height, video.width)
    height, width = video.height * size // shorter, video.width * size // shorter
    if height * width > MOST_PIXELS:
        raise Damage(f"its frames would have {width:,} x {height:,} pixels at size={size}")
    return height, width


def to_rgb(
    video: Video, frame: Any, shape: tuple[int, int], interpolation: int | None = None
) -> Array:
    track = video.track
    if frame.rotation and not any(track.orientation):
        raise Damage(
            "its rotation is declared in single frames, and not in the container. Encode it again, "
            "for example with `ffmpeg -i FILE FILE.mp4`"
        )
    if frame.colorspace == UNSPECIFIED:  # What the stream itself declares comes first.
        if track.matrix in _YUV_MATRICES:
            frame.colorspace = track.matrix
        if track.is_full_range:
            frame.color_range = _FULL_RANGE
    # Setting a scaler up costs more than using it, and it is for one thread at a time.
    if not hasattr(_own, "scaler"):
        _own.scaler = av.video.reformatter.VideoReformatter()
    height, width = shape[::-1] if track.orientation.transposes else shape
    scaled = _own.scaler.reformat(
        frame, width, height, "rgb24", interpolation=interpolation, threads=1
    )
    return track.orientation.applied(scaled.to_ndarray())
