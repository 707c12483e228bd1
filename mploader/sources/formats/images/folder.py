"""`from_image_folder`."""

import os
from functools import partial
from typing import Any

import numpy as np

from mploader.checkpoint.file_hashes import FileHashes
from mploader.checkpoint.fingerprint import ContentHash, HasContentHash
from mploader.data.columns.types import PYTHON, Array, Dense
from mploader.data.elements.spec import INT64, OBJECT, Spec
from mploader.functions.calls import call_each
from mploader.graph import Chunk, Context, Request
from mploader.graph.lineage import IndexedFiles
from mploader.graph.node import IndexedSource, Node, SpecOf, Traits
from mploader.io.damage import reaching, require
from mploader.io.files import File, fingerprint
from mploader.io.globbing import new_listing, patterns_of, root_of
from mploader.io.placeholders import refuse_placeholder
from mploader.io.remote.access import side_by_side
from mploader.io.remote.file_system import FileSystem, Options
from mploader.sources.file_source import REMOTE_TRAITS
from mploader.sources.formats.images.listing import Wanted, list_images
from mploader.sources.formats.images.pixels import decode_with_pillow
from mploader.sources.memory.packed_text import packed_if_long


def from_image_folder(
    roots: Any,
    options: Options,
    wanted: Wanted,
    decode: bool,
    upright: bool | None,
    name: str | None,
) -> Node:
    if upright is not None and not decode:
        raise ValueError("upright needs decode=True; mploader.vision turns what it decodes upright")
    opener = require("PIL.Image", "pillow", "from_image_folder").open if decode else None
    roots = patterns_of(roots)
    fixed = (root_of(f"{root}/*") for root in roots)
    found, listed, _ = list_images(roots, options, wanted, decode)
    labels, owners, paths, sizes, versions = zip(*listed, strict=True)
    return ImageFolder(
        systems=[each.system for each in found],
        folders=[(each.pattern, each.path) for each in found],
        sorts_classes=wanted.classes is None,
        count=len(labels),
        labels=np.array(labels),
        owners=np.array(owners, np.int32),
        paths=list(paths),
        sizes=np.array(sizes),
        versions=[version or "" for version in versions] if any(versions) else [],
        files=fingerprint(sizes),
        listing=new_listing(),
        roots=tuple(_as_listed(root, options) for root in fixed if root is not None),
        opener=opener,
        upright=upright is None or bool(upright),
        name=name,
    )


def _as_listed(folder: str, options: Options) -> str:
    return FileSystem.of(folder, options)[1].rstrip("/") + "/"


def _content(file: File) -> bytes:
    if file.remote is not None:
        return file.read_ranges([0], [file.size])[0]
    # The size is known, so this takes half the system calls of a file object.
    descriptor = file.descriptor()
    try:
        content = os.read(descriptor, file.size)
        while len(content) < file.size and (more := os.read(descriptor, file.size - len(content))):
            content += more
        file.check(os.fstat(descriptor))
    finally:
        os.close(descriptor)
    return content


class ImageFolder(IndexedSource, HasContentHash, IndexedFiles):
    record_word = None
    kind = "from_image_folder"
    shown = ("files",)

    systems: list[FileSystem]
    folders: list[tuple[str, str]]
    """For each of `systems`, the remote glob that found its folder of classes, and the path of that."""
    sorts_classes: bool
    owners: Any
    paths: list[str]
    labels: Any
    sizes: Any
    versions: list[str]
    """Empty if no file has one."""
    files: str
    listing: int
    roots: tuple[str, ...]
    """`split` knows an image by its path from one of these."""
    opener: Any
    """Pillow's, or None if nothing is decoded. Holding it has Pillow imported before workers are forked."""
    upright: bool

    @property
    def traits(self) -> Traits:
        return Traits(costly=True) if self.systems[0].is_local else REMOTE_TRAITS

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            name: packed_if_long(vars(self)[name]) for name in ("paths", "versions")
        }

    def content_hashes(self, brief: bool) -> list[ContentHash]:
        return [FileHashes.of(self.paths, self.file, brief)]

    def spec(self, of: SpecOf) -> Any:
        return {
            "image": Spec((None, None, 3), np.dtype(np.uint8)) if self.opener else OBJECT,
            "label": INT64,
        }

    def file(self, index: int) -> File:
        version = self.versions[index] if len(self.versions) else None
        system, size = self.systems[self.owners[index]], int(self.sizes[index])
        return File(system, self.paths[index], size, None, self.listing, version or None)

    def find_records(self, indices: list[int]) -> list[tuple[str, int]]:
        return [(str(self.file(index)), 0) for index in indices]

    def _fetch(self, index: int) -> bytes | Exception:
        try:
            return _content(self.file(index))
        except Exception as error:
            return error

    def _load(self, fetched: dict[int, bytes | Exception], index: int) -> dict[str, Any]:
        with reaching(file := self.file(index)):
            content = fetched[index] if index in fetched else _content(file)
            if isinstance(content, Exception):
                raise content
            refuse_placeholder(content)
            image = content if self.opener is None else self._decoded(content)
        return {"image": image, "label": self.labels[index]}

    def _decoded(self, content: bytes) -> Array:
        pixels, orientation = decode_with_pillow(content, "RGB")
        return orientation.applied(pixels) if self.upright else pixels

    def get(self, request: Request, context: Context) -> Chunk:
        wanted = [] if self.systems[0].is_local else request.indices.tolist()
        fetched = dict(zip(wanted, side_by_side(self._fetch, wanted), strict=True))
        indices = Chunk(Dense(request.indices, PYTHON), request.keys(context), request.indices)
        return call_each(self, context, indices, partial(self._load, fetched))
