"""The bytes of a remote file at any offset: from the network, through drops; or by way of the cache.

Its identity tells it from other files, whatever the credentials by which it is reached.
"""

import logging
import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from mploader.errors import transport_error
from mploader.graph.lane import Room
from mploader.io.recent import most_open
from mploader.io.remote.access import Access, current
from mploader.io.remote.content_encoding import decoded, must_decode
from mploader.io.remote.credentials import without_credentials, without_signature
from mploader.io.remote.disk_cache import DiskCache, entry_name
from mploader.io.remote.file_system import FileSystem
from mploader.io.remote.retries import Changed, persisting, status_of
from mploader.io.remote.services import Body, Entry, service_of
from mploader.io.remote.versions import best_validator, differ
from mploader.terminal import printable

log = logging.getLogger("mploader")
T = TypeVar("T")

PIECE_BYTES = 1 << 20
_PIECES_A_REQUEST, MOST_STREAMS = 16, 64
_STREAM_BYTES = 2 << 20
"""What a request that is left open takes in buffers, however little its reader wants."""
WORTH_A_WARNING_BYTES = 1 << 24
_streams: "weakref.WeakSet[Fetcher]" = weakref.WeakSet()
_without_ranges: set[str] = set()


class Remote(NamedTuple):
    """A file as it was found."""

    system: FileSystem
    path: str
    size: int
    version: str | None
    listing: int = 0
    """Without a version, nothing says that it is the same file when it is found another time."""
    compression: str | None = None

    @property
    def url(self) -> str:
        return self.system.url_of(self.path)

    @property
    def identity(self) -> str:
        """The same in every job, whatever its credentials, if it has a version."""
        where = self.system.args, without_credentials(self.system.options)
        validator = best_validator(self.version)
        return entry_name(without_signature(self.url), where, self.size, validator, self.listing)

    @property
    def is_decoded(self) -> bool:
        return must_decode(self.path, self.version, self.compression)

    @property
    def host(self) -> str:
        return self.url.split("/")[2]

    @property
    def has_ranges(self) -> bool:
        """As far as is known."""
        return self.host not in _without_ranges and not self.is_decoded


def ask(system: FileSystem, path: str, request: Callable[[str, float], T]) -> T:
    service, access = service_of(system), current()

    def attempt(timeout: float) -> T:
        access.count(requests=service.on_network)
        return request(path, timeout)

    return persisting(attempt, access, system.url_of(path), service.on_network)


def stat(system: FileSystem, path: str) -> Entry:
    """The size is the stored one, if that is stated; `sizes.py` finds that of the content."""
    return ask(system, path, service_of(system).stat)


def listing(system: FileSystem, path: str) -> dict[str, Entry]:
    """Each page has its own retries, so a fault does not start a long listing again."""
    found: dict[str, Entry] = {}
    page = None
    while True:
        entries, page = ask(system, path, partial(service_of(system).list, page=page))
        found |= {name.rstrip("/"): entry for name, entry in entries.items()}
        if page is None:
            return {
                name: each for name, each in found.items() if name.strip("/") != path.strip("/")
            }


def _check(file: Remote, now: Entry) -> None:
    if now.size not in (None, file.size):
        raise Changed(f"its size has changed from {file.size:,} to {now.size:,} bytes")
    if differ(file.version, now.version):
        raise Changed("it has changed since the dataset was built")


class Fetcher:
    """For one thread. Where too many requests are left open, its own are for `window` bytes at most."""

    def __init__(
        self, file: Remote, access: Access, window: int, streams: int = MOST_STREAMS
    ) -> None:
        self._file, self._access, self._window = file, access, window
        self._most_streams = streams
        self._service = service_of(file.system)
        self._body: Body | None = None
        self._offset = self._end = 0
        self.is_wanted = True

    @property
    def may_rest(self) -> bool:
        """Whether it has no request open but one that may stay so."""
        return self._body is None or self in _streams

    def read(self, offset: int, end: int) -> bytes:
        """Some of the bytes from `offset` to `end`, and at least one."""
        attempt = partial(self._read, offset, end)
        return persisting(
            attempt, self._access, self._file.url, self._service.on_network, lambda: self.is_wanted
        )

    def _read(self, offset: int, end: int, timeout: float) -> bytes:
        try:
            if self._body is None or self._offset != offset:
                self._open(offset, end, timeout)
            while self._body is not None:
                if not (data := self._body.read(timeout)):
                    raise ConnectionError(
                        f"the answer ended at byte {self._offset:,}, and not {self._end:,}"
                    )
                self._access.count(bytes=len(data) * self._service.on_network)
                start, self._offset = self._offset, self._offset + len(data)
                if self._offset >= self._end:
                    self.close()
                if self._offset > offset:
                    return data[max(0, offset - start) : end - start]
            raise ConnectionError("the answer was for another range")
        except BaseException:
            self.close()
            raise

    def _open(self, offset: int, end: int, timeout: float) -> None:
        self.close()
        file = self._file
        if end - offset > self._window and (
            len(_streams) < most_open(self._most_streams) or not file.has_ranges
        ):
            _streams.add(self)
        else:
            end = min(end, offset + self._window)
        self._access.count(requests=self._service.on_network)
        self._body = body = self._answer(offset, end, timeout)
        self._offset, self._end = body.start, end
        _check(file, body.entry)
        if body.start > offset:
            raise ConnectionError("the answer was for another range")
        if body.start < offset:
            self._note_lack_of_ranges()

    def _answer(self, offset: int, end: int, timeout: float) -> Body:
        file = self._file
        if not file.is_decoded:
            is_whole = (offset, end) == (0, file.size) and self._service.streams
            try:
                body = self._stored(offset, None if is_whole else end, timeout)
            except Exception as error:
                if status_of(error) != 416:
                    raise
                body = self._stored(0, None, timeout)  # It is shorter now, or sent compressed.
            if not must_decode(file.path, body.entry.version, file.compression):
                return body
            body.close()
            if body.entry.size == file.size and not differ(file.version, body.entry.version):
                raise transport_error(
                    f"{file.url}: it is stored with a Content-Encoding, which its listing did not "
                    "show. Give its name with no `*`, or upload it without that encoding"
                )
        body = self._stored(0, None, timeout)
        is_encoded = must_decode(file.path, body.entry.version, file.compression)
        return decoded(body, file.size) if is_encoded else body

    def _stored(self, start: int, end: int | None, timeout: float) -> Body:
        file, service = self._file, self._service
        body = service.open(file.path, start, end, timeout)

        def read(timeout: float) -> bytes:
            """It asks afterwards, since a file may be replaced between a question and a read."""
            data = body.read(timeout)
            if file.version and service.must_ask_again(file.path, file.version):
                self._access.count(requests=1)
                now = service.stat(file.path, timeout)
                _check(file, now._replace(size=None) if file.is_decoded else now)
                service.note_unchanged(file.path, file.version)
            return data

        return body._replace(read=read)

    def _note_lack_of_ranges(self) -> None:
        if self._file.has_ranges:
            _without_ranges.add(self._file.host)
            level = logging.WARNING if self._file.size > WORTH_A_WARNING_BYTES else logging.INFO
            text = (
                "The server of %s ignores Range, so a read from the middle fetches all before it."
            )
            log.log(level, text, printable(self._file.url))

    def close(self) -> None:
        body, self._body = self._body, None
        _streams.discard(self)
        if body is not None:
            body.close()


class CachedFetcher:
    """Keeps files in pieces. Whoever needs a missing one first fetches it, with those after it."""

    may_rest = True

    def __init__(self, file: Remote, access: Access, cache: DiskCache, window: int) -> None:
        self._file, self._access, self._cache, self._window = file, access, cache, window
        self._identity = file.identity
        self._fetched = range(0)
        self.is_wanted = True

    def _name(self, piece: int) -> str:
        return f"{self._identity}-{piece}"

    def _kept(self, offset: int, end: int) -> bytes | None:
        piece, start = divmod(offset, PIECE_BYTES)
        data = self._cache.get(
            self._name(piece), start, min(PIECE_BYTES, start + min(end - offset, self._window))
        )
        if data is not None and piece not in self._fetched:
            self._access.count(cache_hits=1, cache_bytes=len(data))
        return data

    def read(self, offset: int, end: int) -> bytes:
        if data := self._kept(offset, end):
            return data
        first = offset // PIECE_BYTES
        # From a server without ranges, each request would start at the first byte.
        run = _PIECES_A_REQUEST if self._file.has_ranges else self._file.size
        with self._cache.making("pieces", entry_name(self._identity, first // run)):
            if data := self._kept(offset, end):
                return data
            pieces = range(first + 1, min((first // run + 1) * run, -(-end // PIECE_BYTES)))
            stop = next(
                (piece for piece in pieces if self._cache.has(self._name(piece))), pieces.stop
            )
            return self._fetch(range(first, stop))[
                offset - first * PIECE_BYTES : end - first * PIECE_BYTES
            ]

    def _fetch(self, pieces: range) -> bytes:
        """Returns the first, and also the others if the cache has no room for them."""
        offset, end = pieces.start * PIECE_BYTES, min(self._file.size, pieces.stop * PIECE_BYTES)
        fetcher, rest = Fetcher(self._file, self._access, end - offset), bytearray()
        result, are_kept = list[bytes](), True
        self._fetched = pieces
        try:
            for piece in pieces:
                while len(rest) < PIECE_BYTES and offset < end:
                    rest += (data := fetcher.read(offset, end))
                    offset += len(data)
                content = bytes(rest[:PIECE_BYTES])
                del rest[:PIECE_BYTES]
                are_kept &= self._cache.put(self._name(piece), content)
                if len(result) < _PIECES_A_REQUEST:
                    result.append(content)
                if not self.is_wanted or (not are_kept and len(result) == _PIECES_A_REQUEST):
                    break
        finally:
            fetcher.close()
        return (
            result[0] if are_kept and self._cache.has(self._name(pieces[0])) else b"".join(result)
        )

    def close(self) -> None:
        pass


def streams_within(room: Room | None) -> int:
    """How many requests a process may leave open. For lanes, they get an eighth of the budget."""
    return MOST_STREAMS if room is None else min(MOST_STREAMS, room.budget // 8 // _STREAM_BYTES)


def fetcher_for(
    file: Remote, access: Access, window: int, streams: int = MOST_STREAMS
) -> Fetcher | CachedFetcher:
    is_known = best_validator(file.version) or file.listing
    if access.cache is not None and is_known and service_of(file.system).is_worth_caching:
        return CachedFetcher(file, access, access.cache, window)
    return Fetcher(file, access, window, streams)
