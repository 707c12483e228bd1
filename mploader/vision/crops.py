"""The two crops. Each reads the header, chooses its box, decodes what that needs, and resizes once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mploader import arguments
from mploader.data.columns.types import Array
from mploader.sources.formats.images.pixels import UPRIGHT, Orientation, orientation_of, pixels_of
from mploader.vision.decoding import Jpeg, as_bytes, decode_image, decoding, pillow
from mploader.vision.resizing import Box, Resizing, resizer

_TRIES = 10
_LARGEST_SIDE = 1 << 14
# The decoder's own shrinking is sharper than a bilinear one, so some must be left for the resize.
_LEAST_SHRINKING = 1.2


class _Picture:
    """An image whose size is known, and whose pixels may not be yet. Sizes and boxes are upright."""

    def __init__(self, image: Any) -> None:
        self._source: Jpeg | Array
        orientation = UPRIGHT
        if isinstance(image, pillow.Image):
            image, orientation = pixels_of(image, "RGB"), orientation_of(image.getexif)
        self._has_channels = getattr(image, "ndim", 3) != 2
        if isinstance(image, np.ndarray) and image.ndim > 1:
            self._source = _checked(image)
        else:
            data = as_bytes(image)
            with decoding():
                jpeg = Jpeg.of(data)
            self._source = jpeg or decode_image(data)
        source = self._source
        self._orientation = source.orientation if isinstance(source, Jpeg) else orientation
        sides = (source.height, source.width) if isinstance(source, Jpeg) else source.shape[:2]
        self.height, self.width = sides[::-1] if self._orientation.transposes else sides

    def resized(self, box: Box, size: tuple[int, int], mirror: bool, blends_edges: bool) -> Array:
        """With `blends_edges`, pixels just outside the box count, as if it were cut after the resize."""
        transposes, mirrors, overturns = self._orientation
        left = self.width - box.left - box.width if mirrors else box.left
        top = self.height - box.top - box.height if overturns else box.top
        box = Box(top, left, box.height, box.width) if transposes else Box(left, top, *box[2:])
        size, pixels = size[::-1] if transposes else size, self._source
        turn, is_bgr = Orientation(transposes, mirrors != mirror, overturns), False
        if isinstance(pixels, Jpeg):
            down, is_bgr = box.height / size[0], turn.mirrors and not transposes
            shrinking, reduction = min(down, box.width / size[1]), 8
            while reduction > 1 and reduction * _LEAST_SHRINKING > shrinking:
                reduction //= 2
            rows = math.ceil(box.top + box.height + max(1, down) * blends_edges)
            with decoding():
                pixels, reduction = pixels.decode(
                    "BGR" if is_bgr else "RGB", rows, reduction, rough=shrinking > 1
                )
            box = Box(*[value / reduction for value in box]) if reduction > 1 else box
        resizing = Resizing(pixels, box, size, blends_edges)
        del pixels
        result = resizing.result()
        if is_bgr:
            return _with_rows_backwards(result[::-1] if overturns else result)
        result = turn.applied(result) if any(turn) else result.copy()
        return result if self._has_channels else result[..., 0]


def _with_rows_backwards(pixels: Array) -> Array:
    """Makes mirrored RGB of BGR. Swapping the bytes of whole words costs no more than a plain copy."""
    rows = pixels.reshape(len(pixels), -1)
    word = math.gcd(rows.shape[1], 8)
    words = rows.view(f">u{word}")[:, ::-1].astype(f"<u{word}", order="C")
    return words.view(np.uint8).reshape(pixels.shape)


def _checked(image: Array) -> Array:
    pixels = image[..., None] if image.ndim == 2 else image
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size:
        raise TypeError(
            f"an image must be uint8, of height x width x up to 4 channels, not {image.dtype} of shape "
            f"{image.shape}; crop before you convert or batch"
        )
    return pixels


def _pair(name: str, value: Any, check: Callable[[str, Any], Any]) -> tuple[Any, Any]:
    if np.shape(value) != (2,):
        raise ValueError(f"{name} must be a pair of numbers, not {value!r}")
    return check(name, value[0]), check(name, value[1])


def _side(name: str, value: Any) -> int:
    return arguments.integer(name, value, least=1, most=_LARGEST_SIDE)


def _size(size: Any) -> tuple[int, int]:
    resizer()
    return _pair("size", size if np.ndim(size) else (size, size), _side)


def _bounds(name: str, value: Any) -> tuple[float, float]:
    low, high = _pair(name, value, arguments.amount)
    if not (low <= high and high > 0 and (low > 0 or name == "scale")):
        raise ValueError(f"{name} must be a lower and an upper bound above 0, not {value!r}")
    return low, high


class RandomResizedCrop:
    """A function for `random_map` that cuts a random box out of an image, and resizes it.

    The box is drawn as by torchvision's transform of this name. Call the object with
    `(image, rng)`, and it returns a `uint8` array of height x width x channels. The image may be
    encoded bytes, Hugging Face's dict of `bytes` and `path`, a Pillow image, or such an array.
    Encoded JPEG bytes are fastest, since only as much is decoded as the crop needs.

    Args:
        size: The size of the result in pixels: the side of a square, or `(height, width)`.
        scale: The least and the greatest fraction of the image's area that the box covers.
        ratio: The least and the greatest ratio of the box's width to its height.
        flip: Whether to mirror half of the results from left to right.

    Examples:
        >>> import numpy as np
        >>> from mploader.vision import RandomResizedCrop
        >>> images = Dataset.from_tensor_slices(np.zeros((2, 9, 9, 3), np.uint8))
        >>> images.random_map(RandomResizedCrop(4, flip=True))[0].shape
        (4, 4, 3)
    """

    def __init__(
        self, size: Any, scale: Any = (0.08, 1), ratio: Any = (3 / 4, 4 / 3), flip: bool = False
    ) -> None:
        self._size, self._flip = _size(size), bool(flip)
        self._scale, self._ratio = _bounds("scale", scale), _bounds("ratio", ratio)

    def __call__(self, image: Any, rng: np.random.Generator) -> Array:
        """`image` is what `decode_image` takes, or a `uint8` array of height x width x channels."""
        picture = _Picture(image)
        box = self._box(picture.width, picture.height, rng)
        return picture.resized(
            box, self._size, self._flip and rng.random() < 0.5, blends_edges=False
        )

    def _box(self, width: int, height: int, rng: np.random.Generator) -> Box:
        (least, most), (narrowest, widest) = self._scale, self._ratio
        for _ in range(_TRIES):
            fraction, shape, across, down = rng.random(4).tolist()
            area = width * height * (least + fraction * (most - least))
            ratio = narrowest * (widest / narrowest) ** shape
            columns, rows = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < columns <= width and 0 < rows <= height:
                return Box(
                    int(across * (width - columns + 1)),
                    int(down * (height - rows + 1)),
                    columns,
                    rows,
                )
        # The largest box in the middle whose shape is allowed.
        columns = max(1, min(width, round(height * widest)))
        rows = max(1, min(height, round(width / narrowest)))
        return Box((width - columns) // 2, (height - rows) // 2, columns, rows)


class CenterCrop:
    """A function for `map` that cuts out the middle of an image, as is usual for evaluation.

    It takes the same kinds of image as `RandomResizedCrop`, and returns a `uint8` array of height x
    width x channels. As in torchvision, an image that is smaller than `size` is padded with black.

    Args:
        size: The size of the result in pixels: the side of a square, or `(height, width)`.
        resize: The length to scale the image's shorter side to before the crop. None does not scale
            it.

    Examples:
        >>> import numpy as np
        >>> from mploader.vision import CenterCrop
        >>> CenterCrop(4, resize=5)(np.zeros((9, 20, 3), np.uint8)).shape
        (4, 4, 3)
    """

    def __init__(self, size: Any, resize: int | None = None) -> None:
        self._size, self._resize = _size(size), None if resize is None else _side("resize", resize)

    def __call__(self, image: Any) -> Array:
        """`image` is what `decode_image` takes, or a `uint8` array of height x width x channels."""
        picture = _Picture(image)
        shorter = min(picture.width, picture.height)
        height, width = (
            side * (self._resize or shorter) // shorter for side in (picture.height, picture.width)
        )
        rows, columns = min(height, self._size[0]), min(width, self._size[1])
        across, down = picture.width / width, picture.height / height
        left, top = round((width - columns) / 2), round((height - rows) / 2)
        box = Box(left * across, top * down, columns * across, rows * down)
        result = picture.resized(box, (rows, columns), False, blends_edges=True)
        if (rows, columns) == self._size:
            return result
        gaps = [
            (gap // 2, gap - gap // 2) for gap in (self._size[0] - rows, self._size[1] - columns)
        ]
        return np.pad(result, [*gaps, (0, 0)][: result.ndim])
