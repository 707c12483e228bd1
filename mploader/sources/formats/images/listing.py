"""Finding the images in folders that are named after their classes."""

import os
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from mploader.errors import SourceError
from mploader.io.damage import reaching
from mploader.io.files import File
from mploader.io.globbing import Found, is_hidden, match, new_listing, walk, with_sizes
from mploader.io.local_versions import local_entry
from mploader.io.remote.access import side_by_side
from mploader.io.remote.file_system import FileSystem, Options
from mploader.io.remote.services import Entry
from mploader.io.web_paths import is_on_web, unescaped
from mploader.sources.formats.images.kinds import (
    EXTENSIONS,
    HEAD_BYTES,
    NOT_DECODED,
    NOTES,
    PLUGINS,
    extension_by_content,
)

_MOST_NAMED = 5


class Wanted(NamedTuple):
    """The arguments of `from_image_folder` that have these names."""

    classes: list[str] | None
    only_classes: bool
    extensions: frozenset[str] | None

    @classmethod
    def of(cls, classes: Any, only_classes: bool, extensions: Any) -> "Wanted":
        if isinstance(classes, (set, frozenset)):
            raise ValueError(f"classes must be a list, whose order gives the labels, not {classes}")
        if classes is not None and len(set(classes := _names("classes", classes))) < len(classes):
            raise ValueError(f"classes must be a list of distinct names, not {classes!r}")
        if extensions is not None:
            names = _names("extensions", extensions)
            extensions = frozenset(name and f".{name.lower().removeprefix('.')}" for name in names)
        return cls(classes, bool(only_classes), extensions)

    def may_take(self, path: str) -> bool:
        name = path.rpartition("/")[2]
        extension, named = _extension(name), self.extensions
        return (extension in named if named else extension not in NOTES) and not is_hidden(name)


def _names(what: str, given: Any) -> list[str]:
    names = [] if isinstance(given, str) else list(given)
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{what} must be a list of distinct names, not {given!r}")
    return names


class Listed(NamedTuple):
    """`owner` is the number of its root's file system."""

    label: int
    owner: int
    path: str
    size: int
    version: str | None


class _Image(NamedTuple):
    owner: int
    path: str
    entry: Entry
    kind: str
    """Its extension, or the one that its content should have."""


def list_images(
    roots: Any, options: Options, wanted: Wanted, decodes: bool
) -> tuple[list[Found], list[Listed], list[str]]:
    """The roots, the images by label, and the names of the classes."""
    found = match(roots, options, "directory")
    where, by_class = found[0].url, dict[str, list[_Image]]()
    for owner, (url, system, root, *_) in enumerate(found):
        with reaching(url):
            for folder, image in _images_under(system, root, owner, wanted):
                images = by_class.setdefault(folder, [])
                images += [] if image is None else [image]
    loose = by_class.pop("", [])
    if not by_class:
        raise SourceError(f"{where} has no folders; there must be one for each class")
    names = wanted.classes or sorted(by_class)
    if not any(map(by_class.get, names)) and wanted.classes:
        folders = _some(sorted(by_class))
        raise SourceError(f"{where} has no images of these classes; its folders are {folders}")
    if not wanted.classes and (empty := [name for name in names if not by_class[name]]):
        raise SourceError(f"the class folders {empty} have no images; to allow that, pass classes=")
    if not wanted.only_classes:
        others = sorted(name for name in by_class.keys() - names if by_class[name])
        _refuse_outside(where, [os.path.basename(image.path) for image in loose], others)
    taken = [(label, image) for label, name in enumerate(names) for image in by_class.get(name, ())]
    _refuse_undecodable(where, [image for _, image in taken], wanted, decodes)
    listed = [
        Listed(label, owner, path, entry.size or 0, entry.version)
        for label, (owner, path, entry, _) in taken
    ]
    return found, listed, names


def _refuse_outside(where: str, loose: list[str], others: list[str]) -> None:
    advice = "or pass only_classes=True to leave them out"
    if loose:
        raise SourceError(
            f"{where} has {len(loose):,} image(s) in no class folder: {_some(loose)}. Move them "
            f"into one, {advice}"
        )
    if others:
        raise SourceError(
            f"{where} has images in the folders {_some(others)}, which are not among the classes. "
            f"Add those to classes, spelled as they are here, {advice}"
        )


def _refuse_undecodable(where: str, images: list[_Image], wanted: Wanted, decodes: bool) -> None:
    """Whoever names an extension may have a decoder of their own for it."""
    kinds, is_named = {image.kind for image in images}, wanted.extensions is not None
    bad = set() if is_named and not decodes else kinds & NOT_DECODED
    lacking = {k for k in kinds & PLUGINS.keys() if not (is_named or find_spec(PLUGINS[k][0]))}
    if not (bad := bad or lacking):
        return
    refused = [image.path for image in images if image.kind in bad]
    rest = {_extension(image.path) for image in images} - set(map(_extension, refused))
    packages = " ".join(sorted({PLUGINS[kind][1] for kind in bad & lacking}))
    advice = f"Run `pip install {packages}`" if packages else "Convert them"
    advice += f", or leave them out with extensions={sorted(rest)}" if rest else ""
    raise SourceError(
        f"{where} has {len(refused):,} {' or '.join(sorted(bad))} image(s), such as "
        f"{os.path.basename(refused[0])}, which cannot be decoded. {advice}. To decode them "
        "yourself, name them in extensions" + ", and pass decode=False" * decodes
    )


def _some(names: Sequence[str]) -> str:
    return str(names[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED)


def _extension(path: str) -> str:
    dot = path.rfind(".")
    return path[dot:].lower() if dot > path.rfind("/") else ""


def class_folder(folder: str, root: str) -> str:
    """The name of the one that `folder` is in, as its path spells it. It is "" for `root` itself."""
    return folder.removeprefix(root.rstrip("/")).strip("/").partition("/")[0]


def _images_under(
    system: FileSystem, root: str, owner: int, wanted: Wanted
) -> Iterator[tuple[str, _Image | None]]:
    """In order, each with its class folder, which is "" in `root` itself. None announces a folder."""
    folders = _walk_local(root, (), wanted) if system.is_local else _walk(system, root, wanted)
    files: list[tuple[str, str, Entry]] = []
    plain: Callable[[str], str] = unescaped if is_on_web(root) else str
    for folder, entries in sorted(folders, key=lambda item: plain(item[0])):
        yield (label := plain(class_folder(folder, root))), None
        if not wanted.only_classes or (label and label in (wanted.classes or [label])):
            names = sorted(entries, key=plain)
            files += [(label, f"{folder}/{name}", entries[name]) for name in names]
    listing = new_listing()

    def by_content(path: str, entry: Entry) -> str | None:
        file = File(system, path, entry.size or 0, None, listing, entry.version)
        head = file.read_ranges([0], [min(file.size, HEAD_BYTES)])[0] if file.size else b""
        # Two bytes are all that marks a bare JPEG XL stream, and any binary file may have them.
        return None if head.startswith(b"\xff\n") else extension_by_content(head)

    unknown = {path: entry for _, path, entry in files if _extension(path) not in EXTENSIONS}
    each: Any = map if system.is_local else side_by_side
    kinds = dict(zip(unknown, each(by_content, unknown, unknown.values()), strict=True))
    for label, path, entry in files:
        if kind := kinds[path] if path in kinds else _extension(path):
            yield label, _Image(owner, path, entry, kind)


def _walk(system: FileSystem, root: str, wanted: Wanted) -> Iterator[tuple[str, dict[str, Entry]]]:
    """Each folder that is not hidden, with those of its files that may be images."""
    entries = walk(system, root, lambda folder, _: not is_hidden(os.path.basename(folder)))
    folders: dict[str, dict[str, Entry]] = {root: {}}
    for path, entry in with_sizes(system, entries, wanted.may_take).items():
        folder, _, name = path.rpartition("/")
        if entry.is_folder and not is_hidden(name):
            folders.setdefault(path, {})
        elif wanted.may_take(name):
            folders.setdefault(folder, {})[name] = entry
    yield from folders.items()


def _walk_local(
    folder: str, above: tuple[str, ...], wanted: Wanted
) -> Iterator[tuple[str, dict[str, Entry]]]:
    """Follows links, as torchvision does and fsspec does not, but not in circles."""
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not is_hidden(entry.name)]
    files = {
        entry.name: local_entry(entry.stat(follow_symlinks=entry.is_file()))
        for entry in entries
        if wanted.may_take(entry.name)
        # A link that leads nowhere fails when it is read, if its name says that it is an image.
        and (entry.is_file() or (not entry.is_dir() and _extension(entry.name) in EXTENSIONS))
    }
    yield folder, files
    for entry in entries:
        if entry.is_dir():
            yield from _walk_local(entry.path, (*above, real), wanted)
