"""`decode_image`. Ordinary JPEG files are decoded no further and no larger than is needed."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader import arguments
from mploader.data.columns.types import Array
from mploader.io.damage import Damage, require, source_error
from mploader.media.sources import Source
from mploader.sources.formats.images.pixels import (
    UPRIGHT,
    Orientation,
    check_pixels,
    decode_with_pillow,
    orientation_of,
)

simplejpeg = require("simplejpeg", "simplejpeg", "mploader.vision")
pillow = require("PIL.Image", "pillow", "mploader.vision")

_START, _END = b"\xff\xd8", b"\xff\xd9"
_FRAMES, _SCAN, _EXIF = (0xC0, 0xC1, 0xC2), 0xDA, 0xE1
_WITH_LENGTH = frozenset([*range(0xC0, 0xD0), *range(0xDA, 0xFF)])
_XMP_ROTATION = re.compile(rb'tiff:Orientation(="|>)[2-8]')
_SIDES = struct.Struct(">HH")
# A block of 64 pixels takes at least one bit.
_MOST_PIXELS_A_BYTE = 8 * 64


def decode_image(data: Any, *, mode: str = "RGB", upright: bool = True) -> Array:
    """Decodes an image into a `uint8` array of height x width x channels.

    Args:
        data: The bytes of an image file, or Hugging Face's dict of `bytes` and `path`.
        mode: The channels of the result: "RGB", "RGBA", or "L" for one channel of grey. Except in
            "RGBA", transparent pixels are laid on white.
        upright: Whether to rotate the image as its EXIF data says.

    Raises:
        SourceError: If the bytes cannot be decoded.

    Examples:
        >>> import io, PIL.Image
        >>> from mploader.vision import decode_image
        >>> PIL.Image.new("RGB", (3, 2)).save(file := io.BytesIO(), "PNG")
        >>> decode_image(file.getvalue()).shape
        (2, 3, 3)
    """
    mode, data = arguments.one_of("mode", mode, ["RGB", "RGBA", "L"]), as_bytes(data)
    with decoding():
        if (jpeg := Jpeg.of(data)) is not None:
            pixels, orientation = jpeg.decode(mode)[0], jpeg.orientation
        else:
            pixels, orientation = decode_with_pillow(data, mode)
    return orientation.applied(pixels) if upright else pixels


def as_bytes(data: Any) -> bytes:
    if isinstance(data, Mapping) and ("bytes" in data or "path" in data):
        with Source.of(data).open() as file:
            return file.read()
    is_flat = isinstance(data, np.ndarray) and data.ndim == 1 and data.dtype == np.uint8
    if not (is_flat or isinstance(data, (bytes, bytearray, memoryview))):
        advice = (
            "; pass the field that holds them"
            if isinstance(data, dict)
            else "; for a path, pass Path(path).read_bytes()"
        )
        raise TypeError(f"an image's bytes are needed, not a {type(data).__name__}{advice}")
    return bytes(data)


@contextmanager
def decoding() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise source_error("cannot decode the image", error) from error


class Jpeg(NamedTuple):
    data: bytes
    width: int
    height: int
    orientation: Orientation
    height_at: int
    """Where the header has the height."""

    @classmethod
    def of(cls, data: bytes) -> Jpeg | None:
        """None for all but a whole file of 8 bits, in colour or grey."""
        at, frame, orientation = 2, 0, None
        while data.startswith(_START) and len(data) > at + 10 and data[at] == 0xFF:
            marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
            if marker not in _WITH_LENGTH:  # Such as padding, after which `end` means nothing.
                return None
            if marker in _FRAMES:
                frame = at
            elif marker == _EXIF and orientation is None and data.startswith(b"Exif\0\0", at + 4):
                orientation = orientation_of(partial(_tags, data[at + 4 : end]))
            elif marker == _EXIF and _XMP_ROTATION.search(data, at, end):
                return None  # Pillow weighs it against the EXIF tag.
            elif marker == _SCAN:
                if not (
                    frame
                    and data[frame + 4] == 8
                    and data[frame + 9] in (1, 3)
                    and data.rfind(_END, end) > 0
                ):
                    return None
                height, width = _SIDES.unpack_from(data, frame + 5)
                if not 0 < width * height <= len(data) * _MOST_PIXELS_A_BYTE:
                    raise Damage(
                        f"its header declares {width:,} x {height:,} pixels, which its bytes cannot hold"
                    )
                check_pixels(width, height)
                return cls(data, width, height, orientation or UPRIGHT, frame + 5)
            at = end
        return None

    def decode(
        self, mode: str, rows: int | None = None, reduction: int = 1, rough: bool = False
    ) -> tuple[Array, int]:
        """At least the first `rows`, as stored, and how many times smaller: `reduction`, or else 1.

        `mode` may also be "BGR". `rough` repeats the coarser colour samples, and does not blend them.
        """
        data, height = self.data, self.height
        # One more row of the result, since blended colours reach into the next.
        if rows is not None and (fewer := rows + reduction) < height:
            # The decoder ends each scan at the height that the header gives, and passes over the rest.
            view, height = memoryview(data), fewer
            data = b"".join(
                [view[: self.height_at], height.to_bytes(2, "big"), view[self.height_at + 2 :]]
            )
        least = {"min_width": -(-self.width // reduction), "min_height": -(-height // reduction)}
        try:
            pixels = simplejpeg.decode_jpeg(
                data,
                "GRAY" if mode == "L" else mode,
                fastupsample=rough,
                strict=False,
                **(least if reduction > 1 else {}),
            )
        except ValueError:  # It takes any oddity in a header for an error. Pillow is the judge.
            if mode == "BGR":
                return decode_with_pillow(self.data, "RGB")[0][..., ::-1], 1
            return decode_with_pillow(self.data, mode)[0], 1
        return pixels, reduction


def _tags(segment: bytes) -> Any:
    tags = pillow.Exif()
    tags.load(segment)
    return tags
