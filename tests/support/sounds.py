"""Makes small sound files in memory."""

import io
from fractions import Fraction

import av
import numpy as np
import soundfile


def sound(seconds, rate, channels=1, seed=0):
    """Channels x samples of gliding tones and clicks, so that no two stretches are alike."""
    rng, times = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    pitches = rng.uniform(200, 900, (channels, 1))
    tones = 0.3 * np.sin(2 * np.pi * (pitches * times + 40 * times**2))
    # Clicks make encoders change their block sizes.
    for click in rng.integers(0, len(times) - 40, round(3 * seconds)):
        tones[:, click : click + 40] += rng.uniform(-0.5, 0.5, 40)
    return tones.astype(np.float32)


def by_libsndfile(samples, rate, format, subtype=None, **options):
    file = io.BytesIO()
    soundfile.write(file, samples.T, rate, subtype, format=format, **options)
    return file.getvalue()


def by_ffmpeg(
    samples, rate, format, codec, *, bit_rate=96_000, picture=None, stamp=None, **options
):
    """`picture` is the second at which a video begins. `stamp` gives a packet's shift, in seconds.

    With no `codec`, the video has no sound.
    """
    file, layout = io.BytesIO(), {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
    with av.open(file, "w", format, options=options) as container:
        if codec is None:
            _add_picture(container, picture, samples.shape[1] / rate)
            container.close()
            return file.getvalue()
        # Noise that the decoder makes up would differ after a seek.
        settings = {"aac_pns": "0"} if codec == "aac" else {}
        stream = container.add_stream(codec, rate, settings, layout=layout, bit_rate=bit_rate)
        if picture is not None:
            _add_picture(container, picture, samples.shape[1] / rate)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", layout)
        frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
        for packet in [*stream.encode(frame), *stream.encode()]:
            if stamp:
                packet.pts += round(stamp(packet.pts / rate) * rate)
                packet.dts = packet.pts
            container.mux(packet)
    return file.getvalue()


def vorbis_in_webm(samples, rate):
    """FFmpeg's own encoder of Vorbis is too poor to compare with its input."""
    file, ogg = io.BytesIO(), io.BytesIO(by_libsndfile(samples, rate, "OGG"))
    with av.open(ogg) as source, av.open(file, "w", "webm") as container:
        stream = container.add_stream_from_template(source.streams[0], opaque=True)
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                container.mux(packet)
    return file.getvalue()


def trimmed(data, format, first):
    """From the packet that has sample `first`, with no new encoding, as `ffmpeg -ss -c copy` does it.

    Returns the file, and the number that the packet's first sample had.
    """
    file, starts = io.BytesIO(), []
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format) as container:
        stream = container.add_stream_from_template(source.streams[0], opaque=True)
        for packet in source.demux():
            if packet.size and packet.pts + packet.duration > first - 8192 * (format == "ogg"):
                starts.append(packet.pts)
                packet.pts = packet.dts = packet.pts - first
                packet.stream = stream
                container.mux(packet)
    return file.getvalue(), starts[0]


def _add_picture(container, begins, seconds):
    codec = "libvpx-vp9" if container.format.name == "webm" else "libx264"
    stream = container.add_stream(codec, 4, {"g": "4"}, width=32, height=32)
    for number in range(round(seconds * 4)):
        frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), number, np.uint8), "rgb24")
        frame.pts = round(begins * 4) + number
        container.mux(stream.encode(frame))
    container.mux(stream.encode())
