"""Images, video and sound as parts of a page.

Each is encoded anew from its pixels or samples, so that nothing of a user's file is passed on to
the browser, and so that its size in the page does not depend on that of the file.
"""

import base64
import io
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from mploader.data.columns.types import Array
from mploader.errors import SourceError
from mploader.io.damage import require
from mploader.sources.formats.images.kinds import extension_by_content
from mploader.sources.formats.images.pixels import decode_with_pillow
from mploader.tools.profiling.export import html_text

VIDEO_EXTENSIONS = ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"
"""`mploader.video` does not read AVI, but its error says how to convert one."""
SOUND_EXTENSIONS = ".wav", ".flac", ".mp3", ".opus", ".ogg", ".m4a"
MOST_BYTES = 50_000_000
"""Of the media in one page."""
STYLE = """
img { display: block; width: 100%; aspect-ratio: 1; object-fit: contain; background: #eef1f4 }
img.strip { width: auto; max-width: 100%; aspect-ratio: auto }
audio { display: block; width: 100%; height: 36px; margin: 4px 0 }
small { display: block; font: 12px/1.5 system-ui, sans-serif; color: #56636f }
"""

_CONTAINER = re.compile(rb"....(ftyp|moov|mdat|wide)|\x1aE\xdf\xa3|RIFF....AVI ", re.DOTALL)
# The last is a frame of MP3. It cannot be the mark of UTF-16.
_SOUND = re.compile(
    rb"(RIFF|RF64)....WAVE|fLaC[\0\x80]|OggS\0|ID3[\2-\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", re.DOTALL
)
_SOUND_FIELD = re.compile(r"audio|wav|speech|sound", re.IGNORECASE)
_RATE_FIELDS = "sampling_rate", "sample_rate", "rate", "sr"
_EMBEDDED = re.compile(r'<(img|audio) [^>]*src="data:[^"]*">(</audio>)?')

_LEAST_SIDE, _LARGEST_LOSSLESS = 4, 192
_STRIP_FRAMES, _STRIP_SIDE, _STRIP_GAP = 6, 144, 4
_MOST_SECONDS, _PLAYED_RATE, _USUAL_RATE, _LEAST_SAMPLES = 30, 24_000, 16_000, 1600


def media_html(
    value: Any, side: int, name: str, sample: Mapping[str, Any], *, fetch: bool = False
) -> str | None:
    """The markup of a value that is an image, within so many pixels, or a video or a sound.

    `name` is its field in `sample`, whose other fields may give a sound's rate or offset. A URL is
    opened only with `fetch`, since those in a dataset may lead anywhere.
    """
    render: Callable[[], str] | None
    if isinstance(value, np.ndarray):
        render = _of_array(value, side, name, sample)
    elif isinstance(value, bytes):
        render = _of_bytes(value, side)
    else:
        render = _of_path(value, sample, fetch)
    try:
        return render() if render else None
    except Exception as error:  # Decoders raise all kinds. The page says what it was.
        return _note(f"(cannot be shown: {error})")


def is_wide(html: str) -> bool:
    """Whether it has a strip or a player, which do not fit into an image's tile."""
    return '<img class="strip"' in html or "<audio " in html


def without_media(html: str) -> str:
    return _EMBEDDED.sub(_note("(left out, since the page is full)"), html)


def _note(text: str) -> str:
    return f"<small>{html_text(text)}</small>"


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _of_bytes(data: bytes, side: int) -> Callable[[], str] | None:
    if extension_by_content(data):
        return partial(_encoded_image, data, side)
    if _CONTAINER.match(data):
        return partial(_encoded_video, data)
    return partial(_encoded_sound, data) if _SOUND.match(data) else None


def _of_path(value: Any, sample: Mapping[str, Any], fetch: bool) -> Callable[[], str] | None:
    if not isinstance(value, (str, os.PathLike)):
        return None
    is_url = "://" in (path := os.fsdecode(value))
    name = (path.partition("?")[0] if is_url else path).lower()
    if not name.endswith(VIDEO_EXTENSIONS + SOUND_EXTENSIONS):
        return None
    if not (fetch if is_url else os.path.isfile(path)):
        return None
    # In a manifest, the sample's text belongs to this part of the file.
    offset = _number(sample, "offset")
    part = () if offset is None else (offset, _number(sample, "duration"))
    if name.endswith(VIDEO_EXTENSIONS):
        return partial(_encoded_video, path, *part)
    return partial(_encoded_sound, path, *part)


def _of_array(
    array: Array, side: int, name: str, sample: Mapping[str, Any]
) -> Callable[[], str] | None:
    if array.dtype.kind == "f" and array.ndim == 1 and len(array) >= _LEAST_SAMPLES:
        rate = next(filter(None, (_number(sample, field) for field in _RATE_FIELDS)), None)
        return partial(_decoded_sound, array, rate) if rate or _SOUND_FIELD.search(name) else None
    if not (array.dtype == np.uint8 or array.dtype.kind == "f"):
        return None
    if array.ndim == 2 and array.dtype == np.uint8:
        array = array[..., None]
    if array.ndim not in (3, 4) or not array.size:
        return None
    if array.shape[-1] not in (1, 3, 4):
        # Models take a clip with its channels before its frames, or after them.
        array = np.moveaxis(array, int(array.ndim == 4 and array.shape[1] in (1, 3)), -1)
    if array.shape[-1] not in (1, 3, 4) or min(array.shape[-3:-1]) < _LEAST_SIDE:
        return None
    return partial(_image, array, side) if array.ndim == 3 else partial(_decoded_video, array)


def _number(sample: Mapping[str, Any], field: str) -> float | None:
    """At any depth, as in `audio.sampling_rate`."""
    for name, value in sample.items():
        is_single = name.rpartition(".")[2] == field and getattr(value, "ndim", 0) == 0
        if is_single and not isinstance(value, list) and np.asarray(value).dtype.kind in "iuf":
            return float(value)
    return None


def _encoded_image(data: bytes, side: int) -> str:
    require("PIL.Image", "pillow", "showing images")
    pixels, orientation = decode_with_pillow(data, "RGB")
    return _image(orientation.applied(pixels), side)


def _image(pixels: Array, side: int) -> str:
    return f'<img alt="" src="{_image_url(_shrunk(_as_bytes(pixels), side, side))}">'


def _shrunk(pixels: Array, width: int, height: int) -> Any:
    pillow = require("PIL.Image", "pillow", "showing images and video")
    image = pillow.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
    image.thumbnail((width, height))
    return image


def _image_url(image: Any) -> str:
    kind = "png" if max(image.size) <= _LARGEST_LOSSLESS or image.mode == "RGBA" else "jpeg"
    image.save(file := io.BytesIO(), kind)
    return _data_url(f"image/{kind}", file)


def _as_bytes(pixels: Array) -> Array:
    """Floats outside 0 to 1, as after normalising, are stretched over their own range."""
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = min(0.0, values.min()), max(1.0, values.max())
    return np.asarray((values - low) * (255 / (high - low)), np.uint8)


def _strip(frames: Array) -> str:
    small = [_shrunk(frame, 2 * _STRIP_SIDE, _STRIP_SIDE) for frame in _as_bytes(frames)]
    gaps = (0, 0), (0, _STRIP_GAP), (0, 0)
    tiles = [np.pad(np.asarray(each.convert("RGB")), gaps, constant_values=255) for each in small]
    row = np.hstack(tiles)[:, :-_STRIP_GAP]
    image = _shrunk(row, row.shape[1], row.shape[0])
    return f'<img class="strip" alt="" src="{_image_url(image)}">'


def _decoded_video(frames: Array) -> str:
    count, height, width, _ = frames.shape
    chosen = np.linspace(0, count - 1, min(count, _STRIP_FRAMES)).round().astype(int)
    return _strip(frames[chosen]) + _note(f"{count:,} frames of {width}x{height}")


def _encoded_video(source: bytes | str, offset: float = 0, duration: float | None = None) -> str:
    """Its container does not tell whether it has pictures, sound or both."""
    sound = ""
    with suppress(SourceError):
        sound = _encoded_sound(source, offset, duration, noted=False)
    video = require("mploader.video", "av", "showing video")
    try:
        about = video.probe(source)
    except SourceError as error:
        if not sound:
            raise
        return sound + _note(f"(no frames: {error})")
    length = min(about.duration - offset, duration or math.inf)
    times = offset + (np.arange(_STRIP_FRAMES) + 0.5) * length / _STRIP_FRAMES
    frames = video.read_frames(source, times=times, size=_STRIP_SIDE)
    facts = f"{about.width}x{about.height}, {about.fps:.4g} frames a second"
    return _strip(frames) + sound + _note(f"{_span(offset, length)}, {facts}")


def _span(offset: float, length: float) -> str:
    return f"{length:,.1f} s" + f" from {offset:,.1f} s" * bool(offset)


def _encoded_sound(
    source: bytes | str, offset: float = 0, duration: float | None = None, noted: bool = True
) -> str:
    audio = require("mploader.audio", "soundfile soxr", "playing sound")
    about = audio.probe(source)
    length = min(about.duration - offset, duration or math.inf)
    played = min(duration or math.inf, _MOST_SECONDS)
    samples = audio.decode_audio(source, rate=_PLAYED_RATE, offset=offset, duration=played)
    return _player(samples, length) + _note(f"{_span(offset, length)}, {about.rate:,} Hz") * noted


def _decoded_sound(samples: Array, rate: float | None) -> str:
    facts = f"{rate:,.0f} Hz" if rate else f"if its rate is {_USUAL_RATE:,} Hz"
    rate = rate or _USUAL_RATE
    start = np.nan_to_num(samples[: int(_MOST_SECONDS * rate)].astype(np.float32))
    start = require("soxr", "soxr", "playing sound").resample(start, rate, _PLAYED_RATE)
    length = len(samples) / rate
    return _player(start, length) + _note(f"{_span(0, length)}, {facts}")


def _player(samples: Array, whole_seconds: float) -> str:
    """MP3 is the one compressed format that every browser plays. Normalised samples would clip."""
    samples, file = samples / np.abs(samples).max(initial=1), io.BytesIO()
    soundfile = require("soundfile", "soundfile", "playing sound")
    soundfile.write(file, samples, _PLAYED_RATE, format="MP3")
    cut = _note(f"The first {_MOST_SECONDS} s are played.") * (whole_seconds > _MOST_SECONDS)
    return f'<audio controls src="{_data_url("audio/mpeg", file)}"></audio>{cut}'
