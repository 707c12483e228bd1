"""`from_tensors` and `from_tensor_slices`: data that is in memory already."""

from __future__ import annotations

from typing import Any

import numpy as np

from mploader.checkpoint.fingerprint import ContentHash, HasContentHash
from mploader.data.columns import unstack
from mploader.data.columns.convert import to_columns
from mploader.data.columns.copying import own_objects
from mploader.data.columns.dtypes import to_array
from mploader.data.columns.types import Column, Indices, Record, Rows
from mploader.data.elements import sparse
from mploader.data.elements.ragged import Ragged
from mploader.data.elements.spec import OBJECT, spec_of
from mploader.data.elements.structure import layout_of, leaves, map_leaves
from mploader.graph import Chunk, Context, Request
from mploader.graph.node import IndexedSource, SpecOf
from mploader.sources.memory.hashes import memory_hash
from mploader.sources.memory.packed_text import PackedText, packed_if_long
from mploader.sources.memory.tables import from_table_library


def _numbers_as_array(leaf: Any) -> Any:
    """A list of numbers, nested in lists or tuples, as an array. Other leaves stay as they are."""
    if isinstance(leaf, range):
        return np.arange(leaf.start, leaf.stop, leaf.step)
    if not isinstance(leaf, list) or (leaf and isinstance(leaf[0], (str, bytes, dict))):
        return leaf
    array = to_array(_as_lists(leaf))
    return leaf if array.dtype.hasobject else array


def _as_lists(value: Any) -> Any:
    if not {list, tuple}.isdisjoint(map(type, value)):
        return [_as_lists(item) if type(item) in (list, tuple) else item for item in value]
    return list(value)


class FromTensors(IndexedSource, HasContentHash):
    kind = "from_tensors"

    element: Any

    @classmethod
    def of(cls, tensors: Any, name: str | None) -> FromTensors:
        return cls(count=1, element=map_leaves(_numbers_as_array, tensors), name=name)

    def spec(self, of: SpecOf) -> Any:
        return spec_of(self.element)

    def content_hashes(self, brief: bool) -> list[ContentHash]:
        return [memory_hash(self.element, self.label, brief)]

    def get(self, request: Request, context: Context) -> Chunk:
        column = own_objects(to_columns(Rows([self.element] * len(request.indices))))
        return Chunk.of(column, request.labels(context))


class FromTensorSlices(IndexedSource, HasContentHash):
    kind = "from_tensor_slices"
    shown = ("count",)

    tensors: Any

    @classmethod
    def of(cls, tensors: Any, name: str | None) -> FromTensorSlices:
        tensors = map_leaves(_numbers_as_array, map_leaves(from_table_library, tensors))
        count, tensors = unstack.count_slices(tensors), _ragged_as_rows(tensors)
        return cls(tensors=map_leaves(_frozen, tensors), count=count, name=name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"tensors": map_leaves(packed_if_long, self.tensors)}

    def spec(self, of: SpecOf) -> Any:
        specs = map_leaves(_row_spec, self.tensors)
        return None if any(leaf is None for _, leaf in leaves(specs)) else specs

    def content_hashes(self, brief: bool) -> list[ContentHash]:
        return [memory_hash(self.tensors, self.label, brief)]

    def get(self, request: Request, context: Context) -> Chunk:
        column = own_objects(gather(self.tensors, request.indices))
        return Chunk.of(column, request.labels(context))


def _ragged_as_rows(value: Any) -> Any:
    if type(value) is Ragged:
        return Ragged(value.values, np.asarray(value.offsets)).rows()
    layout = layout_of(value)
    return value if layout is None else layout.build(map(_ragged_as_rows, layout.children(value)))


def _frozen(leaf: Any) -> Any:
    if type(leaf) is np.ndarray and leaf.dtype.kind == "O" and leaf.ndim == 1:
        return leaf.tolist()
    if sparse.is_sparse(leaf):
        return sparse.SparseRows(leaf)
    return leaf.copy() if isinstance(leaf, list) else leaf


def _row_spec(leaf: Any) -> Any:
    if isinstance(leaf, sparse.SparseRows):
        return spec_of(leaf[0]) if len(leaf) else None
    if isinstance(leaf, PackedText):
        return OBJECT
    if isinstance(leaf, list):
        return OBJECT if all(isinstance(item, (str, bytes)) for item in leaf) else None
    return unstack.sliced_spec(spec_of(leaf))


def gather(tensors: Any, indices: Indices) -> Column:
    layout = layout_of(tensors)
    if layout is not None:
        fields = [gather(child, indices) for child in layout.children(tensors)]
        return Record(layout, fields, len(indices))
    dense = unstack.as_dense(tensors)
    return Rows([tensors[i] for i in indices.tolist()]) if dense is None else dense.take(indices)
