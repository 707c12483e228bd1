"""Any file system of fsspec's, through the methods that they all have."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from mploader.errors import transport_error
from mploader.io.remote.file_system import FileSystem
from mploader.io.remote.versions import Entry, encoding_in

T = TypeVar("T")
GATHERED_BYTES, BLOCK_BYTES = 1 << 19, 1 << 23
_AT_HAND = {"memory", "zip", "tar", "libarchive", "file", "dir", "data"}
_OWN_CACHES = {"simplecache", "filecache", "blockcache", "cached"}


class Body(NamedTuple):
    """An answer that is being read. A server may start it earlier than it was asked to."""

    start: int
    entry: Entry
    """What it says of the whole file."""
    read: Callable[[float], bytes]
    """Some bytes within so many seconds, or none at the end."""
    close: Callable[[], object]


class Page(NamedTuple):
    entries: dict[str, Entry]
    next: str | None = None
    """What to ask for to get the rest of the listing."""


class Service:
    """Sizes and bytes are those that the store holds, before any `Content-Encoding` is undone."""

    streams = False
    """Whether it can read a whole file without being told where that ends."""

    def __init__(self, system: FileSystem) -> None:
        self._system = system
        self.on_network = _AT_HAND.isdisjoint(system.protocols)
        self._is_cache = not _OWN_CACHES.isdisjoint(system.protocols)
        self.is_worth_caching = self.on_network and not self._is_cache
        self._asked: set[tuple[str, str]] = set()

    @property
    def fs(self) -> Any:
        return self._system.fs

    def call(self, request: Callable[[Any], T]) -> T:
        """`request` gets the file system."""
        return request(self.fs)

    def stat(self, path: str, timeout: float) -> Entry:
        # Not all of fsspec's caches pass `info` on to the file system under them.
        return self.call(lambda fs: self._stat(fs.fs if self._is_cache else fs, path))

    def _stat(self, fs: Any, path: str) -> Entry:
        fs.invalidate_cache()
        return Entry.of(fs.info(path))

    def list(self, path: str, timeout: float, page: str | None = None) -> Page:
        fs = self.fs
        fs.invalidate_cache()
        return Page({info["name"]: Entry.of(info) for info in fs.ls(path, detail=True)})

    def must_ask_again(self, path: str, version: str) -> bool:
        """Whether only a `stat` after a read tells which version its bytes were of."""
        if self._is_cache:  # After the first read, it has a copy.
            return (path, version) not in self._asked
        return self.on_network

    def note_unchanged(self, path: str, version: str) -> None:
        if self._is_cache:
            self._asked.add((path, version))

    def open(self, path: str, start: int, end: int | None, timeout: float) -> Body:
        """`end` is None for that of the file."""
        fs = self.fs  # That of an archive closes it when it is collected.
        stream = fs.open(path, "rb", **({"cache_type": "none"} if self.is_worth_caching else {}))
        stream.seek(start)
        entry = Entry(getattr(stream, "size", None)) if self.on_network else self._stat(fs, path)

        def read(timeout: float, fs: Any = fs) -> bytes:
            left = BLOCK_BYTES if end is None else end - stream.tell()
            return bytes(stream.read(min(left, BLOCK_BYTES if self.on_network else GATHERED_BYTES)))

        return Body(start, entry, read, stream.close)

    def check_encoding(self, path: str, version: str | None) -> None:
        """A library that unpacks a file by itself cuts it off at the size that is stored."""
        if type(self) is Service and encoding_in(version):
            raise transport_error(
                f"{self._system.url_of(path)}: it is stored with a Content-Encoding, which cannot "
                "be read through this file system. Give its plain URL, with no `::`; cache_dir= "
                "keeps a copy on disk"
            )
