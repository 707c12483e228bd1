"""Cutting a stream into the files of a store, at places that depend on its elements alone."""

from collections.abc import Callable, Iterator
from typing import Any

from mploader.data.columns.types import Column
from mploader.graph import Chunk
from mploader.graph.chunk import join
from mploader.io.damage import Damage
from mploader.io.files import File
from mploader.store.format.classes import names_in
from mploader.store.format.encode import encode
from mploader.store.format.folder import MANIFEST, Folder, part_name, sealed
from mploader.store.format.part import Part, part_bytes, read_description

_PART_BYTES = 64 << 20
_LEAST_ROWS, _MOST_ROWS = 256, 1 << 22
_SHARE_AT_RISK = 8
"""A kill loses at most this part of the work done, so early files are small."""


def sound_parts(
    files: dict[str, File], first: int = 0, before: int = 0
) -> Iterator[tuple[File, Part]]:
    """From file number `first`, with so many elements `before` it, up to a missing or damaged one."""
    while (file := files.get(part_name(first))) is not None:
        try:
            part = read_description(file)
        except (Damage, FileNotFoundError):
            return
        if part.extra["first"] != before:
            return
        yield file, part
        first, before = first + 1, before + part.count


class Writer:
    """`content` gives what to store for some elements, and the `extra` of their file."""

    def __init__(
        self,
        folder: Folder,
        done: list[tuple[File, Part]],
        compression: str | None,
        content: Callable[[Chunk], tuple[Column, dict[str, Any]]],
    ) -> None:
        self._folder, self._compression, self._content = folder, compression, content
        self._entries: list[dict[str, Any]] = []
        self._classes: set[str] = set()
        self._waiting: list[Chunk] = []
        self.count = self._waiting_rows = self._wanted = 0
        for file, part in done:
            self._note(file.size, part)

    def _note(self, size: int, part: Part) -> None:
        name = part_name(len(self._entries))
        self._entries.append(
            {"name": name, "elements": part.count, "bytes": size, "id": part.checksum}
        )
        self._classes |= names_in(part.form)
        self.count, self._wanted = self.count + part.count, part.extra["next"]

    def add(self, chunk: Chunk) -> None:
        """It keeps the chunk, whose elements must not be changed."""
        if chunk and not self._wanted:
            self._wanted = _rows_to_follow(0, encode(chunk.column.slice(0, 1)).array.nbytes)
        self._waiting.append(chunk)
        self._waiting_rows += len(chunk)
        if self._waiting_rows >= self._wanted > 0:
            rest = join(self._waiting)
            while len(rest) >= (count := self._wanted):
                self._write(rest.slice(0, count))
                rest = rest.slice(count, len(rest))
            self._waiting, self._waiting_rows = [rest], len(rest)

    def _write(self, chunk: Chunk) -> None:
        column, extra = self._content(chunk)
        elements = encode(column)
        following = _rows_to_follow(self.count + len(chunk), elements.array.nbytes // len(chunk))
        extra |= {"first": self.count, "next": following}
        data, part = part_bytes(elements, self._compression, extra)
        self._folder.write(part_name(len(self._entries)), data)
        self._note(len(data), part)

    def finish(self) -> None:
        if rest := join(self._waiting):
            self._write(rest)
        fields = {"elements": self.count, "classes": sorted(self._classes), "files": self._entries}
        self._folder.write(MANIFEST, sealed(fields))


def _rows_to_follow(done: int, row_bytes: int) -> int:
    fitting = max(1, _PART_BYTES // max(1, row_bytes))
    return min(fitting, max(_LEAST_ROWS, done // _SHARE_AT_RISK), _MOST_ROWS)
