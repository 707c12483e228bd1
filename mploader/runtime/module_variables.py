"""Bringing a new worker's copies of the user's modules up to date.

A worker imports those afresh, so it would miss what the program has set in them, as in `config.SIZE = 9`.
"""

import enum
import importlib
import pickle
import sys
import types
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from mploader.errors import not_unpickled
from mploader.store.keys.bounded_hash import BoundedHasher
from mploader_workers.serialization import pickling

_MISSING = object()


class Variable(NamedTuple):
    module: str
    path: tuple[str, ...]
    """Its name, after those of the classes that it is in."""
    digest: str | None
    """None if it is too large to compare."""
    pickled: bytes
    is_imported_late: bool
    """Whether a function imports its module only when it is called."""

    def restore(self) -> None:
        """An equal value is left alone, since other objects of the module may hold that very one."""
        if self.is_imported_late:
            importlib.import_module(self.module)
        if (owner := sys.modules.get(self.module)) is None:
            return  # The functions that use it were pickled by value, with their globals.
        for name in self.path[:-1]:
            owner = getattr(owner, name)
        own = vars(owner).get(self.path[-1], _MISSING)
        if own is _MISSING or BoundedHasher().digest(own) != self.digest:
            try:
                value = pickle.loads(self.pickled)
            except Exception as error:
                name = ".".join([self.module, *self.path])
                reason = f"{type(error).__name__}: {error}"
                raise not_unpickled(f"the variable {name}", reason) from error
            setattr(owner, self.path[-1], value)


class _Finder(BoundedHasher):
    def __init__(self) -> None:
        super().__init__()
        self.read: dict[tuple[str, ...], Any] = {}
        self.assigned: set[tuple[str, ...]] = set()
        self.imported: set[str] = set()

    def load(self, module: str) -> types.ModuleType | None:
        self.imported.add(module)
        return super().load(module)

    def note_read(self, owner: Any, name: str) -> None:
        value = vars(owner).get(name, _MISSING) if (address := _address_of(owner)) else _MISSING
        if address and value is not _MISSING and not _is_definition(name, value):
            self.read[(*address, name)] = value

    def note_assigned(self, owner: Any, names: set[str]) -> None:
        if address := _address_of(owner):
            self.assigned |= {(*address, name) for name in names}


def _address_of(owner: Any) -> tuple[str, ...] | None:
    """If a worker would import it."""
    if isinstance(owner, type):
        is_imported = pickling.is_importable(owner) and not issubclass(owner, enum.Enum)
        return (owner.__module__, *owner.__qualname__.split(".")) if is_imported else None
    if getattr(owner, "__spec__", None) is None or owner.__name__ == "__main__":
        return None
    return (owner.__name__,)


def _is_definition(name: str, value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (type, types.FunctionType)):
        return bool(value.__name__ == name) or name.startswith("__")
    return name.startswith("__") or issubclass(kind, types.ModuleType) or hasattr(kind, "__get__")


class ModuleVariables:
    def __init__(self) -> None:
        self._first: dict[tuple[str, ...], tuple[str, object]] = {}
        """Each digest, with the large values whose ids are in it."""

    def used_by(self, values: Iterable[Any], reducer: pickling.Reducer) -> list[Variable]:
        """Those that are small, and large ones that have changed since the first call.

        What the functions assign themselves, and handles such as open files, are each process's own.
        """
        finder, found = _Finder(), []
        for value in values:
            finder.with_new_budget(value)
        for address, value in finder.read.items():
            if address in finder.assigned:
                continue
            hasher = BoundedHasher()
            digest = hasher.digest(value)
            has_changed = self._first.setdefault(address, (digest, hasher.large))[0] != digest
            if hasher.has_handle or not (hasher.is_complete or has_changed):
                continue
            # One that has no pickle is a handle of a kind that only pickling shows.
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                pickled = pickling.dumps(value, lambda _: True, reducer, frozenset())
                known = digest if hasher.is_complete else None
                is_late = address[0] in finder.imported
                found.append(Variable(address[0], address[1:], known, pickled, is_late))
        return found
