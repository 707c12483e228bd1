"""Any image that Pillow opens, as 8-bit pixels; and the EXIF orientation."""

import importlib
import io
import math
import re
import struct
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Array
from mploader.io.damage import Damage, Refusal, TooLarge
from mploader.io.placeholders import refuse_placeholder
from mploader.sources.formats.images.kinds import PLUGINS, extension_by_content

_ORIENTATION_TAG = 0x0112
_MOST_16_BITS = 65535
_TILE_PIXELS, _SAMPLED_SIDE = 1 << 20, 1024
_OUTLIERS = 0.001
"""So many of the values at each end, such as hot pixels and marks for no data, decide no range."""
_SLACK = 0.1
"""How far values may overshoot a range, as they do after a sharp resize."""
_BAD_TAGS = (SyntaxError, struct.error, OSError, ValueError, TypeError, OverflowError, UserWarning)
"""What Pillow raises for damaged EXIF data. It warns too, and warnings may be set to raise."""


class Orientation(NamedTuple):
    """What turns stored pixels upright, in this order."""

    transposes: bool = False
    mirrors: bool = False
    overturns: bool = False

    def applied(self, pixels: Array) -> Array:
        """A C-contiguous array, which is `pixels` if there is nothing to do."""
        if not any(self):
            return pixels
        view = pixels.swapaxes(0, 1) if self.transposes else pixels
        view = view[:: -1 if self.overturns else 1, :: -1 if self.mirrors else 1]
        result = np.empty(view.shape, view.dtype)
        for channel in range(
            view.shape[2]
        ):  # Several times as fast as one copy of three values at a time.
            result[..., channel] = view[..., channel]
        return result


UPRIGHT = Orientation()
_BY_TAG = {
    2: Orientation(mirrors=True),
    3: Orientation(mirrors=True, overturns=True),
    4: Orientation(overturns=True),
    5: Orientation(transposes=True),
    6: Orientation(transposes=True, mirrors=True),
    7: Orientation(True, True, True),
    8: Orientation(transposes=True, overturns=True),
}


def orientation_of(read_tags: Any) -> Orientation:
    """Damaged tags are no reason to lose an image."""
    with suppress(*_BAD_TAGS):
        return _BY_TAG.get(read_tags().get(_ORIENTATION_TAG), UPRIGHT)
    return UPRIGHT


def check_pixels(width: int, height: int) -> None:
    from PIL import Image

    if Image.MAX_IMAGE_PIXELS and width * height > 2 * Image.MAX_IMAGE_PIXELS:
        raise _too_large(f"{width:,} x {height:,}")


def _too_large(count: str) -> TooLarge:
    from PIL import Image

    return TooLarge(
        f"its header declares {count} pixels, and the limit is {2 * (Image.MAX_IMAGE_PIXELS or 0):,}. If it "
        "is sound, raise PIL.Image.MAX_IMAGE_PIXELS, in worker_init too"
    )


def decode_with_pillow(data: bytes, mode: str) -> tuple[Array, Orientation]:
    """The pixels as they are stored, of height x width x channels."""
    from PIL import Image

    try:
        with _opened(data) as image:
            image.load()
            return pixels_of(image, mode), orientation_of(image.getexif)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large("too many") from None
    except ValueError as error:
        if limit := re.search(r"MAX_TEXT_\w+", str(error)):
            raise TooLarge(
                f"its metadata is over Pillow's limit. If it is sound, raise "
                f"PIL.PngImagePlugin.{limit[0]}, in worker_init too"
            ) from None
        raise


def _opened(data: bytes) -> Any:
    from PIL import Image, UnidentifiedImageError

    with suppress(UnidentifiedImageError):
        return Image.open(io.BytesIO(data))
    if (extension := extension_by_content(data)) in PLUGINS:
        _load_plugin(extension)
        with suppress(UnidentifiedImageError):
            return Image.open(io.BytesIO(data))
    if extension == ".avif" and "AVIF" not in Image.OPEN:
        raise Refusal("it is an AVIF image, which this Pillow lacks; run `pip install -U pillow`")
    refuse_placeholder(data)
    raise Damage(
        f"it is no image that Pillow knows; it starts with {data[:12]!r}" if data else "it is empty"
    )


def _load_plugin(extension: str) -> None:
    module, package = PLUGINS[extension]
    try:
        plugin = importlib.import_module(module)
    except ImportError:
        raise Refusal(
            f"it is a {extension} image, which needs {package}; run `pip install {package}`"
        ) from None
    if hasattr(plugin, "register_heif_opener"):  # The other registers itself.
        plugin.register_heif_opener()


def pixels_of(image: Any, mode: str) -> Array:
    """A large image is converted in tiles, so that only it and the result take much memory."""
    width, height = image.size
    is_deep = image.mode == "F" or image.mode.startswith("I")
    levels = _levels_of(image) if is_deep else None
    if width * height <= _TILE_PIXELS:
        return np.array(_converted(image, mode, levels)).reshape(height, width, -1)
    pixels, rows = np.empty((height, width, len(mode)), np.uint8), max(1, _TILE_PIXELS // width)
    for top, left in product(range(0, height, rows), range(0, width, _TILE_PIXELS)):
        part = pixels[top : top + rows, left : left + _TILE_PIXELS]
        tile = image.crop((left, top, left + part.shape[1], top + part.shape[0]))
        part[:] = np.asarray(_converted(tile, mode, levels)).reshape(part.shape)
    return pixels


def _converted(image: Any, mode: str, levels: tuple[float, float] | None) -> Any:
    from PIL import Image

    if levels is not None:
        values, clear = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray(_in_8_bits(values, *levels))
        if clear is not None:
            image.putalpha(Image.fromarray(values != clear))
    has_alpha = (image.palette.mode if image.mode == "P" else image.mode).endswith(("A", "a"))
    if has_alpha or "transparency" in image.info:
        image = image.convert("RGBA")
        if mode != "RGBA":
            image, drawing = Image.new("RGB", image.size, "white"), image
            image.paste(drawing, mask=drawing)
    return image if image.mode == mode else image.convert(mode)


def _levels_of(image: Any) -> tuple[float, float]:
    """The values that become black and white. Floats and 32-bit integers have no one range."""
    from PIL import Image

    if image.mode.startswith("I;16"):
        return 0, _MOST_16_BITS
    size = min(image.width, _SAMPLED_SIDE), min(image.height, _SAMPLED_SIDE)
    values = np.asarray(image.resize(size, Image.Resampling.NEAREST))
    # Without the zeros, or a small object on an empty ground would count as outliers.
    values = np.sort(values[np.isfinite(values) & (values != 0)])
    outliers = math.ceil(len(values) * _OUTLIERS) if len(values) > 3 else 0
    values = values[outliers : len(values) - outliers]
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    usual = [1] * (image.mode == "F") + [255] * (image.mode == "F" or image.format == "TIFF")
    most = next((most for most in [*usual, _MOST_16_BITS] if high <= most * (1 + _SLACK)), None)
    if most is None or -low > high * _SLACK:
        return low, high
    # Radiances of up to 5, say, are no dark picture on a scale of 255.
    is_off_scale = most > 1 and high < most / 16 and bool((values != np.rint(values)).any())
    return 0, high if is_off_scale else most


def _in_8_bits(values: Array, low: float, high: float) -> Array:
    scaled = np.nan_to_num(values.astype(np.float64), copy=False, nan=low).clip(low, high)
    return np.asarray(np.rint((scaled - low) * (255 / (high - low))), np.uint8)
