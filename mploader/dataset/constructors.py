"""The methods of `Dataset` that read files."""

import codecs
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from mploader import arguments
from mploader.graph.node import Pipeline
from mploader.io.globbing import find
from mploader.io.remote.file_system import Options
from mploader.sources.formats.csv.format import Csv, arrow_reader
from mploader.sources.formats.images.folder import from_image_folder
from mploader.sources.formats.npy import from_npy
from mploader.sources.formats.parquet.selection import Wanted
from mploader.sources.formats.parquet.source import from_parquet
from mploader.sources.formats.tar import Tar
from mploader.sources.formats.text import JsonLines, Lines
from mploader.sources.formats.tfrecord import TfRecord
from mploader.sources.formats.tokens.files import token_files
from mploader.sources.formats.tokens.source import from_tokens
from mploader.sources.records.format import DEFAULT_RECORD_BYTES
from mploader.sources.records.stream import from_records

D = TypeVar("D", bound="FileSources")


class FileSources(Pipeline):
    """`paths` is a path, a URL or a glob, or a list of them.

    `storage_options` go to fsspec. `compression` is inferred from each file's extension unless it
    is given. A record longer than `max_record_bytes` is an error.
    """

    @classmethod
    def from_text(
        cls: type[D],
        paths: Any,
        *,
        encoding: str = "utf-8",
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> D:
        """Each line as a `str`, without its ending."""
        lines = Lines(encoding=_encoding(encoding), max_record_bytes=_limit(max_record_bytes))
        return cls(from_records(find(paths, storage_options, compression), lines, name))

    @classmethod
    def from_jsonl(
        cls: type[D],
        paths: Any,
        *,
        encoding: str = "utf-8",
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> D:
        """The JSON value on each line that is not blank."""
        lines = JsonLines(encoding=_encoding(encoding), max_record_bytes=_limit(max_record_bytes))
        return cls(from_records(find(paths, storage_options, compression), lines, name))

    @classmethod
    def from_csv(
        cls: type[D],
        paths: Any,
        columns: Mapping[str, Callable[[str], Any]] | Sequence[str] | None = None,
        *,
        delimiter: str | None = None,
        decimal: str = ".",
        quoted: bool = True,
        skip_rows: int = 0,
        column_names: Sequence[str] | None = None,
        encoding: str = "utf-8",
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> D:
        """A dict for each row. Values stay text unless `columns={"label": int}` converts them.

        `columns` also picks the columns, whatever their letter case and spacing in the file.
        `column_names` is for files that have no header.
        """
        if delimiter is not None and not (
            len(delimiter) == 1 and delimiter.isascii() and delimiter not in '"\r\n'
        ):
            raise ValueError(f"delimiter must be one ASCII character, not {delimiter!r}")
        if columns is not None and not isinstance(columns, Mapping):
            columns = dict.fromkeys(_names("columns", columns), str)
        if columns is not None:
            columns = {k: arguments.function(f"columns[{k!r}]", fn) for k, fn in columns.items()}
        files = find(paths, storage_options, compression)
        table = Csv(
            model=files[0],
            columns=columns,
            arrow=arrow_reader(columns),
            column_names=None if column_names is None else _names("column_names", column_names),
            delimiter=delimiter,
            decimal=arguments.one_of("decimal", decimal, [".", ","]),
            quoted=bool(quoted),
            skip_rows=arguments.integer("skip_rows", skip_rows, least=0),
            encoding=_encoding(encoding),
            max_record_bytes=_limit(max_record_bytes),
        )
        return cls(from_records(files, table, name))

    @classmethod
    def from_parquet(
        cls: type[D],
        paths: Any,
        columns: Sequence[str] | None = None,
        *,
        filters: Any = None,
        fill_nulls: Mapping[str, Any] | None = None,
        partitioning: str | None = None,
        arrays: bool = False,
        storage_options: Options = None,
        name: str | None = None,
    ) -> D:
        """A dict for each row, of all columns or of those named.

        A folder stands for its data files, with their hive partitions as columns. `filters` is
        pyarrow's. With `arrays`, tensors and nested lists of numbers keep their shape and dtype.
        """
        wanted = None if columns is None else _names("columns", columns)
        if fill_nulls is not None and not isinstance(fill_nulls, Mapping):
            raise TypeError(f"fill_nulls must map columns to values, not be {fill_nulls!r}")
        hive = partitioning is not None and bool(
            arguments.one_of("partitioning", partitioning, ["hive"])
        )
        options = Wanted(wanted, filters, dict(fill_nulls or {}), bool(arrays))
        return cls(from_parquet(paths, storage_options, hive, options, name))

    @classmethod
    def from_tfrecord(
        cls: type[D],
        paths: Any,
        *,
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> D:
        """The `bytes` of each record, with checksums verified. See `mploader.parse_example`."""
        records = TfRecord(max_record_bytes=_limit(max_record_bytes))
        return cls(from_records(find(paths, storage_options, compression), records, name))

    @classmethod
    def from_tar(
        cls: type[D],
        paths: Any,
        *,
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> D:
        """WebDataset samples: dicts of `__key__`, and of `bytes` by extension."""
        samples = Tar(max_record_bytes=_limit(max_record_bytes))
        return cls(from_records(find(paths, storage_options, compression), samples, name))

    @classmethod
    def from_npy(
        cls: type[D],
        paths: Any,
        *,
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> D:
        """The rows of arrays that `numpy.save` wrote. Local files are memory-mapped."""
        return cls(
            from_npy(find(paths, storage_options, compression), _limit(max_record_bytes), name)
        )

    @classmethod
    def from_tokens(
        cls: type[D],
        paths: Any,
        length: int | None,
        *,
        dtype: Any = None,
        stride: int | None = None,
        storage_options: Options = None,
        name: str | None = None,
    ) -> D:
        """Windows of `length` tokens, one every `stride` (`length`), from each file. It is indexed.

        A file is a flat `.bin` of `dtype`, a one-dimensional `.npy`, or Megatron's `.bin` with its
        `.idx`. For those, `length=None` gives the documents.
        """
        if length is None and stride is not None:
            raise ValueError("length=None gives whole documents, so it takes no stride")
        if dtype is not None and (dtype := np.dtype(dtype)).kind not in "iuf":
            raise ValueError(f'dtype must be one of numbers, such as "uint16", not {dtype}')
        length = None if length is None else arguments.integer("length", length, least=1)
        stride = None if stride is None else arguments.integer("stride", stride, least=1)
        return cls(from_tokens(token_files(paths, storage_options, dtype), length, stride, name))

    @classmethod
    def from_image_folder(
        cls: type[D],
        paths: Any,
        *,
        classes: Sequence[str] | None = None,
        decode: bool = True,
        upright: bool | None = None,
        storage_options: Options = None,
        name: str | None = None,
    ) -> D:
        """Dicts of an RGB `image` array and a `label`: the place of its folder's name in `classes`.

        Those are the sorted names by default. With `decode=False`, `image` is the file's bytes.
        `upright` says whether to apply an EXIF rotation; None does not, and warns of one.
        """
        return cls(from_image_folder(paths, storage_options, classes, bool(decode), upright, name))


def _limit(value: int | str) -> int:
    return arguments.byte_count("max_record_bytes", value)


def _encoding(name: str) -> str:
    try:
        b" ".decode(name, "replace")
    except LookupError:
        raise ValueError(f"there is no text encoding called {name!r}") from None
    return codecs.lookup(name).name.removesuffix("-sig")


def _names(what: str, names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str) or not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a list of names, not {names!r}")
    return tuple(names)
