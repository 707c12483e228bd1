"""What a URL or a remote glob names. fsspec's own `glob` takes a listing that fails for an empty one."""

import glob
import re
from collections.abc import Callable
from typing import NamedTuple

from mploader.io.remote.access import side_by_side
from mploader.io.remote.fetching import listing, stat
from mploader.io.remote.file_system import FileSystem, Options
from mploader.io.remote.services import Entry


class Found(NamedTuple):
    url: str
    system: FileSystem
    path: str
    entry: Entry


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
    """A web server's listing has only names."""
    names = [
        name
        for name, entry in entries.items()
        if entry.size is None and not entry.is_folder and matters(name)
    ]
    return entries | dict(zip(names, side_by_side(stat, [system] * len(names), names), strict=True))


def remote_glob(pattern: str, options: Options, for_folders: bool) -> list[Found]:
    """Files and folders. A part of the path that is the name of something stands for that alone."""
    from fsspec.utils import glob_translate

    system, path = FileSystem.of(pattern, options)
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
        return re.compile(
            glob_translate("/".join([*map(glob.escape, parts[:count]), *rest[:depth]]))
        ).match

    def enters(folder: str, depth: int) -> bool:
        return "**" in rest[:depth] or (depth < len(rest) and bool(matcher(depth)(folder)))

    entries, matches, hidden = walk(system, root, enters), matcher(len(rest)), path.count("/.")
    names = (
        [path]
        if path in entries
        else [name for name in entries if matches(name) and name.count("/.") <= hidden]
    )
    entries = with_sizes(system, entries, set(names).__contains__)
    return [
        Found(_url_like(pattern, system, path, name), system, name, entries[name]) for name in names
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
