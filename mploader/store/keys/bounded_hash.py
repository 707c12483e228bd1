"""Noticing that a value which a pipeline holds has changed, in a time that its size does not decide."""

import sys
import types
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from mploader.data.elements.tensors import is_tensor
from mploader.graph.node import Node, children
from mploader.store.keys.code_hash import Hasher
from mploader.store.keys.content_key import arguments_of
from mploader.store.keys.data_hash import CONTAINERS, Parts, plain_levels

_VALUE_BYTES, _ALL_BYTES = 1 << 20, 16 << 20
_MOST_ITEMS, _MOST_OBJECTS = 256, 5_000
_MOST_PLAIN_ITEMS, _SAMPLED_ITEMS = 1 << 15, 4
_COLLECTIONS = (list, tuple, dict, set, frozenset)
_NEVER_COPIED = {"instance", "function", "class", "module", "op"}
_READ_FROM_FILES = {"footers", "headers", "layouts", "classes", "counts"}


def held_by(node: Node) -> Any:
    """What the user can reach and change of an op."""
    arguments = arguments_of(node)
    return node.fn, *(value for name, value in arguments.items() if name not in _READ_FROM_FILES)


class ChangeWatch:
    """Its digests mean something only in this process, and only against its own earlier ones."""

    def __init__(self) -> None:
        self._large: dict[int, Any] = {}

    def digest(self, values: Iterable[Any]) -> list[str]:
        hasher = BoundedHasher(self._large)
        digests = list(map(hasher.with_new_budget, values))
        self._large = hasher.large
        return digests


class BoundedHasher(Hasher):
    """Takes a large value by its identity and length, and one that has no pickle by its identity."""

    def __init__(self, known_large: dict[int, Any] | None = None) -> None:
        super().__init__()
        self.large: dict[int, Any] = {}
        """It holds them, so that no other object can get their ids."""
        self.is_complete, self.has_handle = True, False
        self._known_large = known_large or {}
        self._copies: dict[int, Any] = {}
        """What may have been made for a pickle, and so has a new id each time."""
        self._bytes_left, self._objects_left = _ALL_BYTES, _MOST_OBJECTS

    def with_new_budget(self, value: Any) -> str:
        self._bytes_left, self._objects_left = _ALL_BYTES, _MOST_OBJECTS
        return self.digest(value)

    def installed(self, module: str) -> Any:
        return module

    def load(self, module: str) -> types.ModuleType | None:
        return sys.modules.get(module)

    def unknown_globals(self, function: types.FunctionType) -> None:
        pass

    def tokenizer_backend(self, backend: Any) -> Any:
        return backend

    def _fits(self, nbytes: int) -> bool:
        fits = nbytes <= min(_VALUE_BYTES, self._bytes_left)
        self._bytes_left -= nbytes * fits
        return fits

    def leaf(self, value: Any) -> bytes | None:
        kind = type(value)
        if kind in (str, bytes) and len(value) > _MOST_ITEMS and not self._fits(len(value)):
            return None
        if kind in (np.ndarray, np.memmap) and not self._fits(value.nbytes):
            return None
        return super().leaf(value)

    def is_plain(self, container: Any) -> bool:
        nbytes = 0
        for level in plain_levels(container, _MOST_PLAIN_ITEMS):
            if level is None:
                return False
            if (nbytes := nbytes + sum(map(sys.getsizeof, level))) > _VALUE_BYTES:
                return False
        return self._fits(nbytes)

    def parts(self, value: Any) -> Parts:
        self._objects_left -= 1
        if self._objects_left < 0:
            self.is_complete = False
            return ("not looked at",)
        if (outline := self._outline(value)) is not None:
            return *self._by_identity(value), outline
        parts = super().parts(value)
        if parts[0] == "object" and any(map(_is_long_text, (*parts[2:4], *_tuple(parts[2])))):
            # Such as a tokenizer, whose pickle takes long to make.
            return *self._by_identity(value), ()
        if parts[0] == "object" or (id(value) in self._copies and parts[0] not in _NEVER_COPIED):
            self._copies.update(zip(map(id, parts), parts, strict=True))
        return parts

    def _outline(self, value: Any) -> Any:
        """Of a value that is too large; else None."""
        kind = type(value)
        if kind in (str, bytes):
            return len(value), value[:_MOST_ITEMS]
        if kind in (np.ndarray, np.memmap):
            if value.dtype.hasobject and value.size <= _MOST_ITEMS:
                return None
            return value.shape
        if is_tensor(value):
            # Workers see a shared tensor's changes by themselves.
            is_own = value.is_cpu and not (value.is_sparse or value.is_nested or value.is_shared())
            if is_own and value.numel() * value.element_size() <= _VALUE_BYTES:
                return None
            return ()
        if issubclass(kind, _COLLECTIONS):
            base: Any = next(each for each in _COLLECTIONS if issubclass(kind, each))
            if (count := base.__len__(value)) <= _MOST_ITEMS:
                return None
            if kind not in CONTAINERS and count <= _MOST_PLAIN_ITEMS:
                items = list(dict.items(value) if base is dict else base.__iter__(value))
                if self.is_plain(items):
                    return None
            first = islice(
                dict.items(value) if base is dict else base.__iter__(value), _SAMPLED_ITEMS
            )
            return count, *first
        if str(kind.__module__).startswith(("jax", "pyarrow")) and hasattr(kind, "nbytes"):
            return () if value.nbytes > _VALUE_BYTES else None
        return () if id(value) in self._known_large else None

    def _by_identity(self, value: Any) -> Parts:
        self.is_complete = False
        self.large[id(value)] = value
        return "large", None if id(value) in self._copies else id(value)

    def instance_parts(self, value: Any) -> Parts:
        kind = type(value)
        if isinstance(value, Node):
            return "op", kind, children(value), *held_by(value)
        if kind.__module__ == "mploader.loader":  # Its counters change with every epoch.
            return self.unhashable(value)
        is_own = not (self.library(kind.__module__) or issubclass(kind, _COLLECTIONS))
        if is_own and kind.__dictoffset__ and not getattr(kind, "__slots__", None):
            # Forked workers get what its pickle leaves out, too.
            return "instance", kind, vars(value)
        return super().instance_parts(value)

    def unhashable(self, value: Any) -> Parts:
        self.is_complete, self.has_handle = False, True
        return "handle", None if id(value) in self._copies else id(value)


def _tuple(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else ()


def _is_long_text(value: Any) -> bool:
    return type(value) in (str, bytes) and len(value) > _VALUE_BYTES
