"""The pass that gives files of records an index, for `shuffle()`, `[i]` and `len` alone."""

import functools
import weakref
from functools import cached_property
from typing import Any

from mploader.graph.node import INFINITE, Indexed, Node, walk
from mploader.sources.records.index import IndexedRecords
from mploader.sources.records.stream import RecordStream

# Kept apart from the nodes, since workers have no use for an index that only answered `len`.
_with_indexes: weakref.WeakKeyDictionary[Node, Node] = weakref.WeakKeyDictionary()


def with_record_indexes(root: Node) -> Node:
    """The same pipeline, with every source that a scan can index made indexed."""
    for node in () if root.indexed or root in _with_indexes else walk(root):
        if node not in _with_indexes and (indexed := _with_index(node)) is not node:
            _with_indexes[node], indexed.identity.call = indexed, node.identity.call
    return _with_indexes.get(root, root)


def _with_index(node: Node) -> Node:
    if isinstance(node, RecordStream) and all(map(node.format.can_seek, node.file_list)):
        return IndexedRecords(
            file_list=node.file_list, format=node.format, hub=node.hub, name=node.name
        )
    return node.rebuilt(tuple(_with_indexes.get(child, child) for child in node.inputs))


def make_scans(root: Node) -> None:
    """Those that the pipeline needs and has not made yet, so that no worker has to."""
    for node in walk(root):
        if isinstance(node, IndexedRecords):
            node.cardinality  # noqa: B018


def length_of(root: Node) -> int:
    """The cardinality, found by scanning no more records than it depends on."""

    @functools.cache
    def counting(node: Node, most: int | None) -> Node:
        """A node of the same cardinality, or of any from `most` up if that is at least `most`."""
        if isinstance(node, RecordStream):
            records = with_record_indexes(node)
            return _Counted(records=records, most=most) if records.indexed else node
        if node.indexed or (needed := node.counts_needed(most)) is None:
            return node
        return node.rebuilt(tuple(map(counting, node.inputs, needed)))

    return counting(root, None).cardinality


def known_length(root: Node) -> int:
    """As `len` must give it."""
    if (count := length_of(root)) < 0:
        raise TypeError(f"the dataset's length is {'infinite' if count == INFINITE else 'unknown'}")
    return count


class _Counted(Indexed):
    """Stands in for records of which only the first `most` matter."""

    records: Any
    most: int | None

    @cached_property
    def cardinality(self) -> int:
        return int(
            self.records.cardinality if self.most is None else self.records.count_up_to(self.most)
        )
