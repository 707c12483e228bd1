"""Bad files are errors that name the file. Odd but sound ones are decoded."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

from mploader import Dataset, SourceError
from mploader.audio import decode_audio, probe
from support.sounds import by_ffmpeg, by_libsndfile, sound

RATE = 16_000
SOUND = sound(3, RATE)
WAV, FLAC, MP3 = (by_libsndfile(SOUND, RATE, format) for format in ("WAV", "FLAC", "MP3"))
WRITERS = {
    **{
        format: lambda format=format: by_libsndfile(SOUND, RATE, format)
        for format in ("WAV", "RF64", "AIFF", "NIST", "FLAC", "OGG", "MP3")
    },
    "opus": lambda: by_ffmpeg(SOUND, RATE, "ogg", "libopus"),
    "webm": lambda: by_ffmpeg(SOUND, RATE, "webm", "libopus"),
    "m4a": lambda: by_ffmpeg(SOUND, RATE, "mp4", "aac", bit_rate=32_000),
    "m4a, index first": lambda: by_ffmpeg(
        SOUND, RATE, "mp4", "aac", bit_rate=32_000, movflags="empty_moov", frag_duration="500000"
    ),
}


def patched(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def flac_of_length(samples):
    return patched(FLAC, 21, (FLAC[21] >> 4 << 36 | samples).to_bytes(5, "big"))


def id3_with_cover():
    Image.effect_noise((200, 200), 60).save(cover := io.BytesIO(), "JPEG")
    body = b"\0image/jpeg\0\3\0" + cover.getvalue()
    frame = b"APIC" + struct.pack(">IH", len(body), 0) + body
    return b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame


@pytest.mark.parametrize("kind", WRITERS)
def test_a_cut_file_or_an_offset_past_the_end_is_an_error(kind, tmp_path):
    data, path = WRITERS[kind](), tmp_path / "speech.bin"
    for size in [0, 3, 30, 200, len(data) // 3, len(data) * 3 // 4, len(data) - 250]:
        path.write_bytes(data[:size])
        for call in (decode_audio, probe, lambda path: decode_audio(path, offset=2.9)):
            with pytest.raises(SourceError, match=r"speech\.bin: "):
                call(path)
    duration = len(decode_audio(data, rate=8000)) / 8000
    for offset in (duration, duration + 0.001, 60, 1e300):
        with pytest.raises(SourceError, match="past the end"):
            decode_audio(data, rate=8000, offset=offset)
    assert len(decode_audio(data, rate=8000, offset=duration - 1, duration=1.005)) == 8000
    assert decode_audio(data, offset=1, duration=0).shape == (0,)


BAD = {
    "no samples": (by_libsndfile(SOUND[:, :0], RATE, "WAV"), "no samples"),
    "rate": (patched(WAV, 24, struct.pack("<I", 1)), "at 1 Hz"),
    "huge rate": (patched(WAV, 24, struct.pack("<I", 2_000_000_000)), "at 2,000,000,000 Hz"),
    "channels": (patched(WAV, 22, struct.pack("<H", 1000)), "1,000 channels"),
    "no channels": (patched(WAV, 22, bytes(2)), "hannel"),
    "wav length": (patched(WAV, 40, struct.pack("<I", 1 << 30)), "cut off"),
    "flac length": (flac_of_length((1 << 36) - 1), "cut off"),
    "mp3 length": (patched(MP3, MP3.index(b"Xing") + 8, b"\x7f\xff\xff\xff"), "cut off"),
    "only a tag": (id3_with_cover(), ""),
    "text": (b"<html>Not found</html>" * 20, ""),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_header_is_an_error(kind):
    data, message = BAD[kind]
    for call in (decode_audio, probe):
        with pytest.raises(SourceError, match=f"^clip: .*{message}"):
            call({"bytes": data, "path": "clip"})


def test_bad_files_are_skipped_by_ignore_errors(tmp_path):
    (tmp_path / "real.mp3").write_bytes(MP3)
    bad = [
        *(data for data, _ in BAD.values()),
        tmp_path / "missing.wav",
        patched(FLAC, len(FLAC) // 2, bytes(300)),
        f"ffconcat version 1.0\nfile {tmp_path}/real.mp3\n".encode(),
        f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{tmp_path}/real.mp3\n#EXT-X-ENDLIST".encode(),
    ]
    clips = Dataset.from_source([WAV, *bad, MP3]).map(decode_audio).ignore_errors()
    assert list(map(len, clips)) == [3 * RATE] * 2


def test_a_silent_film_has_no_audio_stream():
    film = by_ffmpeg(SOUND, RATE, "mp4", None, picture=0)
    with pytest.raises(SourceError, match="no audio stream"):
        decode_audio(film)


def test_a_huge_gap_is_not_filled():
    data = by_ffmpeg(SOUND, RATE, "webm", "libopus", stamp=lambda time: 1e6 * (time > 1))
    with pytest.raises(SourceError, match="timestamps are damaged"):
        decode_audio(data)


def same_sound(data, plain):
    whole = decode_audio(plain)
    assert np.array_equal(decode_audio(data), whole)
    assert np.array_equal(decode_audio(data, offset=2.5), whole[40_000:])
    assert probe(data).samples == len(whole)


@pytest.mark.parametrize("length", [0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF, len(WAV)])
def test_wav_that_was_written_to_a_pipe(length):
    riff = struct.pack("<I", min(length + 36, 0xFFFFFFFF))
    same_sound(patched(patched(WAV, 4, riff), 40, struct.pack("<I", length)), WAV)


def test_flac_that_was_written_to_a_pipe():
    same_sound(flac_of_length(0), FLAC)
    with pytest.raises(SourceError, match="past the end"):
        decode_audio(flac_of_length(0), offset=4)


@pytest.mark.parametrize("data", [WAV, FLAC, MP3], ids=["wav", "flac", "mp3"])
def test_tags_and_cover_art(data):
    same_sound(id3_with_cover() + data + b"TAG" + bytes(125), data)


def test_mp3_with_no_xing_header_is_read_to_its_end():
    """Its loud start suggests too short a length."""
    fading = SOUND * (np.arange(3 * RATE) < RATE // 2)
    data = by_libsndfile(fading, RATE, "MP3")
    bare = data[data.index(data[:2], data.index(b"LAME")) :]
    # Only that header gives the encoder's delay.
    assert np.array_equal(decode_audio(bare)[1105 : 1105 + 3 * RATE], decode_audio(data))
    same_sound(bare, bare)
    assert np.array_equal(decode_audio(bare + b"APETAGEX" + bytes(600)), decode_audio(bare))


@pytest.mark.parametrize("kind", ["OGG", "opus", "MP3"])
def test_files_that_were_joined_lose_nothing_in_silence(kind):
    first, second = WRITERS[kind](), WRITERS[kind]()
    try:
        assert len(decode_audio(first + second, rate=RATE)) >= 6 * RATE
    except SourceError as error:
        assert "timestamps go back" in str(error)


def test_a_failed_read_is_not_taken_for_the_end():
    class Failing(io.BytesIO):
        def read(self, count=-1):
            if self.tell() + count > 60_000:
                raise ConnectionResetError("gone")
            return super().read(count)

    long = sound(12, RATE)
    for data in (by_libsndfile(long, RATE, "FLAC"), by_ffmpeg(long, RATE, "mp3", "libmp3lame")):
        with pytest.raises(ConnectionResetError):
            decode_audio(Failing(data))


def test_ctrl_c_in_libsndfiles_callback_is_not_lost(monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("mploader.audio.sndfile._Callbacks.tell", interrupted)
    with pytest.raises(KeyboardInterrupt):
        decode_audio(FLAC)


@pytest.mark.parametrize(
    "options", [{"rate": 0}, {"rate": 1.5}, {"offset": -1}, {"duration": float("nan")}]
)
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        decode_audio(WAV, **options)
