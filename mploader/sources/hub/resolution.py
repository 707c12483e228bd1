"""Which files make up a split, by the rules of `datasets`.

That library is only shown a listing and a few texts. So it makes no request, not to the Hub and not to
its download counter or dataset viewer, and it runs nothing from the repository.
"""

import base64
import json
import posixpath
from collections.abc import Callable, Collection
from glob import has_magic
from typing import Any, NamedTuple

from mploader.io.damage import Refusal, require
from mploader.sources.formats.mds import INDEX
from mploader.sources.hub.features import Feature, described

FORMATS = ("parquet", "arrow", "json", "csv", "text", "webdataset")
"""Those builders of `datasets` whose files we read."""
_PROTOCOL = "mploader-listing"
_ROOT = f"{_PROTOCOL}://repository"
_NO_BEARING_ON_ROWS = {
    *("name", "version", "description", "default", "data_files", "data_dir", "features"),
    *("batch_size", "block_size", "chunksize", "use_threads", "memory_map", "verbose"),
}
_MOST_NAMED = 40


class Resolved(NamedTuple):
    """It is JSON data."""

    format: str
    files: list[str]
    options: dict[str, Any]
    """Those of the builder that do not have their defaults."""
    features: dict[str, Feature] | None
    """If the dataset declares them."""
    schema: str | None
    """The same for Arrow, in base64, unless that would take an extension type."""
    media: list[str]
    """The extensions of WebDataset's members that come as dicts of `bytes` and `path`."""


def resolve(
    url: str, files: Collection[str], read: Callable[[str], bytes], config: str | None, split: str
) -> Resolved:
    """`read` gives the content of one of the `files`. Advice names them by `url`."""
    require("datasets", "'mploader[hub]'", "from_hub")
    from datasets.load import import_main_class
    from datasets.packaged_modules import _PACKAGED_DATASETS_MODULES

    _refuse_script(url, files)
    configs, infos = _declarations(url, files, read)
    name = _chosen(configs, infos, config)
    declared = configs.get(name, {})
    found = _files_of(files, declared, split)
    _refuse_mds(url, files, found)
    format, defaults, found = _format_of(url, found, bool(configs))
    builder: Any = import_main_class(_PACKAGED_DATASETS_MODULES[format][0])
    usual = builder.BUILDER_CONFIG_CLASS
    options = {
        key: value
        for key, value in (defaults | declared).items()
        # `datasets` passes over the keys that its builder does not have.
        if key not in _NO_BEARING_ON_ROWS and value != getattr(usual, key, value)
    }
    features = declared.get("features") or getattr(infos.get(name), "features", None)
    kinds = ("IMAGE", "AUDIO", "VIDEO", "MESH")
    return Resolved(
        format,
        found,
        options,
        {key: described(each) for key, each in features.items()} if features else None,
        _serialized(features.arrow_schema) if features else None,
        [each for kind in kinds for each in getattr(builder, f"{kind}_EXTENSIONS", ())],
    )


def _serialized(schema: Any) -> str | None:
    if any("extension<" in str(field.type) for field in schema):
        return None
    return base64.b64encode(schema.remove_metadata().serialize()).decode()


def _named(names: Collection[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return ", ".join(f'"{name}"' for name in list(names)[:_MOST_NAMED]) + more


def _refuse_script(url: str, files: Collection[str]) -> None:
    repository = url.partition("@")[0]
    if (script := f"{repository.rpartition('/')[2]}.py") in files:
        raise Refusal(
            f"its rows are made by the script {script}, and no code from a repository is ever run. If "
            "the Hub has converted it, read that copy with "
            f'Dataset.from_parquet("{repository}@refs/convert/parquet/CONFIG/SPLIT"). Otherwise give '
            "its data files to their own source, such as from_jsonl"
        )


def _refuse_mds(url: str, files: Collection[str], found: list[str]) -> None:
    """`datasets` does not know MosaicML's shards, and would take their index for the rows."""
    shards = [name for name in files if "mds" in posixpath.basename(name).split(".")[1:]]
    for folder, name in map(posixpath.split, found if shards else ()):
        if name == INDEX and any(s.startswith(folder and f"{folder}/") for s in shards):
            raise Refusal(
                "its files are MDS shards, which from_hub does not read. Use "
                f'Dataset.from_mds("{url}/{folder}")'
            )


def _declarations(
    url: str, files: Collection[str], read: Callable[[str], bytes]
) -> tuple[Any, Any]:
    """The parameters and the `DatasetInfo` of each config."""
    names = "README.md", ".huggingface.yaml", "dataset_infos.json"
    texts = [read(name) if name in files else b"" for name in names]
    try:
        return _parsed(*map(bytes.decode, texts))
    except Exception as error:  # The parsers raise all kinds.
        raise Refusal(
            f"its README or other metadata is not valid ({' '.join(str(error).split())}). Pass an "
            f'earlier revision, or give its files to their own source, as in "{url}/data/*"'
        ) from None


def _parsed(readme: str, more_yaml: str, old_infos: str) -> tuple[Any, Any]:
    import yaml
    from datasets.info import DatasetInfo, DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard, DatasetCardData

    card = DatasetCard(readme).data.to_dict() if readme.lstrip().startswith("---") else {}
    data = DatasetCardData(**card | (yaml.safe_load(more_yaml) or {}))
    old = json.loads(old_infos or "{}")
    infos = {"default" if len(old) == 1 else key: DatasetInfo.from_dict(old[key]) for key in old}
    infos |= DatasetInfosDict.from_dataset_card_data(data)
    return MetadataConfigs.from_dataset_card_data(data), infos


def _chosen(configs: Any, infos: dict[str, Any], config: str | None) -> str:
    names = list(configs) or ["default"]
    if config is None:
        config = configs.get_default_config_name() if configs else "default"
    if config is None and len(infos) == 1:
        config = next(iter(infos))
    if config not in names:
        problem = "it has several configs" if config is None else f'it has no config "{config}"'
        raise Refusal(f"{problem}. Pass one of these as config: {_named(names)}")
    return config


def _files_of(files: Collection[str], declared: dict[str, Any], split: str) -> list[str]:
    from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
    from datasets.packaged_modules import _ALL_ALLOWED_EXTENSIONS

    shown = _showing(files)
    base = posixpath.normpath(f"/{_inside(declared.get('data_dir') or '.')}").rstrip("/")
    if (given := declared.get("data_files")) is not None:
        patterns = sanitize_patterns(given)
    else:
        try:
            patterns = get_data_patterns(_ROOT + base, shown)
        except FileNotFoundError:
            raise Refusal("it has no data files; check its name and its revision") from None
    patterns = {str(name): own for name, own in patterns.items()}
    if split not in patterns:
        advice = ". For a part of one, use take, skip or split" * any(c in split for c in "[+")
        raise Refusal(
            f'it has no split "{split}". Pass one of these as split: {_named(patterns)}{advice}'
        )
    found = []
    for pattern in map(_inside, patterns[split]):
        try:
            found += resolve_pattern(pattern, _ROOT + base, _ALL_ALLOWED_EXTENSIONS, shown)
        except FileNotFoundError:
            if not has_magic(pattern):
                raise Refusal(
                    f"its README names {pattern}, which is not a data file of the repository. Pass "
                    "a revision that has it, or give the other files to their own source"
                ) from None
    return [each.removeprefix(f"{_ROOT}/") for each in found]


def _inside(pattern: str) -> str:
    """A repository must not make us read local files, or ask another host."""
    path = posixpath.normpath(pattern)
    if ":" in path.partition("/")[0] or "::" in path or path.split("/")[0] in ("", ".."):
        raise Refusal(
            f"its README names {pattern}, which is outside the repository. If you trust that, give "
            "it to a source such as from_parquet yourself"
        )
    return path


def _showing(files: Collection[str]) -> Any:
    """A `DownloadConfig` under which `datasets` finds these files, and nothing else, below `_ROOT`."""
    import fsspec
    from datasets import DownloadConfig

    class Listed(fsspec.AbstractFileSystem):  # type: ignore[misc]
        protocol, cachable = _PROTOCOL, False

        def __init__(self, entries: Callable[[], dict[str, Any]]) -> None:
            super().__init__()
            self._entries = entries()

        def info(self, path: str, **_: Any) -> Any:
            if (path := self._strip_protocol(path)) not in self._entries:
                raise FileNotFoundError(path)
            return self._entries[path]

        def find(self, path: str, **_: Any) -> dict[str, Any]:
            """`glob` goes on to match its pattern."""
            return {name: each for name, each in self._entries.items() if name.startswith(path)}

    fsspec.register_implementation(_PROTOCOL, Listed, clobber=True)
    entries = {f"repository/{name}": {"type": "file"} for name in files}
    # In a function, since the options are copied and hashed for each pattern.
    return DownloadConfig(storage_options={_PROTOCOL: {"entries": lambda: entries}})


def _format_of(
    url: str, files: list[str], is_declared: bool
) -> tuple[str, dict[str, Any], list[str]]:
    """Their builder, the options that their extension implies, and those that are its data."""
    from datasets.load import infer_module_for_data_files_list
    from datasets.packaged_modules import _MODULE_TO_EXTENSIONS

    if archive := next((name for name in files if name.lower().endswith(".zip")), None):
        raise Refusal(
            f"its split has the zip archive {archive}, which from_hub does not open. Give what is in "
            f'it to a source, as in Dataset.from_jsonl("zip://*.jsonl::{url}/{archive}")'
        )
    format, defaults = infer_module_for_data_files_list(files)
    if format is None:
        raise Refusal(
            "no data files match the patterns of this split. If it has files in a format that "
            f'`datasets` does not know, give them to their own source, as in "{url}/data/*"'
        )
    if format not in FORMATS:
        advice = (
            f'For a folder of classes, use Dataset.from_image_folder("{url}/FOLDER"). Otherwise, list'
            if format == "imagefolder"
            else "List"
        )
        raise Refusal(
            f"its files, such as {files[0]}, are in the format {format}, which from_hub does not read. "
            f'{advice} them with Dataset.list_files("{url}/..."), and read each in a map with '
            "mploader.open_file; or give datasets.load_dataset(...) to Dataset.from_source"
        )
    endings = set(_MODULE_TO_EXTENSIONS[format])
    is_data = {
        name: any(f".{each}" in endings for each in posixpath.basename(name).split(".")[1:])
        for name in files
    }
    if is_declared and (others := [name for name in files if not is_data[name]]):
        raise Refusal(
            f"its split has {format} files, and others such as {others[0]}. Give those that you want "
            f'to their own source, with a pattern that starts "{url}/"'
        )
    return format, dict(defaults), [name for name in files if is_data[name]]
