"""`mploader show`: the fields of some elements, as text and as a page with their images."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mploader.cli.values import as_numpy, media_html, short
from mploader.data.elements.structure import leaves
from mploader.tools.profiling.export import document, html_text

HEADERS = ("field", "type", "shape", "value")
_VALUES_SHOWN, _MOST_IMAGES, _SIDE = 6, 64, 192
_STYLE = """
td, th { text-align: left; vertical-align: top }
td:last-child { white-space: normal; overflow-wrap: anywhere }
td:first-child { white-space: nowrap } td:last-child { width: 55% }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(128px, 1fr));
        gap: 10px; margin: 1em 0 }
figure { margin: 0 } figcaption { font-size: 12px; color: #45515c; overflow-wrap: anywhere }
img { width: 100%; aspect-ratio: 1; object-fit: contain; background: #eef1f4; display: block }
"""


def fields_of(element: Any) -> list[tuple[str, str, str, str]]:
    return [
        (path.removeprefix("element") or path, *_described(leaf)) for path, leaf in leaves(element)
    ]


def _described(leaf: Any) -> tuple[str, str, str]:
    array = as_numpy(leaf)
    if not isinstance(array, np.ndarray):
        length = f"length {len(leaf):,}" if isinstance(leaf, (str, bytes, list)) else ""
        return type(leaf).__name__, length, short(leaf)
    values = ", ".join(map(short, array.flat[:_VALUES_SHOWN].tolist()))
    if array.size > _VALUES_SHOWN:
        values += ", ..."
        if array.dtype.kind in "iuf":
            values += f" (from {short(array.min().item())} to {short(array.max().item())})"
    return str(getattr(leaf, "dtype", type(leaf).__name__)), str(array.shape), values


def _figures(element: Any) -> Iterator[str]:
    """Each image, with the single values that go with it."""
    fields = {
        path.removeprefix("element").strip("[]'."): as_numpy(leaf) for path, leaf in leaves(element)
    }

    def figure(media: str, values: dict[str, Any]) -> str:
        singles = {
            name: value
            for name, value in values.items()
            if isinstance(value, (str, int, float, np.generic)) or getattr(value, "ndim", 1) == 0
        }
        caption = ", ".join(
            f"{name}: {short(np.asarray(value).item())}" for name, value in singles.items()
        )
        return f"<figure>{media}<figcaption>{html_text(caption)}</figcaption></figure>"

    for value in fields.values():
        if (media := media_html(value, _SIDE)) is not None:
            yield figure(media, fields)
        elif isinstance(value, list) or getattr(value, "ndim", 0) > 0:
            alike = {
                name: other
                for name, other in fields.items()
                if getattr(other, "shape", ())[:1] == (len(value),)
            }
            for row in range(min(len(value), _MOST_IMAGES)):
                if (media := media_html(as_numpy(value[row]), _SIDE)) is not None:
                    yield figure(media, {name: other[row] for name, other in alike.items()})


def page(title: str, elements: list[Any]) -> str:
    figures = "".join(figure for element in elements for figure in _figures(element))
    parts = [f'<div class="grid">{figures}</div>'] if figures else []
    for number, element in enumerate(elements):
        rows = ["".join(f"<th>{header}</th>" for header in HEADERS)]
        rows += [
            "".join(f"<td>{html_text(cell)}</td>" for cell in row) for row in fields_of(element)
        ]
        parts.append(f"<h2>Element {number}</h2><table><tr>{'</tr><tr>'.join(rows)}</tr></table>")
    return document(title, "\n".join(parts), _STYLE)
