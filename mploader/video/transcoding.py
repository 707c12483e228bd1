"""`transcode`: paying for the large decode once."""

import io
from fractions import Fraction
from typing import Any

import numpy as np

from mploader import arguments
from mploader.media.containers import av
from mploader.video.decoding import decode
from mploader.video.index import opened
from mploader.video.scaling import checked_size, shape_of, to_rgb

_BT709, _LIMITED_RANGE = 1, 1
# The scaler's quick conversions round down, which would darken a video that goes through two more.
# These are its flags BILINEAR, FULL_CHR_H_INT, ACCURATE_RND and BITEXACT, which PyAV 17 does not name.
_EXACT = 0x2 | 0x2000 | 0x40000 | 0x80000
_TICKS_A_SECOND = 120_000
"""Holds milliseconds and the usual rates exactly, 29.97 among them."""
# Without a pyramid, nothing refers to a B-frame, so a stride can skip all that it does not take.
_X264 = "scenecut=0:bframes=3:b-adapt=0:b-pyramid=none:cpu-independent=1"


def transcode(source: Any, *, size: Any, gop: int = 15) -> bytes:
    """Re-encodes a video as a small MP4 that is quick to seek in, and returns its bytes.

    Use it with `Dataset.save`, so that a large video is decoded once and not in every epoch. The
    result has the frames that `read_frames` gives at this `size`, at the same times, in lossy
    H.264. It has no sound.

    Args:
        source: The video: its bytes, a path, a URL, an open file, or Hugging Face's dict of `bytes`
            and `path`.
        size: The length in pixels to scale the shorter side to, or a `(height, width)` to stretch
            the frames to. None keeps the video's size.
        gop: The number of frames from one keyframe to the next. A smaller number makes the file
            larger, and seeking faster.

    Examples:
        >>> from mploader import video
        >>> video.probe(video.transcode("clip.mp4", size=24))
        VideoInfo(duration=2.0, fps=30.0, frames=60, height=24, width=32)
    """
    size, gop = checked_size(size), arguments.integer("gop", gop, least=1, most=1 << 30)
    result, converter = io.BytesIO(), av.video.reformatter.VideoReformatter()
    with opened(source) as (video, file), av.open(result, "w", format="mp4") as container:
        shape = shape_of(video, size)
        stream = _add_stream(container, shape, video.fps, gop)
        steps = np.arange(len(video.times) + 1)
        ticks = (np.append(video.times, video.duration) * _TICKS_A_SECOND).round().astype(np.int64)
        ticks = (np.maximum.accumulate(ticks - steps) + steps).tolist()  # The muxer takes no ties.
        durations = dict(zip(ticks, np.diff(ticks).tolist(), strict=False))

        def write(frame: Any) -> None:
            for packet in stream.encode(frame):
                packet.duration = durations[packet.pts]
                container.mux(packet)

        for decoded, tick in zip(decode(video, file, steps[:-1]), ticks[:-1], strict=True):
            frame = converter.reformat(
                av.VideoFrame.from_ndarray(to_rgb(video, decoded, shape, _EXACT), "rgb24"),
                format=stream.pix_fmt,
                dst_colorspace="ITU709",
                dst_color_range=_LIMITED_RANGE,
                interpolation=_EXACT,
                threads=1,
            )
            frame.pts, frame.time_base = tick, stream.codec_context.time_base
            write(frame)
        write(None)
    return result.getvalue()


def _add_stream(container: Any, shape: tuple[int, int], fps: float, gop: int) -> Any:
    options = {"crf": "20", "preset": "veryfast", "x264-params": f"keyint={gop}:{_X264}"}
    rate = Fraction(min(max(fps, 0.01), 1e5)).limit_denominator(1001)
    stream = container.add_stream("libx264", rate, options)
    encoder = stream.codec_context
    encoder.height, encoder.width = shape
    # Halving the colour planes takes even sides.
    encoder.pix_fmt = "yuv444p" if shape[0] % 2 or shape[1] % 2 else "yuv420p"
    encoder.colorspace, encoder.color_range = _BT709, _LIMITED_RANGE
    encoder.time_base = stream.time_base = Fraction(1, _TICKS_A_SECOND)
    encoder.thread_count = 1
    return stream
