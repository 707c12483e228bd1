"""A hash of the two ends of each file, by which a state notices that its data has changed."""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mploader.checkpoint.position_shapes import anything, fits, list_of
from mploader.errors import SourceError
from mploader.graph.heartbeat import beat
from mploader.io.damage import reaching
from mploader.io.files import File
from mploader.io.remote.access import side_by_side
from mploader.io.remote.fetching import stat
from mploader.io.remote.file_system import FileSystem
from mploader.io.remote.services import Entry
from mploader.terminal import printable

log = logging.getLogger("mploader")

_END_BYTES = 4096
_MOST_LOCAL, _MOST_REMOTE, _MOST_BRIEF = 4096, 64, 16
_GROUPS = 16
_WORTH_A_DOWNLOAD_BYTES = 1 << 20
_SAMPLES_KEPT = 4096

Address = tuple[FileSystem, str]

_resolved: dict[tuple[int, int], Any] = {}


@dataclass(frozen=True)
class FileHashes:
    """Implements `ContentHash`. Names are left out, so that data can be moved.

    It resolves to `[settings, how many files were sampled, a hash for each group of those]`. A hash
    is None if one of its files could not be read, and then matches any.
    """

    paths: int
    """A hash of them all, which is only compared within one process."""
    settings: str
    """The options that decide which elements the files give."""
    count: int
    address: Callable[[int], Address] = field(compare=False)
    listing: int = field(compare=False)

    @classmethod
    def of(
        cls,
        paths: Sequence[str],
        address: Callable[[int], Address],
        listing: int,
        brief: bool,
        settings: str = "",
    ) -> "FileHashes":
        if brief:
            rows = _spread(len(paths), _MOST_BRIEF)
            paths, address = [paths[row] for row in rows], list(map(address, rows)).__getitem__
        return cls(hash(tuple(paths)), settings, len(paths), address, listing)

    def resolve(self) -> Any:
        """Files are read for the first state alone."""
        key = self.listing, self.paths
        if (known := _resolved.get(key)) is None:
            count = min(self.count, _MOST_LOCAL if self.address(0)[0].is_local else _MOST_REMOTE)
            known = [self.settings, count, [digest for digest, _ in self._groups(count)]]
            if len(_resolved) >= _SAMPLES_KEPT:
                _resolved.clear()
            _resolved[key] = known
        return known

    def difference(self, saved: Any) -> str | None:
        sampled = range(1, min(self.count, _MOST_LOCAL) + 1)
        if not fits(saved, [anything, sampled, list_of(anything)]):
            return "it had other files"
        if saved[0] != self.settings:
            return f"it was read with {saved[0]}, and now with {self.settings}"
        for then, (now, rows) in zip(saved[2], self._groups(saved[1]), strict=False):
            if then != now and None not in (then, now):
                first, last = (File(*self.address(row), 0) for row in (rows[0], rows[-1]))
                which = first if len(rows) == 1 else f"one of the files from {first} to {last}"
                return f"{printable(which)} has other content than the file in its place had"
        return None

    def _groups(self, count: int) -> list[tuple[str | None, list[int]]]:
        rows = _spread(self.count, count)
        groups = [group.tolist() for group in np.array_split(rows, min(count, _GROUPS))]
        return list(zip(side_by_side(self._hash, groups), groups, strict=True))

    def _hash(self, rows: list[int]) -> str | None:
        digest = hashlib.sha256()  # A CRC would cancel out against the one at the end of a .gz.
        for system, path in map(self.address, rows):
            beat()
            try:
                with reaching(path):
                    ends = _ends(system, path, self.listing)
            except SourceError as error:
                # Saving must not fail for this, and reading the file will raise the same.
                log.info("a state cannot check this file for changes: %s", error)
                return None
            if ends is None:
                return None
            digest.update(ends)
        return digest.hexdigest()[:8]


def _ends(system: FileSystem, path: str, listing: int) -> bytes | None:
    """A file's size and its two ends. None if those would take downloading all of a large file."""
    size, version, _ = Entry(os.path.getsize(path)) if system.is_local else stat(system, path)
    file = File(system, path, size or 0, None, listing, version)
    if file.size > _WORTH_A_DOWNLOAD_BYTES and file.remote and not file.remote.has_ranges:
        return None
    cut = min(file.size, _END_BYTES)
    first, last = file.read_ranges([0, max(cut, file.size - _END_BYTES)], [cut, file.size])
    return b"%d %b%b" % (file.size, first, last)


def _spread(count: int, most: int) -> list[int]:
    """So many of `range(count)`, evenly, with the first and the last."""
    taken = min(count, most)
    return [step * (count - 1) // max(1, taken - 1) for step in range(taken)]
