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


def with_box(data, path, content):
    """Replaces a box in the last track of an MP4 whose index is at the end."""
    *parents, kind = f"moov/trak/{path}".encode().split(b"/")
    data, at = bytearray(data), data.rindex(kind) - 4
    old = struct.unpack_from(">I", data, at)[0]
    data[at : at + old] = struct.pack(">I4s", 8 + len(content), kind) + content
    for parent in parents:
        start = data.rindex(parent, 0, at) - 4
        length = struct.unpack_from(">I", data, start)[0]
        struct.pack_into(">I", data, start, length + 8 + len(content) - old)
    return bytes(data)


def with_edits(data, edits):
    """Each edit is its milliseconds, and the media time that it starts at."""
    rows = b"".join(struct.pack(">Iii", *edit, 1 << 16) for edit in edits)
    return with_box(data, "edts/elst", struct.pack(">II", 0, len(edits)) + rows)


def stripped_matroska(data):
    """H.264 at 25 frames a second, in ways of other muxers: a stripped byte, groups, open lengths."""

    def element(kind, *parts):
        content = b"".join(
            each if isinstance(each, bytes) else each.to_bytes(4, "big") for each in parts
        )
        return bytes.fromhex(kind) + (1 << 28 | len(content)).to_bytes(4, "big") + content

    with av.open(io.BytesIO(data)) as container:
        stripping = element("5034", element("4254", 3), element("4255", b"\0"))
        entry = [element("d7", 1), element("83", 1), element("86", b"V_MPEG4/ISO/AVC")]
        entry += [element("63a2", container.streams.video[0].codec_context.extradata)]
        entry += [element("e0", element("b0", 64), element("ba", 48))]
        entry += [element("6d80", element("6240", stripping))]
        parts = [element("1a45dfa3", element("4282", b"matroska")), bytes.fromhex("18538067ff")]
        parts += [
            element("1549a966", element("2ad7b1", 10**6)),
            element("1654ae6b", element("ae", *entry)),
        ]
        for packet in [each for each in container.demux(video=0) if each.size]:
            if packet.is_keyframe:
                parts += [bytes.fromhex("1f43b675ff"), element("e7", 0)]
            block = struct.pack(">BhB", 0x81, packet.pts // 512 * 40, 0) + bytes(packet)[1:]
            reference = b"" if packet.is_keyframe else element("fb", 0)
            parts.append(element("a0", element("a1", block), reference))
    return b"".join(parts)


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
