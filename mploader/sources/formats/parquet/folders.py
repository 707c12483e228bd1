"""The data files of Parquet folders and tables, and the columns that hive partitions keep in their paths.

pyarrow's own parser of those paths changes values: it reads `007` as 7 and `0x10` as 16, and refuses a
column of nothing but nulls. It also imports pandas, which costs 50 MB.
"""

import datetime
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from mploader.errors import SourceError
from mploader.io.damage import is_transient
from mploader.io.files import File
from mploader.io.globbing import Found, as_files, files_under, is_web_folder, match, patterns_of
from mploader.io.remote.access import side_by_side
from mploader.io.remote.file_system import FileSystem, Options
from mploader.io.remote.services import Entry
from mploader.io.web_paths import plain_path
from mploader.sources.formats.parquet.schemas import parsed
from mploader.sources.formats.parquet.table_logs import DeltaTable, delta_roots, read_delta
from mploader.terminal import printable, without_secrets

_NOT_DATA = (".md", ".txt", ".json", ".yaml", ".yml", ".crc", ".html", ".py", ".log", "_$folder$")
_SHARD_OF_SPLIT = re.compile(
    r"/(train|test|validation|valid|val|dev|eval)-\d+-of-\d+[-\w]*(\.\w+)$"
)
_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGERS = {"int32": (-1 << 31, 1 << 31), "int64": (-1 << 63, 1 << 63), "uint64": (0, 1 << 64)}
_PYTHON_TYPES = {int: "int64", float: "float64", str: "string", bool: "bool"}
_PYTHON_TYPES |= {datetime.date: "date32", datetime.datetime: "timestamp[us]"}

Partition = dict[str, str | None]


class Paths(NamedTuple):
    """The arguments of `from_parquet` that say where its files are."""

    patterns: list[str]
    options: Options
    partitioning: str | Mapping[str, Any] | None
    all_files: bool
    is_list: bool

    @classmethod
    def of(cls, paths: Any, options: Options, partitioning: Any, all_files: bool) -> "Paths":
        if not (
            partitioning is None or partitioning == "hive" or isinstance(partitioning, Mapping)
        ):
            raise ValueError(
                f'partitioning must be "hive", or a dict from columns to types, not {partitioning!r}'
            )
        is_list = not isinstance(paths, (str, bytes, os.PathLike))
        return cls(patterns_of(paths), options, partitioning, all_files, is_list)


class Listing(NamedTuple):
    files: list[File]
    partitions: Any
    """A record batch with a row for each file."""
    declared: list[Any]
    """For each file, the schema of its Delta table, or None."""
    follows_log: bool
    """Whether a Delta table's log made it differ from the files that are there."""


class _Match(NamedTuple):
    """What one pattern stands for."""

    found: list[Found]
    folder: str | None
    """Its path, if it is a folder."""
    tables: list[str]
    """The roots of the Delta tables that its files are in."""


def find_parquet(
    given: Paths, pick: Callable[[str, str | None, list[Found]], list[Found]] | None = None
) -> Listing:
    """`pick` chooses the data files, given a pattern, its path if it is a folder, and its files."""
    patterns, tables = given.patterns, dict[tuple[str, str], DeltaTable]()
    found, partitions, declared = list[Found](), list[Partition](), list[Any]()
    follows_log = False
    matches = side_by_side(_match, patterns, [given] * len(patterns))
    for pattern, (there, folder, roots) in zip(patterns, matches, strict=True):
        system = there[0].system
        if pick is None and folder is not None:
            _refuse_saved(pattern, there)
        there = pick(pattern, folder, there) if pick else data_files(folder, there)
        current: dict[str, tuple[Found, Partition, Any]] = {}
        for root in roots:
            if (key := (repr(system), root)) not in tables:
                tables[key] = read_delta(system, root)
            current |= _current_files(tables[key], system, there, folder)
        prefixes = tuple(f"{root}/" for root in roots)
        entries = [
            (each, Partition(), None) for each in there if not each.path.startswith(prefixes)
        ]
        if current:
            entries = sorted(
                [*entries, *current.values()], key=lambda entry: plain_path(entry[0].path)
            )
        if not entries:
            raise SourceError(
                f"{printable(without_secrets(pattern))} has no "
                + ("files that are part of its Delta table" if roots else "data files")
            )
        if folder is not None:
            _refuse_splits(pattern, [entry[0].path for entry in entries])
        follows_log |= [entry[0] for entry in entries] != there
        for each, logged, schema in entries:
            found.append(each)
            partitions.append(_in_path(each, pattern, folder, given) | logged)
            declared.append(schema)
    types = {field.name: field.type for table in tables.values() for field in table.schema}
    columns = _partition_columns(found, partitions, given.partitioning, types)
    return Listing(list(as_files(found, None)), columns, declared, follows_log)


def _refuse_saved(folder: str, found: list[Found]) -> None:
    names = {each.path.rpartition("/")[2] for each in found}
    if {"state.json", "dataset_info.json"} <= names and any(n.endswith(".arrow") for n in names):
        shown = printable(without_secrets(folder))
        raise SourceError(f"{shown} holds what save_to_disk writes; read that with from_arrow")


def _refuse_splits(folder: str, paths: list[str]) -> None:
    """Read as a whole, a folder that `push_to_hub` wrote would train on its held-out rows."""
    shards = {found[1]: found[2] for found in map(_SHARD_OF_SPLIT.search, paths) if found}
    if "train" in shards and len(shards) > 1:
        shown, suffix = printable(without_secrets(folder)).rstrip("/"), shards["train"]
        raise SourceError(
            f"{shown} holds the splits {', '.join(sorted(shards))}. Name one, as in "
            f"'{shown}/**/train-*{suffix}', or all of them with '{shown}/**/*{suffix}'"
        )


def _match(pattern: str, given: Paths) -> _Match:
    """Files that are named one by one are read whatever a log says, as an earlier version may be."""
    found, options = files_under(pattern, given.options), given.options
    path = FileSystem.of(os.path.expanduser(pattern), options)[1].rstrip("/")
    if found is None:
        try:
            found = match(pattern, options)
        except SourceError as error:
            if is_transient(error) or not is_web_folder(pattern, options):
                raise
            return _match(f"{pattern}/", given)
        magic = re.search(r"[*\[]" if "://" in path else r"[*\[?]", path)
        if magic is None or [each.path for each in found] == [path]:
            return _Match(found, None, [])
        top = path[: magic.start()].partition("{")[0].rpartition("/")[0]
        return _Match(found, None, [] if given.all_files else delta_roots(found, top))
    return _Match(found, path, [] if given.all_files else delta_roots(found, path))


def data_files(root: str | None, found: list[Found]) -> list[Found]:
    """Spark, Hive and pyarrow all keep their own notes under names that start with `_`."""
    if root is None:
        return found

    def is_data(path: str) -> bool:
        parts = plain_path(path).removeprefix(plain_path(root)).split("/")
        is_hidden = any(part.startswith("_") and "=" not in part for part in parts)
        return not (is_hidden or path.lower().endswith(_NOT_DATA))

    return [each for each in found if is_data(each.path)]


def _current_files(
    table: DeltaTable, system: FileSystem, there: list[Found], folder: str | None
) -> dict[str, tuple[Found, Partition, Any]]:
    """Of a folder, also those that were not found: they are new, or else an error."""
    listed = {table.name_of(each.path): each for each in there}
    current = {}
    for name, partition in table.partitions.items():
        path = table.path_of(name)
        if name in listed:
            current[path] = listed[name], partition, table.schema
        elif folder is not None and plain_path(path).startswith(plain_path(f"{folder}/")):
            url = path if system.is_local else without_secrets(system.url_of(path))
            current[path] = (
                Found(url, system, path, Entry(None, None, False)),
                partition,
                table.schema,
            )
    return current


def _folders_of(path: str, root: str = "") -> list[str]:
    below = path.removeprefix(root)
    if "://" in path:  # A URL escapes once more what the folder's name has escaped.
        below = unquote(below.partition("?")[0])
    return below.split("/")[:-1]


def _pairs(folders: list[str]) -> Partition:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}


def _in_path(file: Found, pattern: str, folder: str | None, given: Paths) -> Partition:
    """A folder such as `lr=0.1` far above the files says where they are, and not what they hold."""
    if given.partitioning == "hive":
        return _pairs(_folders_of(file.path))
    if folder is not None:
        return _pairs(_folders_of(file.path, folder))
    if not given.is_list and file.url == os.path.expanduser(pattern):
        return {}
    # The working directory is no part of a relative path.
    folders = _folders_of(file.url if file.system.is_local else file.path)
    plain = [row for row, name in enumerate(folders) if "=" not in name]
    return _pairs(folders[max(plain, default=-1) + 1 :])


def _partition_columns(
    found: list[Found], partitions: list[Partition], partitioning: Any, declared: dict[str, Any]
) -> Any:
    """Also those further up that tell the files apart, and those that `partitioning` names."""
    import pyarrow

    asked = dict(partitioning) if isinstance(partitioning, Mapping) else {}
    whole = [_pairs(_folders_of(each.path)) for each in found]
    own_keys, columns = {key for partition in partitions for key in partition}, {}
    for key in dict.fromkeys(key for each in (*whole, *partitions) for key in each):
        values = [
            own.get(key, above.get(key)) for own, above in zip(partitions, whole, strict=True)
        ]
        if key in own_keys or key in asked or len(set(values)) > 1:
            columns[key] = _typed(key, values, asked.get(key, declared.get(key)))
    if unknown := [key for key in asked if key not in columns]:
        raise SourceError(
            f"partitioning names {unknown[0]!r}, but the paths have {printable(list(columns))}"
        )
    return pyarrow.record_batch(list(columns.values()), names=list(columns))


def _typed(key: str, values: Sequence[str | None], kind: Any) -> Any:
    import pyarrow

    try:
        kind = _integer_type(values) or "string" if kind is None else _PYTHON_TYPES.get(kind, kind)
        return parsed(pyarrow.array(values, pyarrow.string()), kind)
    except (pyarrow.ArrowException, TypeError, ValueError) as error:
        raise SourceError(
            printable(f"partitioning: the partition column {key!r} cannot be {kind}: {error}")
        ) from None


def _integer_type(values: Sequence[str | None]) -> str | None:
    """The narrowest of `_INTEGERS`, if each value is an integer that would be written as it is."""
    texts = {value for value in values if value is not None}
    if not all(re.fullmatch(r"0|-?[1-9][0-9]{0,19}", text) for text in texts):
        return None
    least, most = min(map(int, texts), default=0), max(map(int, texts), default=0)
    return next(
        (name for name, (low, end) in _INTEGERS.items() if low <= least and most < end), None
    )
