"""For each builder of `datasets`, the source that gives its rows. Each option is honoured or refused."""

import base64
import codecs
import io
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from mploader.io.byte_stream import ByteStream
from mploader.io.damage import Damage, Refusal, reaching
from mploader.io.files import File
from mploader.io.remote.hub_cache import kept
from mploader.sources.formats.arrow.source import from_arrow_files
from mploader.sources.formats.column_names import column_indices
from mploader.sources.formats.csv.format import arrow_reader
from mploader.sources.formats.jsonl import JsonLines
from mploader.sources.formats.parquet.folders import Listing
from mploader.sources.formats.parquet.row_sizes import DEFAULT_ROW_BYTES
from mploader.sources.formats.parquet.selection import Wanted
from mploader.sources.formats.parquet.source import from_parquet_files
from mploader.sources.formats.tar.format import DEFAULT_SAMPLE_BYTES, Tar
from mploader.sources.formats.tar.names import Naming
from mploader.sources.hub import formats
from mploader.sources.hub.features import Columns, Feature, inferred
from mploader.sources.hub.json_array import JsonArray, is_json_array
from mploader.sources.hub.resolution import Resolved
from mploader.sources.records.format import Format
from mploader.sources.records.stream import from_records

# As much as `datasets` looks at to find the columns.
_SAMPLE_BYTES, _SAMPLE_CSV_ROWS, _SAMPLE_TAR_ROWS = 10 << 20, 10_000, 5
_PANDAS_NULLS = (
    *("", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN"),
    *("<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null"),
)
_PANDAS_TYPES = {"integer": "int64", "floating": "float64", "boolean": "bool"}


def _is_names(value: Any) -> bool:
    return type(value) is list and all(type(each) is str for each in value)


def _is_delimiter(value: Any) -> bool:
    return type(value) is str and len(value) == 1 and value.isascii() and value not in '"\r\n'


def _is_encoding(value: Any) -> bool:
    with suppress(LookupError, TypeError):
        return bool(codecs.lookup(value))
    return False


def _is_bool(value: Any) -> bool:
    return type(value) is bool


class Split(NamedTuple):
    resolved: Resolved
    files: tuple[File, ...]
    columns: Sequence[str] | None
    name: str

    @property
    def encoding(self) -> str:
        given = self.resolved.options.get("encoding", "utf-8")
        return codecs.lookup(given).name.removesuffix("-sig")

    @property
    def first(self) -> File:
        return next((file for file in self.files if file.size), self.files[0])

    def sampled(self, look: Callable[[], Any]) -> Any:
        """What the start of the first file shows, as JSON data. One process on a machine reads that."""
        key = self.first.identity, self.resolved.format, self.resolved.options
        with reaching(self.first):
            return json.loads(kept("sample", key, lambda: json.dumps(look()).encode()))

    def wanted(self, features: dict[str, Feature], nulls: Sequence[str] = ()) -> Columns:
        every = list(features)
        keys = tuple(every if self.columns is None else self.columns)
        names = keys if self.columns is None else [every[n] for n in column_indices(every, keys)]
        own = tuple(features[name] for name in names)
        wanted = Columns(keys, tuple(names), own, self.columns is None, tuple(nulls))
        wanted.shaper()  # A type that it cannot make is refused now.
        return wanted

    def listing(self) -> Listing:
        """`datasets` makes no columns of hive partitions."""
        import pyarrow

        schema = None
        if self.resolved.schema is not None:
            encoded = pyarrow.py_buffer(base64.b64decode(self.resolved.schema))
            schema = pyarrow.ipc.read_schema(encoded)
        partitions = pyarrow.record_batch([], names=[])
        return Listing(list(self.files), partitions, [schema] * len(self.files), False)

    def records(self, format: Format) -> Any:
        return from_records(self.files, format, self.name)


def _first_rows(file: File, format: Format) -> Iterator[dict[str, Any]]:
    """Damage is left for the reading in earnest, where `ignore_errors` can skip it."""
    with suppress(Damage), format.open(file) as data:
        decoder = format.decoder(file)
        for raw in format.read(file, data, 0, _SAMPLE_BYTES, False):
            for record in raw.records:
                if not isinstance(record, Exception) and (decoder.is_element or bool)(record):
                    with suppress(Damage):
                        if type(row := decoder.decode(record)) is dict:
                            yield row


def _parquet(split: Split) -> Any:
    options, features = split.resolved.options, split.resolved.features
    columns = split.columns or options.get("columns") or ([*features] if features else None)
    wanted = Wanted(columns, _as_tuples(options.get("filters")), {}, False, True, None)
    return from_parquet_files(split.listing(), wanted, DEFAULT_ROW_BYTES, split.name)


def _as_tuples(filters: Any) -> Any:
    """YAML has only lists."""
    if not filters:
        return None
    return tuple(filters) if type(filters[0]) is str else list(map(_as_tuples, filters))


def _arrow(split: Split) -> Any:
    features = split.resolved.features
    return from_arrow_files(
        split.listing(), split.columns or ([*features] if features else None), split.name
    )


def _text(split: Split) -> Any:
    features = split.resolved.features or {"text": "string"}
    if list(features.values()) not in (["string"], ["large_string"]):
        raise Refusal(
            "it declares other features for its lines than one of text; read its files with from_text"
        )
    key, *others = split.wanted(features).keys
    if others:
        raise Refusal(f"it has only the column {key!r}")
    return split.records(formats.HubLines(key=key, encoding=split.encoding, newline="\r"))


def _json(split: Split) -> Any:
    def look() -> tuple[bool, dict[str, Feature]]:
        with split.first.open(peek=True) as data:
            is_array = split.encoding == "utf-8" and is_json_array(data.read(1 << 12))
        format = JsonArray() if is_array else JsonLines(encoding=split.encoding, newline="\n")
        return is_array, inferred(_first_rows(split.first, format))

    is_array, found = split.sampled(look)
    wanted = split.wanted(split.resolved.features or found)
    if is_array:
        return split.records(formats.HubJsonArray(wanted=wanted))
    return split.records(formats.HubJsonLines(wanted=wanted, encoding=split.encoding, newline="\n"))


class _Readable(io.RawIOBase):
    def __init__(self, data: ByteStream) -> None:
        self._data = data

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._data.read(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)


def _csv_types(file: File, options: dict[str, Any]) -> dict[str, Feature]:
    """By pandas, as `datasets` finds them."""
    import pandas

    # Left to itself, it would shift the columns of rows that end in a delimiter.
    options = options | {"index_col": False, "nrows": _SAMPLE_CSV_ROWS, "low_memory": False}
    with file.open() as data, warnings.catch_warnings():
        warnings.simplefilter("error", pandas.errors.ParserWarning)
        try:
            table = pandas.read_csv(io.BufferedReader(_Readable(data)), **options)
        except pandas.errors.ParserWarning:
            raise Refusal(
                "its rows have more fields than its header; read it with from_csv"
            ) from None
        except UnicodeError:
            raise Refusal(
                f"it is not in {options.get('encoding', 'UTF-8')}. Add `encoding` to its config in "
                "the README, or read it with from_csv(encoding=...)"
            ) from None
    kinds = {name: pandas.api.types.infer_dtype(own.dropna()) for name, own in table.items()}
    return {
        str(name): _PANDAS_TYPES.get(kind, "string") if table[name].count() else "string"
        for name, kind in kinds.items()
    }


def _csv(split: Split) -> Any:
    options = dict(split.resolved.options)
    delimiter = options["sep"] = options.pop("delimiter", options.get("sep", ","))
    names = options["names"] = options.pop("column_names", options.get("names"))
    has_header = options.get("header", None if names else 0) is not None
    skipped = options.get("skiprows", 0)

    def look() -> tuple[dict[str, Feature], str]:
        line = formats.line_of(split.first, skipped)
        return _csv_types(split.first, options), line.decode("latin-1")

    found, line = split.sampled(look)
    features = dict(split.resolved.features or found)
    for name, feature in features.items():
        if type(feature) is list and feature[0] == "label" and found.get(name) == "int64":
            features[name] = "int64"  # It holds the labels' numbers, and not their names.
        elif feature is None:
            features[name] = "string"
    own_nulls = options.get("na_values", [])
    nulls = [*_PANDAS_NULLS * options.get("keep_default_na", True)]
    nulls += [own_nulls] if type(own_nulls) is str else own_nulls
    wanted = split.wanted(features, nulls * options.get("na_filter", True))
    # pandas renames columns that have no name, or the name of another.
    cells = line.encode("latin-1").decode(split.encoding, "replace").split(delimiter)
    by_name = has_header and not names and [cell.strip('"').strip() for cell in cells] == [*found]
    columns = dict.fromkeys([name for name in wanted.names if name in found], str)
    return split.records(
        formats.HubCsv(
            wanted=wanted,
            header_line=line.encode("latin-1") if has_header and not by_name else None,
            model=split.first,
            columns=columns,
            arrow=arrow_reader(columns),
            column_names=None if by_name else tuple(found),
            skip_rows=skipped + (has_header and not by_name),
            delimiter=delimiter,
            quoted=options.get("quoting") != 3,
            check_header=False,
            check_quotes=False,
            encoding=split.encoding,
        )
    )


def _webdataset(split: Split) -> Any:
    options: Any = {"naming": Naming("first", "skip"), "allow_unsorted": False}
    options |= {"max_record_bytes": DEFAULT_SAMPLE_BYTES, "has_default_limit": True}

    def look() -> list[str]:
        rows = islice(_first_rows(split.first, Tar(**options, decode=False)), _SAMPLE_TAR_ROWS)
        return [*(name for name in inferred(rows) if name != "__key__"), "__key__", "__url__"]

    wanted = split.wanted(dict.fromkeys(split.resolved.features or split.sampled(look)))
    media = tuple(split.resolved.media)
    return split.records(formats.HubTar(**options, decode=True, wanted=wanted, media=media))


class _Builder(NamedTuple):
    build: Callable[[Split], Any]
    source: str
    """The one that reads its files as they are."""
    options: dict[str, Callable[[Any], bool]]
    """Those that are honoured, each with a test of its value."""


_CSV_OPTIONS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(["sep", "delimiter"], _is_delimiter),
    **dict.fromkeys(["names", "column_names"], _is_names),
    **dict.fromkeys(["keep_default_na", "na_filter"], _is_bool),
    "na_values": lambda value: type(value) is str or _is_names(value),
    "header": lambda value: value in (0, None),
    "skiprows": lambda value: type(value) is int and value >= 0,
    "quoting": lambda value: value in (1, 3),
    "encoding": _is_encoding,
}
_BUILDERS = {
    "parquet": _Builder(
        _parquet, "from_parquet", {"columns": _is_names, "filters": lambda v: type(v) is list}
    ),
    "arrow": _Builder(_arrow, "from_arrow", {}),
    "json": _Builder(_json, "from_jsonl", {"encoding": _is_encoding}),
    "csv": _Builder(_csv, "from_csv", _CSV_OPTIONS),
    "text": _Builder(_text, "from_text", {"encoding": _is_encoding}),
    "webdataset": _Builder(_webdataset, "from_tar", {}),
}


def source_of(split: Split) -> Any:
    builder = _BUILDERS[split.resolved.format]
    for option, value in split.resolved.options.items():
        if option not in builder.options or not builder.options[option](value):
            raise Refusal(
                f"its config has the option {option}: {value!r}, which from_hub cannot honour. Give "
                f"datasets.load_dataset(...) to Dataset.from_source; or, to read its files without "
                f"that option, give them to {builder.source}. The first is {split.files[0]}"
            )
    return builder.build(split)
