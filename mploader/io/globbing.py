"""From the paths, URLs and globs that users give to the files that they mean."""

import glob
import os
import re
import time
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from typing import Any

from mploader.errors import SourceError
from mploader.graph.heartbeat import beat
from mploader.io.compression import compression_of
from mploader.io.damage import is_transient, reaching
from mploader.io.files import File
from mploader.io.remote.access import side_by_side
from mploader.io.remote.file_system import FileSystem, Options
from mploader.io.remote.services import Entry
from mploader.io.remote_glob import Found, remote_glob

MOST_EXPANSIONS = 1_000_000


def patterns_of(given: Any) -> list[str]:
    single = isinstance(given, (str, bytes, os.PathLike))
    patterns = [os.fsdecode(pattern) for pattern in ([given] if single else given)]
    if not patterns:
        raise SourceError("the list of files is empty")
    return patterns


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
        and not pattern.startswith("http")
        and _found(pattern, options, "directory")
    )
    advice = f"; it is a folder, so try {os.path.join(pattern, '*')}" if folder else ""
    raise SourceError(f"no {kind} matches {pattern}{advice}")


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
        key=lambda each: each.url,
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
    files, listing = [], new_listing()
    for url, system, path, (size, version, _) in found:
        beat()
        with reaching(url):
            size = os.path.getsize(path) if size is None else size
        name = path.partition("?")[0] if "://" in path or "?versionId=" in path else path
        files.append(File(system, path, size, compression_of(name, compression), listing, version))
    return tuple(files)


def find(patterns: Any, options: Options, compression: str | None) -> tuple[File, ...]:
    return as_files(match(patterns, options), compression)
