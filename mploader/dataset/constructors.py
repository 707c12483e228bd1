"""The methods that are called on the class `Dataset`, and start a pipeline."""

from __future__ import annotations

import builtins
import codecs
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from typing_extensions import Self

from mploader import arguments
from mploader.data.elements.structure import leaves, map_leaves
from mploader.dataset.transformations import Transformations, nodes_of
from mploader.graph.node import Pipeline
from mploader.io.globbing import find
from mploader.io.remote.file_system import Options
from mploader.ops.mix.by_size import SizedMix, SizeShares
from mploader.ops.mix.choices import WeightedChoices
from mploader.ops.mix.mixture import mix_of
from mploader.ops.mix.weights import scheduled
from mploader.ops.zip import Zip
from mploader.sources.arrays.source import from_source, from_tensor_slices
from mploader.sources.formats.arrow.source import from_arrow
from mploader.sources.formats.csv.format import Csv, arrow_reader
from mploader.sources.formats.images.folder import from_image_folder
from mploader.sources.formats.images.listing import Wanted as WantedImages
from mploader.sources.formats.jsonl import JsonLines
from mploader.sources.formats.mds.source import from_mds
from mploader.sources.formats.npy import from_npy
from mploader.sources.formats.parquet.folders import Paths
from mploader.sources.formats.parquet.row_sizes import DEFAULT_ROW_BYTES
from mploader.sources.formats.parquet.selection import Wanted
from mploader.sources.formats.parquet.source import from_parquet
from mploader.sources.formats.tar.format import DEFAULT_SAMPLE_BYTES, Tar
from mploader.sources.formats.tar.names import Naming
from mploader.sources.formats.text import Lines
from mploader.sources.formats.tfrecord import TfRecord
from mploader.sources.formats.tokens.files import token_files
from mploader.sources.formats.tokens.source import from_tokens
from mploader.sources.list_files import list_files
from mploader.sources.memory.from_generator import FromGenerator
from mploader.sources.memory.from_tensors import FromTensors
from mploader.sources.memory.range import Range
from mploader.sources.records.format import DEFAULT_RECORD_BYTES
from mploader.sources.records.stream import from_records
from mploader.store.format.folder import Folder
from mploader.store.load import load


class Constructors(Transformations):
    # From memory

    @classmethod
    def range(cls, *args: int, output_type: Any = np.int64, name: str | None = None) -> Self:
        """The numbers of Python's `range`, as NumPy scalars. It is indexed.

        >>> print(*Dataset.range(10, 0, -3))
        10 7 4 1

        Args:
            args: `stop`, or `start, stop`, or `start, stop, step`: integers of at most 64 bits.
            output_type: The scalars' NumPy dtype.
            name: Shown in errors and profiles.
        """
        span = builtins.range(*(arguments.integer("a bound of range", arg) for arg in args))
        dtype = np.dtype(output_type)
        return cls(Range(start=span.start, step=span.step, count=len(span), dtype=dtype, name=name))

    @classmethod
    def from_tensors(cls, tensors: Any, name: str | None = None) -> Self:
        """One element. Lists of numbers become arrays.

        >>> list(Dataset.from_tensors({"x": [1, 2]}))
        [{'x': array([1, 2])}]

        Args:
            tensors: An array, a tensor or any other value, or a tuple, dict or dataclass of those.
            name: Shown in errors and profiles.
        """
        return cls(FromTensors.of(tensors, name))

    @classmethod
    def from_tensor_slices(cls, tensors: Any, name: str | None = None) -> Self:
        """The slices of arrays, tensors or lists along their first axis. It is indexed.

        >>> list(Dataset.from_tensor_slices(([[1, 2], [3, 4]], ["a", "b"])))
        [(array([1, 2]), 'a'), (array([3, 4]), 'b')]

        Args:
            tensors: One of those, or a tuple, dict or dataclass of them, all equally long. Arrays are
                not copied. A table of pandas or Arrow gives a dict for each row. Arrays and groups
                of HDF5 and Zarr stay where they are, and are read a run of rows at a time.
            name: Shown in errors and profiles.
        """
        return cls(from_tensor_slices(tensors, name))

    @classmethod
    def from_source(cls, obj: Any, *, seed_globals: bool = False, name: str | None = None) -> Self:
        """The items of anything with `__len__` and `__getitem__`, such as a torch dataset. It is indexed.

        Its reads are seeded and copied as the calls of `map` are.

        >>> list(Dataset.from_source("abc"))
        ['a', 'b', 'c']

        Args:
            obj: The items. Its `__getitems__` is used if it has one that draws from no generator.
                A `shape` may stand in for `__len__`. An HDF5 or Zarr array, or a group or dict of
                them, is read as by `from_tensor_slices`.
            seed_globals: Seeds the global generators before every read, and so reads one item at a
                time. Without it, a read may be made again when it is the first to draw.
            name: Shown in errors and profiles.
        """
        return cls(from_source(obj, bool(seed_globals), name))

    @classmethod
    def from_generator(
        cls,
        factory: Callable[..., Any],
        *,
        args: Sequence[Any] = (),
        output_signature: Any = None,
        name: str | None = None,
        allow_changed: bool = False,
    ) -> Self:
        """The items of the iterable that `factory(*args)` returns, once per epoch, in one worker.

        A resume, or the death of that worker, calls it again and skips what was delivered, so it
        must give the same items each time. What it draws from `random`, `numpy.random` or torch is
        seeded for the epoch.

        >>> list(Dataset.from_generator(lambda: (c * 2 for c in "ab")))
        ['aa', 'bb']

        Args:
            factory: A function, not a generator. One that hands back a spent generator is an error.
            args: Its arguments.
            output_signature: Accepted as in tf.data, and not used.
            name: Shown in errors and profiles.
            allow_changed: A resume at which it gives other items is refused, unless this lets it
                skip as many as it had given. That is for generators that are random by nature.
        """
        if isinstance(factory, Iterator):
            raise TypeError("from_generator needs the function, not the generator that it returned")
        fn = arguments.function("factory", factory)
        return cls.range(1, name="one call")._then(
            FromGenerator, name, fn=fn, args=tuple(args), allow_changed=bool(allow_changed)
        )

    # From files

    @classmethod
    def list_files(
        cls,
        patterns: Any,
        shuffle: bool = False,
        seed: int | None = None,
        name: str | None = None,
        *,
        storage_options: Options = None,
    ) -> Self:
        """The sorted paths of the files that match. It is indexed. No match is an error.

        >>> import json, os
        >>> files = Dataset.list_files(os.path.dirname(json.__file__) + "/*coder.py")
        >>> list(files.map(os.path.basename))
        ['decoder.py', 'encoder.py']

        Args:
            patterns: A path, a URL or a glob, or a list of them.
            shuffle: Whether to give them in a new random order in each epoch.
            seed: That order's, as in `shuffle`.
            name: Shown in errors and profiles.
            storage_options: Passed to fsspec, for URLs.
        """
        paths = cls(list_files(patterns, storage_options, name or "list_files"))
        return paths.shuffle(seed=seed) if shuffle else paths

    @classmethod
    def from_text(
        cls,
        paths: Any,
        *,
        encoding: str = "utf-8",
        check_encoding: bool = True,
        newline: str | None = None,
        allow_html: bool = False,
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        r"""Each line as a `str`, without its ending.

        >>> from pathlib import Path
        >>> _ = Path("poem.txt").write_bytes(b"one\ntwo\r\n")
        >>> list(Dataset.from_text("poem.txt"))
        ['one', 'two']

        Args:
            paths: A path, a URL or a glob, or a list of them.
            encoding: Any text encoding that Python knows.
            check_encoding: False takes lines that are not valid in it for damage, however many
                they are, so that `ignore_errors` skips them.
            newline: With "\n", lines end in LF or CRLF. With "\r", a lone CR ends one too. None goes
                by the start of each file.
            allow_html: Reads an HTML page that a web server sends under a name such as `train.txt`,
                which is otherwise taken for a sign-in page.
            compression: "infer" goes by the extension. Else a name such as "gzip" or "zstd", or None.
            max_record_bytes: A longer record is an error. In bytes, or as text such as "1GiB".
            storage_options: Passed to fsspec, for URLs.
            name: Shown in errors and profiles.
        """
        lines = Lines(
            encoding=_encoding(encoding),
            check_encoding=bool(check_encoding),
            newline=_newline(newline),
            allow_html=bool(allow_html),
            max_record_bytes=_limit(max_record_bytes),
        )
        return cls(from_records(find(paths, storage_options, compression), lines, name))

    @classmethod
    def from_jsonl(
        cls,
        paths: Any,
        *,
        encoding: str = "utf-8",
        check_encoding: bool = True,
        newline: str | None = None,
        check_document: bool = True,
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        r"""The JSON value on each line that is not blank.

        >>> from pathlib import Path
        >>> _ = Path("rows.jsonl").write_text('{"n": 1}\n\n{"n": 2}\n')
        >>> list(Dataset.from_jsonl("rows.jsonl"))
        [{'n': 1}, {'n': 2}]

        Args:
            paths: A path, a URL or a glob, or a list of them.
            encoding: Any text encoding that Python knows.
            check_encoding: False takes lines that are not valid in it for damage, however many
                they are, so that `ignore_errors` skips them.
            newline: With "\n", lines end in LF or CRLF. With "\r", a lone CR ends one too. None goes
                by the start of each file.
            check_document: False reads a file that looks like one JSON array, and not like lines.
            compression: "infer" goes by the extension. Else a name such as "gzip" or "zstd", or None.
            max_record_bytes: A longer record is an error. In bytes, or as text such as "1GiB".
            storage_options: Passed to fsspec, for URLs.
            name: Shown in errors and profiles.
        """
        lines = JsonLines(
            encoding=_encoding(encoding),
            check_encoding=bool(check_encoding),
            newline=_newline(newline),
            check_document=bool(check_document),
            max_record_bytes=_limit(max_record_bytes),
        )
        return cls(from_records(find(paths, storage_options, compression), lines, name))

    @classmethod
    def from_csv(
        cls,
        paths: Any,
        columns: Mapping[str, Callable[[str], Any]] | Sequence[str] | None = None,
        *,
        delimiter: str | None = None,
        decimal: str = ".",
        quoted: bool = True,
        skip_rows: int = 0,
        column_names: Sequence[str] | None = None,
        check_header: bool = True,
        check_quotes: bool = True,
        encoding: str = "utf-8",
        check_encoding: bool = True,
        newline: str | None = None,
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        r"""A dict for each row. Values stay text unless `columns` converts them.

        >>> from pathlib import Path
        >>> _ = Path("prices.csv").write_text("Item;Price\ntea;1,5\n")
        >>> list(Dataset.from_csv("prices.csv", {"item": str, "price": float}, decimal=","))
        [{'item': 'tea', 'price': 1.5}]

        Args:
            paths: A path, a URL or a glob, or a list of them.
            columns: The names to keep, whatever their letter case and spacing in the file; or a dict
                from those to functions that convert the text. `bool` reads true/false, yes/no and
                1/0.
            delimiter: One ASCII character, other than a quote or a line ending. None finds it.
            decimal: "." or ",": the decimal mark of floats.
            quoted: False takes quotes as ordinary characters.
            skip_rows: How many rows to pass over at the start of each file, before the header.
            column_names: For files that have no header.
            check_header: False takes a first row for the header, though it looks like values or a title.
            check_quotes: False takes quoted lines for one value, though they look like rows.
            encoding: Any text encoding that Python knows.
            check_encoding: False takes lines that are not valid in it for damage, however many
                they are, so that `ignore_errors` skips them.
            newline: With "\n", lines end in LF or CRLF. With "\r", a lone CR ends one too. None goes
                by the start of each file.
            compression: "infer" goes by the extension. Else a name such as "gzip" or "zstd", or None.
            max_record_bytes: A longer record is an error. In bytes, or as text such as "1GiB".
            storage_options: Passed to fsspec, for URLs.
            name: Shown in errors and profiles.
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
            check_header=bool(check_header),
            check_quotes=bool(check_quotes),
            encoding=_encoding(encoding),
            check_encoding=bool(check_encoding),
            newline=_newline(newline),
            max_record_bytes=_limit(max_record_bytes),
        )
        return cls(from_records(files, table, name))

    @classmethod
    def from_parquet(
        cls,
        paths: Any,
        columns: Sequence[str] | None = None,
        *,
        filters: Any = None,
        fill_nulls: Mapping[str, Any] | None = None,
        partitioning: str | Mapping[str, Any] | None = None,
        arrays: bool = False,
        unify: bool = True,
        all_files: bool = False,
        int96_unit: str | None = None,
        max_record_bytes: int | str = DEFAULT_ROW_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        """A dict for each row. It is a stream of known length, which `shuffle_blocks` can shuffle.

        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> pq.write_table(pa.table({"word": ["a", "b"], "n": [1, 2]}), "words.parquet")
        >>> list(Dataset.from_parquet("words.parquet", ["word"], filters=[("n", ">", 1)]))
        [{'word': 'b'}]

        Args:
            paths: A path, a URL or a glob, or a list of them. A folder stands for its data files,
                and a Delta table for its current ones. Hive partitions such as `day=2` are columns.
            columns: The names to keep, whatever their letter case. None keeps all.
            filters: pyarrow's: a list of `(column, op, value)`, a list of such lists, or an
                expression.
            fill_nulls: A dict from columns to the values that replace their nulls.
            partitioning: "hive" makes a column of every such folder in a path, however far above
                the files. A dict gives partition columns their types, as in `{"month": int}`.
            arrays: Whether nested lists of numbers are arrays, as tensors and flat lists are.
            unify: Whether all files give the same columns in the same types. A column that a file
                lacks is then null there.
            all_files: Whether to read the files of a Delta, Iceberg or Hudi table as they are,
                with any that its log has dropped.
            int96_unit: The unit of INT96 timestamps, as Spark and Impala write them. None gives
                microseconds, and refuses finer values. "us" cuts those. "ns" keeps them, but is
                wrong outside the years 1678 to 2261.
            max_record_bytes: A row that is larger once decoded is an error. In bytes, or as text
                such as "1GiB".
            storage_options: Passed to fsspec, for URLs.
            name: Shown in errors and profiles.
        """
        wanted = None if columns is None else _names("columns", columns)
        if fill_nulls is not None and not isinstance(fill_nulls, Mapping):
            raise TypeError(f"fill_nulls must map columns to values, not be {fill_nulls!r}")
        if int96_unit is not None:
            arguments.one_of("int96_unit", int96_unit, ["us", "ns"])
        where = Paths.of(paths, storage_options, partitioning, bool(all_files))
        options = Wanted(
            wanted, filters, dict(fill_nulls or {}), bool(arrays), bool(unify), int96_unit
        )
        return cls(from_parquet(where, options, _limit(max_record_bytes), name))

    @classmethod
    def from_arrow(
        cls,
        paths: Any,
        columns: Sequence[str] | None = None,
        *,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        """A dict for each row of Arrow or Feather files, as `from_parquet` gives it. It is indexed.

        >>> import pandas as pd
        >>> pd.DataFrame({"word": ["a", "b"], "n": [1, 2]}).to_feather("words.feather")
        >>> Dataset.from_arrow("words.feather", ["word"])[1]
        {'word': 'b'}

        Args:
            paths: A path, a URL or a glob, or a list of them. A folder stands for its data files,
                and one of Hugging Face's `save_to_disk` for those that it lists.
            columns: The names to keep, whatever their letter case. None keeps all, or those that
                `set_format` had chosen before `save_to_disk`.
            storage_options: Passed to fsspec, for URLs.
            name: Shown in errors and profiles.
        """
        wanted = None if columns is None else _names("columns", columns)
        return cls(from_arrow(paths, wanted, storage_options, name))

    @classmethod
    def from_tfrecord(
        cls,
        paths: Any,
        *,
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        """The `bytes` of each record, with checksums verified. See `mploader.parse_example`.

        >>> from pathlib import Path
        >>> record = bytes.fromhex("020000000000000078270b34686913d60856")
        >>> _ = Path("one.tfrecord").write_bytes(record)
        >>> list(Dataset.from_tfrecord("one.tfrecord"))
        [b'hi']

        Args:
            paths: A path, a URL or a glob, or a list of them.
            compression: "infer" goes by the extension. Else a name such as "gzip" or "zstd", or None.
            max_record_bytes: A longer record is an error. In bytes, or as text such as "1GiB".
            storage_options: Passed to fsspec, for URLs.
            name: Shown in errors and profiles.
        """
        records = TfRecord(max_record_bytes=_limit(max_record_bytes))
        return cls(from_records(find(paths, storage_options, compression), records, name))

    @classmethod
    def from_tar(
        cls,
        paths: Any,
        *,
        decode: bool = False,
        compression: str | None = "infer",
        max_record_bytes: int | str | None = None,
        key_dot: str | None = None,
        extensionless: str | None = None,
        hidden_folders: bool = False,
        allow_unsorted: bool = False,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        """WebDataset samples: dicts of `__key__`, and of `bytes` by extension.

        A sample is a run of neighbouring files with the same path up to the first dot of their name.

        >>> import tarfile, pathlib
        >>> _ = pathlib.Path("cat.txt").write_text("meow")
        >>> with tarfile.open("shard.tar", "w") as archive:
        ...     archive.add("cat.txt")
        >>> list(Dataset.from_tar("shard.tar"))
        [{'__key__': 'cat', 'txt': b'meow'}]
        >>> list(Dataset.from_tar("shard.tar", decode=True))
        [{'__key__': 'cat', 'txt': 'meow'}]

        Args:
            paths: A path, a URL or a glob, or a list of them.
            decode: Whether `txt`, `json`, `cls` and `npy` members become a `str`, the JSON's value,
                an `int` and an array. Images, video, audio and all others stay `bytes`.
            compression: "infer" goes by the extension. Else a name such as "gzip" or "zstd", or None.
            max_record_bytes: A larger sample is an error. In bytes, or as text. None means "2GB".
            key_dot: Whether a key ends at the "first" or the "last" dot of a name. None takes the
                first, and refuses names such as `2024.05.11.png` if that would merge them.
            extensionless: Whether to "keep" files without an extension, in the field "", or to
                "skip" them. None refuses them. Notes such as `README`, `README.md` and
                `Thumbs.db` are passed over, unless this is "keep".
            hidden_folders: Whether the files in hidden folders are samples too.
            allow_unsorted: Files of one key that lie apart are an error, unless this lets each run
                of them be a sample.
            storage_options: Passed to fsspec, for URLs.
            name: Shown in errors and profiles.
        """
        if key_dot is not None:
            arguments.one_of("key_dot", key_dot, ["first", "last"])
        if extensionless is not None:
            arguments.one_of("extensionless", extensionless, ["keep", "skip"])
        samples = Tar(
            naming=Naming(key_dot, extensionless, bool(hidden_folders)),
            allow_unsorted=bool(allow_unsorted),
            max_record_bytes=DEFAULT_SAMPLE_BYTES
            if max_record_bytes is None
            else _limit(max_record_bytes),
            has_default_limit=max_record_bytes is None,
            decode=bool(decode),
        )
        return cls(from_records(find(paths, storage_options, compression), samples, name))

    @classmethod
    def from_mds(
        cls,
        path: Any,
        columns: Sequence[str] | None = None,
        *,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        """A dict for each sample of MosaicML's MDS shards. Unless they are compressed, it is indexed.

        JPEG and PNG images stay `bytes`. A pickled column is refused, unless `columns` leaves it out.

        >>> import json, pathlib, struct
        >>> size = pathlib.Path("0.mds").write_bytes(struct.pack("<3Iq", 1, 12, 20, 7))
        >>> shard = dict(format="mds", samples=1, raw_data=dict(basename="0.mds", bytes=size))
        >>> shard |= dict(column_names=["n"], column_encodings=["int"], column_sizes=[8])
        >>> _ = pathlib.Path("index.json").write_text(json.dumps(dict(version=2, shards=[shard])))
        >>> Dataset.from_mds(".")[0]
        {'n': 7}

        Args:
            path: The folder that holds `index.json`, as a path or a URL; or a glob or list of them.
            columns: The names to keep, whatever their letter case. None keeps all.
            storage_options: Passed to fsspec, for URLs.
            name: Shown in errors and profiles.
        """
        wanted = None if columns is None else _names("columns", columns)
        return cls(from_mds(path, storage_options, wanted, name))

    @classmethod
    def from_npy(
        cls,
        paths: Any,
        *,
        first_array: bool = False,
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        """The rows of arrays that `numpy.save` wrote. Unless they are compressed, it is indexed.

        >>> import numpy as np
        >>> np.save("rows.npy", np.arange(4).reshape(2, 2))
        >>> print(*Dataset.from_npy("rows.npy"))
        [0 1] [2 3]

        Args:
            paths: A path, a URL or a glob, or a list of them. Local files are memory-mapped.
            first_array: Leaves out whatever follows a file's first array, which is otherwise an error.
            compression: "infer" goes by the extension. Else a name such as "gzip" or "zstd", or None.
            max_record_bytes: A longer record is an error. In bytes, or as text such as "1GiB".
            storage_options: Passed to fsspec, for URLs.
            name: Shown in errors and profiles.
        """
        files = find(paths, storage_options, compression)
        return cls(from_npy(files, _limit(max_record_bytes), bool(first_array), name))

    @classmethod
    def from_tokens(
        cls,
        paths: Any,
        length: int | None,
        *,
        dtype: Any = None,
        stride: int | None = None,
        check_dtype: bool = True,
        skip_short_files: bool = False,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        """Windows of tokens from each file. It is indexed. No window spans two files.

        >>> import numpy as np
        >>> np.arange(7, dtype=np.uint16).tofile("tokens.bin")
        >>> print(*Dataset.from_tokens("tokens.bin", 4, dtype="uint16", stride=3))
        [0 1 2 3] [3 4 5 6]

        Args:
            paths: A path, a URL or a glob, or a list of them. Each file is a flat `.bin`, a
                shard of llm.c, a one-dimensional `.npy`, or Megatron's `.bin` with its `.idx`. None
                may be compressed.
            length: The tokens in a window, at least 1. None gives the documents of Megatron's files.
            dtype: That of the numbers in a flat `.bin`, such as "uint16".
            stride: The tokens from one window's start to the next, at least 1. None means `length`.
            check_dtype: False believes `dtype`, though a file's first tokens look like another.
            skip_short_files: Leaves out files that are shorter than a window, which are otherwise an
                error.
            storage_options: Passed to fsspec, for URLs.
            name: Shown in errors and profiles.
        """
        if length is None and stride is not None:
            raise ValueError("length=None gives whole documents, so it takes no stride")
        if dtype is not None and (dtype := np.dtype(dtype)).kind not in "iuf":
            raise ValueError(f'dtype must be one of numbers, such as "uint16", not {dtype}')
        length = None if length is None else arguments.integer("length", length, least=1)
        stride = None if stride is None else arguments.integer("stride", stride, least=1)
        files = token_files(paths, storage_options, dtype, bool(check_dtype))
        return cls(from_tokens(files, length, stride, bool(skip_short_files), name))

    @classmethod
    def from_image_folder(
        cls,
        paths: Any,
        *,
        classes: Sequence[str] | None = None,
        decode: bool = True,
        upright: bool | None = None,
        only_classes: bool = False,
        extensions: Sequence[str] | None = None,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        """Dicts of an RGB `image` array and a `label`, from a folder for each class. It is indexed.

        >>> import os, PIL.Image
        >>> os.makedirs("pets/cat")
        >>> PIL.Image.new("RGB", (3, 2)).save("pets/cat/tom.png")
        >>> (pet,) = Dataset.from_image_folder("pets")
        >>> print(pet["image"].shape, pet["label"])
        (2, 3, 3) 0

        Args:
            paths: The folder that holds those of the classes, as a path or a URL; or a list of them.
            classes: The folders' names, in the order of their labels. None means all, sorted.
            decode: With False, `image` is the file's bytes.
            upright: An EXIF rotation is applied, unless this is False.
            only_classes: Images beside the class folders, or in a folder that `classes` lacks, are an
                error, unless this leaves them out.
            extensions: Only images whose names end so, such as `[".jpg"]`. None means all images.
            storage_options: Passed to fsspec, for URLs.
            name: Shown in errors and profiles.
        """
        wanted = WantedImages.of(classes, only_classes, extensions)
        return cls(from_image_folder(paths, storage_options, wanted, bool(decode), upright, name))

    @classmethod
    def load(
        cls,
        path: Any,
        *,
        storage_options: Options = None,
        name: str | None = None,
        stand_ins: bool = False,
    ) -> Self:
        """The elements that `save` wrote, with their own types. It is indexed.

        >>> Dataset.from_source(["a", "b"]).save("letters", workers=0)
        >>> Dataset.load("letters")[1]
        'b'

        Args:
            path: The folder of a finished store, as a path or a URL.
            storage_options: Passed to fsspec, for URLs.
            name: Shown in errors and profiles.
            stand_ins: The elements' named tuples and dataclasses must be defined or imported first.
                With this, one that is not gives way to a class with the same name and fields.
        """
        return cls(load(Folder.at(path, storage_options), name, stand_ins))

    # From other datasets

    @classmethod
    def zip(cls, *args: Any, datasets: Any = None, name: str | None = None) -> Self:
        """Elements in the structure in which the datasets are given, until the shortest ends.

        >>> letters = Dataset.from_source("ab")
        >>> list(Dataset.zip({"one": letters, "two": letters.repeat()}))
        [{'one': 'a', 'two': 'a'}, {'one': 'b', 'two': 'b'}]

        Args:
            args: Several datasets, which give tuples; or one tuple, dict or dataclass of datasets.
            datasets: That one structure, given by name instead.
            name: Shown in errors and profiles.
        """
        if bool(args) == (datasets is not None):
            raise TypeError("zip takes datasets either as arguments or as datasets=")
        structure = datasets if not args else args[0] if len(args) == 1 else args
        nodes = nodes_of("zip", [leaf for _, leaf in leaves(structure)])
        return cls(Zip(inputs=nodes, structure=map_leaves(bool, structure), name=name))

    @classmethod
    def choose_from_datasets(
        cls,
        datasets: Sequence[Self],
        choice_dataset: Self,
        stop_on_empty_dataset: bool = True,
        name: str | None = None,
    ) -> Self:
        """For each choice i, the next element of `datasets[i]`.

        >>> words = [Dataset.from_source("ab"), Dataset.from_source("WXYZ")]
        >>> print(*Dataset.choose_from_datasets(words, Dataset.range(2).repeat()))
        a W b X

        Args:
            datasets: A list of at least one.
            choice_dataset: Integers from 0 to `len(datasets) - 1`. The result ends when they do.
            stop_on_empty_dataset: Whether choosing a dataset that has run out ends the result. If
                not, that uses the choice up and gives nothing.
            name: Shown in errors and profiles.
        """
        nodes = nodes_of("choose_from_datasets", datasets)
        (choices,) = nodes_of("choice_dataset", [choice_dataset])
        return cls(mix_of(nodes, choices, bool(stop_on_empty_dataset), name))

    @classmethod
    def sample_from_datasets(
        cls,
        datasets: Sequence[Self],
        weights: Sequence[float] | Mapping[int, Sequence[float]] | None = None,
        seed: int | None = None,
        stop_on_empty_dataset: bool = False,
        name: str | None = None,
        *,
        size_func: Callable[..., float] | None = None,
    ) -> Self:
        """A mix. Each 4,096 draws hold the datasets in proportion to their weights, in random order.

        >>> both = [Dataset.from_tensors("a").repeat(), Dataset.from_tensors("b").repeat()]
        >>> list(Dataset.sample_from_datasets(both, [3, 1]).take(4096)).count("b")
        1024

        With `size_func`, the weights are shares of the total size, such as tokens:

        >>> both = [Dataset.from_tensors("a").repeat(), Dataset.from_tensors("bbbb").repeat()]
        >>> print(*Dataset.sample_from_datasets(both, [1, 1], size_func=len).take(10))
        a a bbbb a a a a bbbb a a

        Args:
            datasets: A list of at least one.
            weights: One for each dataset, not negative and not all 0. None makes them equal, and a
                dataset of weight 0 is never read. It may be a schedule, `{first draw: weights}`, from
                draw 0 on. A resume may change that, and append datasets, from any draw that the state
                has not reached.
            seed: An integer of at most 64 bits, mixed with the loader's seed. With None, the op's
                place among the random ops stands in for it.
            stop_on_empty_dataset: Whether the result ends at the first draw of a dataset that has run
                out. If not, the others go on.
            name: Shown in errors and profiles.
            size_func: Gives an element's size, a number that is not negative. The next element then
                comes from the dataset that is furthest behind its share, so `seed` has no effect, and
                the result is a stream. The keys of a schedule count size instead of draws.
        """
        nodes = nodes_of("sample_from_datasets", datasets)
        if isinstance(weights, Pipeline):
            raise TypeError("weights must be numbers, or a schedule: {first draw: weights}")
        given = [1.0] * len(nodes) if weights is None else weights
        stops, seed = bool(stop_on_empty_dataset), arguments.seed(seed)
        name = name or "sample_from_datasets"
        used, fields = scheduled(nodes, given, "draw" if size_func is None else "size", dir(cls))
        if size_func is None:
            return cls(mix_of(used, WeightedChoices(**fields, seed=seed), stops, name))
        size_func = arguments.function("size_func", size_func)
        return cls(SizedMix.of(used, SizeShares(**fields), size_func, stops, name))


def _limit(value: int | str) -> int:
    return arguments.byte_count("max_record_bytes", value)


def _encoding(name: str) -> str:
    try:
        b" ".decode(name, "replace")
    except LookupError:
        raise ValueError(f"there is no text encoding called {name!r}") from None
    return codecs.lookup(name).name.removesuffix("-sig")


def _newline(newline: str | None) -> str | None:
    return None if newline is None else arguments.one_of("newline", newline, ["\n", "\r"])


def _names(what: str, names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str) or not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a list of names, not {names!r}")
    return tuple(names)
