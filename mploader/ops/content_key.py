"""A hash of what decides a pipeline's elements, apart from its functions.

A fingerprint covers only their order, since a resume may change the rest. What is kept on disk may not.
"""

import hashlib
import io
import pickle
from contextlib import suppress
from typing import Any

import numpy as np

from mploader.elements.tensors import reduce_tensor
from mploader.graph import Context, Request
from mploader.graph.context import Execution
from mploader.graph.node import Node, walk
from mploader.graph.numbering import number_ops
from mploader.ops.sequences.rows import Packing
from mploader.sources.memory.from_source import FromSource
from mploader.sources.memory.from_tensors import FromTensors, FromTensorSlices

_SAMPLE_BYTES = 16 << 20
_LEAST_ROWS, _MOST_ROWS = 16, 1 << 16


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return reduce_tensor(value)


def content_key(root: Node) -> str:
    """Of data in memory, it covers an even sample."""
    digest = hashlib.sha256()
    for node in walk(root):
        if isinstance(node, Packing):
            digest.update(repr(node.padding).encode())
        elif isinstance(node, (FromTensors, FromTensorSlices)) or (
            isinstance(node, FromSource) and node.is_container
        ):
            digest.update(_sample(node))
    return digest.hexdigest()[:16]


def _sample(source: Node) -> bytes:
    context, stream = Context.of_epoch(0, 0, number_ops(source), Execution()), io.BytesIO()

    def rows(most: int) -> Any:
        count = min(most, source.cardinality)
        indices = np.arange(count) * (source.cardinality - 1) // max(1, count - 1)
        return context.fetch(source, Request(indices, 0)).column

    pickler = _Pickler(stream, 4)
    pickler.fast = True  # Without a memo, the bytes do not depend on which equal objects are one.
    with suppress(Exception):  # It is empty, or holds what no pickle can.
        fitting = _SAMPLE_BYTES // max(1, rows(_LEAST_ROWS).nbytes // _LEAST_ROWS)
        pickler.dump(rows(min(_MOST_ROWS, max(_LEAST_ROWS, fitting))).rows())
    return stream.getvalue()
