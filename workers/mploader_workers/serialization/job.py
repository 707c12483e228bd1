"""Pickling the job: its large arrays apart, its memory maps by path, and its modules noted."""

import io
import mmap
import os
import pickle
import sys
import types
from typing import Any, NamedTuple

import numpy as np

from mploader_workers.serialization import pickling
from mploader_workers.serialization.installed import is_installed
from mploader_workers.serialization.strings import PackedStrings

_SHARE_FROM_BYTES = 1 << 16
_SHARE_FROM_STRINGS = 100_000


class PickledJob(NamedTuple):
    """A job's pickle followed by its large arrays, and what else is learned from pickling it."""

    buffers: list[Any]
    known: frozenset[str]
    modules: list[str]
    """The installed modules that it needs, which are safe to import before a fork."""


class _JobPickler(pickling.Pickler):
    def __init__(self, file: io.BytesIO, reducer: pickling.Reducer, by_path: bool) -> None:
        self.buffers: list[Any] = []
        self.classes: list[type] = []
        self.modules: dict[str, None] = {}
        self._strings: dict[int, tuple[list[str], PackedStrings | None]] = {}
        self._by_path = by_path
        super().__init__(file, _BufferList(self.buffers), reducer, frozenset())

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not list or len(value) < _SHARE_FROM_STRINGS:
            return None
        if id(value) not in self._strings:
            strings = set(map(type, value)) == {str}
            self._strings[id(value)] = value, PackedStrings(value) if strings else None
        return self._strings[id(value)][1]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and self._by_path and (mapped := _by_path(value)):
            return mapped
        if isinstance(value, types.ModuleType):
            self.modules[value.__name__] = None
        elif isinstance(value, (type, types.FunctionType)):
            self.modules[value.__module__] = None
            built_in = value.__module__ == "builtins"
            if isinstance(value, type) and not (built_in or pickling.is_importable(value)):
                self.classes.append(value)
        return super().reducer_override(value)


class _BufferList:
    def __init__(self, buffers: list[Any]) -> None:
        self._buffers = buffers

    def __call__(self, buffer: pickle.PickleBuffer) -> bool:
        small = len(buffer.raw()) < _SHARE_FROM_BYTES
        if not small:
            self._buffers.append(buffer.raw())
        return small


class _JobUnpickler(pickle.Unpickler):
    def persistent_load(self, strings: Any) -> Any:
        return strings


def _by_path(array: Any) -> tuple[Any, ...] | None:
    """A reduction that maps the array's file again, if it is a view of a shared memory map."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)):
        return None
    if root.mode == "c" or root.filename is None or not os.path.exists(root.filename):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    mode = "r" if root.mode == "r" else "r+"
    layout = array.shape, array.dtype, array.strides
    return _map_file, (str(root.filename), mode, offset, *layout, type(array))


def _map_file(
    path: str, mode: Any, offset: int, shape: Any, dtype: Any, strides: Any, kind: type
) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, mode), offset, strides).view(kind)


def pickle_job(job: Any, reducer: pickling.Reducer, *, by_path: bool = True) -> PickledJob:
    file = io.BytesIO()
    pickler = _JobPickler(file, reducer, by_path)
    pickler.dump(job)
    classes = {pickling.share_class(cls): cls for cls in pickler.classes}
    pickler.dump(classes)
    ours = {name.partition(".")[0] for name in (__name__, type(job).__module__)}
    modules = _installed(pickler.modules, ours)
    return PickledJob([file.getbuffer(), *pickler.buffers], frozenset(classes), modules)


def unpickle_job(buffers: list[Any]) -> tuple[Any, frozenset[str]]:
    unpickler = _JobUnpickler(io.BytesIO(buffers[0]), buffers=buffers[1:])
    job, classes = unpickler.load(), unpickler.load()
    for token, cls in classes.items():
        pickling.share_class(cls, token)
    return job, frozenset(classes)


def _installed(names: dict[str, None], packages: set[str]) -> list[str]:
    """The installed modules among `names`, and those that the user's modules among them use.

    The user's own wait until after the fork: importing them may open files or start threads.
    Our `packages` count as installed even where they run from a checkout.
    """
    installed: dict[str, None] = {}
    pending, seen = list(names), {"__main__"}
    while pending:
        name = pending.pop()
        module = sys.modules.get(name) if name not in seen else None
        seen.add(name)
        path = getattr(module, "__dict__", {}).get("__file__")
        if path is None:
            continue
        ours = name.partition(".")[0] in packages
        if ours or is_installed(path):
            installed[name] = None
            continue
        for value in list(vars(module).values()):
            if issubclass(type(value), types.ModuleType):
                pending.append(value.__name__)
            elif issubclass(type(value), (type, types.FunctionType)):
                pending.append(value.__module__)
    return list(installed)
