"""Hashes of samples of files, by which a state notices that its data has changed."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from mploader.checkpoint.position_shapes import anything, fits, list_of
from mploader.errors import SourceError
from mploader.graph.measuring.heartbeat import beat
from mploader.io.damage import reaching
from mploader.io.files import File
from mploader.io.globbing import entry_of
from mploader.io.remote.access import side_by_side
from mploader.io.remote.content_encoding import must_decode
from mploader.io.remote.fetching import stat
from mploader.io.remote.sizes import Unsized, sized
from mploader.terminal import printable

log = logging.getLogger("mploader")

_PIECE_BYTES, _MOST_PIECES = 4096, 64
_BOTH_ENDS_BYTES = 2 * _PIECE_BYTES
"""What is read of each remote file, and all that states before format 3 have a hash of."""
_LOCAL_BYTES, _BRIEF_BYTES = 32 << 20, 256 << 10
_NEAR_BYTES = 4 << 10
_MOST_LOCAL, _MOST_REMOTE, _MOST_BRIEF = 4096, 64, 16
_GROUPS = 16
_WORTH_A_DOWNLOAD_BYTES = 1 << 20
_SAMPLES_KEPT = 4096

# Brief ones come and go with the files in use, and must not push out the costly ones.
_resolved: dict[bool, dict[Any, Any]] = {False: {}, True: {}}


def _once(brief: bool, key: Any, make: Callable[[], Any]) -> Any:
    kept = _resolved[brief]
    if (known := kept.get(key)) is None:
        if len(kept) >= _SAMPLES_KEPT:
            kept.clear()
        known = kept[key] = make()
    return known


@dataclass(frozen=True)
class FileHashes:
    """Implements `ContentHash`. Names are left out, so that data can be moved.

    It resolves to `[settings, how many files were sampled, a hash for each group of those, how many
    bytes of each]`. A hash starts with one of the files' ends alone, which is all that is compared once
    they are remote. It is None if one of its files could not be read, and then matches any.
    """

    paths: int
    """A hash of them all, which is only compared within one process."""
    settings: str
    """The options that decide which elements the files give."""
    count: int
    brief: bool
    file: Callable[[int], File] = field(compare=False)
    released_settings: str | None = None
    """How a state of an earlier release may spell the same settings."""

    @classmethod
    def of(
        cls, paths: Sequence[str], file: Callable[[int], File], brief: bool, settings: str = ""
    ) -> "FileHashes":
        if brief:
            rows = _spread(len(paths), _MOST_BRIEF)
            paths, file = [paths[row] for row in rows], list(map(file, rows)).__getitem__
        return cls(hash(tuple(paths)), settings, len(paths), brief, file)

    def resolve(self) -> Any:
        """Files are read for the first state alone."""
        return _once(self.brief, (self.file(0).listing, self.paths), self._taken)

    def _taken(self) -> list[Any]:
        count, each = min(self.count, _MOST_REMOTE), _BOTH_ENDS_BYTES
        if self.file(0).remote is None:
            count = min(self.count, _MOST_LOCAL)
            sizes = [self.file(row).size for row in _spread(self.count, count)]
            each = _fair_share(sizes, _BRIEF_BYTES if self.brief else _LOCAL_BYTES)
        hashes = [digest for digest, _ in self._groups(count, each)]
        self._check_unchanged(count)
        return [self.settings, count, hashes, each]

    def _check_unchanged(self, count: int) -> None:
        """Or the state would vouch for data that its run has not read."""
        for file in map(self.file, _spread(self.count, count)):
            file.check_if_there()

    def difference(self, saved: Any) -> str | None:
        if isinstance(saved, FileHashes):  # Within a run, an inner dataset finds its files anew.
            try:
                saved._check_unchanged(saved.count)
            except SourceError as error:
                return str(error)
            return None
        if type(saved) is list and len(saved) == 3:
            saved = [*saved, _BOTH_ENDS_BYTES]
        sampled = range(1, min(self.count, _MOST_LOCAL) + 1)
        shares = range(_BOTH_ENDS_BYTES, _LOCAL_BYTES + 1)
        if not fits(saved, [anything, sampled, list_of(anything), shares]):
            return "it had other files"
        if saved[0] not in (self.settings, self.released_settings or self.settings):
            before, after = (each or "the default arguments" for each in (saved[0], self.settings))
            return f"it was read with {before}, and now with {after}"
        each = saved[3] if self.file(0).remote is None else _BOTH_ENDS_BYTES
        for then, (now, rows) in zip(saved[2], self._groups(saved[1], each), strict=False):
            if None not in (then, now) and not str(then).startswith(str(now)):
                first, last = self.file(rows[0]), self.file(rows[-1])
                which = first if len(rows) == 1 else f"one of the files from {first} to {last}"
                return _has_other_content(which)
        return None

    def _groups(self, count: int, each: int) -> list[tuple[str | None, list[int]]]:
        def hashed(rows: list[int]) -> str | None:
            files, shares = list(map(self.file, rows)), sorted({_BOTH_ENDS_BYTES, each})
            hashes = [_hash(files, partial(_pieces, share)) for share in shares]
            return None if None in hashes else "".join(filter(None, hashes))

        rows = _spread(self.count, count)
        groups = [group.tolist() for group in np.array_split(rows, min(count, _GROUPS))]
        return list(zip(side_by_side(hashed, groups), groups, strict=True))


@dataclass(frozen=True)
class FileInUse:
    """Implements `ContentHash`, for a position in a file.

    It resolves as `sample` does, followed by a hash of the bytes around the position.
    """

    sample: FileHashes
    byte: int

    def resolve(self) -> Any:
        sample, file = self.sample.resolve(), self.sample.file(0)
        # An offset in a compressed file is no place in it, and its end depends on all of its content.
        if file.size <= sample[-1] or file.compression:
            return sample
        key = file.listing, self.sample.paths, self.byte // _NEAR_BYTES
        near = _once(True, key, self._near)
        file.check_if_there()
        return [*sample, near]

    def _near(self) -> str | None:
        start = max(0, self.byte // _NEAR_BYTES - 1) * _NEAR_BYTES
        stop = start + 3 * _NEAR_BYTES
        return _hash([self.sample.file(0)], lambda size: [(min(start, size), min(stop, size))])

    def difference(self, saved: Any) -> str | None:
        if isinstance(saved, FileInUse):
            return None  # Within a run, reading the file checks it.
        if type(saved) is list and len(saved) == 5:
            *saved, then = saved
            if then is not None and self._near() not in (then, None):
                return _has_other_content(self.sample.file(0))
        return self.sample.difference(saved)


def _has_other_content(which: object) -> str:
    return f"{printable(which)} has other content than the file in its place had"


def _hash(files: list[File], pieces_of: Callable[[int], list[tuple[int, int]]]) -> str | None:
    """Of the files as they are now. None if that would take downloading all of a large one."""
    digest = hashlib.sha256()  # A CRC would cancel out against the one at the end of a .gz.
    for found in files:
        beat()
        try:
            with reaching(found):
                if (file := _as_it_is_now(found)) is None:
                    return None
                is_large = file.size > _WORTH_A_DOWNLOAD_BYTES
                if is_large and file.remote and not file.remote.has_ranges:
                    return None
                digest.update(b"%d " % file.size)
                starts, ends = zip(*pieces_of(file.size), strict=True)
                for piece in file.read_ranges(starts, ends):
                    digest.update(piece)
        except SourceError as error:
            # Saving must not fail for this, and reading the file will raise the same.
            log.info("a state cannot check this file for changes: %s", error)
            return None
    return digest.hexdigest()[:8]


def _as_it_is_now(found: File) -> File | None:
    """None for one that must be unpacked from its `Content-Encoding`, just to learn its size."""
    system, path = found.system, found.path
    if system.is_local:
        entry = entry_of(system, path)
    elif must_decode(path, (entry := stat(system, path)).version, found.compression):
        return None
    else:
        entry = sized(Unsized(system, path, entry, found.compression))
    return replace(found, size=entry.size or 0, version=entry.version)


def _pieces(most_bytes: int, size: int) -> list[tuple[int, int]]:
    """All of a file, or evenly spread ranges of it that include both ends."""
    if size <= most_bytes:
        return [(0, size)]
    count = min(_MOST_PIECES, most_bytes // _PIECE_BYTES)
    length = most_bytes // count
    return [(start, start + length) for start in _spread(size - length + 1, count)]


def _fair_share(sizes: list[int], total: int) -> int:
    """The most to read of any file, so that large ones get what small ones leave of the total."""
    for done, size in enumerate(sorted(sizes)):
        if size > (share := total // (len(sizes) - done)):
            return max(_BOTH_ENDS_BYTES, share)
        total -= size
    return max(_BOTH_ENDS_BYTES, *sizes)


def _spread(count: int, most: int) -> list[int]:
    """So many of `range(count)`, evenly, with the first and the last."""
    taken = min(count, most)
    return [step * (count - 1) // max(1, taken - 1) for step in range(taken)]
