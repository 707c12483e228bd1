"""What a store says of a file, and whether two such statements are of the same content.

A *version* is text, with a line `name=value` for each validator, the best first, and one for the
`Content-Encoding` where that is known. A listing, a HEAD and a GET may each state other validators,
so only those of one name are compared.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

_VALIDATORS = (
    "generation",  # Before Google's ETag, which also changes with an object's metadata.
    *("etag", "blob_id", "xet_hash", "sha", "crc"),
    *("last-modified", "mtime", "lastmodified", "last_modified", "modificationtime", "modify"),
    *("modified", "created"),  # In memory, a file is created anew by each write.
)
_CODECS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "zlib", "zstd": "zstd", "br": "br"}
"""Uploaders leave other words there too, such as `aws-chunked` and `utf-8`, which change no byte."""


class Entry(NamedTuple):
    size: int | None
    version: str | None = None
    is_folder: bool = False

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Entry":
        """From what fsspec calls `info`."""
        fields = {name.lower(): value for name, value in info.items()}
        version = version_in(fields, info.get("contentEncoding"))
        return cls(info.get("size"), version, info["type"] == "directory")


def version_in(fields: Mapping[str, Any], encoding: str | None) -> str | None:
    """`fields` have names in lower case, and `encoding` is None where it is not stated."""
    lines = [f"{name}={_plain(fields[name])}" for name in _VALIDATORS if fields.get(name)]
    if encoding is not None:
        words = (word.strip() for word in encoding.lower().split(","))
        lines.append("encoding=" + ",".join(_CODECS[word] for word in words if word in _CODECS))
    return "\n".join(lines) or None


def _plain(value: Any) -> str:
    """One ETag may come with quotes and without, and a proxy may have made it weak."""
    text = str(value.timestamp() if isinstance(value, datetime) else value)
    return "".join(text.removeprefix("W/").strip('"').splitlines())


def _fields(version: str | None) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in (version or "").splitlines())


def encoding_in(version: str | None) -> str | None:
    """The compression that the file is sent in: empty for none, and None if it is not stated."""
    return _fields(version).get("encoding")


def best_validator(version: str | None) -> str | None:
    first = (version or "").partition("\n")[0]
    return first if first and not first.startswith("encoding=") else None


def has_etag(version: str | None) -> bool:
    return "etag" in _fields(version)


def differ(then: str | None, now: str | None) -> bool:
    old, new = _fields(then), _fields(now)
    if len({old.pop("encoding", None), new.pop("encoding", None)} - {None}) > 1:
        old.pop("etag", None)  # Each encoding of one content has its own.
    return next((value != new[name] for name, value in old.items() if name in new), False)
