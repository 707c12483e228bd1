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
from mploader.plan.written_calls import noting_calls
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
from mploader.sources.hub.source import HubDataset
from mploader.sources.list_files import list_files
from mploader.sources.memory.from_generator import FromGenerator
from mploader.sources.memory.from_tensors import FromTensors
from mploader.sources.memory.range import Range
from mploader.sources.records.format import DEFAULT_RECORD_BYTES
from mploader.sources.records.stream import from_records
from mploader.store.format.folder import Folder
from mploader.store.load import load


@noting_calls
class Constructors(Transformations):
    # From memory

    @classmethod
    def range(cls, *args: int, output_type: Any = np.int64, name: str | None = None) -> Self:
        """Gives the numbers of Python's `range`, as NumPy scalars. The dataset is indexed.

        Args:
            *args: `stop`, or `start, stop`, or `start, stop, step`: integers of at most 64 bits.
            output_type: The NumPy dtype of the numbers.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> print(*Dataset.range(10, 0, -3))
            10 7 4 1
        """
        span = builtins.range(*(arguments.integer("a bound of range", arg) for arg in args))
        dtype = np.dtype(output_type)
        return cls(Range(start=span.start, step=span.step, count=len(span), dtype=dtype, name=name))

    @classmethod
    def from_tensors(cls, tensors: Any, name: str | None = None) -> Self:
        """Makes a dataset whose only element is `tensors`. Lists of numbers become arrays.

        Args:
            tensors: An array, a tensor or any other value, or a tuple, dict or dataclass of those.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> list(Dataset.from_tensors({"x": [1, 2]}))
            [{'x': array([1, 2])}]
        """
        return cls(FromTensors.of(tensors, name))

    @classmethod
    def from_tensor_slices(cls, tensors: Any, name: str | None = None) -> Self:
        """Gives the rows of arrays, tensors or lists in memory. The dataset is indexed.

        Element i is the slice at index i of the first axis. If you pass several arrays in a tuple,
        dict or dataclass, each element has that structure, with one row of each array.

        Args:
            tensors: An array, a tensor or a list; or a tuple, dict or dataclass of them, all
                equally long. Arrays are not copied. A pandas or Arrow table gives a dict for each
                row. HDF5 and Zarr arrays and groups stay in their files, and are read as needed.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> list(Dataset.from_tensor_slices(([[1, 2], [3, 4]], ["a", "b"])))
            [(array([1, 2]), 'a'), (array([3, 4]), 'b')]
        """
        return cls(from_tensor_slices(tensors, name))

    @classmethod
    def from_source(cls, obj: Any, *, seed_globals: bool = False, name: str | None = None) -> Self:
        """Gives `obj[0]`, `obj[1]` and so on, as for a PyTorch dataset. The dataset is indexed.

        Each read is treated like a call of `map`: the random numbers that it draws are seeded for
        its element, and an array that `obj` still holds is copied.

        Args:
            obj: Any object with `__getitem__`, and with `__len__` or a `shape`. If it has PyTorch's
                `__getitems__`, and that method draws no random numbers, several items are read in
                one call. An HDF5 or Zarr array, or a group or dict of them, is read as by
                `from_tensor_slices`. A path is refused: open the file, and pass its array.
            seed_globals: Whether to seed the global random generators before every read, which also
                reads one item at a time. Otherwise they are seeded only once a read has drawn from
                them, and that read may run twice.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> list(Dataset.from_source("abc"))
            ['a', 'b', 'c']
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
        """Gives the items of `factory(*args)`, such as those of a generator. The dataset is a stream.

        `factory` is called once per epoch, in a single worker, so put costly work in a later `map`.
        After a resume, or the death of that worker, it is called again and the items that were
        already delivered are skipped. It must therefore give the same items each time. What it
        draws from `random`, `numpy.random` or torch is seeded for the epoch.

        Args:
            factory: A generator function, or any function that returns a new iterable on each call.
                Pass the function itself, and not the generator that it returns.
            args: The arguments to call `factory` with.
            output_signature: Accepted for code written for tf.data, and ignored.
            name: A label for this op in error messages and profiles.
            allow_changed: A resume is refused if `factory` then gives other items than before. With
                True, it skips as many items as were delivered, and goes on. Use this for a
                generator that cannot repeat itself.

        Examples:
            >>> list(Dataset.from_generator(lambda: (c * 2 for c in "ab")))
            ['aa', 'bb']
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
        """Gives the paths of the files that match, sorted. The dataset is indexed.

        Args:
            patterns: A path, a URL or a glob, or a list of them. One that matches no file is an
                error.
            shuffle: Whether to give the paths in a new random order in each epoch.
            seed: The seed of that order, as in `Dataset.shuffle`.
            name: A label for this op in error messages and profiles.
            storage_options: For URLs: options for fsspec's file system, such as credentials or an
                endpoint.

        Examples:
            >>> import json, os
            >>> files = Dataset.list_files(os.path.dirname(json.__file__) + "/*coder.py")
            >>> list(files.map(os.path.basename))
            ['decoder.py', 'encoder.py']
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
        r"""Gives each line of text files as a `str`, without its line ending.

        Args:
            paths: A path, a URL or a glob, or a list of them.
            encoding: Any text encoding that Python knows.
            check_encoding: Whether a file with many lines that are invalid in `encoding` is refused
                as having another encoding. With False, each such line counts as a damaged record,
                which `ignore_errors` can skip.
            newline: With `"\n"`, lines end in LF or CRLF. With `"\r"`, a lone CR ends a line too.
                None detects this from the start of each file.
            allow_html: If a web server answers a URL such as `train.txt` with an HTML page, that is
                taken for a sign-in page, and is an error. True reads the page as text.
            compression: A name such as "gzip" or "zstd", or None for uncompressed files. "infer"
                chooses by each file's extension.
            max_record_bytes: The largest record to accept, as a number of bytes or as text such as
                "1GiB". A larger record is an error. The default is 64 MiB.
            storage_options: For URLs: options for fsspec's file system, such as credentials or an
                endpoint.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> from pathlib import Path
            >>> _ = Path("poem.txt").write_bytes(b"one\ntwo\r\n")
            >>> list(Dataset.from_text("poem.txt"))
            ['one', 'two']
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
        r"""Gives the JSON value on each line of JSON Lines files. Blank lines are skipped.

        Args:
            paths: A path, a URL or a glob, or a list of them.
            encoding: Any text encoding that Python knows.
            check_encoding: Whether a file with many lines that are invalid in `encoding` is refused
                as having another encoding. With False, each such line counts as a damaged record,
                which `ignore_errors` can skip.
            newline: With `"\n"`, lines end in LF or CRLF. With `"\r"`, a lone CR ends a line too.
                None detects this from the start of each file.
            check_document: Whether to refuse a file that looks like one JSON document, such as a
                single list, and not like one value a line. False reads it line by line anyway.
            compression: A name such as "gzip" or "zstd", or None for uncompressed files. "infer"
                chooses by each file's extension.
            max_record_bytes: The largest record to accept, as a number of bytes or as text such as
                "1GiB". A larger record is an error. The default is 64 MiB.
            storage_options: For URLs: options for fsspec's file system, such as credentials or an
                endpoint.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> from pathlib import Path
            >>> _ = Path("rows.jsonl").write_text('{"n": 1}\n\n{"n": 2}\n')
            >>> list(Dataset.from_jsonl("rows.jsonl"))
            [{'n': 1}, {'n': 2}]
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
        r"""Gives each row of CSV files as a dict. Values are text, unless `columns` converts them.

        Args:
            paths: A path, a URL or a glob, or a list of them.
            columns: A list of the columns to keep, or a dict from each of them to a function that
                converts its text, such as `float`. `bool` reads true/false, yes/no and 1/0. Names
                are matched without regard to letter case and spacing. None keeps all columns.
            delimiter: The character between values: any ASCII character but a double quote or a
                line ending. None detects it.
            decimal: The decimal mark of floats: "." or ",".
            quoted: Whether double quotes enclose values. With False, they are ordinary characters.
            skip_rows: How many rows to skip at the start of each file, before the header.
            column_names: The names of all columns, for files that have no header.
            check_header: Whether to check that the header looks like one. With False, the first row
                is the header, even if it looks like values or a title.
            check_quotes: Whether to refuse a quoted value that spans lines which look like rows,
                since a stray quote is the likely cause. With False, those lines are read as one
                value.
            encoding: Any text encoding that Python knows.
            check_encoding: Whether a file with many lines that are invalid in `encoding` is refused
                as having another encoding. With False, each such line counts as a damaged record,
                which `ignore_errors` can skip.
            newline: With `"\n"`, lines end in LF or CRLF. With `"\r"`, a lone CR ends a line too.
                None detects this from the start of each file.
            compression: A name such as "gzip" or "zstd", or None for uncompressed files. "infer"
                chooses by each file's extension.
            max_record_bytes: The largest record to accept, as a number of bytes or as text such as
                "1GiB". A larger record is an error. The default is 64 MiB.
            storage_options: For URLs: options for fsspec's file system, such as credentials or an
                endpoint.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> from pathlib import Path
            >>> _ = Path("prices.csv").write_text("Item;Price\ntea;1,5\n")
            >>> list(Dataset.from_csv("prices.csv", {"item": str, "price": float}, decimal=","))
            [{'item': 'tea', 'price': 1.5}]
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
        """Gives each row of Parquet files as a dict. It needs the extra `parquet`.

        The dataset is a stream of known length. Shuffle it with `shuffle_blocks`.

        Args:
            paths: A path, a URL or a glob, or a list of them. A folder stands for the data files in
                it, and a Delta table for its current files. Hive partition folders, such as
                `day=2`, become columns.
            columns: The names of the columns to keep, matched without regard to letter case. None
                keeps all.
            filters: Which rows to keep, in pyarrow's form: a list of `(column, op, value)` that
                must all hold, a list of such lists of which one must hold, or a pyarrow expression.
            fill_nulls: A dict from columns to the values that replace their nulls.
            partitioning: With "hive", every `name=value` folder in a file's path becomes a column,
                however far above the files it is. A dict gives the types of partition columns, as
                in `{"month": int}`.
            arrays: Whether nested lists of numbers become NumPy arrays. Flat lists of numbers and
                tensor columns always do.
            unify: Whether the rows of all files get the same columns and types. A column that a
                file lacks is then null in that file's rows.
            all_files: Whether to read every data file of a Delta, Iceberg or Hudi table, including
                those that the table's log has removed.
            int96_unit: The unit for INT96 timestamps, which Spark and Impala write. None gives
                microseconds, and refuses finer values. "us" truncates finer values. "ns" keeps
                them, but is wrong outside the years 1678 to 2261.
            max_record_bytes: The largest decoded row to accept, as a number of bytes or as text
                such as "1GiB". A larger row is an error. The default is 256 MiB.
            storage_options: For URLs: options for fsspec's file system, such as credentials or an
                endpoint.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> import pyarrow as pa, pyarrow.parquet as pq
            >>> pq.write_table(pa.table({"word": ["a", "b"], "n": [1, 2]}), "words.parquet")
            >>> list(Dataset.from_parquet("words.parquet", ["word"], filters=[("n", ">", 1)]))
            [{'word': 'b'}]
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
        """Gives each row of Arrow or Feather files as a dict. The dataset is indexed.

        The values have the same types as those of `from_parquet`. It needs the extra `parquet`.

        Args:
            paths: A path, a URL or a glob, or a list of them. A folder stands for the data files in
                it. A folder written by Hugging Face's `save_to_disk` stands for the files that it
                lists.
            columns: The names of the columns to keep, matched without regard to letter case. None
                keeps all, or those that `set_format` had chosen before `save_to_disk`.
            storage_options: For URLs: options for fsspec's file system, such as credentials or an
                endpoint.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> import pandas as pd
            >>> pd.DataFrame({"word": ["a", "b"], "n": [1, 2]}).to_feather("words.feather")
            >>> Dataset.from_arrow("words.feather", ["word"])[1]
            {'word': 'b'}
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
        """Gives each record of TFRecord files as `bytes`, and verifies its checksums.

        To turn records that hold a `tf.train.Example` into arrays, map `mploader.parse_example`
        over them.

        Args:
            paths: A path, a URL or a glob, or a list of them.
            compression: A name such as "gzip" or "zstd", or None for uncompressed files. "infer"
                chooses by each file's extension.
            max_record_bytes: The largest record to accept, as a number of bytes or as text such as
                "1GiB". A larger record is an error. The default is 64 MiB.
            storage_options: For URLs: options for fsspec's file system, such as credentials or an
                endpoint.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> from pathlib import Path
            >>> record = bytes.fromhex("020000000000000078270b34686913d60856")
            >>> _ = Path("one.tfrecord").write_bytes(record)
            >>> list(Dataset.from_tfrecord("one.tfrecord"))
            [b'hi']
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
        """Gives the samples of tar shards in the WebDataset format.

        A sample is a run of neighbouring files with the same key, which is the path up to the first
        dot of the file's name. It becomes a dict with the key under `__key__`, and each file's
        `bytes` under its extension.

        Args:
            paths: A path, a URL or a glob, or a list of them.
            decode: Whether to decode `txt` files to a `str`, `json` to its value, `cls` to an `int`
                and `npy` to an array. Images, video, audio and all other files stay `bytes`.
            compression: A name such as "gzip" or "zstd", or None for uncompressed files. "infer"
                chooses by each file's extension.
            max_record_bytes: The largest sample to accept, as a number of bytes or as text such as
                "1GiB". A larger sample is an error. None means "2GB".
            key_dot: Whether a key ends at the "first" or the "last" dot of a file's name. None
                takes the first, but refuses names such as `2024.05.11.png` if that would merge
                different samples.
            extensionless: What to do with files that have no extension: "keep" puts them in the
                field `""`, "skip" leaves them out, and None refuses them. Files such as `README`,
                `README.md` and `Thumbs.db` are left out, unless this is "keep".
            hidden_folders: Whether to read the files in folders whose names start with a dot.
            allow_unsorted: It is an error if the files of one key are not neighbours in the
                archive. With True, each run of them becomes a sample of its own.
            storage_options: For URLs: options for fsspec's file system, such as credentials or an
                endpoint.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> import tarfile, pathlib
            >>> _ = pathlib.Path("cat.txt").write_text("meow")
            >>> with tarfile.open("shard.tar", "w") as archive:
            ...     archive.add("cat.txt")
            >>> list(Dataset.from_tar("shard.tar"))
            [{'__key__': 'cat', 'txt': b'meow'}]
            >>> list(Dataset.from_tar("shard.tar", decode=True))
            [{'__key__': 'cat', 'txt': 'meow'}]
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
        """Gives each sample of MosaicML's MDS shards as a dict.

        The dataset is indexed, or a stream if the shards are compressed. JPEG and PNG images stay
        `bytes`. A pickled column is refused, since loading it could run any code; leave it out with
        `columns`.

        Args:
            path: The folder that holds `index.json`, as a path or a URL; or a glob or list of them.
            columns: The names of the columns to keep, matched without regard to letter case. None
                keeps all.
            storage_options: For URLs: options for fsspec's file system, such as credentials or an
                endpoint.
            name: A label for this op in error messages and profiles.

        Examples:
            The first lines write a shard by hand. MosaicML's `MDSWriter` usually does that.

            >>> import json, pathlib, struct
            >>> size = pathlib.Path("0.mds").write_bytes(struct.pack("<3Iq", 1, 12, 20, 7))
            >>> shard = dict(format="mds", samples=1, raw_data=dict(basename="0.mds", bytes=size))
            >>> shard |= dict(column_names=["n"], column_encodings=["int"], column_sizes=[8])
            >>> _ = pathlib.Path("index.json").write_text(json.dumps(dict(version=2, shards=[shard])))
            >>> Dataset.from_mds(".")[0]
            {'n': 7}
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
        """Gives the rows of `.npy` files, along their first axis.

        The dataset is indexed, or a stream if the files are compressed.

        Args:
            paths: A path, a URL or a glob, or a list of them. Local files are memory-mapped.
            first_array: It is an error if a file has more data after its first array, as when
                `numpy.save` was called twice on it. True ignores that data.
            compression: A name such as "gzip" or "zstd", or None for uncompressed files. "infer"
                chooses by each file's extension.
            max_record_bytes: The largest record to accept, as a number of bytes or as text such as
                "1GiB". A larger record is an error. The default is 64 MiB.
            storage_options: For URLs: options for fsspec's file system, such as credentials or an
                endpoint.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> import numpy as np
            >>> np.save("rows.npy", np.arange(4).reshape(2, 2))
            >>> print(*Dataset.from_npy("rows.npy"))
            [0 1] [2 3]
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
        """Cuts files of token ids into windows of equal length. The dataset is indexed.

        No window spans two files, and tokens at the end of a file that do not fill a window are
        left out.

        Args:
            paths: A path, a URL or a glob, or a list of them. Each file is a flat `.bin`, a shard
                of llm.c, a one-dimensional `.npy`, or Megatron's `.bin` with its `.idx`. The files
                must not be compressed.
            length: The number of tokens in a window, at least 1. For Megatron's files, None gives
                whole documents instead.
            dtype: The type of the numbers in a flat `.bin`, such as "uint16". The other formats
                record their own.
            stride: The number of tokens from the start of one window to the start of the next, at
                least 1. None means `length`.
            check_dtype: Whether to refuse a file whose first tokens look as if they had another
                type than `dtype`.
            skip_short_files: A file that is shorter than one window is an error. True leaves such
                files out.
            storage_options: For URLs: options for fsspec's file system, such as credentials or an
                endpoint.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> import numpy as np
            >>> np.arange(7, dtype=np.uint16).tofile("tokens.bin")
            >>> print(*Dataset.from_tokens("tokens.bin", 4, dtype="uint16", stride=3))
            [0 1 2 3] [3 4 5 6]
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
        """Gives labelled images from a folder that has a subfolder for each class.

        Each element is a dict of `image`, a `uint8` array of height x width x RGB, and `label`, the
        index of its class. The dataset is indexed. Decoding needs the extra `images`.

        Args:
            paths: The folder that holds the class folders, as a path or a URL; or a list of such
                folders.
            classes: The names of the class folders, in the order of their labels. None means all of
                them, sorted.
            decode: With False, `image` is the file's bytes. The crops of `mploader.vision` are
                faster on those.
            upright: Images are rotated as their EXIF data says, unless this is False.
            only_classes: It is an error if images lie beside the class folders, or in a folder that
                `classes` does not name. True leaves such images out.
            extensions: The endings of the file names to read, such as `[".jpg"]`. None means all
                image formats.
            storage_options: For URLs: options for fsspec's file system, such as credentials or an
                endpoint.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> import os, PIL.Image
            >>> os.makedirs("pets/cat")
            >>> PIL.Image.new("RGB", (3, 2)).save("pets/cat/tom.png")
            >>> (pet,) = Dataset.from_image_folder("pets")
            >>> print(pet["image"].shape, pet["label"])
            (2, 3, 3) 0
        """
        wanted = WantedImages.of(classes, only_classes, extensions)
        return cls(from_image_folder(paths, storage_options, wanted, bool(decode), upright, name))

    @classmethod
    def from_hub(
        cls,
        repo: str,
        config: str | None = None,
        *,
        split: str = "train",
        revision: str | None = None,
        columns: Sequence[str] | None = None,
    ) -> Self:
        """Gives each row of a dataset on the Hugging Face Hub as a dict. It needs the extra `hub`.

        The files are read as you train, all at one commit, and a resume goes back to the commit
        that its state records. It is a file source like any other, so `shuffle_blocks`, `lanes` and
        the loader's cache apply. No code from the repository is run.

        Args:
            repo: The dataset's name, such as "org/web".
            config: One of the configs that the dataset's README declares. None means the default
                one.
            split: The name of one split.
            revision: A branch, a tag or a commit. None means "main".
            columns: The names of the columns to keep, matched without regard to letter case. None
                keeps all.

        Examples:
            "org/web" stands for the name of your dataset:

            >>> next(iter(Dataset.from_hub("org/web", "en", columns=["text"])))
            {'text': 'Page 0 in en'}
        """
        texts = {"repo": repo, "config": config, "split": split, "revision": revision}
        for what, text in texts.items():
            if not (isinstance(text, str) or (text is None and what in ("config", "revision"))):
                raise TypeError(f"{what} must be a str, not {text!r}")
        wanted = None if columns is None else _names("columns", columns)
        return cls(HubDataset(repo, config, split, revision, wanted).source())

    @classmethod
    def load(
        cls,
        path: Any,
        *,
        storage_options: Options = None,
        name: str | None = None,
        stand_ins: bool = False,
    ) -> Self:
        """Gives the elements that `save` wrote, with their original types. The dataset is indexed.

        Args:
            path: The folder that `save` has finished writing, as a path or a URL.
            storage_options: For URLs: options for fsspec's file system, such as credentials or an
                endpoint.
            name: A label for this op in error messages and profiles.
            stand_ins: If the elements hold named tuples or dataclasses, define or import those
                classes before you load. With True, a class that is missing is replaced by a new one
                with the same name and fields.

        Examples:
            >>> Dataset.from_source(["a", "b"]).save("letters", workers=0)
            >>> Dataset.load("letters")[1]
            'b'
        """
        return cls(load(Folder.at(path, storage_options), name, stand_ins))

    # From other datasets

    @classmethod
    def zip(cls, *args: Any, datasets: Any = None, name: str | None = None) -> Self:
        """Combines the first elements of several datasets, then the second ones, and so on.

        The result ends when the shortest dataset does.

        Args:
            *args: Several datasets, to get tuples. Or one tuple, dict or dataclass of datasets, to
                get elements of that structure.
            datasets: One such tuple, dict or dataclass, if you prefer to pass it by name.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> letters = Dataset.from_source("ab")
            >>> list(Dataset.zip({"one": letters, "two": letters.repeat()}))
            [{'one': 'a', 'two': 'a'}, {'one': 'b', 'two': 'b'}]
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
        """Merges datasets in an order that you give: each choice i takes the next of `datasets[i]`.

        Args:
            datasets: The list of datasets to choose from.
            choice_dataset: A dataset of integers from 0 to `len(datasets) - 1`. The result ends
                when it does.
            stop_on_empty_dataset: Whether choosing a dataset that has run out ends the result. With
                False, that choice is skipped.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> words = [Dataset.from_source("ab"), Dataset.from_source("WXYZ")]
            >>> print(*Dataset.choose_from_datasets(words, Dataset.range(2).repeat()))
            a W b X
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
        """Mixes several datasets in proportion to their weights.

        By default the weights count elements. Each draw takes the next element of one dataset, and
        every 4,096 draws hold the datasets in their proportions, in random order. With `size_func`,
        the weights are shares of the total size instead, such as the number of tokens.

        Args:
            datasets: The list of datasets to mix.
            weights: A number for each dataset. None makes them equal. They must not be negative or
                all 0, and a dataset of weight 0 is never read. To change the weights during a run,
                pass a schedule such as `{0: [3, 1], 10_000: [1, 1]}`, whose keys are the draws at
                which each list takes effect. At a resume you may change the part of a schedule that
                lies ahead, and add datasets for that part.
            seed: This op's own seed, of at most 64 bits, which is combined with the loader's seed.
                With None, each random op of the pipeline gets a different one.
            stop_on_empty_dataset: Whether the result ends at the first draw from a dataset that has
                run out. With False, the other datasets go on.
            name: A label for this op in error messages and profiles.
            size_func: Returns an element's size, a number that is not negative. Each element then
                comes from the dataset that is furthest behind its share, so `seed` has no effect,
                and the result is a stream. The keys of a schedule count size instead of draws.

        Examples:
            >>> both = [Dataset.from_tensors("a").repeat(), Dataset.from_tensors("b").repeat()]
            >>> list(Dataset.sample_from_datasets(both, [3, 1]).take(4096)).count("b")
            1024

            Equal shares of the letters, where one dataset has longer elements:

            >>> both = [Dataset.from_tensors("a").repeat(), Dataset.from_tensors("bbbb").repeat()]
            >>> print(*Dataset.sample_from_datasets(both, [1, 1], size_func=len).take(10))
            a a bbbb a a a a bbbb a a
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
