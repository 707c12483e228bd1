"""`from_image_folder`."""

import io
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from mploader.columns.types import PYTHON, Dense
from mploader.elements.spec import INT64, Spec
from mploader.errors import SourceError
from mploader.graph import Chunk, Context, Request
from mploader.graph.node import IndexedSource, Node, SpecOf, Traits
from mploader.graph.saving.fingerprint import HasEvidence
from mploader.graph.user_calls import call_each
from mploader.sources.io.damage import reaching, require
from mploader.sources.io.file_sample import Address, FileSample
from mploader.sources.io.files import File, FileSystem, Options, fingerprint
from mploader.sources.io.globbing import match, new_listing, patterns_of
from mploader.sources.memory.packed_text import packed_if_long
from mploader.terminal import printable

_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp", ".gif")


def _walk(system: FileSystem, root: str) -> Iterator[tuple[str, dict[str, int]]]:
    """Each folder that is not hidden, with the sizes of its images."""
    if system.is_local:
        yield from _walk_local(root, ())
        return
    for folder, folders, entries in system.fs.walk(root, detail=True):
        for name in [name for name in folders if name.startswith(".")]:
            del folders[name]
        yield folder, {name: info["size"] for name, info in entries.items() if _is_image(name)}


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
    urls = [url for root in patterns_of(roots) for url in match(root, options, "directory")]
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
        files=fingerprint(sizes),
        listing=new_listing(),
        open_image=image.open,
        name=name,
    )


class ImageFolder(IndexedSource, HasEvidence):
    kind = "from_image_folder"
    shown = ("files",)
    traits = Traits(costly=True)

    systems: list[FileSystem]
    owners: Any
    paths: list[str]
    labels: Any
    files: str
    listing: int
    open_image: Any

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"paths": packed_if_long(self.paths)}

    def _address(self, index: int) -> Address:
        return self.systems[self.owners[index]], self.paths[index]

    def evidence(self, brief: bool) -> FileSample:
        return FileSample.of(self.paths, self._address, self.listing, brief)

    def spec(self, of: SpecOf) -> Any:
        return {"image": Spec((None, None, 3), np.dtype(np.uint8)), "label": INT64}

    def _load(self, index: int) -> dict[str, Any]:
        system, path = self._address(index)
        with (
            reaching(File(system, path, 0)),
            self.open_image(io.BytesIO(system.fs.cat_file(path))) as image,
        ):
            return {"image": np.array(image.convert("RGB")), "label": self.labels[index]}

    def get(self, request: Request, context: Context) -> Chunk:
        indices = Chunk(Dense(request.indices, PYTHON), request.keys(context), request.indices)
        return call_each(self, context, indices, self._load)
