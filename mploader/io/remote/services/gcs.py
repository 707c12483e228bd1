"""Google Cloud Storage, through gcsfs."""

from functools import cached_property
from typing import Any

from mploader.io.remote.services.generic import BLOCK_BYTES, Body, Service
from mploader.io.remote.versions import Entry


class Gcs(Service):
    @cached_property
    def _downloader(self) -> Any:
        """gcsfs accepts gzip, so it is sent what is stored. Its usual session would unpack that."""
        session = (self._system.options.get("session_kwargs") or {}) | {"auto_decompress": False}
        return self._system.private_fs(session_kwargs=session)

    def open(self, path: str, start: int, end: int | None, timeout: float) -> Body:
        entry = self.stat(path, timeout) if end is None else Entry(None)
        offset, stop = start, end or entry.size or 0

        def read(timeout: float) -> bytes:
            nonlocal offset
            if (count := min(BLOCK_BYTES, stop - offset)) <= 0:
                return b""
            data: bytes = self._downloader.cat_file(path, start=offset, end=offset + count)
            if len(data) > count:  # The range was ignored.
                data = data[offset : offset + count]
            offset += len(data)
            return data

        return Body(start, entry, read, lambda: None)
