"""`mploader show`: the fields of some elements, as text and as a page with their images."""

import base64
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Array
from mploader.data.elements import tensors
from mploader.data.elements.structure import leaves
from mploader.graph.failure import preview
from mploader.io.damage import require
from mploader.sources.formats.images.kinds import extension_by_content
from mploader.sources.formats.images.pixels import decode_with_pillow
from mploader.tools.profiling.export import document, html_text

HEADERS = ("field", "type", "shape", "value")
_VALUES_SHOWN, _MOST_IMAGES, _SIDE, _LEAST_SIDE = 6, 64, 192, 4
_STYLE = """
td, th { text-align: left; vertical-align: top }
td:last-child { white-space: normal; overflow-wrap: anywhere }
td:first-child { white-space: nowrap } td:last-child { width: 55% }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(128px, 1fr));
        gap: 10px; margin: 1em 0 }
figure { margin: 0 } figcaption { font-size: 12px; color: #45515c; overflow-wrap: anywhere }
img { width: 100%; aspect-ratio: 1; object-fit: contain; background: #eef1f4; display: block }
"""


class _Figure(NamedTuple):
    image: Any
    caption: str


def _as_numpy(leaf: Any) -> Any:
    if tensors.is_tensor(leaf) and not leaf.is_sparse:
        leaf = leaf.detach().cpu()
        return (leaf.float() if leaf.is_floating_point() else leaf).numpy()
    is_array = hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__")
    return np.asarray(leaf) if is_array else leaf


def fields_of(element: Any) -> list[tuple[str, str, str, str]]:
    return [
        (path.removeprefix("element") or path, *_described(leaf)) for path, leaf in leaves(element)
    ]


def _described(leaf: Any) -> tuple[str, str, str]:
    array = _as_numpy(leaf)
    if not isinstance(array, np.ndarray):
        length = f"length {len(leaf):,}" if isinstance(leaf, (str, bytes, list)) else ""
        return type(leaf).__name__, length, _short(leaf)
    values = ", ".join(map(_short, array.flat[:_VALUES_SHOWN].tolist()))
    if array.size > _VALUES_SHOWN:
        values += ", ..."
        if array.dtype.kind in "iuf":
            values += f" (from {_short(array.min().item())} to {_short(array.max().item())})"
    return str(getattr(leaf, "dtype", type(leaf).__name__)), str(array.shape), values


def _short(value: Any) -> str:
    if isinstance(value, bytes) and len(value) > 32:
        return f"{value[:12]!r}..."
    return f"{value:.4g}" if isinstance(value, float) else preview(value)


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


def _figures(element: Any) -> Iterator[_Figure]:
    """Each image, with the single values that go with it."""
    fields = {
        path.removeprefix("element").strip("[]'."): _as_numpy(leaf)
        for path, leaf in leaves(element)
    }

    def caption(values: dict[str, Any]) -> str:
        singles = {
            name: value
            for name, value in values.items()
            if isinstance(value, (str, int, float, np.generic)) or getattr(value, "ndim", 1) == 0
        }
        return ", ".join(
            f"{name}: {_short(np.asarray(value).item())}" for name, value in singles.items()
        )

    for value in fields.values():
        if (image := _as_image(value)) is not None:
            yield _Figure(image, caption(fields))
        elif isinstance(value, list) or getattr(value, "ndim", 0) > 0:
            alike = {
                name: other
                for name, other in fields.items()
                if getattr(other, "shape", ())[:1] == (len(value),)
            }
            for row in range(min(len(value), _MOST_IMAGES)):
                if (image := _as_image(_as_numpy(value[row]))) is not None:
                    yield _Figure(
                        image, caption({name: other[row] for name, other in alike.items()})
                    )


def _thumbnail(image: Any) -> str:
    """Made anew from its pixels, so that nothing of a user's file is passed on to the browser."""
    from PIL import Image

    if isinstance(image, bytes):
        pixels, orientation = decode_with_pillow(image, "RGB")
        image = orientation.applied(pixels)
    pixels, file = _as_bytes(image), io.BytesIO()
    small = Image.fromarray(pixels.squeeze(2) if image.shape[2] == 1 else pixels)
    small.thumbnail((_SIDE, _SIDE))
    small.save(file, "png")
    return base64.b64encode(file.getvalue()).decode()


def _as_bytes(pixels: Array) -> Array:
    """Floats outside 0 to 1, as after normalising, are stretched over their own range."""
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = min(0.0, values.min()), max(1.0, values.max())
    return np.asarray((values - low) * (255 / (high - low)), np.uint8)


def _figure_html(figure: _Figure) -> str:
    require("PIL.Image", "pillow", "showing images")
    image, caption = "", figure.caption
    try:
        image = f'<img alt="" src="data:image/png;base64,{_thumbnail(figure.image)}">'
    except Exception as error:  # Pillow's decoders raise all kinds. The page says what it was.
        caption += f" (cannot be shown: {error})"
    return f"<figure>{image}<figcaption>{html_text(caption)}</figcaption></figure>"


def page(title: str, elements: list[Any]) -> str:
    figures = "".join(_figure_html(figure) for element in elements for figure in _figures(element))
    parts = [f'<div class="grid">{figures}</div>'] if figures else []
    for number, element in enumerate(elements):
        rows = ["".join(f"<th>{header}</th>" for header in HEADERS)]
        rows += [
            "".join(f"<td>{html_text(cell)}</td>" for cell in row) for row in fields_of(element)
        ]
        parts.append(f"<h2>Element {number}</h2><table><tr>{'</tr><tr>'.join(rows)}</tr></table>")
    return document(title, "\n".join(parts), _STYLE)
