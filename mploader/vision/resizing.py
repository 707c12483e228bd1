"""Resizing a box of pixels by Pillow's bilinear filter, in a quarter of Pillow's time.

The filter widens as it shrinks, so it does not alias.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Array
from mploader.io.damage import require


class Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float


@cache
def resizer() -> Any:
    return require("cykooz_resizer", "cykooz-resizer", "resizing in mploader.vision")


@cache
def _bilinear() -> Any:
    library = resizer()
    algorithm = library.ResizeAlg.convolution(library.FilterType.bilinear)
    return library.ResizeOptions(algorithm, use_alpha=False)


@cache
def _pixel_type(channels: int) -> Any:
    return resizer().PixelType["U8" if channels == 1 else f"U8x{channels}"]


class Resizing:
    """A copy of a box, which can be resized once. The resizer is slower on rows that lie apart.

    Each buffer is dropped before the next is made. They then share memory that is in the CPU's cache.
    """

    def __init__(self, pixels: Array, box: Box, size: tuple[int, int], blends_edges: bool) -> None:
        """With `blends_edges`, pixels just outside the box count, as if it were cut after the resize."""
        x, y, width, height = box
        margin = math.ceil(max(height / size[0], width / size[1])) if blends_edges else 0
        top, left = max(0, int(y) - margin), max(0, int(x) - margin)
        part = pixels[top : math.ceil(y + height) + margin, left : math.ceil(x + width) + margin]
        self._shape, self._size, self._options = part.shape, size, _bilinear()
        rows, columns, _ = part.shape
        x, y = max(0.0, x - left), max(0.0, y - top)
        within = x, y, min(width, columns - x), min(height, rows - y)
        if within != (0, 0, columns, rows):
            self._options = self._options.copy()
            self._options.crop_box = resizer().CropBox(*within)
        # A memoryview copies whole rows. Older NumPy's own `tobytes` goes value by value.
        self._data = part.reshape(rows, -1).data.tobytes()

    def result(self) -> Array:
        """It is read-only."""
        library, (rows, columns, channels), (height, width) = resizer(), self._shape, self._size
        source = library.ImageData(columns, rows, _pixel_type(channels), self._data)
        del self._data
        result = library.ImageData(width, height, _pixel_type(channels))
        library.Resizer().resize(source, result, self._options)
        del source
        return np.ndarray((height, width, channels), np.uint8, result.get_buffer())
