"""Having aiohttp send URLs as they are given. It would change escapes, which a signature covers.

This module imports aiohttp, so import it only where a URL needs it.
"""

import re
from typing import Any
from urllib.parse import quote

from aiohttp import ClientRequest
from fsspec.config import apply_config
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

_ILLEGAL = re.compile(r"""[^!-~]|["<>\\^`{|}]|%(?![0-9A-Fa-f]{2})""")


class ExactRequest(ClientRequest):  # type: ignore[misc]
    """Escapes only what no URL may hold, such as a space. Each redirect is a request of its own."""

    def __init__(self, method: str, url: URL, **options: Any) -> None:
        target = _ILLEGAL.sub(lambda c: quote(c[0], errors="surrogateescape"), url.raw_path_qs)
        origin = URL(f"{url.scheme}://{url.raw_authority}")
        super().__init__(method, URL(f"{origin}{target}", encoded=True), **options)


def with_exact_urls(options: dict[str, Any]) -> dict[str, Any]:
    """Of the options of fsspec's HTTP file system."""
    options = apply_config(HTTPFileSystem, options)  # Or ours would hide those in fsspec's files.
    own = {"requote_redirect_url": False, "request_class": ExactRequest}
    return {"encoded": True, **options, "client_kwargs": own | (options.get("client_kwargs") or {})}
