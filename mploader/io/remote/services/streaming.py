"""What HTTP and S3 have in common.

fsspec reads in blocks, with a request for each. For these two, we use its session to read a range of
any length as one stream.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

from mploader.graph.measuring.heartbeat import beat
from mploader.io.remote.file_system import FileSystem
from mploader.io.remote.retries import status_of
from mploader.io.remote.services.generic import GATHERED_BYTES, Body, Service
from mploader.io.remote.versions import Entry, version_in

_GATHERING_SECONDS = 0.005


class Streaming(Service):
    """Has an instance of its own, which all threads share."""

    streams = True

    def __init__(self, system: FileSystem) -> None:
        super().__init__(system)
        self._fs = self._new_fs()

    def _new_fs(self) -> Any:
        raise NotImplementedError

    @property
    def fs(self) -> Any:
        return self._fs

    def must_ask_again(self, path: str, version: str) -> bool:
        return False

    def _stat_by_reading(self, path: str, timeout: float) -> Entry:
        try:
            body = self.open(path, 0, 1, timeout)
        except Exception as error:
            if status_of(error) != 416:
                raise
            return Entry(0)
        body.close()
        return body.entry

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
            pieces, began = [await read(GATHERED_BYTES)], time.monotonic()
            size = len(pieces[0])
            try:
                while (
                    pieces[-1]
                    and size < GATHERED_BYTES
                    and (left := began + _GATHERING_SECONDS - time.monotonic()) > 0
                ):
                    pieces.append(await asyncio.wait_for(read(GATHERED_BYTES), left))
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


def range_header(start: int, end: int | None) -> dict[str, str]:
    if not start and end is None:
        return {}
    return {"Range": f"bytes={start}-{'' if end is None else end - 1}"}


def extent(status: int, headers: Any, asked: int) -> tuple[int, Entry]:
    """Where an answer starts, and what it says of the file."""
    version = version_in(headers, headers.get("content-encoding", ""))
    if status != 206:
        length = headers.get("content-length")
        return 0, Entry(int(length) if length else None, version)
    stated = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("content-range", ""))
    size = int(stated[2]) if stated and stated[2] != "*" else None
    return int(stated[1]) if stated else asked, Entry(size, version)
