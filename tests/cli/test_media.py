"""Video, sound and captions in the pages of `show` and `trace`."""

import base64
import io
import json
import re
import tarfile
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from PIL import Image

from mploader import Dataset
from mploader.cli import media, target
from mploader.cli.main import cli
from support.server import Server

FRAMES = np.arange(0, 240, 4, dtype=np.uint8)[:, None, None, None].repeat(32, 1).repeat(48, 2)
FRAMES = FRAMES.repeat(3, 3)


def movie(container="mp4", frames=FRAMES, samples=None):
    with av.open(file := io.BytesIO(), "w", container) as output:
        pictures = len(frames) and output.add_stream("libx264", 10, width=48, height=32)
        if samples is not None:
            sound = output.add_stream("aac", 16_000, layout="mono")
            whole = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            whole.rate, whole.pts = 16_000, 0
            output.mux(sound.encode(whole) + sound.encode())
        for frame in frames:
            output.mux(pictures.encode(av.VideoFrame.from_ndarray(frame)))
        output.mux(pictures.encode() if pictures else [])
    return file.getvalue()


def tone(hertz, seconds=1, rate=16_000):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(seconds * rate) / rate)).astype(np.float32)


def encoded(samples, format="WAV", **options):
    soundfile.write(file := io.BytesIO(), samples, 16_000, format=format, **options)
    return file.getvalue()


def embedded(page, tag):
    return [io.BytesIO(base64.b64decode(data)) for data in re.findall(rf'{tag}[^>]*,(.*?)"', page)]


def strips(page):
    """Of each, the numbers of its frames."""
    rows = [np.asarray(Image.open(file))[9, :, 0] for file in embedded(page, '<img class="strip"')]
    return [np.round(row[len(row) // 12 :: len(row) // 6] / 4) for row in rows]


def sounds(page):
    """Of each, its pitch and its seconds."""
    return [
        (
            round(np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples), -1),
            len(samples) // rate,
        )
        for samples, rate in map(soundfile.read, embedded(page, "<audio"))
    ]


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    find = target._find

    def of(data, *options, command="show"):
        is_path = isinstance(data, str)
        dataset = Dataset.from_source(data) if isinstance(data, list) else data
        monkeypatch.setattr(target, "_find", find if is_path else lambda _: dataset)
        arguments = [command, data if is_path else "job.py:data", "--html=page.html", *options]
        result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return Path("page.html").read_text()

    return of


@pytest.mark.parametrize("command", ["show", "trace"])
def test_a_video_is_a_strip_in_whatever_form_it_comes(page, command):
    Path("a.MP4").write_bytes(movie())
    files = [movie(), movie("matroska"), np.str_("a.MP4"), Path("a.MP4")]
    arrays = [FRAMES, FRAMES.transpose(0, 3, 1, 2) / 255, FRAMES.transpose(3, 0, 1, 2)]
    for value in files + arrays:
        text = page([{"clip": value, "text": "Dawn <b>"}], command=command)
        spread = [0, 12, 24, 35, 47, 59] if isinstance(value, np.ndarray) else range(5, 60, 10)
        np.testing.assert_allclose(strips(text), [spread], atol=1)
        assert ">Dawn &lt;b&gt;<" in text and "<audio" not in text


def test_a_batch_of_images_is_no_clip_and_a_batch_of_clips_has_a_strip_for_each(page):
    assert page(Dataset.from_source(list(FRAMES[:5])).batch(5)).count('<img alt=""') == 5
    assert page([(FRAMES[:5], np.arange(5))]).count('<img alt=""') == 5
    rows = [{"clip": FRAMES[n : n + 6], "caption": f"clip {n}"} for n in (0, 30)]
    text = page(Dataset.from_source(rows).batch(2))
    np.testing.assert_allclose(strips(text), [range(6), range(30, 36)], atol=1)
    assert re.findall('<p dir="auto">(.*?)<', text) == ["clip 0", "clip 30"]


@pytest.mark.parametrize("command", ["show", "trace"])
def test_sound_plays_at_its_pitch(page, command):
    Path("long.flac").write_bytes(encoded(np.r_[tone(300, 3), tone(700, 40)], "FLAC"))
    for row, expected in [
        ({kind: encoded(tone(440), kind) for kind in ("WAV", "FLAC", "MP3")}, [(440, 1)] * 3),
        ({"opus": encoded(tone(440), "OGG", subtype="OPUS")}, [(440, 1)]),
        (
            {"mp4": movie(samples=tone(440)), "m4a": movie(frames=[], samples=tone(440))},
            [(440, 1)] * 2,
        ),
        ({"x": {"array": 9 * tone(440, 2, 8000), "sampling_rate": 8000}}, [(440, 2)]),
        ({"audio": tone(440), "embedding": tone(100)}, [(440, 1)]),
        ({"path": "long.flac"}, [(700, 30)]),
        ({"path": "long.flac", "offset": 1.0, "duration": 2}, [(300, 2)]),
    ]:
        assert sounds(page([row], command=command)) == expected


def test_a_caption_is_the_samples_text_and_stays_text(page):
    Image.new("RGB", (9, 9)).save("a.png")
    Path("a.txt").write_text("<script>A cat\x1b at https://me:hunter2@host/ " + "purr " * 9999)
    Path("a.json").write_text(json.dumps({"about": "something else"}))
    with tarfile.open("shard.tar", "w") as archive:
        for name in ("a.json", "a.png", "a.txt"):
            archive.add(name)
    for data in ("shard.tar", Dataset.from_tar("shard.tar", decode=True).batch(1)):
        text = page(data)
        assert '<p dir="auto">&lt;script&gt;A cat\\x1b at https://***@host/ purr' in text
        assert len(text) < 9000 and "<script" not in text and "hunter2" not in text


def test_a_folder_or_a_glob_is_a_target_and_other_urls_are_not_fetched(page, tmp_path):
    Path("clips/deep").mkdir(parents=True)
    Path("clips/a [x].mp4").write_bytes(movie())
    Path("clips/deep/b.wav").write_bytes(encoded(tone(440)))
    Path("clips/empty.mp4").touch()
    Image.new("RGB", (9, 9)).save("clips/thumbnail.jpg")
    with Server(tmp_path) as server:
        for path, played in [("clips", 1), (f"{server.url}/clips/", 1), ("clips/*.mp4", 0)]:
            text = page(path)
            assert (len(strips(text)), len(sounds(text))) == (1, played)
            assert re.search(r"cannot be shown: [^<]*empty\.mp4", text)
        url = f"{server.url}/clips/deep/b.wav"
        assert "<audio" not in page([{"url": url}]) + page([url], command="trace")


def test_a_page_holds_only_so_much(page, monkeypatch):
    monkeypatch.setattr(media, "MOST_BYTES", 20_000)
    rows = [{"wav": encoded(tone(440)), "text": f"take {n}"} for n in range(12)]
    for text in (page(rows, "--count=12"), page(rows, "--steps=12", command="trace")):
        assert 0 < len(sounds(text)) < 12 and "page is full" in text and "take 11" in text
