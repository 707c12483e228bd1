"""`from_image_folder`, and finding the images in folders that are named after their classes."""

import os
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.checkpoint.file_hashes import FileHashes
from mploader.checkpoint.fingerprint import ContentHash, HasContentHash
from mploader.data.columns.types import PYTHON, Array, Dense
from mploader.data.elements.spec import INT64, OBJECT, Spec
from mploader.errors import SourceError
from mploader.functions.calls import call_each
from mploader.graph import Chunk, Context, Request
from mploader.graph.node import IndexedSource, Node, SpecOf, Traits
from mploader.io.damage import reaching, require
from mploader.io.files import File, fingerprint
from mploader.io.globbing import match, new_listing, walk, with_sizes
from mploader.io.local_versions import local_entry
from mploader.io.remote.access import side_by_side
from mploader.io.remote.file_system import FileSystem, Options
from mploader.io.remote.services import Entry
from mploader.order.constants import IMAGE_FOLDER_EXTENSIONS
from mploader.sources.file_source import REMOTE_TRAITS
from mploader.sources.formats.images.pixels import UPRIGHT, decode_with_pillow
from mploader.sources.memory.packed_text import packed_if_long
from mploader.terminal import printable

EXTENSIONS = (*IMAGE_FOLDER_EXTENSIONS, ".jfif", ".jpe", ".avif", ".jp2")
_UNREADABLE = (".heic", ".heif", ".jxl", ".dng")
_MOST_NAMED = 5


def from_image_folder(
    roots: Any,
    options: Options,
    classes: Sequence[str] | None,
    decode: bool,
    upright: bool | None,
    name: str | None,
) -> Node:
    if upright is not None and not decode:
        raise ValueError("upright needs decode=True; mploader.vision turns what it decodes upright")
    opener = require("PIL.Image", "pillow", "from_image_folder").open if decode else None
    systems, listed, _ = list_images(roots, options, classes, IMAGE_FOLDER_EXTENSIONS)
    labels, owners, paths, sizes, versions = zip(*listed, strict=True)
    return ImageFolder(
        systems=systems,
        count=len(labels),
        labels=np.array(labels),
        owners=np.array(owners, np.int32),
        paths=list(paths),
        sizes=np.array(sizes),
        versions=[version or "" for version in versions] if any(versions) else [],
        files=fingerprint(sizes),
        listing=new_listing(),
        opener=opener,
        upright=upright,
        name=name,
    )


class ImageFolder(IndexedSource, HasContentHash):
    kind = "from_image_folder"
    shown = ("files",)

    systems: list[FileSystem]
    owners: Any
    paths: list[str]
    labels: Any
    sizes: Any
    versions: list[str]
    """Empty if no file has one."""
    files: str
    listing: int
    opener: Any
    """Pillow's, or None if nothing is decoded. Holding it has Pillow imported before workers are forked."""
    upright: bool | None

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

    def _fetch(self, index: int) -> bytes | Exception:
        file = self.file(index)
        try:
            if file.remote is not None:
                return file.read_ranges([0], [file.size])[0]
            with open(file.path, "rb", buffering=0) as stream:
                content = stream.readall()
                file.check(os.fstat(stream.fileno()))
            return content
        except Exception as error:
            return error

    def _load(
        self, context: Context, fetched: dict[int, bytes | Exception], index: int
    ) -> dict[str, Any]:
        with reaching(self.file(index)):
            content = fetched[index] if index in fetched else self._fetch(index)
            if isinstance(content, Exception):
                raise content
            image = content if self.opener is None else self._decoded(content, index, context)
        return {"image": image, "label": self.labels[index]}

    def _decoded(self, content: bytes, index: int, context: Context) -> Array:
        pixels, orientation = decode_with_pillow(content, "RGB")
        if self.upright is None and orientation != UPRIGHT:
            context.warn(
                "EXIF",
                f"{self.file(index)} has an EXIF rotation, which is not applied. Pass upright=True "
                "to apply it, or upright=False to keep the pixels as they are stored.",
            )
        return orientation.applied(pixels) if self.upright else pixels

    def get(self, request: Request, context: Context) -> Chunk:
        wanted = [] if self.systems[0].is_local else request.indices.tolist()
        fetched = dict(zip(wanted, side_by_side(self._fetch, wanted), strict=True))
        indices = Chunk(Dense(request.indices, PYTHON), request.keys(context), request.indices)
        return call_each(self, context, indices, partial(self._load, context, fetched))


class Listed(NamedTuple):
    """`owner` is the number of its root's file system."""

    label: int
    owner: int
    path: str
    size: int
    version: str | None


def _is_hidden(name: str) -> bool:
    """macOS puts a folder of its own notes into the archives that it makes."""
    return name.startswith(".") or name == "__MACOSX"


def _is_image(path: str) -> bool:
    return path.lower().endswith(EXTENSIONS + _UNREADABLE) and not _is_hidden(
        os.path.basename(path)
    )


def _walk(system: FileSystem, root: str) -> Iterator[tuple[str, dict[str, Entry]]]:
    """Each folder that is not hidden, with its images."""
    if system.is_local:
        yield from _walk_local(root, ())
        return
    entries = walk(system, root, lambda folder, _: not _is_hidden(os.path.basename(folder)))
    folders: dict[str, dict[str, Entry]] = {root: {}}
    for path, entry in with_sizes(system, entries, _is_image).items():
        folder, _, name = path.rpartition("/")
        if entry.is_folder and not _is_hidden(name):
            folders.setdefault(path, {})
        elif _is_image(name):
            folders.setdefault(folder, {})[name] = entry
    yield from folders.items()


def _walk_local(folder: str, above: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Entry]]]:
    """Follows links, as torchvision does and fsspec does not, but not in circles."""
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not _is_hidden(entry.name)]
    images = [entry for entry in entries if _is_image(entry.name) and not entry.is_dir()]
    yield (
        folder,
        {entry.name: local_entry(entry.stat(follow_symlinks=entry.is_file())) for entry in images},
    )
    for entry in entries:
        if entry.is_dir():
            yield from _walk_local(entry.path, (*above, real))


def list_images(
    roots: Any, options: Options, classes: Sequence[str] | None, extensions: tuple[str, ...]
) -> tuple[list[FileSystem], list[Listed], list[str]]:
    """The roots' file systems, the images by label, and the names of the classes."""
    found, systems = match(roots, options, "directory"), []
    by_class: dict[str, list[tuple[int, str, int, str | None]]] = {}
    passed_over: list[str] = []
    for url, system, root, _ in found:
        systems.append(system)
        with reaching(url):
            folders = sorted(_walk(system, root), key=lambda item: item[0])
        for folder, entries in folders:
            names = sorted(name for name in entries if name.lower().endswith(extensions))
            if label := folder.removeprefix(root).strip("/").partition("/")[0]:
                images = by_class.setdefault(label, [])
                images += [
                    (
                        len(systems) - 1,
                        f"{folder}/{name}",
                        entries[name].size or 0,
                        entries[name].version,
                    )
                    for name in names
                ]
                passed_over += entries.keys() - names
            elif names and len(folders) > 1:
                _warn(f"{len(names)} images in {url} are in no class folder, and are left out")
    if not by_class:
        raise SourceError(f"{found[0].url} has no folders; there must be one for each class")
    _warn_of_extensions(passed_over)
    names = sorted(by_class) if classes is None else _checked(classes, by_class)
    if classes is None and (empty := [name for name in names if not by_class[name]]):
        raise SourceError(
            f"the class folders {empty} have no images ({' '.join(extensions)}); to allow that, pass classes="
        )
    listed = [
        Listed(label, *image)
        for label, name in enumerate(names)
        for image in by_class.get(name, ())
    ]
    if not listed:
        raise SourceError(
            f"{found[0].url} has no images of these classes; its folders are {_some(sorted(by_class))}"
        )
    return systems, listed, names


def _checked(classes: Sequence[str], by_class: dict[str, list[Any]]) -> list[str]:
    names = [] if isinstance(classes, (str, set, frozenset)) else list(classes)
    if (
        not names
        or not all(isinstance(name, str) for name in names)
        or len(set(names)) < len(names)
    ):
        raise ValueError(f"classes must be a list of distinct names, not {classes!r}")
    if others := sorted(name for name in by_class.keys() - names if by_class[name]):
        _warn(f"the folders {_some(others)} are not among the classes, and are left out")
    return names


def _warn_of_extensions(names: list[str]) -> None:
    if names:
        kinds = sorted({os.path.splitext(name)[1].lower() for name in names})
        can_be_read = set(kinds) <= set(EXTENSIONS)
        advice = "mploader.vision.find_images finds those too" if can_be_read else "convert them"
        _warn(f"{len(names):,} image(s) that end in {' or '.join(kinds)} are left out; {advice}")


def _some(names: list[str]) -> str:
    return str(names[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED)


def _warn(text: str) -> None:
    warnings.warn(printable(text), stacklevel=5)
