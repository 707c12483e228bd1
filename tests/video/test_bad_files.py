"""Bad media raises an error that names the file, and FFmpeg opens nothing else."""

import functools
import io
import re
import struct
import wave

import numpy as np
import pytest

from mploader import Dataset, SourceError
from mploader.video import probe, read_frames, transcode
from support.media import make_video, packet_ranges, pictures, remuxed, with_box
from support.server import Server


@functools.cache
def intact(codec="h264", format="mp4", flags=""):
    """Noise makes its frames large enough to damage."""
    rng = np.random.default_rng(0)
    frames = [
        each // 2 + rng.integers(0, 128, each.shape, np.uint8) for each in pictures(24, 64, 96)
    ]
    return make_video(frames, codec, format, muxing={"movflags": flags} if flags else None)


def patched(data, at, replacement):
    return data[:at] + replacement + data[at + len(replacement) :]


def with_field(box, at, layout, *values):
    data = intact()
    return patched(data, data.rindex(box) + 4 + at, struct.pack(layout, *values))


def only_sound():
    with wave.open(result := io.BytesIO(), "w") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(800))
    return result.getvalue()


def in_order_of_decoding(packets):
    for at, packet in enumerate(packets):
        packet.pts = packet.dts = at * 512
    return packets


def lost_block():
    data = intact("vp9", "webm")
    return patched(data, packet_ranges(data)[10][0] - 8, bytes(16))


def referring():
    entry = struct.pack(">I4sI", 21, b"url ", 0) + b"good.mp4\0"
    return with_box(intact(), "mdia/minf/dinf/dref", struct.pack(">II", 0, 1) + entry)


def absurd_sound_track():
    data = make_video(3, sound=True)
    return patched(data, data.index(b"stts") + 8, b"\x7f\xff\xff\xff")


BAD = {
    "empty": (lambda: b"", "is empty"),
    "text": (lambda: b"not a video\n" * 50, "no known format"),
    "page": (lambda: b"<html><body>Sign in</body></html>", "HTML page"),
    "sound": (only_sound, "no video stream"),
    "sound in mp4": (lambda: intact().replace(b"vide", b"soun"), "no video stream"),
    "avi": (lambda: make_video(3, "mpeg4", "avi"), "format is avi.*Convert it"),
    "no index": (lambda: intact()[: intact().rindex(b"moov") - 4], "no index"),
    "cut mp4": (lambda: intact()[:-3000], "cut off"),
    "cut fragment": (lambda: intact(flags="frag_keyframe")[:-500], "cut off"),
    "cut webm": (lambda: intact("vp9", "webm")[:-500], "cut off"),
    "frames past the end": (lambda: with_field(b"stco", 8, ">I", 1 << 30), "cut off"),
    "lost block": (lost_block, "damaged"),
    "wrong checksum": (lambda: patched(intact("h264", "matroska"), 9000, b"junk"), "checksum"),
    "absurd size": (lambda: with_field(b"avc1", 24, ">HH", 60_000, 60_000), "60,000 x 60,000"),
    "absurd count": (lambda: with_field(b"stsz", 4, ">II", 1, 1 << 31), "2,147,483,648 frames"),
    "absurd table": (lambda: with_field(b"stts", 4, ">I", 1 << 30), "index is damaged"),
    "absurd sound": (absurd_sound_track, "absurd size"),
    "data reference": (referring, "another file"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_named_and_can_be_skipped(kind, tmp_path):
    make, reason = BAD[kind]
    (bad := tmp_path / "bad.mp4").write_bytes(make())
    (good := tmp_path / "good.mp4").write_bytes(intact())
    for call in [probe, read_frames, functools.partial(transcode, size=8)]:
        with pytest.raises(SourceError, match=f"{re.escape(str(bad))}: .*{reason}"):
            call(bad)
    paths = Dataset.from_tensor_slices([str(good), str(bad), str(good)])
    assert len(list(paths.map(lambda path: read_frames(path, count=1)).ignore_errors())) == 2


@pytest.mark.parametrize("codec", ["h264", "hevc", "vp9", "av1"])
def test_damage_fails_the_frames_that_need_it_and_changes_no_other(codec):
    data = intact(codec)
    frames, ranges = read_frames(data), packet_ranges(data)
    (key, key_size), (later, later_size) = ranges[12], ranges[13]
    for at, count in [(key + key_size // 3, 600), (later, later_size)]:
        damaged, failed = patched(data, at, bytes(count)), []
        for index in range(24):
            try:
                assert (read_frames(damaged, indices=[index]) == frames[index]).all()
            except SourceError as error:
                assert re.search(r"frame \d+ .* is damaged", str(error))
                failed.append(index)
        assert set(range(13, 24)) <= set(failed) <= set(range(12, 24))


def test_a_frame_that_the_decoder_conceals_is_refused():
    data = intact()
    at, size = packet_ranges(data)[1]
    # The slice ends early, and a unit of filler takes the rest of its place.
    half = size // 2
    data = patched(data, at, struct.pack(">I", half - 4))
    data = patched(data, at + half, struct.pack(">IB", size - half - 4, 12))
    with pytest.raises(SourceError, match="is damaged"):
        read_frames(data, indices=[8])


def test_timestamps_in_the_order_of_decoding_give_no_other_frame():
    with pytest.raises(SourceError, match="not in the order of the pictures"):
        read_frames(remuxed(intact(), edit=in_order_of_decoding), indices=[1])


@pytest.mark.seeds(1)
@pytest.mark.parametrize("kind", [(), ("h264", "mp4", "frag_keyframe+empty_moov"), ("vp9", "webm")])
def test_a_damaged_header_raises_nothing_else(kind, seed):
    data, rng = intact(*kind), np.random.default_rng(seed)
    start, end = (0, packet_ranges(data)[0][0]) if kind else (data.rindex(b"moov"), len(data) - 4)
    for at in rng.integers(start, end, 60):
        word = [b"\xff" * 4, bytes(4), rng.bytes(4)][at % 3]
        try:
            assert read_frames(patched(data, at, word), count=2, size=(8, 8)).shape == (2, 8, 8, 3)
        except SourceError as error:
            assert "not at fault" not in str(error)


def test_no_list_of_files_is_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "part.ts").write_bytes(make_video(3, format="mpegts"))
    asked = []
    with Server(tmp_path, fault=asked.append) as server:
        for target in ["part.ts", tmp_path / "part.ts", f"{server.url}/part.ts"]:
            lists = {
                "a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n",
                "a.ffconcat": f"ffconcat version 1.0\nfile '{target}'\n",
            }
            for name, text in lists.items():
                (tmp_path / name).write_text(text)
                with pytest.raises(SourceError, match="lists of files are not followed"):
                    read_frames(name)
    assert not asked
    with pytest.raises(SourceError, match="no such file"):
        read_frames("concat:part.ts|part.ts")
