"""`mploader show`: the fields of some elements, as text and as a page with their media."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from mploader.cli import media
from mploader.cli.values import as_numpy, as_text, short
from mploader.data.elements.structure import leaves
from mploader.graph.node import Node, walk
from mploader.terminal import without_secrets
from mploader.tools.profiling.export import document, html_text

HEADERS = ("field", "type", "shape", "value")
_VALUES_SHOWN, _MOST_ROWS, _SIDE = 6, 64, 192
_MOST_DETAILS, _DETAIL, _CAPTION, _MASKED_AHEAD = 8, 60, 300, 2000
_TEXT_FIELD = re.compile(
    r"(^|[._])(txt|text|caption|transcript|transcription|sentence|prompt|instruction|task)$",
    re.IGNORECASE,
)
_STYLE = """
td, th { text-align: left; vertical-align: top }
td:last-child { white-space: normal; overflow-wrap: anywhere }
td:first-child { white-space: nowrap } td:last-child { width: 55% }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(128px, 1fr));
        gap: 10px; margin: 1em 0 }
figure { margin: 0 } figure.wide { grid-column: 1 / -1; margin-bottom: .6em }
figure, figcaption { overflow-wrap: anywhere } figcaption p { margin: .2em 0 0; font-size: 13px }
figure.wide p { font-size: 15px }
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


def _caption(sample: dict[str, Any]) -> str:
    """The sample's text, and under it the start of each other single value."""
    texts, numbers = dict[str, str](), dict[str, str]()
    for name, value in sample.items():
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if (text := as_text(value)) is not None:
            # Masked before it is cut, and no longer looks like a URL.
            texts[name] = " ".join(without_secrets(text[:_MASKED_AHEAD]).split())
        elif isinstance(value, (int, float)):
            numbers[name] = short(value)
    named = (name for name in texts if _TEXT_FIELD.search(name))
    # As in a tuple, where no name tells. A path or a key has no space.
    prose = (name for name, text in texts.items() if " " in text and not re.search("[/{]", text))
    main = next(named, None) or next(prose, None)
    caption = "" if main is None else html_text(_cut(texts.pop(main), _CAPTION))
    details = [
        f"{name}: " * bool(name) + (_cut(text, _DETAIL) if name else text)
        for name, text in list((numbers | texts).items())[:_MOST_DETAILS]
    ]
    small = f"<small>{', '.join(map(html_text, details))}</small>"
    return f'<p dir="auto">{caption}</p>' * bool(caption) + small


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def _rows_in(value: Any) -> int | None:
    return len(value) if isinstance(value, list) or getattr(value, "ndim", 0) > 0 else None


def _figures(element: Any, is_batched: bool) -> Iterator[str]:
    """Each image, video and sound, with the values that go with it."""
    fields = {
        re.sub(r"[][.']+", ".", path.removeprefix("element")).strip("."): as_numpy(leaf)
        for path, leaf in leaves(element)
    }

    def figure(name: str, sample: dict[str, Any]) -> str:
        # A URL that is the whole element, as `list_files` gives, is what the user asked to see.
        html = media.media_html(sample[name], _SIDE, name, sample, fetch=not name)
        if html is None:
            return ""
        caption = f"<figcaption>{_caption(sample)}</figcaption>"
        return f'<figure class="{"wide" * media.is_wide(html)}">{html}{caption}</figure>'

    for name, value in fields.items():
        count = _rows_in(value)
        alike = {key: other for key, other in fields.items() if _rows_in(other) == count}
        # Four dimensions are a clip, or a batch of images. If each has a label, they are shown apart.
        is_images = getattr(value, "ndim", 0) == 4 and (is_batched or len(alike) > 1)
        if not is_images and (whole := figure(name, fields)):
            yield whole
            continue
        for row in range(min(count or 0, _MOST_ROWS)):
            own = {key: as_numpy(other[row]) for key, other in alike.items()}
            yield figure(name, fields | own)


def page(title: str, elements: list[Any], root: Node) -> str:
    is_batched = any(re.search(r"(?<!un)batch|bucket", node.kind) for node in walk(root))
    figures, room = list[str](), media.MOST_BYTES
    for figure in (each for element in elements for each in _figures(element, is_batched)):
        if (room := room - len(figure)) < 0:
            break
        figures.append(figure)
    parts = [f'<div class="grid">{"".join(figures)}</div>'] * any(figures)
    parts += ["<p>The page is full, so the other media are left out.</p>"] * (room < 0)
    for number, element in enumerate(elements):
        rows = ["".join(f"<th>{header}</th>" for header in HEADERS)]
        rows += [
            "".join(f"<td>{html_text(cell)}</td>" for cell in row) for row in fields_of(element)
        ]
        parts.append(f"<h2>Element {number}</h2><table><tr>{'</tr><tr>'.join(rows)}</tr></table>")
    return document(title, "\n".join(parts), media.STYLE + _STYLE)
