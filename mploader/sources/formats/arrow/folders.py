"""Which files of a folder are data. Hugging Face's `save_to_disk` lists its own in `state.json`."""

import json
import re
from collections.abc import Sequence

from mploader.errors import SourceError
from mploader.io.damage import Damage, reaching
from mploader.io.globbing import Found, as_files
from mploader.io.remote.file_system import Options
from mploader.io.web_paths import plain_path
from mploader.sources.formats.parquet.folders import Listing, Paths, data_files, find_parquet
from mploader.terminal import printable, without_secrets

STATE, SPLITS = "state.json", "dataset_dict.json"
_INFO = "dataset_info.json"
_SHARD = re.compile(r"data-\d+-of-(\d+)\.arrow")
_ANY_CACHE, _HASHED_CACHE = (
    re.compile(r"cache-.*\.arrow"),
    re.compile(r"cache-[0-9a-f]{16}.*\.arrow"),
)
_MOST_SHOWN = 20


def find_arrow(
    paths: object, options: Options, has_columns: bool
) -> tuple[Listing, frozenset[str] | None]:
    """The files, and the columns that `set_format` had chosen when they were saved."""
    formats = dict[frozenset[str] | None, str]()

    def pick(pattern: str, folder: str | None, found: list[Found]) -> list[Found]:
        shown = printable(without_secrets(pattern)).rstrip("/")
        files, columns = _data_files(shown, folder, found)
        formats.setdefault(columns, shown)
        return files

    listing = find_parquet(Paths.of(paths, options, None, all_files=True), pick)
    if len(formats) > 1 and not has_columns:
        one, other, *_ = formats.values()
        raise SourceError(
            f"{one} and {other} differ in the columns that set_format had chosen when they were "
            "saved; name those that you want with columns="
        )
    return listing, next(iter(formats))


def _data_files(
    shown: str, folder: str | None, found: list[Found]
) -> tuple[list[Found], frozenset[str] | None]:
    if folder is None:
        return found if "cache-" in _name(shown) else _without_caches(found) or found, None
    root = f"{plain_path(folder)}/"
    by_name = {plain_path(each.path).removeprefix(root): each for each in found}
    if STATE in by_name and _INFO in by_name:
        return _saved(by_name)
    files = data_files(folder, found)
    if saved := [name.removesuffix(f"/{STATE}") for name in by_name if _is_state(name, by_name)]:
        what = "a DatasetDict with the splits" if SPLITS in by_name else "the saved datasets"
        raise SourceError(
            f"{shown} holds {what} {_some(saved)}; pass the folder of one, such as "
            f"{shown}/{printable('train' if 'train' in saved else saved[0])}, or a list of them"
        )
    if any(_name(name) == _INFO for name in by_name):
        names = [name for name in by_name if name.endswith(".arrow")]
        raise SourceError(
            f"{shown} has a {_INFO} but no {STATE}, so nothing says which files belong together: it "
            f"is a cache of `datasets`, or an incomplete copy. Name those of one split with a glob. "
            f"It has {_some(names)}"
        )
    if "manifest.json" in by_name and "part-000000.arrow" in by_name:
        raise SourceError(f"{shown} is a store that `save` wrote; read it with Dataset.load")
    _check_shards(shown, [_name(each.path) for each in files])
    return _without_caches(files), None


def _without_caches(found: list[Found]) -> list[Found]:
    """`datasets` leaves the results of `map` and `shuffle` beside the data that they were made from.

    It names them by a hash, unless it is given another fingerprint. Away from its shards, a file that
    only starts with "cache-" is the user's own data.
    """
    names = [_name(each.path) for each in found]
    cache = _ANY_CACHE if any(map(_SHARD.fullmatch, names)) else _HASHED_CACHE
    return [each for each, name in zip(found, names, strict=True) if not cache.fullmatch(name)]


def _name(path: str) -> str:
    return plain_path(path).rpartition("/")[2]


def _is_state(name: str, by_name: dict[str, Found]) -> bool:
    return _name(name) == STATE and name.removesuffix(STATE) + _INFO in by_name


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_SHOWN:,} more" * (len(names) > _MOST_SHOWN)
    return printable(f"{list(names[:_MOST_SHOWN])}{more}")


def _check_shards(shown: str, names: list[str]) -> None:
    """`save_to_disk` writes its state last."""
    counts = [int(shard[1]) for shard in map(_SHARD.fullmatch, names) if shard]
    if counts and len(counts) < max(counts):
        raise SourceError(
            f"{shown} has {len(counts):,} of {max(counts):,} shards and no {STATE}, so its "
            "save_to_disk or its copy did not finish. To read those that are there, pass a glob"
        )


def _saved(by_name: dict[str, Found]) -> tuple[list[Found], frozenset[str] | None]:
    (file,) = as_files([by_name[STATE]], None)
    with reaching(file), file.raw() as stream:
        text = stream.read()
        try:
            state = json.loads(text)
            names = [str(each["filename"]) for each in state["_data_files"]]
            chosen = None if state.get("_output_all_columns") else state.get("_format_columns")
            columns = frozenset(map(str, chosen)) if chosen else None
        except (ValueError, TypeError, KeyError):
            raise Damage("it is damaged, or not the state that save_to_disk writes") from None
        if missing := [name for name in names if name not in by_name]:
            raise Damage(
                f"it lists {_some(missing)}, which its folder lacks; copy all of its files"
            )
    return [by_name[name] for name in names], columns
