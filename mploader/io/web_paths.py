"""A web server escapes the names that it lists. Orders, labels and matches go by the names themselves."""

import glob
import re
from urllib.parse import unquote

_WEB = re.compile(r"(\w+::)*https?://")
_ESCAPES = re.compile(r"(%[0-9A-Fa-f]{2})+")


def is_on_web(path: str) -> bool:
    return _WEB.match(path) is not None


def unescaped(text: str) -> str:
    """Bytes that are not UTF-8 come out as they do in a local file's name."""
    return unquote(text, errors="surrogateescape")


def plain_path(path: str) -> str:
    """With the names that its folders and its file have on a disk. It is not for requests."""
    return unescaped(path) if "%" in path and is_on_web(path) else path


def plain_pattern(part: str) -> str:
    """Of a part of a glob on the web, where `%2A` is a star in a name, and no wildcard."""
    return _ESCAPES.sub(lambda escapes: glob.escape(unescaped(escapes[0])), part)
