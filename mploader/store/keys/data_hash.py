"""A hash of any value that is equal in all processes, as a hash of its pickle is not."""

import copyreg
import enum
import functools
import gc
import hashlib
import marshal
import os
import pickle
import random
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

from mploader.data.elements.tensors import as_array, is_tensor

Parts = tuple[Any, ...]
"""What stands for a value: a word for its kind, and other values."""

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
CONTAINERS = frozenset({list, tuple, dict})

_PLAIN = ATOMS | CONTAINERS
_PLAIN_DEPTH, _PLAIN_VALUES = 6, 1 << 20
_SLICE_ITEMS, _BLOCK_BYTES = 256, 1 << 24
_MARSHAL_VERSION = 2
"""The last whose bytes do not depend on which equal objects are one."""

_STATELESS = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.local,
    type(os.environ),
    type(NotImplemented),
)
_FILLED_BY_TOKENIZING = ("cache", "deprecation_warnings")


class Unhashable(Exception):
    """Its text describes the value."""


def plain_levels(value: Any, most: int = _PLAIN_VALUES) -> Iterator[list[Any] | None]:
    """What a container holds, level by level. None ends it, if that is more than plain data."""
    level = [value]
    for _ in range(_PLAIN_DEPTH):
        yield level
        kinds = set(map(type, level))
        if kinds <= ATOMS:
            return
        if not kinds <= _PLAIN:
            break
        containers = level if kinds <= CONTAINERS else [v for v in level if type(v) in CONTAINERS]
        if sum(map(len, containers)) > most:
            break
        level = gc.get_referents(*containers)
    yield None


class DataHasher:
    """Goes through a value breadth first, so that its depth does not matter."""

    def __init__(self) -> None:
        self._leaves: dict[int, tuple[bytes, Any]] = {}
        self._seen: dict[int, tuple[int, Any]] = {}

    def digest(self, value: Any) -> str:
        # The members of a set are hashed one by one, inside the digest of what holds the set.
        seen, before = self._seen, len(self._seen)
        digest, queue = hashlib.sha256(), deque([value])
        try:
            while queue:
                value = queue.popleft()
                if id(value) in seen:
                    digest.update(b"@%d;" % seen[id(value)][0])
                elif (leaf := self.leaf(value)) is not None:
                    digest.update(b"=%d;%b" % (len(leaf), leaf))
                else:
                    # Whether two equal constants are one object depends on how code was loaded.
                    if not issubclass(type(value), (tuple, frozenset, np.dtype, types.CodeType)):
                        seen[id(value)] = len(seen), value
                    parts = self._parts_if_any(value)
                    digest.update(b"(%d;" % len(parts))
                    queue.extend(parts)
        finally:
            while len(seen) > before:
                seen.popitem()
        return digest.hexdigest()[:32]

    def _parts_if_any(self, value: Any) -> Parts:
        try:
            return self.parts(value)
        except Unhashable:
            raise
        except Exception:  # Objects refuse to be pickled, or looked at, with errors of every type.
            return self.unhashable(value)

    def leaf(self, value: Any) -> bytes | None:
        """Bytes that stand for a value which can be hashed in one go."""
        kind = type(value)
        if kind in ATOMS:
            return marshal.dumps(value, _MARSHAL_VERSION)
        if id(value) in self._leaves:
            return self._leaves[id(value)][0]
        if kind in CONTAINERS and self.is_plain(value):
            leaf = hashlib.sha256(marshal.dumps(value, _MARSHAL_VERSION)).digest()
        elif kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            leaf = self.array_digest(value)
        else:
            return None
        self._leaves[id(value)] = leaf, value
        return leaf

    def is_plain(self, container: Any) -> bool:
        return len(container) <= _SLICE_ITEMS and None not in plain_levels(container)

    def array_digest(self, array: Any) -> bytes:
        digest = hashlib.sha256(repr((type(array).__name__, array.dtype, array.shape)).encode())
        rows = np.atleast_1d(array)
        step = max(1, _BLOCK_BYTES * len(rows) // max(1, rows.nbytes))
        for start in range(0, len(rows) if rows.nbytes else 0, step):
            digest.update(np.ascontiguousarray(rows[start : start + step]).ravel().view("u1").data)
        return digest.digest()

    def parts(self, value: Any) -> Parts:
        kind = type(value)
        if kind is dict:
            return "dict", list(value), list(value.values())
        if kind in (list, tuple):
            if len(value) <= _SLICE_ITEMS:
                return kind.__name__, *value
            starts = range(0, len(value), _SLICE_ITEMS)
            return f"long {kind.__name__}", *(value[i : i + _SLICE_ITEMS] for i in starts)
        if issubclass(kind, (set, frozenset)):
            return "set", kind, self._sorted(value), getattr(value, "__dict__", None)
        if kind in (np.ndarray, np.memmap):
            return "objects", value.dtype, value.shape, value.ravel().tolist()
        if issubclass(kind, np.generic) and not value.dtype.hasobject:
            return "scalar", repr(value.dtype), value.tobytes()
        if kind in (memoryview, pickle.PickleBuffer, bytearray):
            return kind.__name__, np.asarray(memoryview(value))
        if is_tensor(value) and str(value.layout) == "torch.strided" and not value.is_quantized:
            return "tensor", kind, str(value.dtype), as_array(value.detach().cpu()), vars(value)
        if (generator := _generator_parts(value)) is not None:
            return generator
        if issubclass(kind, _STATELESS):
            return "stateless", kind, vars(value) if issubclass(kind, threading.local) else None
        if issubclass(kind, PurePath):
            return "path", kind, str(value)
        if issubclass(kind, enum.Enum):
            return "member", kind, value._name_, value._value_
        if issubclass(kind, weakref.ref):
            return "weak", value()
        if kind in (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())):
            return kind.__name__, dict(value) if kind is types.MappingProxyType else list(value)
        return self.object_parts(value)

    def _sorted(self, members: Any) -> list[Any]:
        if set(map(type, members)) == {str}:
            return ["text", *sorted(members)]
        return ["digests", *sorted(map(self.digest, members))]

    def object_parts(self, value: Any) -> Parts:
        """What pickle would send of it."""
        kind = type(value)
        if str(kind.__module__).partition(".")[0] == "multiprocessing":
            # Its pickle would be the address of its content.
            if kind.__name__ in ("Lock", "RLock"):
                return "stateless", kind
            return self.unhashable(value)
        reducers: dict[type, Callable[[Any], Any]] = copyreg.dispatch_table
        reduction: Any = reducers[kind](value) if kind in reducers else value.__reduce_ex__(5)
        if isinstance(reduction, str):
            return self.named_parts(value, reduction)
        build, arguments, state, items, pairs = [*reduction, None, None, None][:5]
        if type(state) is dict:
            state = _lasting_state(value, state, self.tokenizer_backend)
        if kind.__module__ == "tokenizers" and kind.__name__.endswith("Tokenizer"):
            # Its class stands for the library's version. Before 1.0, its pickle leaves a setting out.
            is_old = hasattr(value, "encode_special_tokens")
            arguments = (kind, value.encode_special_tokens) if is_old else (kind, *reduction[1])
        return "object", build, arguments, state, list(items or ()), list(pairs or ())

    def tokenizer_backend(self, backend: Any) -> Any:
        """Without its truncation and padding, which transformers sets anew for each call."""
        names = ("model", "normalizer", "pre_tokenizer", "post_processor", "decoder")
        added = sorted(backend.get_added_tokens_decoder().items())
        return *(getattr(backend, name) for name in names), added

    def named_parts(self, value: Any, name: str) -> Parts:
        """Of an object that pickles as its name."""
        raise NotImplementedError

    def unhashable(self, value: Any) -> Parts:
        raise Unhashable(f"a {type(value).__module__}.{type(value).__qualname__}")


def _generator_parts(value: Any) -> Parts | None:
    """A loader seeds these for each element, so their state decides nothing."""
    kind, torch = type(value), sys.modules.get("torch")
    if issubclass(kind, np.random.Generator):
        return "generator", kind, type(value.bit_generator)
    if issubclass(kind, (random.Random, np.random.RandomState)):
        own = getattr(value, "__dict__", {})
        return "generator", kind, {name: own[name] for name in own if name != "gauss_next"}
    if torch is not None and issubclass(kind, torch.Generator):
        return "generator", kind
    return None


def _lasting_state(
    value: Any, state: dict[Any, Any], backend_of: Callable[[Any], Any]
) -> dict[Any, Any]:
    """Without what is filled in as the object is used, where we know that to change no result."""
    kind = type(value)
    if str(kind.__module__).startswith("mploader."):
        return {
            name: each
            for name, each in state.items()
            if not isinstance(getattr(kind, name, None), functools.cached_property)
        }
    if any(base.__name__ == "PreTrainedTokenizerBase" for base in kind.__mro__):
        state = {name: each for name, each in state.items() if name not in _FILLED_BY_TOKENIZING}
        if (backend := state.get("_tokenizer")) is not None:
            state["_tokenizer"] = backend_of(backend)
    return state
