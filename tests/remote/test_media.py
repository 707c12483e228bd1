"""A part of a remote video or sound costs about its own bytes, and a fault never shortens it.

With `-s`, this prints the figures of docs/remote.md.
"""

from fractions import Fraction
from itertools import cycle

import numpy as np
import pytest

from mploader import Dataset, Loader, SourceError, open_file
from support.server import Server

av, soundfile = pytest.importorskip("av"), pytest.importorskip("soundfile")
from mploader import audio, video  # noqa: E402

KIB, MIB = 1 << 10, 1 << 20
GROUP, GROUPS = 30, 300
CLIP = range(GROUP * 200 + 10, GROUP * 202 + 10, 4)


def write_video(path, codec, groups, **options):
    """One group of pictures, over and over, since encoding is slow."""
    rng = np.random.default_rng(0)
    with av.open(path, "w", options=options) as container:
        speed = {"preset": "ultrafast"} if codec == "libx264" else {"deadline": "realtime"}
        stream = container.add_stream(codec, GROUP, options=speed)
        stream.width, stream.height, stream.bit_rate = 128, 96, 2_000_000
        pictures = rng.integers(0, 256, (GROUP, 96, 128, 3), np.uint8)
        frames = [av.VideoFrame.from_ndarray(picture) for picture in pictures]
        packets = [packet for frame in [*frames, None] for packet in stream.encode(frame)]
        for number in range(groups * GROUP):
            packet = av.Packet(bytes(packets[number % GROUP]))
            packet.stream, packet.time_base, packet.duration = stream, Fraction(1, GROUP), 1
            packet.pts = packet.dts = number
            packet.is_keyframe = not number % GROUP
            container.mux(packet)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    write_video(folder / "last.mp4", "libx264", GROUPS)
    write_video(folder / "first.mp4", "libx264", GROUPS, movflags="faststart")
    write_video(folder / "short.mp4", "libx264", 2)
    write_video(folder / "short.webm", "libvpx", 2)
    noise = np.random.default_rng(0).integers(-9999, 9999, 16_000 * 600, np.int16)
    for kind in ("wav", "flac"):
        soundfile.write(folder / f"long.{kind}", noise, 16_000)
    for kind in ("wav", "flac", "mp3"):
        soundfile.write(folder / f"short.{kind}", noise[: 16_000 * 30], 16_000)
    yield folder
    for path in folder.iterdir():
        path.unlink()


@pytest.fixture
def served(folder):
    with Server(folder) as server:
        yield server


def cost_of(read, name, served, **settings):
    """The requests and the bytes for a first read and for a second, which give the local file's data."""
    wanted, costs = read(served.folder / name), []
    url = f"{served.url}/{name}?v={len(settings)}"  # No index of an earlier read is kept for it.
    with Loader(Dataset.from_source([url]).map(read), 0, **settings) as loader:
        for _ in range(2):
            assert np.array_equal(*loader, wanted)
            costs.append((len(served.log), served.take_log()[1]))
    print(
        f"\n{read.__name__}, {name} of {(served.folder / name).stat().st_size:,}", *settings, costs
    )
    return costs


def clip(source):
    return video.read_frames(source, indices=CLIP)


def clip_by_pyav(source):
    with open_file(source) as file, av.open(file) as container:
        stream = container.streams.video[0]
        container.seek(int(CLIP[0] / GROUP / stream.time_base), stream=stream)
        frames = zip(
            range(CLIP[0] // GROUP * GROUP, CLIP[-1] + 1), container.decode(stream), strict=False
        )
        return np.stack([frame.to_ndarray() for number, frame in frames if number in CLIP])


@pytest.mark.parametrize("name", ["first.mp4", "last.mp4"])
def test_a_clip_of_a_large_video_costs_its_index_and_its_own_bytes(name, served, tmp_path):
    with av.open(served.folder / name) as container:
        entries = container.streams.video[0].index_entries
        needed = sum(entries[n].size for n in range(CLIP[0] // GROUP * GROUP, CLIP[-1] + 1))
    print(f"\nThe clip's packets have {needed:,} bytes")
    assert (served.folder / name).stat().st_size > 100 * needed
    first, second = cost_of(clip, name, served)
    assert first[0] <= 4 and first[1] <= needed + 512 * KIB
    assert second[0] == 2 and second[1] <= needed + 96 * KIB
    first, _ = cost_of(clip_by_pyav, name, served)
    assert first[0] <= 6 and first[1] <= 2 * needed + 512 * KIB
    first, second = cost_of(clip, name, served, cache_dir=tmp_path)
    assert first[0] <= 5 and first[1] <= 5 * MIB and second == (1, 0)


def ten_seconds(source):
    return audio.decode_audio(source, offset=400, duration=10)


@pytest.mark.parametrize("name", ["long.wav", "long.flac"])
def test_a_part_of_a_long_sound_is_not_fetched_from_the_start(name, served):
    (requests, sent), _ = cost_of(ten_seconds, name, served)
    assert requests <= 6 and sent <= 1.5 * MIB


def frames(source):
    return video.read_frames(source, count=4)


def frames_of_open_file(source):
    return frames(open_file(source))


def frames_by_pyav(source):
    with av.open(open_file(source)) as container:
        return np.stack([frame.to_ndarray() for frame in container.decode(video=0)])


def samples_by_soundfile(source):
    return soundfile.read(open_file(source))[0]


# soundfile prints the error of a callback, and drops it.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("read", "kind"),
    [
        *[(read, kind) for read in (frames, frames_by_pyav) for kind in ("mp4", "webm")],
        *[
            (read, kind)
            for read in (audio.decode_audio, samples_by_soundfile)
            for kind in ("wav", "flac")
        ],
        (frames_of_open_file, "mp4"),
        (audio.decode_audio, "mp3"),
    ],
)
def test_a_fault_at_any_request_is_retried_or_raised(read, kind, served):
    path = served.folder / f"short.{kind}"
    wanted = read(path)

    def pipeline(version):  # No index of an earlier read is kept for this URL.
        return (
            Dataset.from_source([f"{served.url}/{path.name}?v={version}"]).map(read).ignore_errors()
        )

    with Loader(pipeline("whole"), 0) as loader:
        assert np.array_equal(*loader, wanted)
    for failing in range(len(served.log)):
        requests = iter(range(999))
        served.fault = lambda _: 503 if next(requests) >= failing else None  # noqa: B023
        with Loader(pipeline(failing), 0, retries=0) as loader:
            elements = iter(loader)
            with pytest.raises(SourceError, match="503"):
                next(elements)
            served.fault = lambda _: None
            assert np.array_equal(*elements, wanted)
    faults = cycle([503, "drop", "short", None])
    served.fault = lambda _: next(faults)
    with Loader(pipeline("flaky"), 0) as loader:
        assert np.array_equal(*loader, wanted) and loader.stats().remote.retries
