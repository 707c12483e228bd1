"""HTTP and HTTPS, through the aiohttp session of fsspec's file system."""

import re
from typing import Any

from mploader.io.remote.retries import StatusError
from mploader.io.remote.services.generic import GATHERED_BYTES, Body
from mploader.io.remote.services.streaming import Streaming, extent, range_header
from mploader.io.remote.versions import Entry, encoding_in, has_etag

_ERROR_CODE = re.compile(rb"<Code>(\w{1,64})</Code>")
_ERROR_BYTES = 1 << 10


def _is_folders_page(response: Any) -> bool:
    """Servers of files redirect a folder's URL to that with a final slash."""
    is_moved = any(response.url.path == f"{each.url.path}/" for each in response.history)
    return is_moved and response.content_type == "text/html"


class Http(Streaming):
    def _new_fs(self) -> Any:
        from mploader.io.remote.exact_urls import with_exact_urls

        return self._system.private_fs(**with_exact_urls(self._system.options))

    async def _request(self, method: str, url: str, headers: dict[str, str]) -> Any:
        import aiohttp

        fs = self._fs
        # By default, a response may take five minutes in all.
        options = {"timeout": aiohttp.ClientTimeout(), "read_bufsize": GATHERED_BYTES // 2}
        options |= fs.kwargs | {"allow_redirects": True, "auto_decompress": False}
        options["headers"] = {
            **fs.kwargs.get("headers", {}),
            "Accept-Encoding": "identity",
            **headers,
        }
        response = await (await fs.set_session()).request(method, fs.encode_url(url), **options)
        if response.status >= 400:
            try:
                # Behind a signed URL, S3 says only here why it answers 400.
                text = await response.content.read(_ERROR_BYTES) if response.status == 400 else b""
            finally:
                response.close()
            code = _ERROR_CODE.search(text)
            raise StatusError(response.status, response.headers, code[1].decode() if code else "")
        # Google unpacks an object for a client that does not accept gzip, and then ignores Range. Others
        # are not told that we accept it, or they might compress what they hold.
        if (
            response.headers.get("x-goog-stored-content-encoding") == "gzip"
            and "content-encoding" not in response.headers
            and "Accept-Encoding" not in headers
        ):
            response.close()
            return await self._request(method, url, headers | {"Accept-Encoding": "gzip"})
        return response

    def open(self, path: str, start: int, end: int | None, timeout: float) -> Body:
        response = self._run(self._request("GET", path, range_header(start, end)), timeout)
        start, entry = extent(response.status, response.headers, start)
        return self._body(start, entry, response.content.read, response.close)

    def stat(self, path: str, timeout: float) -> Entry:
        """A URL that is signed for GET refuses HEAD, and a HEAD may leave out the size or the ETag."""
        try:
            response = self._run(self._request("HEAD", path, {}), timeout)
            entry = extent(response.status, response.headers, 0)[1]
        except StatusError as error:
            if error.status not in (400, 401, 403, 404, 405, 501):
                raise
            return self._stat_by_reading(path, timeout)
        if _is_folders_page(response):
            return Entry(None, None, True)
        if entry.size and has_etag(entry.version):
            return entry
        read = self._stat_by_reading(path, timeout)
        if (
            read.size is None
            and entry.size
            and encoding_in(read.version) == encoding_in(entry.version)
        ):
            return read._replace(size=entry.size)
        return read
