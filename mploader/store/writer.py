"""Cutting a stream into the files of a store, at rows that depend on its elements alone."""

from collections.abc import Callable, Iterator
from typing import Any

from mploader.data.columns.types import Column
from mploader.graph import Chunk
from mploader.graph.chunk import join
from mploader.io.damage import Damage
from mploader.io.files import File
from mploader.store.format.classes import names_in
from mploader.store.format.encode import Encoded, encode
from mploader.store.format.folder import MANIFEST, Folder, part_name, sealed
from mploader.store.format.manifest import MOST_ROWS
from mploader.store.format.part import Part, part_bytes, read_description

_PART_BYTES = 64 << 20
_LEAST_ROWS = 256
_LOSS_DIVISOR = 8
"""A kill loses at most an eighth of the work done, so early files are small."""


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


def encode_from(
    first: int, column: Column, extra: dict[str, Any]
) -> tuple[Encoded, dict[str, Any]]:
    """The elements of a file, from number `first` on, and its `extra` with the next file's rows."""
    elements = encode(column)
    fitting = max(1, _PART_BYTES // max(1, elements.array.nbytes // len(column)))
    at_risk = max(_LEAST_ROWS, (first + len(column)) // _LOSS_DIVISOR)
    return elements, extra | {"first": first, "next": min(fitting, at_risk, MOST_ROWS)}


class Writer:
    """Writes a store's files, after those that are `done`, and then its manifest."""

    def __init__(self, folder: Folder, done: list[tuple[File, Part]]) -> None:
        self._folder = folder
        self._entries: list[dict[str, Any]] = []
        self._classes: set[str] = set()
        self.count = self.next_rows = 0
        for file, part in done:
            self._note(file.size, part)

    def _note(self, size: int, part: Part) -> None:
        name = part_name(len(self._entries))
        self._entries.append(
            {"name": name, "elements": part.count, "bytes": size, "id": part.checksum}
        )
        self._classes |= names_in(part.encoding)
        self.count, self.next_rows = self.count + part.count, part.extra["next"]

    def write(self, data: Any, part: Part) -> None:
        self._folder.write(part_name(len(self._entries)), data)
        self._note(len(data), part)

    def finish(self) -> None:
        fields = {"elements": self.count, "classes": sorted(self._classes), "files": self._entries}
        self._folder.write(MANIFEST, sealed(fields))


class EncodingWriter(Writer):
    """Encodes in this thread. `content` gives what to store for some elements, and their `extra`."""

    def __init__(
        self,
        folder: Folder,
        done: list[tuple[File, Part]],
        content: Callable[[Chunk], tuple[Column, dict[str, Any]]],
    ) -> None:
        super().__init__(folder, done)
        self._content = content
        self._waiting: list[Chunk] = []
        self._waiting_rows = 0

    def add(self, chunk: Chunk) -> None:
        """It keeps the chunk, whose elements must not be changed."""
        if chunk and not self.next_rows:
            self.next_rows = encode_from(0, chunk.column.slice(0, 1), {})[1]["next"]
        self._waiting.append(chunk)
        self._waiting_rows += len(chunk)
        if self._waiting_rows >= self.next_rows > 0:
            rest = join(self._waiting)
            while len(rest) >= (count := self.next_rows):
                self._encode(rest.slice(0, count))
                rest = rest.slice(count, len(rest))
            self._waiting, self._waiting_rows = [rest], len(rest)

    def _encode(self, chunk: Chunk) -> None:
        elements, extra = encode_from(self.count, *self._content(chunk))
        self.write(*part_bytes(elements, None, extra))

    def finish(self) -> None:
        if rest := join(self._waiting):
            self._encode(rest)
        super().finish()
