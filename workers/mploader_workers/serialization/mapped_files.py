"""Pickling a view of a memory-mapped file as its path, however the view was made."""

import functools
import os
from bisect import bisect_right
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mploader_workers import system
from mploader_workers.system import FileMapping

_PRIVATE_FROM_BYTES = 1 << 16


class _Whole:
    """Unpickles as the bytes of a file, mapped once for all its views."""

    def __init__(self, path: str, writable: bool) -> None:
        self._arguments = path, np.uint8, "r+" if writable else "r"

    def __reduce__(self) -> tuple[Any, ...]:
        return np.memmap, self._arguments


class Location(NamedTuple):
    """Of an array's first byte."""

    path: str
    offset: int
    writable: bool


class MappedFiles:
    def __init__(self) -> None:
        self._whole = functools.cache(_Whole)

    @cached_property
    def _mappings(self) -> list[FileMapping]:
        return system.file_mappings()

    def reduce(self, array: Any) -> Any:
        if (found := self.locate(array)) is None:
            return NotImplemented
        layout = array.shape, array.dtype, found.offset, array.strides
        return _view, (self._whole(found.path, found.writable), type(array), *layout)

    def locate(self, array: Any) -> Location | None:
        if (
            type(array) not in (np.ndarray, np.memmap, np.recarray)
            or array.flags.owndata
            or not array.size
        ):
            return None
        address = array.ctypes.data
        mappings = self._mappings or _numpy_mapping(array)
        row = bisect_right(mappings, address, key=lambda mapping: mapping.start) - 1
        if row < 0 or address >= (mapping := mappings[row]).stop:
            return None
        # A private mapping may have been written to. Small ones are a library's constants.
        private = not mapping.shared and (mapping.writable or array.nbytes < _PRIVATE_FROM_BYTES)
        if private or not os.path.isfile(mapping.path):
            return None
        return Location(mapping.path, mapping.offset + address - mapping.start, mapping.writable)


def _numpy_mapping(array: Any) -> list[FileMapping]:
    """Where the system does not list its mappings: that of the `numpy.memmap` under a view."""
    root = None
    while array is not None:
        root = array if isinstance(array, np.memmap) else root
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    if root is None or root.filename is None:
        return []
    start = root.ctypes.data
    return [
        FileMapping(
            start,
            start + root.nbytes,
            root.offset,
            str(root.filename),
            root.mode != "r",
            root.mode != "c",
        )
    ]


def _view(whole: Any, kind: type, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, whole, offset, strides).view(kind)
