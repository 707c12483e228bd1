"""A user's value as a line of text, as JSON data, and as part of a page. No secret in a URL is shown."""

import base64
import io
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from mploader.data.columns.types import Array
from mploader.data.elements import tensors
from mploader.data.elements.structure import layout_of
from mploader.graph.failure import preview
from mploader.io.damage import require
from mploader.sources.formats.images.kinds import extension_by_content
from mploader.sources.formats.images.pixels import decode_with_pillow
from mploader.terminal import without_secrets
from mploader.tools.profiling.export import html_text

_LEAST_SIDE, _LARGEST_LOSSLESS = 4, 192
_LINE, _MASKED_AHEAD = 200, 2000


class _Description(str):
    """Stands for a value that is not shown."""


def as_numpy(leaf: Any) -> Any:
    if tensors.is_tensor(leaf) and not leaf.is_sparse:
        leaf = leaf.detach().cpu()
        return (leaf.float() if leaf.is_floating_point() else leaf).numpy()
    is_array = hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__")
    return np.asarray(leaf) if is_array else leaf


def short(value: Any) -> str:
    if isinstance(value, bytes) and len(value) > 32:
        return f"{value[:12]!r}..."
    return f"{value:.4g}" if isinstance(value, float) else preview(value)


def media_html(value: Any, side: int) -> str | None:
    """The markup of a value that is an image, within so many pixels. None for any other."""
    if (image := _as_image(value)) is None:
        return None
    require("PIL.Image", "pillow", "showing images")
    try:
        return f'<img alt="" src="{_thumbnail(image, side)}">'
    except Exception as error:  # Pillow's decoders raise all kinds. The page says what it was.
        return f"<small>(cannot be shown: {html_text(error)})</small>"


def _as_image(value: Any) -> Any:
    """Encoded bytes, or an array with its channels last; or None."""
    if isinstance(value, bytes):
        return value if extension_by_content(value) else None
    if not (isinstance(value, np.ndarray) and (value.dtype == np.uint8 or value.dtype.kind == "f")):
        return None
    if value.ndim == 2 and value.dtype == np.uint8:
        value = value[..., None]
    if value.ndim == 3 and value.shape[2] not in (1, 3, 4):
        value = np.moveaxis(value, 0, 2)
    has_channels = value.ndim == 3 and value.shape[2] in (1, 3, 4)
    return value if has_channels and min(value.shape[:2]) >= _LEAST_SIDE else None


def _thumbnail(image: Any, side: int) -> str:
    """Made anew from its pixels, so that nothing of a user's file is passed on to the browser."""
    from PIL import Image

    if isinstance(image, bytes):
        pixels, orientation = decode_with_pillow(image, "RGB")
        image = orientation.applied(pixels)
    pixels, file = _as_bytes(image), io.BytesIO()
    small = Image.fromarray(pixels.squeeze(2) if image.shape[2] == 1 else pixels)
    small.thumbnail((side, side))
    kind = "png" if max(small.size) <= _LARGEST_LOSSLESS or small.mode == "RGBA" else "jpeg"
    small.save(file, kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _as_bytes(pixels: Array) -> Array:
    """Floats outside 0 to 1, as after normalising, are stretched over their own range."""
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = min(0.0, values.min()), max(1.0, values.max())
    return np.asarray((values - low) * (255 / (high - low)), np.uint8)


def _children(value: Any) -> dict[Any, Any] | None:
    if (layout := layout_of(value)) is not None:
        return dict(zip(layout.names, layout.children(value), strict=True))
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "OSUT":
        value = value.tolist()
    is_nested = isinstance(value, list) and not all(isinstance(x, (int, float)) for x in value)
    return dict(enumerate(value)) if is_nested else None


def _plain(leaf: Any) -> Any:
    """Text, a number, a list of numbers or None, if it is one. Else what kind of thing it is."""
    leaf = as_numpy(leaf)
    if isinstance(leaf, np.ndarray):
        if leaf.dtype.kind not in "biuf" and not leaf.ndim:
            leaf = leaf.item()
        elif leaf.dtype.kind in "biuf" and leaf.ndim <= 1:
            leaf = leaf.tolist()
    if isinstance(leaf, bytes):
        with suppress(UnicodeDecodeError):
            if b"\0" not in leaf:
                return leaf.decode()
        return _Description(f"<{len(leaf):,} bytes>")
    is_plain = leaf is None or isinstance(leaf, (str, int, float, list))
    return leaf if is_plain else _Description(preview(leaf))


def _fields(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Unlike `leaves`, it looks into lists, such as the messages of a conversation."""
    if (children := _children(value)) is None:
        yield path, value
    for key, child in (children or {}).items():
        yield from _fields(child, f"{path}.{key}" if path else str(key))


def _prose(leaf: Any) -> tuple[int, int]:
    return (leaf.count(" "), len(leaf)) if type(leaf) is str else (0, 0)


def start_of(value: Any) -> str:
    """For one line. The text with the most words comes first, since that is mostly the document."""
    fields = [(name, _plain(leaf)) for name, leaf in _fields(value)]
    fields.sort(key=lambda field: _prose(field[1]), reverse=True)
    texts = (
        f"{name}: " * bool(name) + (leaf[:_MASKED_AHEAD] if isinstance(leaf, str) else short(leaf))
        for name, leaf in fields
    )
    # Masked before it is cut, and no longer looks like a URL.
    return ", ".join(without_secrets(text)[:_LINE] for text in texts)[:_LINE]


def as_data(value: Any) -> Any:
    """Whole, but for bytes that are no text, arrays of several dimensions and other objects."""
    if (children := _children(value)) is not None:
        if isinstance(value, (list, np.ndarray)) or type(value) is tuple:
            return list(map(as_data, children.values()))
        return {without_secrets(str(key)): as_data(child) for key, child in children.items()}
    if isinstance(value := _plain(value), list):
        return list(map(_finite, value))
    return without_secrets(value) if isinstance(value, str) else _finite(value)


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def value_html(value: Any, side: int) -> tuple[str, bool]:
    """A definition list of all its fields, whole; and whether any of them is an image."""
    rows, has_media = list[str](), False
    for name, leaf in _fields(value):
        if (media := media_html(as_numpy(leaf), side)) is not None:
            rows.insert(has_media * len(rows), f'<dd class="media">{media}</dd>')
            has_media = True
            continue
        lines = without_secrets(str(_plain(leaf))).split("\n")
        text = "\n".join("\t".join(map(html_text, line.split("\t"))) for line in lines)
        rows.append(f"<dt>{html_text(name)}</dt>" * bool(name) + f'<dd dir="auto">{text}</dd>')
    return f"<dl>{''.join(rows)}</dl>", has_media
