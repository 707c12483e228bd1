"""`from_source` and `from_tensor_slices`, where they are given stored arrays."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from mploader.checkpoint.fingerprint import ContentHash, ValueHash
from mploader.data.columns.copying import own_objects
from mploader.data.columns.types import Column, Indices, Record, Rows
from mploader.data.columns.unstack import as_dense
from mploader.data.elements.ragged import Ragged
from mploader.data.elements.structure import layout_of, leaves, map_leaves
from mploader.errors import ElementError
from mploader.graph import Chunk, Context, Failure, Request
from mploader.graph.failure import preview
from mploader.graph.node import Node, SpecOf, Traits
from mploader.sources.arrays.stored import StoredArray
from mploader.sources.memory.from_source import FromSource
from mploader.sources.memory.from_tensors import FromTensorSlices, gather
from mploader.sources.memory.hashes import memory_hash
from mploader.terminal import printable, without_secrets

_SAMPLED_RUNS, _RUN_BYTES, _BRIEF_RUN_BYTES, _LARGE_ROW_BYTES = 8, 128 << 10, 4 << 10, 4 << 20
_LIKE_A_PATH = re.compile(r"(?=\S{1,4096}\Z)(?:.*/.*|.*[\w*]\.[A-Za-z]\w*)")
_OPEN_IT = (
    "Open a file first, as with h5py.File or zarr.open, or give its path to a file source such as "
    "from_text"
)


def zarr_class(name: str) -> Any:
    """One of Zarr 3's classes, for `isinstance`. It matches nothing unless the user has imported that."""
    zarr = sys.modules.get("zarr")
    return getattr(zarr, name) if hasattr(zarr, "AsyncArray") else ()


def _as_stored(value: Any) -> StoredArray | None:
    if type(value) is zarr_class("Array"):
        from mploader.sources.arrays.zarr3 import ZarrArray

        return ZarrArray(value)
    if str(type(value).__module__).startswith("h5py."):
        from mploader.sources.arrays.hdf5 import Hdf5Array, is_dataset

        return Hdf5Array(value) if is_dataset(value) else None
    return None


def _with_stand_ins(value: Any, found: dict[int, StoredArray]) -> Any:
    """Each stored array becomes a NumPy array as long, of no size, whose id leads back to it."""
    if (stored := _as_stored(value)) is not None:
        found[id(stand_in := np.empty((len(stored), 0)))] = stored
        return stand_in
    if isinstance(value, zarr_class("Group")):
        value = dict(sorted(value.members()))
    if type(value) is Ragged or (layout := layout_of(value)) is None:
        return value
    return layout.build([_with_stand_ins(child, found) for child in layout.children(value)])


def from_tensor_slices(tensors: Any, name: str | None) -> Node:
    if isinstance(tensors, (str, os.PathLike)):
        raise ElementError(
            f"cannot slice {preview(without_secrets(str(tensors)))}: it is a scalar, with no "
            f"leading dimension. {_OPEN_IT}"
        )
    found: dict[int, StoredArray] = {}
    node = FromTensorSlices.of(_with_stand_ins(tensors, found), name)
    if not found:
        return node
    tensors = map_leaves(lambda leaf: found.get(id(leaf), leaf), node.tensors)
    return StoredSlices(tensors=tensors, count=node.count, name=name)


def _is_path(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_LIKE_A_PATH.fullmatch(value)) or os.path.exists(value)
    return isinstance(value, os.PathLike) and not hasattr(value, "__getitem__")


def from_source(source: Any, seed_globals: bool, name: str | None) -> Node:
    if _is_path(source):
        raise TypeError(
            f"from_source takes data, and not a path such as {without_secrets(str(source))!r}. "
            f"{_OPEN_IT}. For the characters of a text, pass list(text)"
        )
    if (stored := _as_stored(source)) is not None:
        return StoredSource(fn=stored, count=len(stored), seed_globals=seed_globals, name=name)
    if _is_named_arrays(source):
        return from_tensor_slices(source, name)
    return FromSource.of(source, seed_globals, name)


def _is_named_arrays(source: Any) -> bool:
    """A group, or a dict with a stored array in it. Neither has an item 0, so its rows are meant."""
    library = str(type(source).__module__).partition(".")[0]
    if type(source) is dict and 0 not in source:
        return any(_as_stored(value) is not None for value in source.values())
    is_hdf5_group = library == "h5py" and isinstance(source, Mapping)
    return is_hdf5_group or isinstance(source, zarr_class("Group"))


class ReadsStoredArrays(Node):
    """It keeps the kind and the fingerprint that it would have with the same data in NumPy."""

    @property
    def data(self) -> Any:
        """A stored array, or a structure with some among its leaves."""
        raise NotImplementedError

    @property
    def arrays(self) -> list[StoredArray]:
        return [leaf for _, leaf in leaves(self.data) if isinstance(leaf, StoredArray)]

    @property
    def traits(self) -> Traits:
        is_remote = any(array.is_remote for array in self.arrays)
        return super().traits._replace(costly=True, may_run_early=not is_remote)

    def content_hashes(self, brief: bool) -> list[ContentHash]:
        """An array that cannot be sampled leaves the data unchecked, and fails when it is read."""
        failures: dict[int, Failure] = {}

        def sampled(leaf: Any) -> Any:
            if not isinstance(leaf, StoredArray) or failures:
                return leaf
            values, failed = leaf.read(_sampled_rows(leaf, brief))
            failures.update(failed)
            return values

        digest = memory_hash(map_leaves(sampled, self.data), self.label, brief)
        where = ", ".join(array.location for array in self.arrays)
        change = f"{printable(self.label)}, which reads {where}, has other elements"
        return [ValueHash.of("" if failures else digest, change)]

    def get(self, request: Request, context: Context) -> Chunk:
        failures: dict[int, Failure] = {}
        column = own_objects(_gather(self.data, request.indices, failures))
        return Chunk.of(column, request.labels(context)).failing(failures)


class StoredSource(ReadsStoredArrays, FromSource):
    @property
    def data(self) -> Any:
        return self.fn

    def get(self, request: Request, context: Context) -> Chunk:
        chunk = super().get(request, context)
        if self.fn.dtype.kind != "V":
            return chunk
        # As items, and not as slices, compound values are batched into arrays of objects.
        return chunk.holding(Rows(chunk.column.rows()), chunk.failed)


class StoredSlices(ReadsStoredArrays, FromTensorSlices):
    @property
    def data(self) -> Any:
        return self.tensors

    def spec(self, of: SpecOf) -> Any:
        if any(array.dtype.kind == "O" and len(array.shape) == 1 for array in self.arrays):
            return None  # They may be texts, or arrays of any length.
        empty = map_leaves(lambda x: x.blank(0) if isinstance(x, StoredArray) else x, self.tensors)
        return FromTensorSlices(tensors=empty, count=0).spec(of)


def _sampled_rows(array: StoredArray, brief: bool) -> Indices:
    """A few runs, since each costs a chunk. They do not depend on how the array is chunked."""
    length = min(len(array), max(1, (_BRIEF_RUN_BYTES if brief else _RUN_BYTES) // array.row_bytes))
    runs = 1 if brief else 2 if array.row_bytes > _LARGE_ROW_BYTES else _SAMPLED_RUNS
    starts = [run * (len(array) - length) // max(1, runs - 1) for run in range(runs)]
    return np.unique(np.add.outer(starts, np.arange(length)))


def _gather(data: Any, indices: Indices, failures: dict[int, Failure]) -> Column:
    if (layout := layout_of(data)) is not None:
        fields = [_gather(child, indices, failures) for child in layout.children(data)]
        return Record(layout, fields, len(indices))
    if not isinstance(data, StoredArray):
        return gather(data, indices)
    if len(failures) == len(indices) and all(failure.fatal for failure in failures.values()):
        return Rows([None] * len(indices))  # In an outage, each array would use up its retries.
    values, failed = data.read(indices)
    for row, failure in failed.items():
        if row not in failures or failure.severity > failures[row].severity:
            failures[row] = failure
    dense = as_dense(values)
    return Rows(list(values)) if dense is None else dense
