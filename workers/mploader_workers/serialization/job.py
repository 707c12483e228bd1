"""Pickling the job: its large arrays apart, its memory maps by path, and its modules noted."""

import errno
import io
import pickle
import sys
import types
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

from mploader_workers.serialization import pickling
from mploader_workers.serialization.inherited import Spawning, reduce_shared
from mploader_workers.serialization.installed import is_installed
from mploader_workers.serialization.mapped_files import MappedFiles

_SHARE_FROM_BYTES = 1 << 16
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class PickledJob(NamedTuple):
    """A job's pickle followed by its large arrays, and what else is learned from pickling it."""

    buffers: list[Any]
    known: frozenset[str]
    modules: list[str]
    """The installed modules that it needs, which are safe to import before a fork."""
    descriptors: list[int]
    """Those that it refers to by number."""


class Part:
    """Pickled before a part of the job, it gives that part's name to a failure to unpickle it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return _begin_part, (self._name,)


class NotUnpickled(Exception):
    """Its arguments are the name of the part, if it has one, and the reason."""


_current_part: ContextVar[str | None] = ContextVar("part", default=None)


def _begin_part(name: str) -> None:
    _current_part.set(name)


class _JobPickler(pickling.Pickler):
    def __init__(self, file: io.BytesIO, reducer: pickling.Reducer, local: bool) -> None:
        self.buffers: list[Any] = []
        self.classes: list[type] = []
        self.modules: dict[str, None] = {}
        self._mapped_files = MappedFiles() if local else None
        super().__init__(file, _BufferList(self.buffers), reducer, frozenset())

    def reducer_override(self, value: Any) -> Any:
        if self._mapped_files is not None:
            for reduce in (self._mapped_files.reduce, reduce_shared):
                if (reduction := reduce(value)) is not NotImplemented:
                    return reduction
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


def pickle_job(job: Any, reducer: pickling.Reducer, *, local: bool = True) -> PickledJob:
    """A `local` job is for children of this process, which can share its files and its locks."""
    return pickling.at_any_depth(lambda wrap: _pickle_job(job, wrap, reducer, local))


def _pickle_job(
    job: Any, wrap: pickling.Wrap, reducer: pickling.Reducer, local: bool
) -> PickledJob:
    file = io.BytesIO()
    pickler = _JobPickler(file, reducer, local)
    spawning = Spawning()
    with spawning if local else nullcontext():
        pickler.dump(wrap(job))
    classes = {pickling.share_class(cls): cls for cls in pickler.classes}
    pickler.dump(classes)
    ours = {name.partition(".")[0] for name in (__name__, type(job).__module__)}
    modules = _installed(pickler.modules, ours)
    return PickledJob(
        [file.getbuffer(), *pickler.buffers], frozenset(classes), modules, spawning.descriptors
    )


def unpickle_job(buffers: list[Any]) -> tuple[Any, frozenset[str]]:
    unpickler = pickle.Unpickler(io.BytesIO(buffers[0]), buffers=buffers[1:])
    try:
        job, classes = unpickler.load(), unpickler.load()
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) in _SHORTAGES:
            raise
        raise NotUnpickled(_current_part.get(), f"{type(error).__name__}: {error}") from error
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
