"""Choosing the source for a TARGET that is the path or URL of data."""

import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import PurePosixPath
from urllib.parse import parse_qsl, unquote

import click

from mploader.cli import array_target
from mploader.cli.media import SOUND_EXTENSIONS, VIDEO_EXTENSIONS
from mploader.dataset.dataset import Dataset
from mploader.errors import SourceError
from mploader.io.damage import is_transient, reaching
from mploader.io.files import File
from mploader.io.globbing import files_under, find, is_no_match
from mploader.sources.arrays.stored import ZARR_FILES
from mploader.sources.formats.arrow.folders import STATE
from mploader.sources.formats.images import kinds
from mploader.sources.formats.mds import INDEX
from mploader.store.format.folder import MANIFEST, Folder, part_name

_MEDIA = VIDEO_EXTENSIONS + SOUND_EXTENSIONS
_ARROW = (".arrow", ".arrows", ".feather", ".ipc")
_SOURCES: dict[str, Callable[[str], Dataset]] = {
    ".txt": Dataset.from_text,
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], Dataset.from_jsonl),
    **dict.fromkeys([".csv", ".tsv"], Dataset.from_csv),
    ".parquet": Dataset.from_parquet,
    **dict.fromkeys(_ARROW, Dataset.from_arrow),
    **dict.fromkeys([".tfrecord", ".tfrecords"], Dataset.from_tfrecord),
    **dict.fromkeys([".tar", ".tgz"], Dataset.from_tar),
    ".npy": Dataset.from_npy,
    **dict.fromkeys(_MEDIA, Dataset.list_files),
}
_HUB = re.compile(
    r"(?:hf://|https://huggingface\.co/)datasets/(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>(?:refs/(?:convert|pr)/)?[^/]+))?/?"
)
_HUB_OPTIONS = ("config", "split", "revision")
_MOST_NAMED, _HEAD_BYTES = 6, 1024


def dataset_at(target: str) -> Dataset:
    path, query = _without_query(target)
    if hub := _HUB.fullmatch(path):
        return _from_hub(hub["repo"], hub["revision"], query)
    if array := array_target.split(path):
        return array_target.arrays_in(array[0] + query, array[1])
    name = path.rpartition("/")[2]
    if name.endswith(".py"):
        raise click.UsageError(f"name the pipeline too, as in {path}:dataset")
    if query and not name:  # Of all folders, only those of MDS are read under a signature.
        return Dataset.from_mds(target)
    if os.path.isdir(os.path.expanduser(path)) or not name:
        return _from_folder(path)
    if name == INDEX and _is_mds_index(find(target, None, None)[0]):
        return Dataset.from_mds(target)
    if name in (STATE, *ZARR_FILES):
        raise click.UsageError(f"{target} only describes the data; name the folder that it is in")
    inner = re.match(rf"(.*(?:{'|'.join(map(re.escape, array_target.HDF5))}))/(.+)", path)
    if inner and os.path.isfile(inner[1]):
        raise click.UsageError(f"put a colon before an array, as in {inner[1]}:{inner[2]}")
    # The data of `zip://*.csv::a.zip` is named before its archive.
    links = path.split("::") if "://" in path else [path]
    for extension in filter(None, map(_extension, links)):
        return _SOURCES[extension](target)
    if ".mds" in PurePosixPath(name).suffixes:
        raise click.UsageError(f"{target} is an MDS shard; name the folder of its {INDEX}")
    if "://" in path and not (query or re.search(r"[.*[{]", name)):
        return _from_folder(f"{path}/")
    raise click.UsageError(
        f"cannot tell what {target} is; give file.py:name, module:name, hf://datasets/OWNER/NAME, "
        f"a folder of data or of Zarr, the {INDEX} files of MDS shards, or a file ending in "
        + " ".join([*_SOURCES, *array_target.HDF5])
    )


def _without_query(target: str) -> tuple[str, str]:
    """In other paths than these, a question mark is a wildcard."""
    query = re.search(r"(?:https?://[^?]*|://[^?]*(?=\?\w+=))(\?.*)", target)
    return (target[: query.start(1)], query[1]) if query else (target, "")


def _extension(path: str) -> str | None:
    """Its last one that a source reads. Shards are often named like train.tfrecord-00001-of-00100."""
    suffixes = (each.partition("-")[0] for each in reversed(PurePosixPath(path.lower()).suffixes))
    return next((suffix for suffix in suffixes if suffix in _SOURCES), None)


def _from_hub(repo: str, revision: str | None, query: str) -> Dataset:
    options = {"revision": unquote(revision)} if revision else {}
    for name, value in parse_qsl(query[1:].replace("+", "%2B"), keep_blank_values=True):
        if name not in _HUB_OPTIONS or name in options or not value:
            raise click.UsageError(
                f"cannot use {name!r} there; write 'hf://datasets/{repo}@REVISION?config=NAME"
                "&split=NAME', or leave out any of the three. A token goes into HF_TOKEN"
            )
        options[name] = value
    try:
        return Dataset.from_hub(repo, **options)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    except SourceError as error:
        if wanted := re.search(r"Pass one of these as (config|split)", str(error)):
            raise click.UsageError(f"{error}. Here, that is ?{wanted[1]}=NAME") from None
        raise


def _is_mds_index(file: File | None) -> bool:
    """Other data may have a file of that name too."""
    if file is None:
        return False
    with reaching(file), file.raw(peek=True) as stream:
        return b'"shards"' in stream.read(_HEAD_BYTES)


def _from_folder(path: str) -> Dataset:
    """Most kinds have a file of a known name, which is found even where nothing can be listed."""
    with reaching(folder := Folder.at(path, None)):
        if folder.file(MANIFEST):
            return Dataset.load(path, stand_ins=True)  # No code of the user's has run.
        if ".parquet" in PurePosixPath(path.lower()).suffixes:
            return Dataset.from_parquet(path)
        is_mds = _is_mds_index(folder.file(INDEX))
        is_saved = folder.file(STATE) and folder.file("dataset_info.json")
        is_zarr = any(map(folder.file, ZARR_FILES))
    if is_mds:
        return Dataset.from_mds(path)
    if is_saved:
        return Dataset.from_arrow(path)
    if is_zarr:
        return array_target.arrays_in(path, None)
    try:
        found = files_under(path, None) or []
    except SourceError as error:
        if not is_no_match(error):
            raise
        found = []
    # By their paths within the folder.
    urls = {each.path.removeprefix(folder.path).lstrip("/"): each.url for each in found}
    return _by_content(path, urls)


def _by_content(path: str, urls: dict[str, str]) -> Dataset:
    if part_name(0) in urls:
        return Dataset.load(path)  # Which says that the store is unfinished.
    if parts := _datasets_below(urls):
        first = os.path.join(path, parts[0])
        raise _unplaced(path, urls, f"Name one of the datasets {_some(parts)}, as in {first}")
    if any(name.endswith(".parquet") for name in urls):
        return Dataset.from_parquet(path)
    if tables := [url for name, url in urls.items() if name.lower().endswith(_ARROW)]:
        return Dataset.from_arrow(tables)
    suffixes = Counter(PurePosixPath(name).suffix.lower() for name in urls)
    images = sum(suffixes[suffix] for suffix in kinds.EXTENSIONS)
    # Each video may have a thumbnail, and a few among photographs do not count.
    media = [url for name, url in urls.items() if name.lower().endswith(_MEDIA)]
    if len(media) >= max(1, images):
        return Dataset.from_source(media)
    advice = _advice(path, urls)
    if images or suffixes[""]:  # An image without an extension is known by its content.
        try:
            return Dataset.from_image_folder(path)
        except SourceError as error:
            if is_transient(error):
                raise
            advice = f"As images: {error}" if 2 * images >= len(urls) else advice
    raise _unplaced(path, urls, advice)


def _datasets_below(urls: dict[str, str]) -> list[str]:
    """Such as the splits of one, which are not meant to be read as a whole."""
    marks = {INDEX: ".mds", STATE: ".arrow", MANIFEST: ".arrow"}
    paths = list(map(PurePosixPath, urls))
    held = {(path.parent, suffix) for path in paths for suffix in path.suffixes}
    found = {path.parent for path in paths if (path.parent, marks.get(path.name)) in held}
    found |= {above for path in paths for above in path.parents if above.suffix == ".zarr"}
    return sorted(str(folder) for folder in found if folder.name)


def _ending(name: str) -> str:
    """What files of one kind have in common, such as `.jsonl.gz`, as it stands in a glob."""
    name = name.rpartition("/")[2]
    if (extension := _extension(name)) is not None:
        return re.sub(r"-.*", "-*", name[name.lower().rindex(extension) :])
    return PurePosixPath(name).suffix


def _advice(path: str, urls: dict[str, str]) -> str:
    if arrays := [name for name in urls if name.lower().endswith(array_target.HDF5)]:
        return f"Name one file, as in {os.path.join(path, arrays[0])}"
    if any(".mds" in PurePosixPath(name).suffixes for name in urls):
        return f"Its MDS shards need their {INDEX}, which their writer adds last"
    for ending, _ in Counter(_ending(name) for name in urls if _extension(name)).most_common(1):
        below = "**/" * any("/" in name and _ending(name) == ending for name in urls)
        return f"Name the files to read, as in '{os.path.join(path, f'{below}*{ending}')}'"
    return "Check the path, or build a Dataset in a file, and give file.py:name"


def _unplaced(path: str, urls: dict[str, str], advice: str) -> click.UsageError:
    endings = Counter(map(_ending, urls)).most_common()
    counts = [f"{count:,} {ending or 'without an extension'}" for ending, count in endings]
    found = f"{len(urls):,} file(s): {_some(counts)}" if urls else "no files"
    return click.UsageError(f"cannot tell what {path} is; it has {found}. {advice}")


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)
