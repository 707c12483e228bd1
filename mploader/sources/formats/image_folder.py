"""`from_image_folder`."""

import io
import os
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mploader.columns.types import PYTHON, Dense
from mploader.elements.spec import INT64, Spec
from mploader.errors import SourceError
from mploader.graph import Chunk, Context, Request
from mploader.graph.node import IndexedSource, Node, SpecOf, Traits
from mploader.graph.saving.fingerprint import HasEvidence
from mploader.graph.user_calls import call_each
from mploader.sources.file_source import REMOTE_TRAITS
from mploader.sources.io.damage import reaching, require
from mploader.sources.io.file_sample import Address, FileSample
from mploader.sources.io.files import File, fingerprint
from mploader.sources.io.globbing import match, new_listing
from mploader.sources.io.remote_glob import walk, with_sizes
from mploader.sources.memory.packed_text import packed_if_long
from mploader.sources.remote.access import side_by_side
from mploader.sources.remote.file_system import FileSystem, Options
from mploader.terminal import printable

_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp", ".gif")


def _walk(system: FileSystem, root: str) -> Iterator[tuple[str, dict[str, int]]]:
    """Each folder that is not hidden, with the sizes of its images."""
    if system.is_local:
        yield from _walk_local(root, ())
        return
    entries = walk(system, root, lambda folder, _: not os.path.basename(folder).startswith("."))
    folders: dict[str, dict[str, int]] = {root: {}}
    for path, entry in with_sizes(system, entries, _is_image).items():
        folder, _, name = path.rpartition("/")
        if entry.is_folder and not name.startswith("."):
            folders.setdefault(path, {})
        elif _is_image(name):
            folders.setdefault(folder, {})[name] = entry.size or 0
    yield from folders.items()


def _walk_local(folder: str, above: tuple[str, ...]) -> Iterator[tuple[str, dict[str, int]]]:
    """Follows links, as torchvision does and fsspec does not, but not in circles."""
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not entry.name.startswith(".")]
    images = [entry for entry in entries if _is_image(entry.name) and not entry.is_dir()]
    yield (
        folder,
        {entry.name: entry.stat(follow_symlinks=entry.is_file()).st_size for entry in images},
    )
    for entry in entries:
        if entry.is_dir():
            yield from _walk_local(entry.path, (*above, real))


def _is_image(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS) and not name.startswith(".")


def from_image_folder(roots: Any, options: Options, name: str | None) -> Node:
    image = require("PIL.Image", "pillow", "from_image_folder")
    urls = [found.url for found in match(roots, options, "directory")]
    classes: dict[str, list[tuple[int, str, int]]] = {}
    systems = []
    for url in urls:
        system, root = FileSystem.of(url, options)
        systems.append(system)
        with reaching(url):
            folders = sorted(_walk(system, root), key=lambda item: item[0])
        for folder, images in folders:
            found = [
                (len(systems) - 1, f"{folder}/{file}", images[file]) for file in sorted(images)
            ]
            if label := folder.removeprefix(root).strip("/").partition("/")[0]:
                classes.setdefault(label, []).extend(found)
            elif found and len(folders) > 1:
                warnings.warn(
                    f"{len(found)} images in {printable(url)} are in no class folder, and are left out",
                    stacklevel=3,
                )
    if not classes:
        raise SourceError(f"{urls[0]} has no folders; from_image_folder needs one for each class")
    if empty := [label for label, images in classes.items() if not images]:
        raise SourceError(f"the class folders {empty} have no images ({' '.join(_EXTENSIONS)})")
    rows = [(label, *row) for label, key in enumerate(sorted(classes)) for row in classes[key]]
    labels, owners, paths, sizes = zip(*rows, strict=True)
    return ImageFolder(
        systems=systems,
        count=len(labels),
        labels=np.array(labels),
        owners=np.array(owners, np.int32),
        paths=list(paths),
        sizes=np.array(sizes),
        files=fingerprint(sizes),
        listing=new_listing(),
        open_image=image.open,
        name=name,
    )


class ImageFolder(IndexedSource, HasEvidence):
    kind = "from_image_folder"
    shown = ("files",)

    systems: list[FileSystem]
    owners: Any
    paths: list[str]
    labels: Any
    sizes: Any
    files: str
    listing: int
    open_image: Any

    @property
    def traits(self) -> Traits:
        return Traits(costly=True) if self.systems[0].is_local else REMOTE_TRAITS

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"paths": packed_if_long(self.paths)}

    def _address(self, index: int) -> Address:
        return self.systems[self.owners[index]], self.paths[index]

    def evidence(self, brief: bool) -> FileSample:
        return FileSample.of(self.paths, self._address, self.listing, brief)

    def spec(self, of: SpecOf) -> Any:
        return {"image": Spec((None, None, 3), np.dtype(np.uint8)), "label": INT64}

    def _file(self, index: int) -> File:
        return File(*self._address(index), int(self.sizes[index]))

    def _fetch(self, index: int) -> bytes | Exception:
        file = self._file(index)
        try:
            return (
                Path(file.path).read_bytes()
                if file.remote is None
                else file.read_ranges([0], [file.size])[0]
            )
        except Exception as error:
            return error

    def _load(self, fetched: dict[int, bytes | Exception], index: int) -> dict[str, Any]:
        with reaching(self._file(index)):
            content = fetched[index] if index in fetched else self._fetch(index)
            if isinstance(content, Exception):
                raise content
            with self.open_image(io.BytesIO(content)) as image:
                return {"image": np.array(image.convert("RGB")), "label": self.labels[index]}

    def get(self, request: Request, context: Context) -> Chunk:
        wanted = [] if self.systems[0].is_local else request.indices.tolist()
        fetched = dict(zip(wanted, side_by_side(self._fetch, wanted), strict=True))
        indices = Chunk(Dense(request.indices, PYTHON), request.keys(context), request.indices)
        return call_each(self, context, indices, partial(self._load, fetched))
