"""The bytes of a remote file at any offset: from the network, through drops; or by way of the cache.

Its identity tells it from other files, whatever the credentials by which it is reached.
"""

import logging
import re
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from mploader.graph.lane import Room
from mploader.io.recent import most_open
from mploader.io.remote.access import Access, current
from mploader.io.remote.disk_cache import DiskCache, entry_name
from mploader.io.remote.file_system import FileSystem
from mploader.io.remote.retries import Changed, persisting
from mploader.io.remote.services import Body, Entry, service_of
from mploader.terminal import printable

log = logging.getLogger("mploader")
T = TypeVar("T")

PIECE_BYTES = 1 << 20
_PIECES_A_REQUEST, MOST_STREAMS = 16, 64
_STREAM_BYTES = 2 << 20
"""What a request that is left open takes in buffers, however little its reader wants."""
_WORTH_A_WARNING_BYTES = 1 << 24
_streams: "weakref.WeakSet[Fetcher]" = weakref.WeakSet()
_without_ranges: set[str] = set()
_V4_FIELDS = ("algorithm", "credential", "date", "expires", "signedheaders")
_SIGNING_FIELDS = {
    # S3, and Google Cloud Storage.
    "x-amz-signature": {f"x-amz-{name}" for name in (*_V4_FIELDS, "security-token")},
    "x-goog-signature": {f"x-goog-{name}" for name in _V4_FIELDS},
    # The older signatures of those two, and CloudFront's.
    "signature": {
        *("awsaccesskeyid", "x-amz-security-token", "googleaccessid"),
        *("expires", "policy", "key-pair-id"),
    },
    # Azure's shared access signatures.
    "sig": {
        *("sv", "ss", "srt", "sr", "sp", "st", "se", "si", "sip", "spr", "sdd"),
        *("skoid", "sktid", "skt", "ske", "sks", "skv", "saoid", "suoid", "scid"),
    },
}
"""The fields that go with each kind of signature. Without it, `policy=` or `st=` may mean anything."""

_CREDENTIALS = {
    *("key", "secret", "token", "password", "anon", "profile", "auth", "authorization"),
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
    *("account_key", "sas_token", "credential", "client_secret"),
}
_NESTED_OPTIONS = {"client_kwargs", "headers", "target_options"}


class Remote(NamedTuple):
    """A file as it was found."""

    system: FileSystem
    path: str
    size: int
    version: str | None
    listing: int = 0
    """Without a version, nothing says that it is the same file when it is found another time."""

    @property
    def url(self) -> str:
        return self.system.url_of(self.path)

    @property
    def identity(self) -> str:
        """The same in every job, whatever its credentials, if it has a version."""
        where = self.system.args, without_credentials(self.system.options)
        return entry_name(without_signature(self.url), where, self.size, self.version, self.listing)

    @property
    def host(self) -> str:
        return self.url.split("/")[2]

    @property
    def has_ranges(self) -> bool:
        """As far as is known."""
        return self.host not in _without_ranges


def ask(system: FileSystem, path: str, request: Callable[[str, float], T]) -> T:
    service, access = service_of(system), current()

    def attempt(timeout: float) -> T:
        access.count(requests=service.on_network)
        return request(path, timeout)

    return persisting(attempt, access, system.url_of(path), service.on_network)


def stat(system: FileSystem, path: str) -> Entry:
    return ask(system, path, service_of(system).stat)


def listing(system: FileSystem, path: str) -> dict[str, Entry]:
    return ask(system, path, service_of(system).list)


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
        whole = (offset, end) == (0, file.size)
        self._body = body = self._service.open(file.path, offset, None if whole else end, timeout)
        self._offset, self._end = body.start, end
        size, version, _ = body.entry
        if size not in (None, file.size):
            raise Changed(f"its size has changed from {file.size:,} to {size:,} bytes")
        if version and file.version and version != file.version:
            raise Changed("it has changed since the dataset was built")
        if body.start > offset:
            raise ConnectionError("the answer was for another range")
        if body.start < offset:
            self._note_lack_of_ranges()

    def _note_lack_of_ranges(self) -> None:
        if self._file.has_ranges:
            _without_ranges.add(self._file.host)
            level = logging.WARNING if self._file.size > _WORTH_A_WARNING_BYTES else logging.INFO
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
    is_known = file.version is not None or file.listing
    if access.cache is not None and is_known and service_of(file.system).is_worth_caching:
        return CachedFetcher(file, access, access.cache, window)
    return Fetcher(file, access, window, streams)


def without_signature(url: str) -> str:
    base, _, query = url.partition("?")
    fields = [(field.partition("=")[0].lower(), field) for field in query.split("&") if field]
    signing = set[str]()
    for name, _ in fields:
        if name in _SIGNING_FIELDS:
            signing |= {name, *_SIGNING_FIELDS[name]}
    kept = "&".join(field for name, field in fields if name not in signing)
    return f"{base}?{kept}" if kept else base


def without_credentials(options: dict[str, Any]) -> list[tuple[str, Any]]:
    """Any other of a file system's options may choose the content, as an endpoint or an archive does."""
    return [
        (name, _option(name, options[name]))
        for name in sorted(options)
        if name.lower() not in _CREDENTIALS
    ]


def _option(name: str, value: Any) -> Any:
    if name in _NESTED_OPTIONS and isinstance(value, dict):
        return without_credentials(value)
    is_url = isinstance(value, str) and re.match(r"https?://", value)
    return without_signature(value) if is_url else value
