"""`decode_image`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mploader import arguments
from mploader.data.columns.types import Array
from mploader.io.damage import source_error
from mploader.sources.formats.images.pixels import decode_with_pillow
from mploader.vision.jpeg import Jpeg


def decode_image(data: Any, *, mode: str = "RGB", upright: bool = True) -> Array:
    """Encoded bytes as a `uint8` array of height x width x channels.

    `mode` is "RGB", "RGBA" or "L". With `upright`, an EXIF rotation is applied.

    >>> decode_image(b"P5 2 1 255 \\x00\\xff", mode="L").tolist()
    [[[0], [255]]]
    """
    mode, data = arguments.one_of("mode", mode, ["RGB", "RGBA", "L"]), as_bytes(data)
    with decoding():
        if (jpeg := Jpeg.of(data)) is not None:
            pixels, orientation = jpeg.decode(mode), jpeg.orientation
        else:
            pixels, orientation = decode_with_pillow(data, mode)
    return orientation.applied(pixels) if upright else pixels


def as_bytes(data: Any) -> bytes:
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
