"""The text by which a source knows each of its samples: a path, or the sample's own words."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Indices
from mploader.data.elements.structure import layout_of, leaves, types_of
from mploader.graph import Context, Request
from mploader.graph.context import Execution
from mploader.graph.node import Node
from mploader.graph.numbering import number_ops
from mploader.io.web_paths import plain_path
from mploader.order.splits import FILE_NAME, Texts
from mploader.sources.arrays.stored import StoredArray, raise_unless_damage
from mploader.sources.file_source import FileSource
from mploader.sources.formats.images.folder import ImageFolder
from mploader.sources.list_files import FileList
from mploader.sources.memory.from_source import FromSource
from mploader.sources.memory.from_tensors import FromTensorSlices
from mploader.sources.memory.hashes import text_lists_of
from mploader.sources.memory.packed_text import PackedText

_PROBED_ROWS, _ROWS_AT_ONCE, _BYTES_AT_ONCE = 256, 1 << 16, 1 << 24
_LONGEST_WORD = 24

Table = Callable[[Indices], Iterator[list[Any]]]
"""Gives the rows at some indices, in runs."""


class _Field(NamedTuple):
    rows: Table
    key: Any
    is_all: bool
    """Whether a sample is nothing but this text, so that equal ones are duplicates however many."""
    is_file_name: bool
    is_word: bool
    """Whether it is short, as the name of a town is. Rows that share one are seldom duplicates."""


def text_fields(source: Node) -> list[_Field]:
    """Those that tell a few evenly spread samples apart. File names come before other text."""
    found, step = [], max(1, -(-source.cardinality // _PROBED_ROWS))
    for rows in _tables_of(source) if source.cardinality else ():
        sample = [row for run in rows(np.arange(0, source.cardinality, step)) for row in run]
        first = next((row for row in sample if _fields(row)), None)
        for key in _fields(first):
            is_all = key is None and not _has_other_fields(source)
            if is_all or _tells_apart(len(set(_field(sample, key)) - {None}), len(sample)):
                is_file_name = bool(FILE_NAME.search(str(_field([first], key)[0])))
                lengths = [len(text) for text in _field(sample, key) if text is not None]
                is_word = not is_file_name and bool(np.median(lengths) <= _LONGEST_WORD)
                found.append(_Field(rows, key, is_all, is_file_name, is_word))
    return sorted(found, key=lambda field: not field.is_file_name)


def texts_of(source: Node, indices: Indices) -> Texts | None:
    """Those of the first field that tells these samples apart."""
    roots = source.roots if isinstance(source, (FileList, ImageFolder)) else ()
    roots = tuple(map(plain_path, roots))
    for rows, key, is_all, _, is_word in text_fields(source):
        runs = ([text and plain_path(text) for text in _field(run, key)] for run in rows(indices))
        found = Texts.joined([Texts.of(texts, roots) for texts in runs])
        if is_all or _tells_apart(found.distinct(), len(indices), is_word):
            return found
    return None


def _tells_apart(distinct: int, count: int, is_word: bool = False) -> bool:
    """If not, the field is a label. A split by that would put whole classes on one side."""
    return distinct >= (count * 3 / 4 if is_word else max(count / 8, min(count * 3 / 4, 32)))


def _has_other_fields(source: Node) -> bool:
    if isinstance(source, FromTensorSlices):
        return len(list(leaves(source.tensors))) > 1
    return isinstance(source, FromSource) and not _is_list(source.fn)


def _is_list(value: Any) -> bool:
    if isinstance(value, (np.ndarray, StoredArray)):
        return value.dtype.kind in "OUT"
    return isinstance(value, (list, tuple, PackedText))


def _tables_of(source: Node) -> list[Table]:
    if isinstance(source, FileSource):
        return [partial(_read, source)]
    lists = []
    if isinstance(source, ImageFolder):
        lists = [source.paths]
    elif isinstance(source, FromTensorSlices):
        lists = [leaf for _, leaf in leaves(source.tensors)]
    elif isinstance(source, FromSource):
        lists = [source.fn] if _is_list(source.fn) else text_lists_of(source.fn)
    return [partial(_picked, each) for each in lists if _is_list(each)]


def _picked(rows: Any, indices: Indices) -> Iterator[list[Any]]:
    for start in range(0, len(indices), _ROWS_AT_ONCE):
        run = indices[start : start + _ROWS_AT_ONCE]
        if isinstance(rows, StoredArray):
            values, failures = rows.read(run)
            raise_unless_damage(failures)
            yield [None if at in failures else row for at, row in enumerate(values.tolist())]
        elif isinstance(rows, np.ndarray):
            yield rows[run].tolist()
        else:
            yield [rows[i] for i in run.tolist()]


def _read(source: Node, indices: Indices) -> Iterator[list[Any]]:
    """A damaged record has no text. Trouble that may pass must not decide the split, so it is raised."""
    context, count = Context.of_epoch(0, 0, number_ops(source), Execution()), 1
    while len(indices):
        chunk = context.fetch(source, Request(indices[:count], context.pass_key))
        for failure in chunk.failures().values():
            if failure.severity:
                raise failure.exception()
        yield chunk.column.rows()
        indices = indices[count:]
        count = max(
            1, min(8 * count, _ROWS_AT_ONCE, count * _BYTES_AT_ONCE // max(1, chunk.nbytes))
        )


def _fields(row: Any) -> list[Any]:
    """The keys of those that are text. None stands for the row itself."""
    if isinstance(row, (str, os.PathLike)):
        return [None]
    if type(row) is list:
        pairs: Any = enumerate(row[:8])  # A longer one is a sequence, and not a record.
    elif (layout := layout_of(row)) is not None:
        pairs = zip(layout.keys, layout.children(row), strict=True)
    else:
        return []
    return [key for key, value in pairs if isinstance(value, (str, os.PathLike))]


def _field(rows: list[Any], key: Any) -> list[str | None]:
    """None for a row that has no text there."""
    values = rows if key is None else [_value(row, key) for row in rows]
    if types_of(values) == {str}:
        return values
    return [os.fsdecode(each) if isinstance(each, (str, os.PathLike)) else None for each in values]


def _value(row: Any, key: Any) -> Any:
    if isinstance(row, (tuple, list)):
        return row[key] if type(key) is int and key < len(row) else None
    return row.get(key) if hasattr(row, "keys") else getattr(row, str(key), None)
