"""Tiny videos of every kind, and what a plain decode from start to end makes of them."""

import io
import os
import struct
from fractions import Fraction

import av
import numpy as np

os.environ.setdefault("SVT_LOG", "1")
ENCODERS = {"h264": "libx264", "hevc": "libx265", "vp9": "libvpx-vp9", "av1": "libsvtav1"}


def pictures(count, height=48, width=64, seed=0):
    """A texture that drifts, so that frames refer to one another, and no two are alike."""
    coarse = np.random.default_rng(seed).integers(
        0, 256, (height // 8 + 2, (width + count) // 8 + 2, 3)
    )
    texture = coarse.astype(np.uint8).repeat(8, 0).repeat(8, 1)
    return [np.ascontiguousarray(texture[:height, at : at + width]) for at in range(count)]


def encoder_options(codec, gop, params):
    fixed = f"keyint={gop}:min-keyint={gop}:scenecut=0:bframes=3:b-adapt=0"
    return {
        "h264": {"preset": "veryfast", "x264-params": f"{fixed}:{params}"},
        "hevc": {
            "preset": "ultrafast",
            "x265-params": f"{fixed}:log-level=none:pools=none:frame-threads=1:ctu=16:open-gop=0:{params}",
        },
        "vp9": {"cpu-used": "5", "auto-alt-ref": "1", "lag-in-frames": "16"},
        "av1": {"preset": "12", "svtav1-params": "lp=1"},
    }.get(codec, {})


def make_video(
    frames=40,
    codec="h264",
    format="mp4",
    *,
    rate=30,
    gop=12,
    params="",
    milliseconds=None,
    muxing=None,
    turn=None,
    sound=False,
    **attributes,
):
    """`frames` is a count, RGB arrays or PyAV frames. `attributes` are the encoder's."""
    frames = pictures(frames) if isinstance(frames, int) else frames
    frames = [
        av.VideoFrame.from_ndarray(each, "rgb24") if isinstance(each, np.ndarray) else each
        for each in frames
    ]
    result = io.BytesIO()
    with av.open(result, "w", format=format, container_options=muxing or {}) as container:
        audio = sound and container.add_stream("libopus", 48_000, layout="mono")
        stream = container.add_stream(
            ENCODERS.get(codec, codec), rate, encoder_options(codec, gop, params)
        )
        tick = Fraction(1, 1000) if milliseconds is not None else 1 / Fraction(rate)
        usual = {"height": frames[0].height, "width": frames[0].width, "pix_fmt": "yuv420p"}
        usual |= {"gop_size": gop, "thread_count": 1, "time_base": tick}
        for name, value in (usual | attributes).items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        for at, frame in enumerate(frames):
            frame.pts, frame.time_base = at if milliseconds is None else int(milliseconds[at]), tick
            container.mux(stream.encode(frame))
            if audio:
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 1600), np.int16), "s16", "mono")
                silence.pts, silence.sample_rate = at * 1600, 48_000
                container.mux(audio.encode(silence))
        container.mux(stream.encode(None))
        if audio:
            container.mux(audio.encode(None))
    return result.getvalue()


def remuxed(data, format="mp4", edit=lambda packets: packets, **attributes):
    """The same video packets, or what `edit` makes of them."""
    result = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(result, "w", format=format) as container:
        stream = container.add_stream_from_template(source.streams.video[0], opaque=True)
        for name, value in attributes.items():
            setattr(stream.codec_context, name, value)
        for packet in edit([each for each in source.demux(video=0) if each.size]):
            packet.stream = stream
            container.mux(packet)
    return result.getvalue()


def with_edits(data, edits):
    """Replaces the edit list of an MP4 whose index is last. Each is milliseconds, and a media time."""
    data, rows = bytearray(data), b"".join(struct.pack(">Iii", *edit, 1 << 16) for edit in edits)
    at = data.rindex(b"elst") - 4
    old, box = (
        struct.unpack_from(">I", data, at)[0],
        struct.pack(">I4sII", 0, b"elst", 0, len(edits)),
    )
    data[at : at + old] = struct.pack(">I", len(box + rows)) + box[4:] + rows
    for parent in (b"edts", b"trak", b"moov"):
        start = data.rindex(parent, 0, at) - 4
        length = struct.unpack_from(">I", data, start)[0]
        struct.pack_into(">I", data, start, length + len(box + rows) - old)
    return bytes(data)


def whole_decode(data):
    """FFmpeg's own frames, as they are stored, and their seconds from the first."""
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = list(container.decode(video=0))
        pixels = np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in frames])
        return pixels, np.array([frame.time - frames[0].time for frame in frames])


def packet_ranges(data):
    """Where an MP4's video packets are, in the order of decoding."""
    with av.open(io.BytesIO(data)) as container:
        return [(each.pos, each.size) for each in container.demux(video=0) if each.size]
