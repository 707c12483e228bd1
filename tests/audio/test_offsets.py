"""Any offset and duration give that slice of a whole decode, and a whole decode is the sound."""

import functools
import io

import av
import numpy as np
import pytest
import soxr

from mploader import Dataset, Loader
from mploader.audio import decode_audio, probe
from support.sounds import by_ffmpeg, by_libsndfile, sound, trimmed, vorbis_in_webm

SECONDS = 5
ROUNDING, OPUS = 1e-5, 1e-4
DITHER = 0.02
"""The decoder of AC-3 adds noise of its own. A shift of one sample would differ by more."""

# The rate, the channels, how the file is written, and how far a slice may be from the whole.
KINDS = {
    "wav": (16_000, 1, by_libsndfile, ("WAV",), {}, 0),
    "wav, 24 bits": (44_100, 6, by_libsndfile, ("WAVEX", "PCM_24"), {}, 0),
    "wav, gsm": (8000, 1, by_libsndfile, ("WAV", "GSM610"), {}, 0),
    "rf64": (8000, 2, by_libsndfile, ("RF64", "FLOAT"), {}, 0),
    "aiff": (8000, 2, by_libsndfile, ("AIFF",), {}, 0),
    "sphere": (8000, 2, by_libsndfile, ("NIST", "ULAW"), {}, 0),
    "flac": (48_000, 2, by_libsndfile, ("FLAC",), {}, 0),
    "vorbis": (44_100, 2, by_libsndfile, ("OGG", "VORBIS"), {}, 0),
    "mp3, variable": (44_100, 2, by_libsndfile, ("MP3",), {}, 0),
    "mp3, 32 kbit/s": (48_000, 2, by_ffmpeg, ("mp3", "libmp3lame"), {"bit_rate": 32_000}, 0),
    "mp3, 8 kbit/s": (24_000, 1, by_ffmpeg, ("mp3", "libmp3lame"), {"bit_rate": 8000}, 0),
    "opus": (48_000, 2, by_ffmpeg, ("ogg", "libopus"), {}, OPUS),
    "opus in webm": (48_000, 1, by_ffmpeg, ("webm", "libopus"), {"picture": 0}, OPUS),
    "opus in mp4": (48_000, 1, by_ffmpeg, ("mp4", "libopus"), {}, OPUS),
    "vorbis in webm": (44_100, 2, vorbis_in_webm, (), {}, 0),
    "m4a": (16_000, 2, by_ffmpeg, ("ipod", "aac"), {"bit_rate": 48_000}, 0),
    "alac": (16_000, 2, by_ffmpeg, ("ipod", "alac"), {}, 0),
    "aac in mp4": (22_050, 1, by_ffmpeg, ("mp4", "aac"), {"picture": 0, "bit_rate": 40_000}, 0),
    "aac in mkv": (
        22_050,
        1,
        by_ffmpeg,
        ("matroska", "aac"),
        {"picture": 0, "bit_rate": 40_000},
        0,
    ),
    "ac3 in mkv": (48_000, 2, by_ffmpeg, ("matroska", "ac3"), {}, DITHER),
    "flac in ogg": (16_000, 1, by_ffmpeg, ("ogg", "flac"), {}, 0),
    "flac in mkv": (44_100, 2, by_ffmpeg, ("matroska", "flac"), {}, 0),
    "pcm in mov": (8000, 2, by_ffmpeg, ("mov", "pcm_u8"), {"picture": 0}, 0),
}


@functools.cache
def made(kind):
    rate, channels, write, arguments, options, _ = KINDS[kind]
    samples = sound(SECONDS, rate, channels)
    return samples, write(samples, rate, *arguments, **options)


def check_slices(data, tolerance, rate=None, count=12):
    whole = decode_audio(data, rate=rate, mono=False)
    per_second, length = rate or probe(data).rate, whole.shape[1]
    rng = np.random.default_rng(length)
    for first in [1, length - 1, length - 700, *rng.integers(length, size=count)]:
        size = int(rng.choice([1, 100, per_second // 2, length]))
        span = {"offset": first / per_second, "duration": size / per_second}
        part = decode_audio(data, rate=rate, mono=False, **span)
        assert part.shape == whole[:, first : first + size].shape, span
        assert np.abs(part - whole[:, first : first + size]).max() <= tolerance, span
    return whole


def lag(decoded, original):
    """By how many samples `decoded` is late."""
    size = 1 << (len(decoded) + len(original)).bit_length()
    spectrum = np.fft.rfft(decoded, size) * np.fft.rfft(original, size).conj()
    return (int(np.fft.irfft(spectrum).argmax()) + size // 2) % size - size // 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_part_is_that_slice_of_the_sound(kind):
    (original, data), rate = made(kind), KINDS[kind][0]
    whole = check_slices(data, KINDS[kind][-1])
    assert whole.dtype == np.float32 and whole.flags.c_contiguous
    # These do not record the padding of their last frame, which in AC-3 has 1,536 samples.
    is_padded = kind in ("aac in mkv", "ac3 in mkv", "vorbis in webm", "wav, gsm")
    assert 0 <= whole.shape[1] - original.shape[1] <= 1536 * is_padded
    for channel, expected in zip(whole, original, strict=True):
        assert lag(channel, expected) == 0
        assert np.std(channel[: len(expected)] - expected) < 0.4 * np.std(expected)
    assert np.allclose(decode_audio(data), whole.mean(axis=0), atol=ROUNDING)
    info = probe(data)
    assert (info.rate, info.channels, info.duration) == (rate, len(whole), info.samples / rate)
    assert abs(info.samples - whole.shape[1]) <= 0.025 * rate * ("mkv" in kind or "webm" in kind)


@pytest.mark.parametrize(
    ("kind", "rate"),
    [("flac", 16_000), ("flac", 44_100), ("wav", 48_000), ("wav", 22_051), ("mp3, variable", 8000)],
)
def test_a_resampled_part_is_that_slice_of_the_resampled_sound(kind, rate):
    data = made(kind)[1]
    expected = soxr.resample(decode_audio(data, mono=False).T, KINDS[kind][0], rate).T
    assert np.array_equal(check_slices(data, ROUNDING, rate), expected)


@pytest.mark.parametrize(("format", "codec"), [("mp4", "aac"), ("webm", "libopus")])
@pytest.mark.parametrize(("picture", "begins"), [(0, 1.5), (1, 0), (2, 2)])
def test_a_videos_sound_is_timed_from_its_first_picture(format, codec, picture, begins):
    original = sound(3, 48_000)
    data = by_ffmpeg(original, 48_000, format, codec, picture=picture, stamp=lambda _: begins)
    whole = check_slices(data, OPUS, count=4)[0]
    # These files give the start of a track in milliseconds.
    assert abs(lag(whole, original[0]) - (begins - picture) * 48_000) <= 48
    assert abs(probe(data).samples - len(whole)) <= 960


def test_opus_in_its_mode_for_speech():
    """Its predictor forgets slowly in a held tone, so a part is only close to the whole."""
    original = sound(SECONDS, 48_000)
    data = by_ffmpeg(original, 48_000, "ogg", "libopus", bit_rate=8000)
    whole = decode_audio(data)
    assert len(whole) == original.shape[1]
    for first in np.random.default_rng(0).integers(len(whole) - 9600, size=10):
        part = decode_audio(data, offset=first / 48_000, duration=0.2)
        expected = whole[first : first + 9600]
        assert lag(part, expected) == 0
        assert np.std(part - expected) < 0.1 * np.std(whole - original[0])


def test_an_edit_list_cuts_at_the_sample():
    original = sound(4, 16_000)
    data = by_ffmpeg(original, 16_000, "mp4", "aac", bit_rate=32_000, stamp=lambda _: -0.7)
    assert lag(check_slices(data, 0)[0], original[0]) == -11_200


@pytest.mark.parametrize("first", [5000, 70_001])
@pytest.mark.parametrize(("kind", "format"), [("flac", "flac"), ("vorbis", "ogg")])
def test_a_file_that_was_trimmed_without_encoding_it_again(kind, format, first):
    """FLAC begins with a whole frame, which keeps its number. Vorbis hides what comes before the cut."""
    data, frame_start = trimmed(made(kind)[1], format, first)
    expected = decode_audio(made(kind)[1], mono=False)[
        :, first if format == "ogg" else frame_start :
    ]
    whole = check_slices(data, 0)
    assert whole.shape == expected.shape and np.abs(whole - expected).max() < OPUS
    assert probe(data).samples == expected.shape[1]


@pytest.mark.parametrize("gap", [0.02, 0.5, 0.513])
def test_a_gap_is_silence(gap):
    original = sound(SECONDS, 48_000)
    data = by_ffmpeg(original, 48_000, "webm", "libopus", stamp=lambda time: gap * (time > 1))
    whole = check_slices(data, OPUS, count=6)[0]
    assert abs(lag(whole, original[0]) - gap * 48_000) <= 48
    assert not whole[48_700 : 48_000 + round(gap * 48_000)].any()


def test_uneven_timestamps_make_no_clicks():
    """A browser stamps packets by the clock."""
    original, rng = sound(SECONDS, 48_000), np.random.default_rng(0)
    jitter = lambda time: rng.uniform(-0.004, 0.004) * (time > 0)
    data = by_ffmpeg(original, 48_000, "webm", "libopus", stamp=jitter, live="1")
    even = decode_audio(by_ffmpeg(original, 48_000, "webm", "libopus"), mono=False)
    assert np.array_equal(check_slices(data, OPUS, count=6), even)
    assert abs(probe(data).duration - SECONDS) < 0.03


@pytest.mark.parametrize("kind", ["mp3, variable", "opus", "opus in webm", "m4a", "aac in mkv"])
def test_a_late_part_is_not_decoded_from_the_start(kind, monkeypatch):
    from mploader.audio.ffmpeg import FfmpegTrack

    decoded, counts = FfmpegTrack._decoded, []

    def counting(*arguments):
        for frame in decoded(*arguments):
            counts.append(frame.samples / frame.rate)
            yield frame

    monkeypatch.setattr(FfmpegTrack, "_decoded", counting)
    decode_audio(made(kind)[1], offset=4.5, duration=0.1)
    assert 0.1 < sum(counts) < 1.5


def test_noise_that_aac_makes_up_repeats_for_the_same_call():
    file, rng = io.BytesIO(), np.random.default_rng(0)
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("aac", 32_000, layout="mono", bit_rate=24_000)
        frame = av.AudioFrame.from_ndarray(
            rng.random((1, 96_000), np.float32) - 0.5, "fltp", "mono"
        )
        frame.sample_rate, frame.pts = 32_000, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    first = decode_audio(file, offset=2.5)
    decode_audio(file, offset=1)
    assert np.array_equal(decode_audio(file, offset=2.5), first) and len(first) == 16_000


def test_every_kind_of_source_and_worker_count_gives_the_same(tmp_path):
    rows, expected = [], []
    for kind in ("flac", "opus", "m4a"):
        (path := tmp_path / kind).write_bytes(data := made(kind)[1])
        sources = [data, path, str(path), io.BytesIO(data), {"bytes": None, "path": str(path)}]
        for offset, source in enumerate(sources):
            rows.append({"source": source, "offset": offset})
            expected.append(decode_audio(data, rate=16_000, offset=offset, duration=1))
    clips = Dataset.from_source(rows).map(lambda row: decode_audio(**row, rate=16_000, duration=1))
    for workers in (0, 2):
        with Loader(clips, workers) as loader:
            assert np.array_equal(list(loader), expected)
