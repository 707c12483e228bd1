"""From the paths, URLs and globs that users give to the files that they mean."""

import glob
import os
import re
import time
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from mploader.errors import SourceError
from mploader.graph.measuring.heartbeat import beat
from mploader.io.compression import compression_of
from mploader.io.damage import Damage, is_transient, reaching
from mploader.io.files import File
from mploader.io.local_versions import local_entry
from mploader.io.remote.access import side_by_side
from mploader.io.remote.commits import at_its_commit, at_one_commit
from mploader.io.remote.fetching import listing, stat
from mploader.io.remote.file_system import FileSystem, Options
from mploader.io.remote.services import Entry
from mploader.io.remote.sizes import Unsized, measured, sized
from mploader.io.web_paths import is_on_web, plain_path, plain_pattern, unescaped

MOST_EXPANSIONS = 1_000_000


def is_no_match(error: SourceError) -> bool:
    """Whether the place could be reached, and has nothing of that name."""
    return "_is_no_match" in vars(error)


class Found(NamedTuple):
    url: str
    system: FileSystem
    path: str
    entry: Entry
    pattern: str = ""
    """What it is a match of, if that took a listing."""


def is_hidden(name: str) -> bool:
    """macOS puts a folder of its own notes into the archives that it makes."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def entry_of(system: FileSystem, path: str, most: int | None = None) -> Entry:
    """A size that has to be counted is not counted far past `most`."""
    if system.is_local:
        return local_entry(os.stat(path))
    return sized(Unsized(system, path, stat(system, path)), most)


def _entry(system: FileSystem, path: str) -> Entry | None:
    try:
        return stat(system, path)
    except FileNotFoundError:
        return None


def _children(system: FileSystem, folder: str) -> dict[str, Entry]:
    try:
        return listing(system, folder)
    except FileNotFoundError:
        return {}


def walk(system: FileSystem, root: str, enters: Callable[[str, int], bool]) -> dict[str, Entry]:
    """All that is in `root`, and in the folders below for whose path and depth `enters` is true."""
    entries: dict[str, Entry] = {}
    folders, depth = [root], 0
    while folders:
        level = side_by_side(_children, [system] * len(folders), folders)
        fresh = {
            path: entry for found in level for path, entry in found.items() if path not in entries
        }
        entries, depth = entries | fresh, depth + 1
        folders = [path for path, entry in fresh.items() if entry.is_folder and enters(path, depth)]
    return entries


def with_sizes(
    system: FileSystem, entries: dict[str, Entry], matters: Callable[[str], bool]
) -> dict[str, Entry]:
    """With the sizes of the content, for the files that matter."""
    entries = _described(system, entries, matters)
    names = [name for name, entry in entries.items() if not entry.is_folder and matters(name)]
    sizes = measured([Unsized(system, name, entries[name]) for name in names])
    return entries | dict(zip(names, sizes, strict=True))


def _described(
    system: FileSystem, entries: dict[str, Entry], matters: Callable[[str], bool]
) -> dict[str, Entry]:
    """A web server's listing has only names."""
    names = [
        name
        for name, entry in entries.items()
        if entry.size is None and not entry.is_folder and matters(name)
    ]
    found = dict(zip(names, side_by_side(stat, [system] * len(names), names), strict=True))
    if folder := next((name for name, entry in found.items() if entry.is_folder), None):
        raise Damage(
            f"the server lists the folder {folder} as a file, with no final /, so what is in it "
            "would be missed. Name each folder in a pattern of its own"
        )
    return entries | found


def remote_glob(pattern: str, options: Options, for_folders: bool) -> list[Found]:
    """Files and folders. A part of the path that is the name of something stands for that alone.

    fsspec's own `glob` takes a listing that fails for an empty one.
    """
    from fsspec.utils import glob_translate

    system, path = FileSystem.of(pattern, options)
    system = at_its_commit(system, options)
    is_web = path.startswith(("http://", "https://"))
    parts = (path.partition("?")[0] if is_web else path.partition("?versionId=")[0]).split("/")
    for count in range(3 if is_web else 0, len(parts)):
        literal = "/".join(parts[: count + 1])
        if (
            "*" in parts[count]
            or "?" in parts[count]
            or ("[" in parts[count] and not _entry(system, literal))
        ):
            break
    else:
        # A web server does not tell a folder from the page that lists it.
        entry = Entry(None, None, True) if is_web and for_folders else _entry(system, path)
        return [] if entry is None else [Found(pattern, system, path, entry)]

    root, rest = "/".join(parts[:count]) or path[: path.startswith("/")], parts[count:]

    def matcher(depth: int) -> Callable[[str], object]:
        fixed = map(unescaped, parts[:count]) if is_web else parts[:count]
        wild = map(plain_pattern, rest[:depth]) if is_web else rest[:depth]
        pattern = re.compile(glob_translate("/".join([*map(glob.escape, fixed), *wild])))
        return lambda name: pattern.match(plain_path(name))

    def is_shown(name: str) -> bool:
        """Each hidden part needs one in the pattern. Paths in an archive start with no slash."""
        return f"/{name}".count("/.") <= f"/{path}".count("/.")

    def enters(folder: str, depth: int) -> bool:
        may_match = "**" in rest[:depth] or (depth < len(rest) and matcher(depth)(folder))
        return bool(may_match) and is_shown(folder)

    entries, matches = walk(system, root, enters), matcher(len(rest))
    names = (
        [path]
        if path in entries
        else [name for name in entries if matches(name) and is_shown(name)]
    )
    entries = _described(system, entries, set(names).__contains__)
    return [
        Found(_url_like(pattern, system, path, name), system, name, entries[name], pattern)
        for name in names
    ]


def _url_like(pattern: str, system: FileSystem, path: str, name: str) -> str:
    """The URL of a match, with the pattern's host and user, and the other links of its chain."""
    links = pattern.split("::")
    index = next((index for index, link in enumerate(links) if link.endswith(path)), 0)
    start = links[index].removesuffix(path)
    has_host = links[index].endswith(path) and (
        len(links) > 1 or not start.rstrip("/").endswith(":")
    )
    links[index] = start + name if has_host else system.url_of(name)
    return "::".join(links)


def patterns_of(given: Any) -> list[str]:
    single = isinstance(given, (str, bytes, os.PathLike))
    patterns = [os.fsdecode(pattern) for pattern in ([given] if single else given)]
    if not patterns:
        raise SourceError("the list of files is empty")
    return patterns


def root_of(pattern: str) -> str | None:
    """The folders before its first wildcard, as its matches begin. None if it has no wildcard."""
    is_local, root = "://" not in pattern, ""
    if not is_local and "::" in pattern:
        return None  # Each match ends in the path of its archive.
    for part in (os.path.expanduser(pattern) if is_local else pattern).split("/"):
        is_wild = re.search(r"[*?[{]" if is_local else r"[*[{]", part)
        if is_wild and not (is_local and os.path.lexists(root + part)):
            return root
        root += f"{part}/"
    return None


def _expanded(pattern: str) -> list[str]:
    if "{" not in pattern or (("://" not in pattern) and _local(os.path.expanduser(pattern))):
        return [pattern]
    from braceexpand import braceexpand

    # The library makes a list of each range before it gives the first name.
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern)
    is_huge = any(abs(int(first) - int(last)) >= MOST_EXPANSIONS for first, last in ranges)
    try:
        patterns = (
            [] if is_huge else list(islice(braceexpand(pattern, escape=False), MOST_EXPANSIONS + 1))
        )
    except ValueError:  # They are not in pairs.
        return [pattern]
    if is_huge or len(patterns) > MOST_EXPANSIONS:
        raise SourceError(
            f"the braces in {pattern} give over {MOST_EXPANSIONS:,} names; use a * instead"
        )
    return patterns


def match(given: Any, options: Options, kind: str = "file") -> list[Found]:
    """The files or folders of each pattern in turn, sorted. As in a shell, `*` passes over hidden names."""
    options = at_one_commit(options)

    def with_braces(pattern: str) -> list[Found]:
        patterns = _expanded(pattern)
        try:
            return each_of(partial(_match, options=options, kind=kind), patterns)
        except SourceError as error:
            if (
                patterns == [pattern]
                or is_transient(error)
                or not (found := _found(pattern, options, kind))
            ):
                raise
            return found  # Its braces are part of its name.

    def each_of(fn: Callable[[str], list[Found]], patterns: list[str]) -> list[Found]:
        is_remote = "://" in patterns[0]
        return list(
            chain.from_iterable(side_by_side(fn, patterns) if is_remote else map(fn, patterns))
        )

    return each_of(with_braces, patterns_of(given))


def _match(pattern: str, options: Options, kind: str) -> list[Found]:
    if found := _found(pattern, options, kind):
        return found
    folder = (
        kind == "file"
        and "*" not in pattern
        and (
            is_web_folder(pattern, options)
            if is_on_web(pattern)
            else _found(pattern, options, "directory")
        )
    )
    advice = f"; it is a folder, so try {os.path.join(pattern, '*')}" if folder else ""
    error = SourceError(f"no {kind} matches {pattern}{advice}")
    vars(error)["_is_no_match"] = True
    raise error


def is_web_folder(url: str, options: Options) -> bool:
    """Whether it is a folder's URL without its final slash. It takes a request to tell."""
    if not is_on_web(url) or re.search(r"[*?{]|/$", url):
        return False
    with reaching(url):
        entry = _entry(*FileSystem.of(url, options))
    return entry is not None and entry.is_folder


def _found(pattern: str, options: Options, kind: str) -> list[Found]:
    if "://" in pattern:
        with reaching(pattern):
            found = remote_glob(pattern, options, kind == "directory")
    else:
        # `glob` and `isdir` would take a lack of descriptors for a lack of files.
        os.close(os.open(os.devnull, os.O_RDONLY))
        paths = set(_local(os.path.expanduser(pattern)))
        found = [
            Found(path, *FileSystem.of(path, None), Entry(None, None, os.path.isdir(path)))
            for path in paths
        ]
    return sorted(
        (each for each in found if each.entry.is_folder == (kind == "directory")),
        key=lambda each: plain_path(each.url),
    )


def _local(pattern: str, folders: bool = False) -> list[str]:
    """As `glob.glob`, but a part that is the name of something stands for that alone."""
    if os.path.exists(pattern) or not glob.has_magic(pattern):
        return [pattern] if os.path.lexists(pattern) or not pattern else []
    above, name = os.path.split(pattern)
    found = []
    for folder in _local(above, folders=True):
        beat()
        if os.path.lexists(literal := os.path.join(folder, name)):
            found.append(literal)
        elif glob.has_magic(name):
            wanted = os.path.join(glob.escape(folder), name, *([""] if folders else []))
            found += glob.glob(wanted, recursive=True)
            if folders and name == "**" and not folder:
                found.append("")
    return found


def files_under(folder: str, options: Options) -> list[Found] | None:
    """The files in a folder at any depth, sorted; or None if it is no folder."""
    options = at_one_commit(options)
    if "://" not in folder:
        is_folder = os.path.isdir(os.path.expanduser(folder))
    else:
        is_folder = not re.search("[*{]|^https?:.*[^/]$|::", folder) and bool(
            _found(folder, options, "directory")
        )
    return _match(f"{folder.rstrip('/')}/**/*", options, "file") if is_folder else None


def new_listing() -> int:
    return time.time_ns()


def as_files(found: list[Found], compression: str | None) -> tuple[File, ...]:
    files, remote, listing = list[Unsized](), list[int](), new_listing()
    for url, system, path, entry, _ in found:
        beat()
        if system.is_local:
            with reaching(url):
                entry = entry_of(system, path)
        else:
            remote.append(len(files))
        name = path.partition("?")[0] if "://" in path or "?versionId=" in path else path
        files.append(Unsized(system, path, entry, compression_of(name, compression)))
    sizes = dict(zip(remote, measured([files[row] for row in remote]), strict=True))
    entries = (sizes.get(row, file.entry) for row, file in enumerate(files))
    return tuple(
        File(system, path, size or 0, compression, listing, version, each.pattern)
        for (system, path, _, compression), (size, version, _), each in zip(
            files, entries, found, strict=True
        )
    )


def find(patterns: Any, options: Options, compression: str | None) -> tuple[File, ...]:
    return as_files(match(patterns, options), compression)
