"""Single requests to a service, with no retries.

fsspec reads in blocks, with a request for each. For HTTP and S3, we use its session to read a range
of any length as one stream.
"""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from mploader.graph.heartbeat import beat
from mploader.io.remote.file_system import FileSystem

_GATHERED_BYTES, _GATHERING_SECONDS = 1 << 19, 0.005
_BLOCK_BYTES = 1 << 23
_CONNECTIONS = 100
_AT_HAND = {"memory", "zip", "tar", "libarchive", "file", "dir", "data"}
_OWN_CACHES = {"simplecache", "filecache", "blockcache", "cached"}
_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "xet_hash",
    "mtime",
    "LastModified",
    "modificationTime",
)
_COMPRESSED = re.compile(r"\.(t?gz|gzip)$", re.IGNORECASE)


class Entry(NamedTuple):
    size: int | None
    version: str | None = None
    """Changes when the content does."""
    is_folder: bool = False

    @classmethod
    def of(cls, info: dict[str, Any]) -> "Entry":
        version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None)
        return cls(info.get("size"), version, info["type"] == "directory")


class Body(NamedTuple):
    """An answer that is being read. A server may start it earlier than it was asked to."""

    start: int
    entry: Entry
    """What it says of the whole file."""
    read: Callable[[float], bytes]
    """Some bytes within so many seconds, or none at the end."""
    close: Callable[[], None]


class Service:
    """Any file system of fsspec's. Those below know more of theirs."""

    def __init__(self, system: FileSystem) -> None:
        self._system = system
        self.on_network = _AT_HAND.isdisjoint(system.protocols)
        self.is_worth_caching = self.on_network and _OWN_CACHES.isdisjoint(system.protocols)

    @property
    def fs(self) -> Any:
        return self._system.fs

    def stat(self, path: str, timeout: float) -> Entry:
        fs = self.fs
        fs.invalidate_cache()
        # Not all of fsspec's caches pass `info` on to the file system under them.
        entry = Entry.of(
            (fs if _OWN_CACHES.isdisjoint(self._system.protocols) else fs.fs).info(path)
        )
        return entry if entry.size is not None or entry.is_folder else self._counted(path, timeout)

    def _counted(self, path: str, timeout: float) -> Entry:
        body = self.open(path, 0, None, timeout)
        try:
            return body.entry._replace(size=sum(map(len, iter(lambda: body.read(timeout), b""))))
        finally:
            body.close()

    def list(self, path: str, timeout: float) -> dict[str, Entry]:
        fs = self.fs
        fs.invalidate_cache()
        found = {info["name"].rstrip("/"): Entry.of(info) for info in fs.ls(path, detail=True)}
        return {name: entry for name, entry in found.items() if name.strip("/") != path.strip("/")}

    def open(self, path: str, start: int, end: int | None, timeout: float) -> Body:
        """`end` is None for that of the file."""
        fs = self.fs  # That of an archive closes it when it is collected.
        stream = fs.open(path, "rb", **({"cache_type": "none"} if self.is_worth_caching else {}))
        stream.seek(start)

        def read(timeout: float, fs: Any = fs) -> bytes:
            left = _BLOCK_BYTES if end is None else end - stream.tell()
            return bytes(
                stream.read(min(left, _BLOCK_BYTES if self.on_network else _GATHERED_BYTES))
            )

        return Body(start, Entry(getattr(stream, "size", None)), read, stream.close)


class _Streaming(Service):
    """Has an instance of its own, which all threads share."""

    def __init__(self, system: FileSystem, **options: Any) -> None:
        super().__init__(system)
        self._fs = system.kind(
            *system.args, **system.options | options | {"skip_instance_cache": True}
        )

    @property
    def fs(self) -> Any:
        return self._fs

    def _run(self, work: Awaitable[Any], seconds: float | None) -> Any:
        import concurrent.futures

        async def limited() -> Any:
            try:
                return await asyncio.wait_for(work, seconds)
            except asyncio.TimeoutError:
                raise TimeoutError("the server has stopped answering") from None

        future = asyncio.run_coroutine_threadsafe(limited(), self._fs.loop)
        while not concurrent.futures.wait([future], 0.05).done:
            beat()
        return future.result()

    def _body(
        self,
        start: int,
        entry: Entry,
        read: Callable[[int], Awaitable[bytes]],
        close: Callable[[], Any],
    ) -> Body:
        errors: list[Exception] = []

        async def gather() -> bytes:
            """Each call costs two changes of thread, so it takes what comes within a moment."""
            if errors:
                raise errors.pop()
            pieces, began = [await read(_GATHERED_BYTES)], time.monotonic()
            size = len(pieces[0])
            try:
                while (
                    pieces[-1]
                    and size < _GATHERED_BYTES
                    and (left := began + _GATHERING_SECONDS - time.monotonic()) > 0
                ):
                    pieces.append(await asyncio.wait_for(read(_GATHERED_BYTES), left))
                    size += len(pieces[-1])
            except asyncio.TimeoutError:
                pass
            except Exception as error:
                errors.append(error)  # The bytes that came before it go first.
            return b"".join(pieces)

        return Body(
            start,
            entry,
            lambda timeout: self._run(gather(), timeout),
            lambda: self._fs.loop.call_soon_threadsafe(close),
        )


def _range(start: int, end: int | None) -> str:
    return f"bytes={start}-{'' if end is None else end - 1}"


def _extent(status: int, headers: Any, asked: int) -> tuple[int, Entry]:
    """Where an answer starts, and what it says of the file."""
    length, version = headers.get("content-length"), headers.get("etag")
    version = version.removeprefix("W/") if version else headers.get("last-modified")
    if status != 206:
        return 0, Entry(int(length) if length else None, version)
    stated = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("content-range", ""))
    size = int(stated[2]) if stated and stated[2] != "*" else None
    return int(stated[1]) if stated else asked, Entry(size, version)


class _Http(_Streaming):
    async def _request(self, method: str, url: str, wanted: str | None) -> Any:
        import aiohttp

        fs = self._fs
        # By default, a response may take five minutes in all.
        options = {
            "timeout": aiohttp.ClientTimeout(),
            "read_bufsize": _GATHERED_BYTES // 2,
        } | fs.kwargs
        headers = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        options |= {
            "headers": headers | ({"Range": wanted} if wanted else {}),
            "allow_redirects": True,
        }
        # Some servers call a stored .gz an encoding of their own.
        options["auto_decompress"] = not _COMPRESSED.search(url.partition("?")[0])
        response = await (await fs.set_session()).request(method, fs.encode_url(url), **options)
        if response.status >= 400:
            response.close()
            response.raise_for_status()
        is_decoded = (
            options["auto_decompress"]
            and response.headers.get("content-encoding", "identity") != "identity"
        )
        return response, is_decoded

    def open(self, path: str, start: int, end: int | None, timeout: float) -> Body:
        wanted = _range(start, end) if start or end is not None else None
        response, is_decoded = self._run(self._request("GET", path, wanted), timeout)
        if is_decoded and response.status == 206:  # That is a range of other bytes than the file's.
            self._fs.loop.call_soon_threadsafe(response.close)
            return self.open(path, 0, None, timeout)
        start, entry = _extent(response.status, response.headers, start)
        return self._body(
            start, Entry(None) if is_decoded else entry, response.content.read, response.close
        )

    def stat(self, path: str, timeout: float) -> Entry:
        """A URL that is signed for GET refuses HEAD. Where no size is stated, the bytes are counted."""
        import aiohttp

        try:
            response, is_decoded = self._run(self._request("HEAD", path, None), timeout)
            entry = _extent(response.status, response.headers, 0)[1]
            if entry.size and not is_decoded:
                return entry
        except aiohttp.ClientResponseError as error:
            if error.status not in (400, 401, 403, 404, 405, 501):
                raise
        try:
            body = self.open(path, 0, 1, timeout)
        except aiohttp.ClientResponseError as error:
            if error.status != 416:
                raise
            return Entry(0)
        body.close()
        return self._counted(path, timeout) if body.entry.size is None else body.entry


class _S3(_Streaming):
    def __init__(self, system: FileSystem) -> None:
        # Retries in botocore and in s3fs would multiply ours, and go uncounted.
        own = {"max_pool_connections": _CONNECTIONS, "retries": {"max_attempts": 0}}
        super().__init__(system, config_kwargs=own | (system.options.get("config_kwargs") or {}))
        self._fs.retries = 1

    def open(self, path: str, start: int, end: int | None, timeout: float) -> Body:
        fs = self._fs
        bucket, key, version = fs.split_path(path)
        request = {"Bucket": bucket, "Key": key, **fs.req_kw}
        request |= {"VersionId": version} if version else {}
        request |= {"Range": _range(start, end)} if start or end is not None else {}
        answer = self._run(fs._call_s3("get_object", **request), timeout)
        details = answer["ResponseMetadata"]
        start, entry = _extent(details["HTTPStatusCode"], details["HTTPHeaders"], start)
        return self._body(start, entry, answer["Body"].read, answer["Body"].close)


_services: dict[tuple[int, str], Service] = {}
"""By process too. A fork keeps its parent's, since to close them would disturb the parent."""


def service_of(system: FileSystem) -> Service:
    from fsspec.utils import tokenize

    key = os.getpid(), tokenize(system.kind, system.args, sorted(system.options.items()))
    if (service := _services.get(key)) is None:
        # A subclass may well change what it reads.
        name = f"{system.kind.__module__}.{system.kind.__name__}"
        kinds = {"fsspec.implementations.http.HTTPFileSystem": _Http, "s3fs.core.S3FileSystem": _S3}
        service = _services.setdefault(key, kinds.get(name, Service)(system))
    return service
