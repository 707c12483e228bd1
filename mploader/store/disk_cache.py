"""`cache(filename)`.

With workers, its key is taken when they get their copy of the pipeline, and holds as long as they last.
Without, the functions see every change at once, so it is taken in each epoch and then guarded.
"""

import json
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import field
from functools import partial
from typing import Any

import numpy as np

from mploader.checkpoint.envelope import as_json, short_hash
from mploader.data.columns.convert import to_columns
from mploader.data.columns.types import PYTHON, Column, Dense, Record, Rows
from mploader.data.elements.structure import Layout
from mploader.errors import SourceError
from mploader.graph import Chunk, Context, Position
from mploader.graph.chunk import EMPTY
from mploader.graph.node import Identity, Node, walk
from mploader.graph.numbering import Ops
from mploader.graph.origins import Location, locations_of
from mploader.io.damage import Damage, require
from mploader.io.files import File
from mploader.store.format.classes import Classes, UndefinedClass, class_called, names_in
from mploader.store.format.folder import MANIFEST, Folder, part_name
from mploader.store.format.manifest import read_manifest
from mploader.store.format.part import Part
from mploader.store.keys.bounded_hash import ChangeWatch, held_by
from mploader.store.keys.content_key import content_key, op_keys, unkeyed_nodes
from mploader.store.memory_cache import Cache, Caching, copied
from mploader.store.reader import PartReader
from mploader.store.writer import EncodingWriter, sound_parts

_ROW = Layout(dict, ("element", "key", "origin", "members", "before", "after"))


def cache_keys(root: Node, ops: Ops) -> dict[Identity, str]:
    return {n.identity: n.current_key(ops) for n in walk(root) if isinstance(n, FileCache)}


class Guard:
    """Tells what the functions before a cache do to their own values from what others do to them."""

    def __init__(self, cache: "FileCache", ops: Ops) -> None:
        self.key = cache.current_key(ops)
        self._cache, self._ops, self._watch = cache, ops, ChangeWatch()
        self._expected: list[str] | None = self._digest()
        self._keeps_state: bool | None = None
        """If the first calls change nothing, the later ones are spared the checks around them."""

    def _digest(self) -> list[str]:
        return self._watch.digest(map(held_by, unkeyed_nodes(self._cache)))

    def holds(self) -> bool:
        if self._expected is not None and self._expected != self._digest():
            self._expected = None
        return self._expected is not None

    def before_calls(self) -> None:
        if self._keeps_state is not False:
            self.holds()

    def after_calls(self) -> None:
        if self._keeps_state is not False and self._expected is not None:
            before, self._expected = self._expected, self._digest()
            self._keeps_state = self._keeps_state or before != self._expected

    def finish(self) -> None:
        if self._keeps_state and self.holds():
            self._cache.earlier_keys[content_key(self._cache, self._ops)] = self.key


class FileCache(Caching):
    """Keeps a store for each content key, seed and lane, in a folder of its own below `folder`."""

    folder: Folder
    earlier_keys: dict[str, str] = field(default_factory=dict)
    """A function that counts its calls, or remembers results, has another key after it has run.
    This leads from that key to the one under which its elements are kept."""

    def current_key(self, ops: Ops) -> str:
        key = content_key(self, ops)
        for node in walk(self.input):
            # Or a cache in memory would pass old elements off as those of the new key.
            if isinstance(node, Cache):
                node.prefixes.keep_if_made_by(op_keys(node, ops))
        return self.earlier_keys.get(key, key)

    def check(self) -> None:
        require("pyarrow", "pyarrow", "cache(filename)")

    def kept(self, context: Context, key: tuple[int, ...]) -> "_Files":
        memo = context.op(self).memo
        if (content := memo.get("key")) is None:
            content = memo["key"] = Guard(self, context.ops)
        guard = content if isinstance(content, Guard) else None
        name = short_hash(as_json([guard.key if guard else content, key]))
        return _Files(self.folder.below(name), context, guard)


class _KeyOutdated(Exception):
    pass


class _Files:
    """Implements `Kept`, for one pass. Whoever has the folder's lock writes, and others do without."""

    def __init__(self, folder: Folder, context: Context, guard: Guard | None) -> None:
        self._folder, self._context, self._guard = folder, context, guard
        self._parts: list[tuple[File, Part]] = []
        self._classes = Classes()
        self._reader: PartReader | None = None
        self._writer: EncodingWriter | None = None
        self._lock = ExitStack()
        self._has_offered = False
        folder.note_use()
        self._look()

    def _look(self) -> None:
        files = self._folder.files()
        self._parts += sound_parts(files, len(self._parts), self.count)
        self.complete = MANIFEST in files and self._has_all(files[MANIFEST])
        if not self.complete and (MANIFEST in files or part_name(len(self._parts)) in files):
            self._warn("is damaged, so the rest of it is made again")

    def _has_all(self, manifest: File) -> bool:
        try:
            listed = [entry["id"] for entry in read_manifest(manifest)["files"]]
        except (Damage, FileNotFoundError):
            return False
        return listed == [part.checksum for _, part in self._parts]

    def _warn(self, trouble: str) -> None:
        self._context.warn(f"cache {trouble[:12]}", f"the cache in {self._folder} {trouble}")

    @property
    def count(self) -> int:
        return self._parts[-1][1].extra["first"] + self._parts[-1][1].count if self._parts else 0

    def starting_at(self, start: int) -> Chunk:
        index = bisect_right(self._parts, start, key=lambda each: each[1].extra["first"]) - 1
        file, part = self._parts[index]
        if self._reader is None or self._reader.part is not part:
            try:
                for name in names_in(part.encoding):
                    class_called(name, self._classes)
            except UndefinedClass as error:
                self._warn(f"is not used: it holds {error}. Define or import that class first")
                self._parts[index:], self.complete, self._has_offered = [], False, True
                return EMPTY
            self._reader = PartReader(file, part, self._classes, may_map=False)
            locations = part.extra["places"]
            self._context.note_locations(
                {key: Location(name, unit, None, base) for key, name, unit, base in locations}
            )
        row, step = start - part.extra["first"], part.rows_per_batch
        stop = min(part.count, (row // step + max(1, self._context.chunk_bytes >> 18)) * step)
        try:
            rows = to_columns(self._reader.take(np.arange(row, stop)), levels=1)
        except (Damage, FileNotFoundError):
            self._warn("is damaged, so the rest of it is made again")
            self._parts[index:], self.complete = [], False
            self._folder.remove(part_name(index))
            return EMPTY
        assert isinstance(rows, Record)
        elements, keys, origins, members, befores, afters = rows.fields
        numbers = (np.array(field.rows(), np.int64) for field in (keys, origins, members))
        return Chunk(
            elements,
            next(numbers).view(np.uint64),
            next(numbers),
            partial(_position, befores, afters),
            members=next(numbers).view(np.uint64),
        )

    def expect(self) -> None:
        if self._guard is not None:
            self._guard.before_calls()

    def _check_key(self) -> None:
        if self._guard is not None and not self._guard.holds():
            raise _KeyOutdated

    def _checked_content(self, chunk: Chunk) -> tuple[Column, dict[str, Any]]:
        self._check_key()
        return _content(chunk)

    def offer(self, chunk: Chunk, start: int) -> None:
        if self._guard is not None:
            self._guard.after_calls()
        with self._trying():
            if not self._has_offered:
                self._has_offered = True
                self._start_writing(start)
            if self._writer is not None and chunk.failures():
                self.close()  # A failure may not recur, so nothing from there on is kept.
            if self._writer is not None:
                self._writer.add(copied(chunk))

    def _start_writing(self, start: int) -> None:
        if start == self.count and self._lock.enter_context(self._folder.writing()):
            # Another may have written more since we looked, and the elements are the same.
            self._look()
            if start == self.count and not self.complete:
                for name in self._folder.files().keys() - map(part_name, range(len(self._parts))):
                    self._folder.remove(name)
                self._writer = EncodingWriter(self._folder, self._parts, self._checked_content)
                return
        self.close()

    def finish(self, count: int) -> None:
        self.offer(EMPTY, count)
        with self._trying():
            if self._writer is not None:
                self._check_key()
                self._writer.finish()
        if self._guard is not None:
            self._guard.finish()

    @contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except _KeyOutdated:
            self._warn(
                "keeps no more of this epoch, since a value that the ops before it use has changed "
                "meanwhile. If that does not change their results, pass key="
            )
            self.close()
        except (OSError, SourceError) as error:
            self._warn(f"cannot be written, so its elements will be made again: {error}")
            self.close()

    def close(self) -> None:
        self._writer = None
        self._lock.close()


def _content(chunk: Chunk) -> tuple[Column, dict[str, Any]]:
    labels = chunk.keys, chunk.origins, chunk.all_members()
    numbers = [Dense(each.view(np.int64), PYTHON) for each in labels]
    located = [
        Rows([as_json(chunk.positions(row, after)) for row in range(len(chunk))])
        for after in (False, True)
    ]
    locations = [[key, p.file, p.unit, p.base] for key, p in locations_of(chunk.origins).items()]
    return Record(_ROW, [chunk.column, *numbers, *located], len(chunk)), {"places": locations}


def _position(befores: Column, afters: Column, row: int, after: bool) -> Position:
    return json.loads((afters if after else befores).slice(row, row + 1).rows()[0])
