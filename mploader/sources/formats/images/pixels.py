"""Any image that Pillow opens, as 8-bit pixels; and the EXIF orientation."""

import io
import struct
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Array
from mploader.io.damage import Damage

_ORIENTATION_TAG = 0x0112
_MOST_16_BITS = 65535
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


def _too_large(count: str) -> Damage:
    from PIL import Image

    return Damage(
        f"its header declares {count} pixels, and the limit is {2 * (Image.MAX_IMAGE_PIXELS or 0):,}. If it "
        "is sound, raise PIL.Image.MAX_IMAGE_PIXELS, in worker_init too"
    )


def decode_with_pillow(data: bytes, mode: str) -> tuple[Array, Orientation]:
    """The pixels as they are stored, of height x width x channels."""
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(data))
    except Image.DecompressionBombError:
        raise _too_large("too many") from None
    except UnidentifiedImageError:
        raise Damage(
            f"it is no image that Pillow knows; it starts with {data[:12]!r}"
            if data
            else "it is empty"
        ) from None
    with image:
        image.load()
        return pixels_of(image, mode), orientation_of(image.getexif)


def pixels_of(image: Any, mode: str) -> Array:
    from PIL import Image

    if image.mode == "F" or image.mode.startswith("I"):
        image = Image.fromarray(
            _in_8_bits(np.asarray(image), is_wide=image.mode != "I" or image.format != "TIFF")
        )
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return np.array(image if image.mode == mode else image.convert(mode)).reshape(
        image.height, image.width, -1
    )


def _in_8_bits(values: Array, is_wide: bool) -> Array:
    """Floats and 32-bit integers have no one range, so theirs is the first usual one that holds them."""
    finite = values[np.isfinite(values)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    usual = (1, 255, _MOST_16_BITS) if values.dtype.kind == "f" else (255, _MOST_16_BITS)[is_wide:]
    if low >= 0:
        high = next((most for most in usual if high <= most), high)
    scaled = (np.nan_to_num(values.astype(np.float64), nan=low, posinf=high, neginf=low) - low) * (
        255 / (high - low)
    )
    return np.asarray(np.rint(scaled), np.uint8)
