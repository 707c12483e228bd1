"""What stands for a file in a content key: where it is, its size, and its times or ETag."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mploader.graph.node import Node
from mploader.io.files import File
from mploader.io.local_versions import local_stamp
from mploader.sources.arrays.source import ReadsStoredArrays
from mploader.sources.file_source import FileSource
from mploader.sources.formats.images.folder import ImageFolder
from mploader.sources.list_files import FileList
from mploader.sources.memory.from_source import FromSource
from mploader.sources.memory.from_tensors import FromTensorSlices
from mploader.sources.memory.packed_text import PackedText
from mploader.store.keys.code_hash import Hasher


def stamp(file: File) -> tuple[Any, ...]:
    where = local_stamp(file.path) if file.remote is None else file.remote.identity
    return where, file.size, file.compression


def stamps_of(node: Node) -> list[Any]:
    """Of the files that a source reads, or that its elements name."""
    if isinstance(node, FileSource):
        return list(map(stamp, node.file_list))
    if isinstance(node, (ImageFolder, FileList)):
        return [stamp(node.file(index)) for index in range(node.count)]
    if isinstance(node, FromSource) and (node.is_container or isinstance(node.fn, PackedText)):
        return list(map(local_stamp, _paths_in(node.fn)))
    stamps: list[Any] = []
    if isinstance(node, FromTensorSlices):
        stamps += [local_stamp(path) for rows in _columns(node.tensors) for path in _paths_in(rows)]
    if isinstance(node, ReadsStoredArrays):
        # A hasher keeps what it has seen, and the pieces may add up to a whole array.
        stamps += [Hasher().digest(piece) for array in node.arrays for piece in array.stamp()]
    return stamps


def _columns(tensors: Any) -> Iterator[Any]:
    if isinstance(tensors, (dict, tuple)):
        for each in tensors.values() if isinstance(tensors, dict) else tensors:
            yield from _columns(each)
    else:
        yield tensors


def _paths_in(rows: Any) -> Iterator[Any]:
    """The rows, or those fields of theirs, in which the first, middle or last row names a file."""
    is_text = isinstance(rows, np.ndarray) and rows.dtype.kind in "USOT" and rows.ndim == 1
    if not (is_text or isinstance(rows, (list, tuple, PackedText))) or not len(rows):
        return
    sample = [rows[row] for row in (0, len(rows) // 2, len(rows) - 1)]
    fields = {name: None for row in sample for name, value in _fields(row) if _is_file(value)}
    for row in range(len(rows)) if fields else ():
        yield from (v for name, v in _fields(rows[row]) if name in fields and _is_path(v))


def _fields(row: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(row, Mapping):
        return iter(row.items())
    return enumerate(row if isinstance(row, (list, tuple)) else [row])


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike))


def _is_file(value: Any) -> bool:
    return _is_path(value) and os.path.isfile(value)
