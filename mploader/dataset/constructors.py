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
from mploader.dataset.checks import nodes_of
from mploader.dataset.transformations import Transformations
from mploader.graph.node import Pipeline
from mploader.io.globbing import find
from mploader.io.remote.file_system import Options
from mploader.ops.mix.mixture import mix_of
from mploader.ops.mix.schedule import scheduled
from mploader.ops.zip import Zip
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
from mploader.sources.list_files import list_files
from mploader.sources.memory.from_generator import FromGenerator
from mploader.sources.memory.from_source import FromSource
from mploader.sources.memory.from_tensors import FromTensors, FromTensorSlices
from mploader.sources.memory.range import Range
from mploader.sources.records.format import DEFAULT_RECORD_BYTES
from mploader.sources.records.stream import from_records
from mploader.store.format.folder import Folder
from mploader.store.load import load


class Constructors(Transformations):
    # From memory

    @classmethod
    def range(cls, *args: int, output_type: Any = np.int64, name: str | None = None) -> Self:
        """The numbers of Python's `range`, as NumPy scalars.

        >>> print(*Dataset.range(10, 0, -3))
        10 7 4 1
        """
        span = builtins.range(*(arguments.integer("a bound of range", arg) for arg in args))
        dtype = np.dtype(output_type)
        return cls(Range(start=span.start, step=span.step, count=len(span), dtype=dtype, name=name))

    @classmethod
    def from_tensors(cls, tensors: Any, name: str | None = None) -> Self:
        """One element. Lists of numbers become arrays.

        >>> list(Dataset.from_tensors({"x": [1, 2]}))
        [{'x': array([1, 2])}]
        """
        return cls(FromTensors.of(tensors, name))

    @classmethod
    def from_tensor_slices(cls, tensors: Any, name: str | None = None) -> Self:
        """The slices of arrays, tensors or lists along their first axis. Arrays are not copied.

        >>> list(Dataset.from_tensor_slices(([[1, 2], [3, 4]], ["a", "b"])))
        [(array([1, 2]), 'a'), (array([3, 4]), 'b')]
        """
        return cls(FromTensorSlices.of(tensors, name))

    @classmethod
    def from_source(cls, obj: Any, *, seed_globals: bool = False, name: str | None = None) -> Self:
        """The items of anything with `__len__` and `__getitem__`, such as a torch dataset.

        Its reads are seeded and copied as the calls of `map` are. `__getitems__` is used if there
        is one, unless it draws from a generator or `seed_globals` is set.

        >>> list(Dataset.from_source("abc"))
        ['a', 'b', 'c']
        """
        return cls(FromSource.of(obj, bool(seed_globals), name))

    @classmethod
    def from_generator(
        cls,
        factory: Callable[..., Any],
        *,
        args: Sequence[Any] = (),
        output_signature: Any = None,
        name: str | None = None,
    ) -> Self:
        """The items of the iterable that `factory(*args)` returns, once per epoch, in one worker.

        A resume, or the death of that worker, calls it again and skips what was delivered, so it
        must give the same items each time. What it draws from `random`, `numpy.random` or torch is
        seeded for the epoch. A factory that hands back a spent generator is an error.
        `output_signature` is accepted and not used.

        >>> list(Dataset.from_generator(lambda: (c * 2 for c in "ab")))
        ['aa', 'bb']
        """
        if isinstance(factory, Iterator):
            raise TypeError("from_generator needs the function, not the generator that it returned")
        fn = arguments.function("factory", factory)
        return cls.range(1, name="one call")._then(FromGenerator, name, fn=fn, args=tuple(args))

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
        """The sorted paths of the files that match one glob or several. No match is an error.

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
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        """Each line as a `str`, without its ending."""
        lines = Lines(encoding=_encoding(encoding), max_record_bytes=_limit(max_record_bytes))
        return cls(from_records(find(paths, storage_options, compression), lines, name))

    @classmethod
    def from_jsonl(
        cls,
        paths: Any,
        *,
        encoding: str = "utf-8",
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        """The JSON value on each line that is not blank."""
        lines = JsonLines(encoding=_encoding(encoding), max_record_bytes=_limit(max_record_bytes))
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
        encoding: str = "utf-8",
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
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
        cls,
        paths: Any,
        columns: Sequence[str] | None = None,
        *,
        filters: Any = None,
        fill_nulls: Mapping[str, Any] | None = None,
        partitioning: str | None = None,
        arrays: bool = False,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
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
        cls,
        paths: Any,
        *,
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        """The `bytes` of each record, with checksums verified. See `mploader.parse_example`."""
        records = TfRecord(max_record_bytes=_limit(max_record_bytes))
        return cls(from_records(find(paths, storage_options, compression), records, name))

    @classmethod
    def from_tar(
        cls,
        paths: Any,
        *,
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        """WebDataset samples: dicts of `__key__`, and of `bytes` by extension."""
        samples = Tar(max_record_bytes=_limit(max_record_bytes))
        return cls(from_records(find(paths, storage_options, compression), samples, name))

    @classmethod
    def from_npy(
        cls,
        paths: Any,
        *,
        compression: str | None = "infer",
        max_record_bytes: int | str = DEFAULT_RECORD_BYTES,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        """The rows of arrays that `numpy.save` wrote. Local files are memory-mapped."""
        return cls(
            from_npy(find(paths, storage_options, compression), _limit(max_record_bytes), name)
        )

    @classmethod
    def from_tokens(
        cls,
        paths: Any,
        length: int | None,
        *,
        dtype: Any = None,
        stride: int | None = None,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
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
        cls,
        paths: Any,
        *,
        classes: Sequence[str] | None = None,
        decode: bool = True,
        upright: bool | None = None,
        storage_options: Options = None,
        name: str | None = None,
    ) -> Self:
        """Dicts of an RGB `image` array and a `label`: the place of its folder's name in `classes`.

        Those are the sorted names by default. With `decode=False`, `image` is the file's bytes.
        `upright` says whether to apply an EXIF rotation; None does not, and warns of one.
        """
        return cls(from_image_folder(paths, storage_options, classes, bool(decode), upright, name))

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

        Their named tuples and dataclasses must be defined or imported first. With `stand_ins`, one
        that is not gives way to a class with the same name and fields.
        """
        return cls(load(Folder.at(path, storage_options), name, stand_ins))

    # From other datasets

    @classmethod
    def zip(cls, *args: Any, datasets: Any = None, name: str | None = None) -> Self:
        """Elements in the structure in which the datasets are given, until the shortest ends.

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
        """For each choice i, the next element of `datasets[i]`.

        Choosing a dataset that has run out ends the result or, if not `stop_on_empty_dataset`,
        uses the choice up and gives nothing.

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
    ) -> Self:
        """A random mix in proportion to `weights`. A dataset of weight 0 is never read.

        `weights` may be a schedule, `{first draw: weights}`. A resume may change it, and append
        datasets, from any draw that the state has not reached.

        >>> both = [Dataset.from_tensors("a").repeat(), Dataset.from_tensors("b").repeat()]
        >>> list(Dataset.sample_from_datasets(both, [3, 1]).take(4096)).count("b")
        1024
        """
        nodes = nodes_of("sample_from_datasets", datasets)
        if isinstance(weights, Pipeline):
            raise TypeError("weights must be numbers, or a schedule: {first draw: weights}")
        given = [1.0] * len(nodes) if weights is None else weights
        used, choices = scheduled(nodes, given, arguments.seed(seed))
        return cls(
            mix_of(used, choices, bool(stop_on_empty_dataset), name or "sample_from_datasets")
        )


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
