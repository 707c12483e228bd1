"""`mploader run` and `demo`: reading a loader to its end, and the digest of what it gave."""

import hashlib
import time
import types
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from mploader.cli.output import progress_bar
from mploader.data.elements import sparse, tensors
from mploader.data.elements.structure import layout_of
from mploader.runtime.session import Session
from mploader.tools.profiling.stats import take_stats


def drain(session: Session, epochs: int = 1, limit: int | None = None) -> dict[str, Any]:
    """The loader's statistics and its output's digest. `limit` applies to each epoch."""
    digest, count = Digest(), 0
    length = session.pipeline.root.cardinality
    known = [bound for bound in (length, limit) if bound is not None and bound >= 0]
    session.engine.last_epoch = session.epochs.next[0] + epochs - 1
    began = time.perf_counter()
    with closing(session), progress_bar(min(known) * epochs if known else None) as update:
        for _ in range(epochs):
            for element in islice(session, limit):
                digest.add(element)
                count += 1
                update(count)
        seconds = time.perf_counter() - began
        totals = {"seconds": seconds, "elements": count, "elements_per_second": count / seconds}
        session.engine.start_workers()
        return take_stats(session.engine).to_dict() | totals | {"digest": digest.hexdigest()}


class Digest:
    """A hash of elements: their structure, types and values, however they lie in memory."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._open: set[int] = set()

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def _label(self, *parts: object) -> None:
        self._hash.update(ascii(parts).encode())

    def add(self, value: Any) -> None:
        kind = type(value)
        if value is None or kind in (bool, int, float, complex, str):
            self._label(value)
        elif isinstance(value, (bytes, bytearray)):
            self._label(kind.__name__, len(value))
            self._hash.update(value)
        elif kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            self._array(np.asarray(value), isinstance(value, np.generic))
        elif id(value) in self._open:
            self._label("cycle")
        else:
            self._open.add(id(value))
            parts = _parts(value)
            self._label(kind.__name__, len(parts))
            for part in parts:
                self.add(part)
            self._open.remove(id(value))

    def _array(self, array: Any, scalar: bool) -> None:
        self._label(array.dtype.str, array.dtype.names, array.shape, scalar)
        if array.dtype.hasobject:
            self.add(array.ravel().tolist())
        elif array.dtype.names:  # The padding between fields is not part of the value.
            self.add([array[name] for name in array.dtype.names])
        elif array.size:
            self._hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _parts(value: Any) -> list[Any]:
    if (layout := layout_of(value)) is not None:
        return [*layout.keys, *layout.children(value)]
    if isinstance(value, (list, tuple)):
        return list(value)
    if isinstance(value, (set, frozenset)):
        return sorted(map(digest_of, value))
    if tensors.is_tensor(value):
        return [tensors.dtype_name(value), tensors.as_array(value.detach().cpu().to_dense())]
    if sparse.is_sparse(value):
        coo = value.tocoo()
        return [coo.shape, coo.data, *(axis.astype(np.int64) for axis in coo.coords)]
    if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)):
        return [value.__qualname__]
    reduction = value.__reduce_ex__(2)
    return [list(part) if isinstance(part, Iterator) else part for part in reduction]


def digest_of(value: Any) -> str:
    digest = Digest()
    digest.add(value)
    return digest.hexdigest()
