"""`list_files`."""

import os
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from mploader.checkpoint.file_hashes import FileHashes
from mploader.checkpoint.fingerprint import ContentHash
from mploader.errors import SourceError
from mploader.graph import Chunk, Context, Failure, Request
from mploader.graph.node import Node, Traits
from mploader.io.files import File
from mploader.io.globbing import Found, match, new_listing, patterns_of, root_of
from mploader.io.local_versions import check_unchanged, local_entry, on_this_machine
from mploader.io.remote.file_system import FileSystem, Options
from mploader.io.remote.services import Entry
from mploader.io.web_paths import plain_path
from mploader.sources.memory.from_tensors import FromTensorSlices
from mploader.sources.memory.packed_text import packed_if_long


class FileList(FromTensorSlices):
    """A state knows it by the content of its files, and not by their names."""

    options: Options
    listing: int
    sizes: Any
    versions: list[str]
    """For each path; empty where it has none."""
    roots: tuple[str, ...]
    """Those of its patterns. `split` knows a file by its path from there."""

    @cached_property
    def traits(self) -> Traits:
        return Traits(
            may_run_early=not any(
                "://" in path for path in (self.tensors[0], self.tensors[len(self.tensors) - 1])
            )
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"versions": packed_if_long(self.versions)}

    def file(self, row: int) -> File:
        system, path = FileSystem.of(self.tensors[row], self.options)
        size, version = int(self.sizes[row]), self.versions[row] or None
        return File(system, path, size, None, self.listing, version)

    def content_hashes(self, brief: bool) -> list[ContentHash]:
        return [FileHashes.of(self.tensors, self.file, brief)]

    def get(self, request: Request, context: Context) -> Chunk:
        """What opens these paths cannot know what the files were when they were listed."""
        failures = {}
        for row, index in enumerate(request.indices.tolist()):
            if "://" in (path := self.tensors[index]):
                continue
            try:
                status = on_this_machine(os.stat, path, version := self.versions[index])
                check_unchanged(path, int(self.sizes[index]), version, status)
            except SourceError as error:
                failures[row] = Failure(error)
            except OSError:
                continue  # Whatever opens it will say so.
        return super().get(request, context).failing(failures)


def list_files(patterns: Any, options: Options, name: str) -> Node:
    patterns = patterns_of(patterns)
    found = {each.url: _entry(each) for each in match(patterns, options)}
    paths = sorted(found, key=plain_path)
    return FileList(
        tensors=paths,
        count=len(paths),
        options=options,
        listing=new_listing(),
        sizes=np.array([found[path].size or 0 for path in paths]),
        versions=[found[path].version or "" for path in paths],
        roots=tuple(root for pattern in patterns for root in _roots(pattern, options)),
        name=name,
    )


def _roots(pattern: str, options: Options) -> list[str]:
    """A match's URL may be spelled as its pattern's is, or as its file system would have it."""
    if (root := root_of(pattern)) is None:
        return []
    if "://" not in root:
        return [root]
    system, path = FileSystem.of(root, options)
    return [root, system.url_of(path).rstrip("/") + "/"]


def _entry(found: Found) -> Entry:
    if found.system.is_local:
        with suppress(OSError):  # A link may lead nowhere.
            return local_entry(os.stat(found.path))
    return found.entry
