"""The sizes of remote files' content, where a listing or a HEAD does not give them."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from mploader.io.damage import reaching
from mploader.io.remote.access import REQUESTS_AT_ONCE, current, side_by_side
from mploader.io.remote.content_encoding import decoded, must_decode
from mploader.io.remote.fetching import WORTH_A_WARNING_BYTES, ask, stat
from mploader.io.remote.file_system import FileSystem
from mploader.io.remote.services import Entry, service_of
from mploader.io.remote.versions import encoding_in

log = logging.getLogger("mploader")


class Unsized(NamedTuple):
    """A file with the entry that its store gave."""

    system: FileSystem
    path: str
    entry: Entry
    compression: str | None = None

    @property
    def must_be_counted(self) -> bool:
        size, version, is_folder = self.entry
        return not is_folder and (size is None or must_decode(self.path, version, self.compression))


def measured(files: Sequence[Unsized]) -> list[Entry]:
    """Their entries, with the sizes of their content."""
    files = _with_encodings(files)
    entries = [file.entry for file in files]
    rows = [
        row
        for row, file in enumerate(files)
        if encoding_in(file.entry.version) or file.entry.size is None
    ]
    for row, entry in zip(
        rows, side_by_side(_sized_or_named, [files[row] for row in rows]), strict=True
    ):
        entries[row] = entry
    return entries


def _sized_or_named(file: Unsized) -> Entry:
    with reaching(file.system.url_of(file.path)):
        if file.entry == Entry(None):  # Its store has not been asked yet.
            file = file._replace(entry=stat(file.system, file.path))
        return sized(file)


def _entry_now(file: Unsized) -> Entry:
    try:
        return stat(file.system, file.path)
    except FileNotFoundError:  # Its reader will say so.
        return file.entry


def _with_encodings(files: Sequence[Unsized]) -> list[Unsized]:
    """S3 lists none. A request for each file would be slow, so all are asked only if a few have one.

    A file that this misses is an error when it is read.
    """
    result = list(files)
    rows = [
        row
        for row, file in enumerate(files)
        if "s3" in file.system.protocols
        and file.compression != "gzip"
        and file.entry.size is not None
        and encoding_in(file.entry.version) is None
    ]
    few = rows[:: len(rows) // REQUESTS_AT_ONCE + 1]
    for asked in (few, sorted({*rows} - {*few})):
        found = side_by_side(_entry_now, [files[row] for row in asked])
        for row, entry in zip(asked, found, strict=True):
            if encoding_in(entry.version):
                result[row] = files[row]._replace(entry=entry)
        if not any(encoding_in(entry.version) for entry in found):
            break
    return result


def sized(file: Unsized, most: int | None = None) -> Entry:
    """Counts the bytes where it has to, but not far past `most`."""
    service = service_of(file.system)
    service.check_encoding(file.path, file.entry.version)
    if not file.must_be_counted:
        return file.entry
    if (file.entry.size or 0) > WORTH_A_WARNING_BYTES:
        _warn_of_cost()

    def count(path: str, timeout: float) -> Entry:
        body, size = service.open(path, 0, None, timeout), 0
        try:
            if must_decode(path, body.entry.version, file.compression):
                body = decoded(body, None)
            while (most is None or size <= most) and (data := body.read(timeout)):
                size += len(data)
        finally:
            body.close()
        current().count(bytes=size * service.on_network)
        return Entry(size, body.entry.version or file.entry.version)

    return ask(file.system, file.path, count)


@cache
def _warn_of_cost() -> None:
    log.warning(
        "Large files are stored with a Content-Encoding, so each is fetched to find its size, and a "
        "read from the middle fetches all before it. If the source has compression=, pass the name "
        'of that encoding, such as "gzip", to read them as compressed files.'
    )
