"""From the paths, URLs and globs that users give to the files that they mean."""

import glob
import os
import time
from typing import Any

from mploader.errors import SourceError
from mploader.graph.heartbeat import beat
from mploader.sources.io.compression import compression_of
from mploader.sources.io.damage import reaching
from mploader.sources.io.files import File, FileSystem, Options


def patterns_of(given: Any) -> list[str]:
    single = isinstance(given, (str, bytes, os.PathLike))
    patterns = [os.fsdecode(pattern) for pattern in ([given] if single else given)]
    if not patterns:
        raise SourceError("the list of files is empty")
    return patterns


def match(pattern: str, options: Options, kind: str = "file") -> list[str]:
    """The sorted paths or URLs of one `kind`. As in a shell, `*` passes over hidden names."""
    if "://" not in pattern:
        # `glob` and `isdir` would take a lack of descriptors for a lack of files.
        os.close(os.open(os.devnull, os.O_RDONLY))
        paths = _local(pattern := os.path.expanduser(pattern))
        found = {path for path in paths if os.path.isdir(path) == (kind == "directory")}
    else:
        system, path = FileSystem.of(pattern, options)
        with reaching(pattern):
            system.fs.invalidate_cache()
            entries = system.fs.glob(escaped := _escaped(system.fs, path), detail=True)
        hidden = path.count("/.")
        paths = [
            p for p, info in entries.items() if info["type"] == kind and p.count("/.") <= hidden
        ]
        outer = "".join(pattern.partition("::")[1:])  # As in zip://*.csv::archive.zip
        magic = glob.has_magic(escaped)
        found = {system.fs.unstrip_protocol(p) + outer if magic else pattern for p in paths}
    if not found:
        folder = kind == "file" and os.path.isdir(pattern)
        advice = f"; it is a folder, so try {os.path.join(pattern, '*')}" if folder else ""
        raise SourceError(f"no {kind} matches {pattern}{advice}")
    return sorted(found)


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


def _escaped(fs: Any, path: str) -> str:
    """The pattern for a URL's path, whose leading parts are literal for as long as they exist."""
    parts = path.split("/")
    for count, part in enumerate(parts, 1):
        if "*" in part or "?" in part or ("[" in part and not fs.exists("/".join(parts[:count]))):
            return "/".join([*map(glob.escape, parts[: count - 1]), *parts[count - 1 :]])
    return glob.escape(path)


def files_under(folder: str, options: Options) -> list[str] | None:
    """The sorted paths or URLs of all files in a folder, at any depth; None if it is no folder."""
    if "://" not in folder:
        folder = os.path.expanduser(folder)
        return match(os.path.join(folder, "**", "*"), options) if os.path.isdir(folder) else None
    system, path = FileSystem.of(folder, options)
    with reaching(folder):
        if (
            "*" in path
            or "::" in folder
            or str(system.fs.protocol).count("http")
            or not system.fs.isdir(path)
        ):
            return None
    return match(f"{folder.rstrip('/')}/**", options)


def new_listing() -> int:
    return time.time_ns()


def find(patterns: Any, options: Options, compression: str | None) -> tuple[File, ...]:
    """The files of each pattern in turn."""
    files, listing = [], new_listing()
    for url in (url for pattern in patterns_of(patterns) for url in match(pattern, options)):
        system, path = FileSystem.of(url, options)
        beat()
        with reaching(url):
            size = system.fs.size(path)
        files.append(File(system, path, size, compression_of(path, compression), listing))
    return tuple(files)
