"""The data files of a Parquet folder, and the columns that hive partitions keep in their paths.

pyarrow's own parser of those paths gives other values: it reads `0x10` as 16, and refuses a column of
nothing but nulls. It also imports pandas, which costs 50 MB.
"""

import os
import re
import warnings
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from mploader.errors import SourceError
from mploader.io.files import File
from mploader.io.globbing import Found, as_files, files_under, find, patterns_of
from mploader.io.remote.access import side_by_side
from mploader.io.remote.file_system import FileSystem, Options
from mploader.terminal import printable

_NOT_DATA = (".md", ".txt", ".json", ".yaml", ".yml", ".crc", ".html", ".py", ".log", "_$folder$")
_NULL = "__HIVE_DEFAULT_PARTITION__"

Partition = dict[str, Any]


def find_parquet(
    paths: Any, options: Options, hive: bool
) -> tuple[list[File], list[Partition], list[str]]:
    """The files, each one's partition columns, and the names of those that were not asked for."""
    files, partitions, left_out = list[File](), list[dict[str, str]](), dict[str, None]()
    patterns = patterns_of(paths)
    for root, found in side_by_side(_files_of, patterns, [options] * len(patterns)):
        in_paths = hive or root is not None
        partitions += [
            _in_folders(file, "" if hive else root or "") if in_paths else {} for file in found
        ]
        files += found
    keys = [_in_folders(file) for file in files]
    for key in dict.fromkeys(key for each in keys for key in each):
        if len({each.get(key) for each in keys}) > 1 and not any(key in own for own in partitions):
            left_out[key] = None
    return files, _typed(partitions), list(left_out)


def _files_of(pattern: str, options: Options) -> tuple[str | None, tuple[File, ...]]:
    """The path of the folder, if it is one, and the files."""
    if (found := files_under(pattern, options)) is None:
        return None, find(pattern, options, None)
    root = FileSystem.of(os.path.expanduser(pattern), options)[1].rstrip("/")
    return root, as_files(_data_files(pattern, root, found), None)


def _data_files(folder: str, root: str, found: list[Found]) -> list[Found]:
    """Spark, Hive and pyarrow all keep their own notes under names that start with `_`."""
    below = [each.path.removeprefix(root).split("/") for each in found]
    if any("_delta_log" in parts for parts in below):
        warnings.warn(
            f"{printable(folder)} is a Delta table, whose folder may hold files that are no longer part "
            "of it. They are read too. Pass DeltaTable(path).file_uris() to leave them out.",
            stacklevel=2,
        )
    data = [
        each
        for each, parts in zip(found, below, strict=True)
        if not (
            any(part.startswith("_") and "=" not in part for part in parts)
            or each.path.lower().endswith(_NOT_DATA)
        )
    ]
    if not data:
        raise SourceError(f"the folder {folder} has no data files")
    return data


def _in_folders(file: File, root: str = "") -> dict[str, str]:
    path = file.path.removeprefix(root)
    if "://" in file.path:  # A URL escapes once more what the folder's name has escaped.
        path = unquote(path.partition("?")[0])
    pairs = (part.split("=", 1) for part in path.split("/")[:-1] if "=" in part)
    return {unquote(key): unquote(value) for key, value in pairs}


def _typed(partitions: Sequence[dict[str, str]]) -> list[Partition]:
    """As pyarrow has it, a column holds integers if all its values are, and else text."""
    typed: list[Partition] = [{} for _ in partitions]
    for key in dict.fromkeys(key for partition in partitions for key in partition):
        values = [partition.get(key, _NULL) for partition in partitions]
        is_integer = all(
            value == _NULL or (re.fullmatch(r"-?[0-9]{1,10}", value) and abs(int(value)) < 1 << 31)
            for value in values
        )
        for own, value in zip(typed, values, strict=True):
            own[key] = None if value == _NULL else int(value) if is_integer else value
    return typed
