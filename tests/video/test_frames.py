"""Any choice of frames is that of a whole decode, and the pixels are those that the file means."""

import functools
import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from mploader import Dataset, Loader, SourceError
from mploader.video import RandomClip, probe, read_frames, transcode
from support.media import make_video, pictures, remuxed, stripped_matroska, whole_decode, with_edits

UNEVEN = np.cumsum(np.random.default_rng(0).choice([10, 33, 34, 120], 40))
OPEN = "open-gop=1"


def cut(codec, params):
    """From the second keyframe on, as `ffmpeg -c copy` cuts."""

    def rest(packets):
        return packets[[at for at, each in enumerate(packets) if each.is_keyframe][1] :]

    return remuxed(make_video(40, codec, gop=11, params=params), "matroska", rest)


def fragmented(flags):
    return make_video(muxing={"movflags": flags}, sound=True)


def joined():
    """Two encodings end to end, of which the second brings its own parameters."""
    with av.open(io.BytesIO(make_video(pictures(20, seed=1), params="cabac=0"))) as container:
        more = [each for each in container.demux(video=0) if each.size]
        setup = container.streams.video[0].codec_context.extradata
        kind = av.packet.packet_sidedata_type_from_literal("new_extradata")
        (side := av.packet.PacketSideData(kind, len(setup))).update(setup)
        more[0].set_sidedata(side)
        for each in more:
            each.pts, each.dts = each.pts + 20 * 512, each.dts + 20 * 512
        return remuxed(make_video(20), edit=lambda packets: packets + more)


KINDS = {
    f"{codec} in {format}": functools.partial(make_video, 40, codec, format, sound=True)
    for codec in ["h264", "hevc", "vp9", "av1"]
    for format in ["mp4", "matroska", "webm"][: 2 if codec.startswith("h") else 3]
} | {
    "open h264": lambda: make_video(params=OPEN),
    "open hevc": lambda: make_video(codec="hevc", params=OPEN),
    "open hevc in matroska": lambda: make_video(40, "hevc", "matroska", params=OPEN),
    "open h264, cut": lambda: cut("h264", OPEN),
    "open hevc, cut": lambda: cut("hevc", OPEN),
    "leading frames, cut": lambda: cut("hevc", "radl=2"),
    "temporal layers": lambda: make_video(codec="hevc", params="temporal-layers=3"),
    "gradual refresh": lambda: make_video(params="intra-refresh=1:bframes=0:ref=1"),
    "no B-frames": lambda: make_video(params="bframes=0"),
    "interlaced": lambda: make_video(params="interlaced=1"),
    "uneven rate": lambda: make_video(milliseconds=UNEVEN - UNEVEN[0]),
    "uneven rate in webm": lambda: make_video(40, "vp9", "webm", milliseconds=UNEVEN),
    "late start": lambda: make_video(milliseconds=5000 + 40 * np.arange(40)),
    "late in matroska": lambda: make_video(40, "h264", "matroska", milliseconds=90_000 + UNEVEN),
    "trimmed by edits": lambda: with_edits(make_video(), [(800, 7 * 512)]),
    "several edits": lambda: with_edits(make_video(), [(100, -1), (300, 28 * 512), (400, 2560)]),
    "negative delays": lambda: make_video(muxing={"movflags": "negative_cts_offsets"}),
    "no edit list": lambda: make_video(muxing={"use_editlist": "0"}),
    "fragments": lambda: fragmented("frag_keyframe"),
    "only fragments": lambda: fragmented("frag_keyframe+empty_moov+default_base_moof"),
    "fragments without offsets": lambda: fragmented("frag_keyframe+empty_moov+omit_tfhd_offset"),
    "live webm": lambda: make_video(40, "vp9", "webm", muxing={"live": "1"}),
    "mov": lambda: make_video(format="mov", rate=Fraction(30_000, 1001)),
    "stripped headers": lambda: stripped_matroska(make_video()),
    "two setups": joined,
    "10 bits of hevc": lambda: make_video(codec="hevc", pix_fmt="yuv420p10le"),
    "10 bits of av1": lambda: make_video(40, "av1", "webm", pix_fmt="yuv420p10le"),
    "odd sides": lambda: make_video(pictures(40, 37, 51), "vp9", "webm"),
    "vp8": lambda: make_video(40, "libvpx", "webm"),
    "mpeg4": lambda: make_video(40, "mpeg4", max_b_frames=2),
}


@functools.cache
def made(kind):
    data = KINDS[kind]()
    frames, times = whole_decode(data)
    # These edits abut, and FFmpeg puts a frame's gap between them.
    return data, frames, np.arange(len(frames)) / 30 if kind == "several edits" else times


def start_of(clip, frames):
    return int(np.flatnonzero((frames == clip[0]).all(axis=(1, 2, 3)))[0])


@pytest.mark.seeds(1)
@pytest.mark.parametrize("kind", KINDS)
def test_any_frames_in_any_order_are_those_of_a_whole_decode(kind, seed, tmp_path):
    data, frames, times = made(kind)
    (path := tmp_path / "video").write_bytes(data)
    rng, total = np.random.default_rng(seed), len(frames)
    assert len({frame.tobytes() for frame in frames}) == total > 15
    assert probe(path)[2:] == frames.shape[:3]
    np.testing.assert_array_equal(read_frames(data), frames)
    for index in rng.permutation(total):
        assert (read_frames(path, indices=[index]) == frames[index]).all(), index
    for count in rng.integers(2, 9, 5):
        indices = rng.integers(-total, total, count)
        assert (read_frames(path, indices=indices) == frames[indices]).all(), indices
        indices = rng.integers(total - 1, size=count)
        moments = times[indices] + np.diff(times)[indices] * rng.choice([0, 0.5, 0.8], count)
        assert (read_frames(path, times=moments) == frames[indices]).all(), moments


def clip_and_frames(row, rng):
    path = row["path"]
    return RandomClip(3, stride=2)(path, rng), read_frames(path, indices=row["indices"])


def test_frames_are_the_same_at_any_worker_count(tmp_path):
    rng, rows, results = np.random.default_rng(0), [], []
    for kind in KINDS:
        (path := tmp_path / kind).write_bytes(made(kind)[0])
        rows += [(str(path), each, kind) for each in rng.integers(15, size=(2, 3))]
    paths, indices, kinds = zip(*rows, strict=True)
    source = Dataset.from_tensor_slices({"path": list(paths), "indices": np.array(indices)})
    for workers, threads in [(0, None), (0, 4), (2, None)]:
        dataset = source.random_map(clip_and_frames, seed=0, threads=threads)
        with Loader(dataset, workers) as loader:
            results.append([(clip.copy(), frames.copy()) for clip, frames in loader])
    for kind, wanted, *same in zip(kinds, indices, *results, strict=True):
        frames = made(kind)[1]
        start = start_of(same[0][0], frames)
        for clip, chosen in same:
            assert (clip == frames[start : start + 5 : 2]).all()
            assert (chosen == frames[wanted]).all()


@pytest.mark.parametrize("kind", ["h264 in mp4", "vp9 in webm"])
def test_rounded_times_mean_the_frames_that_they_were_made_for(kind):
    data, frames, _ = made(kind)
    assert (read_frames(data, times=np.arange(40, dtype=np.float32) / 30) == frames).all()
    info = probe(data)
    assert (info.fps, info.duration) == (30, pytest.approx(40 / 30, abs=1e-3))
    assert (read_frames(data, times=[info.duration]) == frames[-1]).all()


def test_count_spreads_frames_from_first_to_last():
    data, frames, _ = made("h264 in mp4")
    assert (read_frames(data, count=4) == frames[[0, 13, 26, 39]]).all()
    assert len(read_frames(data, count=100)) == 100
    assert read_frames(data, indices=[], size=6).shape == (0, 6, 8, 3)


def test_a_clip_starts_anywhere_that_it_fits_or_on_keyframes():
    (data, frames, _), rng = made("h264 in mp4"), np.random.default_rng(0)

    def starts(clip):
        return {start_of(clip(data, rng), frames) for _ in range(30)}

    assert starts(RandomClip(2, stride=37)) == starts(RandomClip(2, fps=30 / 37)) == {0, 1, 2}
    assert starts(RandomClip(5, stride=2, keyframes=True)) == {0, 12, 24}
    assert (RandomClip(14, stride=3)(data, rng) == frames[::3]).all()
    for clip in [RandomClip(41), RandomClip(11, stride=4), RandomClip(5, fps=3)]:
        with pytest.raises(SourceError, match="too short: it has 40 frames"):
            clip(data, rng)


def test_a_clip_with_fps_takes_what_is_on_screen():
    data, frames, times = made("uneven rate")
    clip = RandomClip(6, fps=20, stride=2)(data, np.random.default_rng(0))
    moments = times[start_of(clip, frames)] + np.arange(6) / 10
    assert (clip == frames[np.searchsorted(times, moments + 0.5e-3) - 1]).all()


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_frames_are_upright(quarters, mirrored, format):
    data = make_video(2, format=format, turn=(90 * quarters, mirrored))
    expected = np.rot90(whole_decode(data)[0], quarters, (1, 2))[:, :, :: -1 if mirrored else 1]
    np.testing.assert_array_equal(read_frames(data), expected)
    assert probe(data)[3:] == expected.shape[1:3]
    assert read_frames(data, size=(10, 20)).shape == (2, 10, 20, 3)
    halved = expected.reshape(2, -1, 2, expected.shape[2] // 2, 2, 3).mean(axis=(2, 4))
    assert np.abs(read_frames(data, size=24) - halved).mean() < 12
    assert np.abs(read_frames(transcode(data, size=48)) - expected.astype(int)).mean() < 12


def test_a_phone_held_upright_is_turned_clockwise():
    data = bytearray(make_video(1))
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)
    assert (read_frames(data)[0] == np.rot90(whole_decode(data)[0][0], -1)).all()


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_pixels_are_made_square(format):
    data = make_video(2, format=format, sample_aspect_ratio=Fraction(3, 2), turn=(90,))
    assert read_frames(data).shape == (2, 96, 48, 3)
    assert read_frames(data, size=16).shape == (2, 32, 16, 3)


WEIGHTS = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593), 2: (0.299, 0.114)}


def flat_frame(rgb, matrix, is_full, bits):
    """By the equations of ITU-T H.273."""
    (red, _, blue), (kr, kb) = (rgb := np.array(rgb) / 255), WEIGHTS[matrix]
    luma = rgb @ [kr, 1 - kr - kb, kb]
    signal = np.array([luma, (blue - luma) / (2 - 2 * kb), (red - luma) / (2 - 2 * kr)])
    if is_full:
        codes = signal * (2**bits - 1) + np.array([0, 1, 1]) * 2 ** (bits - 1)
    else:
        codes = (signal * [219, 224, 224] + [16, 128, 128]) * 2 ** (bits - 8)
    frame = av.VideoFrame(64, 64, "yuv420p10le" if bits == 10 else "yuv420p")
    for plane, code in zip(frame.planes, codes.round(), strict=True):
        dtype = np.dtype("<u2" if bits == 10 else "u1")
        plane.update(np.full(plane.buffer_size // dtype.itemsize, code, dtype).tobytes())
    return frame


@pytest.mark.parametrize(
    ("codec", "format", "only_container", "bits"),
    [
        *[("h264", "mp4", False, bits) for bits in (8, 10)],
        *[("hevc", "matroska", False, bits) for bits in (8, 10)],
        *[("av1", "mp4", False, bits) for bits in (8, 10)],
        ("vp9", "webm", False, 8),  # PyAV's libvpx encodes no more bits.
        *[("h264", "matroska", True, bits) for bits in (8, 10)],
        *[("hevc", "mp4", True, bits) for bits in (8, 10)],
    ],
)
def test_colours_follow_the_declared_matrix_and_range(codec, format, only_container, bits):
    colours = [(200, 40, 30), (20, 180, 60), (235, 235, 235)]
    for matrix, is_full in [(1, False), (1, True), (6, True), (9, False), (2, False)]:
        frames = [flat_frame(each, matrix, is_full, bits) for each in colours]
        tags = {
            "colorspace": matrix,
            "color_range": 1 + is_full,
            "color_primaries": 1,
            "color_trc": 1,
        }
        encoding = {"pix_fmt": frames[0].format.name, "gop": 1, "params": "qp=1"}
        data = make_video(frames, codec, format, **encoding, **{} if only_container else tags)
        data = remuxed(data, format, **tags) if only_container else data
        for source, size in [(data, None), (data, 9), (transcode(data, size=16), None)]:
            found = read_frames(source, size=size)[:, 4, 4]
            assert np.abs(found - np.array(colours)).max() <= 4, (matrix, is_full, size, found)


@pytest.mark.parametrize("kind", ["uneven rate", "several edits", "odd sides", "mov"])
def test_transcode_keeps_frames_and_times(kind):
    data, frames, times = made(kind)
    small = transcode(data, size=frames.shape[1], gop=7)
    found, found_times = whole_decode(small)
    np.testing.assert_allclose(found_times, times, atol=1e-5)
    distances = np.abs(found[:, None].astype(np.int16) - frames).mean(axis=(2, 3, 4))
    assert distances.argmin(axis=1).tolist() == list(range(len(frames)))
    assert probe(small) == pytest.approx(probe(data), rel=2e-3)
    with av.open(io.BytesIO(small)) as container:
        keys = [frame.key_frame for frame in container.decode(video=0)]
    assert np.flatnonzero(keys).tolist() == list(range(0, len(frames), 7))
    assert transcode(data, size=frames.shape[1], gop=7) == small


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"indices": [0], "count": 1}, ValueError, "only one of"),
        ({"indices": [0.5]}, TypeError, "list of integers"),
        ({"indices": 3}, TypeError, "list of integers"),
        ({"times": [-1]}, ValueError, "at least 0"),
        ({"times": [np.nan]}, ValueError, "at least 0"),
        ({"count": 0}, ValueError, "at least 1"),
        ({"size": (1, 2, 3)}, ValueError, "height and a width"),
        ({"indices": [40]}, SourceError, "40 frames, so there is no frame 40"),
        ({"indices": [-41]}, SourceError, "no frame -41"),
        ({"times": [1.4]}, SourceError, "lasts 1.333 s"),
    ],
)
def test_what_cannot_be_given_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        read_frames(made("h264 in mp4")[0], **options)
