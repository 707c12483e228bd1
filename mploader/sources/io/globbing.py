"""From the paths, URLs and globs that users give to the files that they mean."""

import glob
import os
from typing import Any

from mploader.errors import SourceError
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
        pattern = os.path.expanduser(pattern)
        paths = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
        found = {path for path in paths if os.path.isdir(path) == (kind == "directory")}
    else:
        system, path = FileSystem.of(pattern, options)
        with reaching(pattern):
            system.fs.invalidate_cache()
            entries = system.fs.glob(path, detail=True)
        hidden = path.count("/.")
        paths = [
            p for p, info in entries.items() if info["type"] == kind and p.count("/.") <= hidden
        ]
        outer = "".join(pattern.partition("::")[1:])  # As in zip://*.csv::archive.zip
        magic = glob.has_magic(path)
        found = {system.fs.unstrip_protocol(p) + outer if magic else pattern for p in paths}
    if not found:
        folder = kind == "file" and os.path.isdir(pattern)
        advice = f"; it is a folder, so try {os.path.join(pattern, '*')}" if folder else ""
        raise SourceError(f"no {kind} matches {pattern}{advice}")
    return sorted(found)


def find(patterns: Any, options: Options, compression: str | None) -> tuple[File, ...]:
    """The files of each pattern in turn."""
    files = []
    for url in (url for pattern in patterns_of(patterns) for url in match(pattern, options)):
        system, path = FileSystem.of(url, options)
        with reaching(url):
            size = system.fs.size(path)
        files.append(File(system, path, size, compression_of(path, compression)))
    return tuple(files)
