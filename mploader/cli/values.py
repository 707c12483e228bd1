"""A user's value as a line of text, as JSON data, and as part of a page. No secret in a URL is shown."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from mploader.cli.media import media_html
from mploader.data.elements import tensors
from mploader.data.elements.structure import layout_of
from mploader.graph.failure import preview
from mploader.terminal import without_secrets
from mploader.tools.profiling.export import html_text

_LINE, _MASKED_AHEAD = 200, 2000


class _Description(str):
    """Stands for a value that is not shown."""


def as_numpy(leaf: Any) -> Any:
    if tensors.is_tensor(leaf) and not leaf.is_sparse:
        leaf = leaf.detach().cpu()
        return (leaf.float() if leaf.is_floating_point() else leaf).numpy()
    if isinstance(leaf, (np.str_, np.bytes_)):
        return leaf.item()
    is_array = hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__")
    return np.asarray(leaf) if is_array else leaf


def short(value: Any) -> str:
    if isinstance(value, bytes) and len(value) > 32:
        return f"{value[:12]!r}..."
    return f"{value:.4g}" if isinstance(value, float) else preview(value)


def as_text(leaf: Any) -> str | None:
    """Bytes count as text if they are UTF-8."""
    if isinstance(leaf, bytes) and b"\0" not in leaf:
        with suppress(UnicodeDecodeError):
            return leaf.decode()
    return os.fsdecode(leaf) if isinstance(leaf, (str, os.PathLike)) else None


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
    if isinstance(leaf, (bytes, os.PathLike)) and (text := as_text(leaf)) is not None:
        return text
    if isinstance(leaf, bytes):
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
    """A definition list of its media, and then its other fields, whole; and whether it has media."""
    fields = [(name, as_numpy(leaf)) for name, leaf in _fields(value)]
    sample, shown, rows = dict(fields), list[str](), list[str]()
    for name, leaf in fields:
        if (media := media_html(leaf, side, name, sample)) is not None:
            shown.append(f'<dd class="media">{media}</dd>')
            if not isinstance(leaf, (str, os.PathLike)):
                continue
        lines = without_secrets(str(_plain(leaf))).split("\n")
        text = "\n".join("\t".join(map(html_text, line.split("\t"))) for line in lines)
        rows.append(f"<dt>{html_text(name)}</dt>" * bool(name) + f'<dd dir="auto">{text}</dd>')
    return f"<dl>{''.join(shown + rows)}</dl>", bool(shown)
