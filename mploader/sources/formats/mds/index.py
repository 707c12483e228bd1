"""Reading `index.json`, which is not taken on trust, and finding the shards that it lists."""

import dataclasses
import hashlib
from collections import Counter
from contextlib import suppress
from functools import cache, partial
from typing import Annotated, Any, NamedTuple
from urllib.parse import quote

import msgspec

from mploader.errors import SourceError
from mploader.graph.measuring.heartbeat import beat
from mploader.io.damage import Damage, Refusal, reaching
from mploader.io.files import File
from mploader.io.globbing import Found, as_files, entry_of, find, is_no_match, patterns_of
from mploader.io.placeholders import refuse_placeholder
from mploader.io.remote.access import side_by_side
from mploader.io.remote.fetching import listing, stat
from mploader.io.remote.file_system import FileSystem, Options
from mploader.io.remote.services import Entry
from mploader.io.web_paths import is_on_web
from mploader.sources.formats.column_names import column_indices
from mploader.sources.formats.mds import INDEX
from mploader.sources.formats.mds.encodings import PICKLE, decoder_of
from mploader.sources.formats.mds.shard import Columns, Shard

_VERSION = 2
_COMPRESSIONS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2"}

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _FileInfo(msgspec.Struct):
    basename: str
    bytes: _Count
    hashes: dict[str, str] = {}


class _ShardInfo(msgspec.Struct):
    """The shards of MosaicML's other formats lack the fields of columns."""

    format: str
    samples: _Count
    raw_data: _FileInfo
    version: int = _VERSION
    zip_data: _FileInfo | None = None
    compression: str | None = None
    column_names: tuple[str, ...] = ()
    column_encodings: tuple[str, ...] = ()
    column_sizes: tuple[_Count | None, ...] = ()


class _IndexInfo(msgspec.Struct):
    version: int
    shards: list[_ShardInfo]


class Listing(NamedTuple):
    files: tuple[File, ...]
    shards: tuple[Shard, ...]
    digest: str
    """Of each shard's number of samples, and of the hashes that its writer took."""


def list_shards(path: Any, options: Options, wanted: tuple[str, ...] | None) -> Listing:
    try:
        indexes = find(list(map(_index_in, patterns_of(path))), options, None)
    except SourceError as error:
        if not is_no_match(error):
            raise
        raise SourceError(
            f"{error}. Name the folder that holds an {INDEX}, such as that of one split, or a glob "
            "of such folders. MosaicML's writer adds that file last, when it has finished"
        ) from None
    files, shards, digest = list[File](), list[Shard](), hashlib.sha256()
    selected = cache(partial(_selected, wanted))  # So that shards share one object.
    for index, infos in zip(indexes, side_by_side(_read, indexes), strict=True):
        with reaching(index):
            shards += [Shard(i.samples, i.raw_data.bytes, selected(_columns(i))) for i in infos]
            files += _files_of(index, infos)
        for info in infos:
            digest.update(ascii((info.samples, sorted(info.raw_data.hashes.items()))).encode())
    if not shards:
        raise SourceError(f"{indexes[0]} lists no shards")
    return Listing(tuple(files), tuple(shards), digest.hexdigest()[:8])


def _index_in(folder: str) -> str:
    """A URL's query, and the archive that a folder is in, stay at the end."""
    mark = "?" if is_on_web(folder) else "::" if "://" in folder.partition("::")[0] else "\0"
    base, mark, rest = folder.partition(mark)
    if base.rpartition("/")[2] == INDEX:
        return folder
    return f"{base.removesuffix('/')}/{INDEX}{mark}{rest}" if base else INDEX


def _read(index: File) -> list[_ShardInfo]:
    with reaching(index):
        with index.raw() as stream:
            refuse_placeholder(data := stream.read())
        try:
            found = msgspec.json.decode(data, type=_IndexInfo)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise Damage(f"it is damaged, or no index of MDS shards: {error}") from None
        if others := {found.version, *(info.version for info in found.shards)} - {_VERSION}:
            raise Refusal(f"it is of version {min(others)}, and from_mds reads version {_VERSION}")
        for info in found.shards:
            _check(info)
        counts = Counter(_relative(info.raw_data.basename) for info in found.shards)
        if twice := [name for name, count in counts.items() if count > 1]:
            raise Damage(
                f"it lists {twice[0]} more than once. If it was merged from folders of the same "
                "name, give from_mds a list or a glob of those folders"
            )
        return found.shards


def _check(info: _ShardInfo) -> None:
    name, count, nbytes = info.raw_data.basename, len(info.column_names), info.raw_data.bytes
    if info.format != "mds":
        reader = "from_jsonl" if info.format == "json" else "from_csv"
        raise Refusal(f"its shards are of the format {info.format!r}, not MDS; try {reader}")
    if not 0 < count == len(info.column_encodings) == len(info.column_sizes):
        raise Damage(f"the names, encodings and sizes of the columns of {name} do not go together")
    if len(set(info.column_names)) < count:
        raise Damage(f"two columns of {name} have the same name")
    if 5 * info.samples > nbytes:  # Each has an offset, and at least one byte.
        raise Damage(f"{name} cannot hold {info.samples:,} samples in {nbytes:,} bytes")
    if nbytes >> 32:
        raise Damage(f"{name} is over 4 GiB, which no offset reaches; write it with a size_limit")


def _columns(info: _ShardInfo) -> Columns:
    return Columns(info.column_names, info.column_encodings, info.column_sizes)


def _selected(wanted: tuple[str, ...] | None, columns: Columns) -> Columns:
    names, encodings = wanted or columns.names, columns.encodings
    fields = dict(zip(names, column_indices(columns.names, names), strict=True))
    readable = [name for name, at in fields.items() if decoder_of(encodings[at])]
    for name, at in fields.items():
        if name in readable:
            continue
        others = readable or [
            other for other, kind in zip(columns.names, encodings, strict=True) if decoder_of(kind)
        ]
        advice = f" To leave it out, pass columns={others}." * bool(others)
        if encodings[at] != PICKLE:
            raise Refusal(
                f"the column {name!r} has the unknown encoding {encodings[at]!r}.{advice}"
            )
        raise Refusal(
            f"the column {name!r} is pickled, and loading it could run any code.{advice} If you trust "
            f'the data, replace "{PICKLE}" by "bytes" in {INDEX}, and call pickle.loads in a map.'
        )
    return columns._replace(wanted=tuple(fields.items()))


def _relative(name: str) -> str:
    """A merged index has subfolders in its names."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if (
        not parts
        or name.startswith("/")
        or ".." in parts
        or any(map(name.count, ("\\", "\0", "://")))
    ):
        raise Damage(f"it names the shard {name!r}, which is not inside its folder")
    return "/".join(parts)


def _beside(index: File, name: str) -> str:
    """A signature in the index's URL may be one for the whole folder."""
    if not is_on_web(index.path):
        return index.path.removesuffix(INDEX) + _relative(name)
    base, mark, query = index.path.partition("?")
    return f"{base.removesuffix(INDEX)}{quote(_relative(name))}{mark}{query}"


def _compression(info: _ShardInfo) -> str | None:
    """None also for one that cannot be read. A level may follow its name."""
    return _COMPRESSIONS.get((info.compression or "").partition(":")[0]) if info.zip_data else None


def _files_of(index: File, infos: list[_ShardInfo]) -> list[File]:
    """The compressed file of each shard if that is there, and else the plain one.

    MosaicML's reader unpacks shards beside their compressed files. That must not change the order.
    """
    system, raw = index.system, [_beside(index, info.raw_data.basename) for info in infos]
    packed = {
        row: _beside(index, info.zip_data.basename)
        for row, info in enumerate(infos)
        if info.zip_data and _compression(info)
    }
    entries = _entries(system, list(packed.values()))
    packed = {row: path for row, path in packed.items() if path in entries}
    paths = [packed.get(row, path) for row, path in enumerate(raw)]
    entries |= _entries(system, [path for path in paths if path not in entries])
    if missing := [info for info, path in zip(infos, paths, strict=True) if path not in entries]:
        raise _missing(missing, len(infos))
    found = [Found(system.url_of(path), system, path, entries[path]) for path in paths]
    return [
        dataclasses.replace(file, compression=_compression(infos[row]) if row in packed else None)
        for row, file in enumerate(as_files(found, "infer"))
    ]


def _missing(infos: list[_ShardInfo], total: int) -> Damage:
    first = infos[0]
    if first.zip_data and not _compression(first):
        return Refusal(
            f"{first.zip_data.basename} is compressed with {first.compression}, and from_mds reads "
            f"{', '.join(_COMPRESSIONS)}. Unpack it to {first.raw_data.basename}, and the others alike"
        )
    return Damage(
        f"{len(infos):,} of its {total:,} shards are missing, such as "
        f"{(first.zip_data or first.raw_data).basename}. Copy the whole dataset; the local folder of "
        "a StreamingDataset has only the shards that it has fetched, so name its remote one"
    )


def _entries(system: FileSystem, paths: list[str]) -> dict[str, Entry]:
    """Of those that are there. A store lists a thousand in one request, if the user may list it."""
    listed: dict[str, Entry] | None = None
    if paths and not (system.is_local or is_on_web(paths[0])):
        folders = list({path.rpartition("/")[0] for path in paths})
        try:
            listings = side_by_side(partial(listing, system), folders)
            listed = {path: entry for each in listings for path, entry in each.items()}
        except (FileNotFoundError, SourceError) as error:
            if isinstance(error, SourceError) and "answered 403" not in str(error):
                raise

    def entry(path: str) -> Entry | None:
        beat()
        with suppress(FileNotFoundError, NotADirectoryError):
            return entry_of(system, path) if system.is_local else stat(system, path)
        return None

    each: Any = map if system.is_local else side_by_side
    found = each(entry, paths) if listed is None else map(listed.get, paths)
    return {path: one for path, one in zip(paths, found, strict=True) if one is not None}
