"""Lineage: while a trace runs, each origin knows all the source records that its element is made of.

The origins of a chunk are then an array of objects, which ops slice and pick from as they always do.
A record is forgotten with the last element that refers to it. In a normal run, the functions that ops
call here return their chunk as it is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from mploader.data.columns.copying import detached_rows
from mploader.data.columns.types import Indices, offsets_of
from mploader.errors import Error
from mploader.graph.chunk import Chunk
from mploader.graph.labels import Listed
from mploader.graph.node import Identity, Node, children, walk
from mploader.graph.origins import Traced, name_origin

if TYPE_CHECKING:
    from mploader.graph.context import Context


class Origin(NamedTuple):
    """One of the source records that an element is made of, as `Loader.trace` lists them.

    Attributes:
        source: The `name` that you gave the source, or else its method's name, such as
            "from_jsonl".
        file: The path or URL of the record's file, with any secrets hidden. None for a source that
            reads no files.
        record: The record's index in that file, or else in the source, from 0.
        value: The record as the source gave it, before any op changed it.

    Examples:
        >>> loader = Loader(Dataset.from_source("abc", name="letters").batch(2), workers=0)
        >>> loader.trace()[0][1]
        Origin(source='letters', file=None, record=1, value='b')
    """

    source: str
    file: str | None
    record: int
    value: Any


Find = Callable[[list[int]], Iterable[tuple[str, int]]]
"""The file and the index in it for each of a source's numbers, which rise. Equal ones are called once."""


class IndexedFiles(Node):
    """An indexed source whose elements are records of files."""

    record_word: ClassVar[str | None] = "record"
    """What errors call one. None if each is a whole file."""

    def find_records(self, indices: list[int]) -> Iterable[tuple[str, int]]:
        """Implements `Find`."""
        raise NotImplementedError


def name_in_source(node: Node | None, origin: int) -> str:
    """Names the origin of an element of `node`, with its file if it is an index into known files."""
    while node is not None and not isinstance(node, IndexedFiles):
        node = node.origins_from
    if node is None or not 0 <= origin < node.cardinality:
        return name_origin(origin)
    ((file, index),) = node.find_records([origin])
    place = f"{file}, {node.record_word} {index + 1}" if node.record_word else file
    return f"{name_origin(origin)} ({place})"


@dataclass(frozen=True)
class InFile:
    """Implements `Find`, for numbers that are indices in one file already."""

    file: str

    def __call__(self, numbers: list[int]) -> Iterable[tuple[str, int]]:
        return [(self.file, number) for number in numbers]


class GroupSource(Node):
    """A source that gives the elements of one window or group again, in their order."""


class Join(Enum):
    """How an element holds its parts, and so whether a later op can tell them apart again."""

    ROWS = "one after another, as a batch does"
    FIELDS = "side by side, as a zip does"
    GROUP = "as a `GroupSource`"


class _Record(Traced):
    """One reading of one record."""

    node: Node
    find: Find | None
    number: int
    value: Any


class _Joined(Traced):
    parts: Sequence[int]
    node: Node
    how: Join


def _join(number: int, parts: Sequence[int], node: Node, how: Join) -> _Joined:
    made = _Joined(number)
    made.parts, made.node, made.how = parts, node, how
    return made


def _with_origins(chunk: Chunk, origins: Iterable[int]) -> Chunk:
    labels = Listed(chunk.keys, np.fromiter(origins, object, len(chunk)))
    return Chunk.of(chunk.column, labels, chunk.positions, chunk.failed, chunk.members)


def of_source(
    node: Node, context: Context, chunk: Chunk, numbers: Iterable[Any], find: Find | None = None
) -> Chunk:
    """For a source's chunk. Without `find`, its `numbers` are indices in the source."""
    if not context.execution.has_lineage:
        return chunk
    if isinstance(node, IndexedFiles):
        find = node.find_records
    records = list(map(_Record, chunk.origins.tolist()))
    # The values are copies, since later functions may change their elements in place.
    for record, number, value in zip(records, numbers, detached_rows(chunk.column), strict=True):
        record.node, record.find, record.number, record.value = node, find, int(number), value
    return _with_origins(chunk, records)


def of_groups(
    node: Node,
    context: Context,
    made: Chunk,
    rows: Chunk,
    groups: list[Indices] | Indices | int,
    how: Join = Join.ROWS,
) -> Chunk:
    """For elements that are each `made` of some `rows`: those listed, or so many of the next."""
    if not context.execution.has_lineage:
        return made
    if isinstance(groups, list):
        parts = [rows.origins[group].tolist() for group in groups]
    else:
        origins, bounds = rows.origins.tolist(), offsets_of(np.broadcast_to(groups, len(made)))
        parts = [origins[start:stop] for start, stop in pairwise(bounds.tolist())]
    return _with_origins(made, (_join(each[0], each, node, how) for each in parts))


def of_fields(node: Node, context: Context, made: Chunk, fields: Sequence[Chunk]) -> Chunk:
    """For elements that are each `made` of the same row of several chunks."""
    if not context.execution.has_lineage:
        return made
    rows = zip(*(field.origins.tolist() for field in fields), strict=True)
    return _with_origins(made, (_join(each[0], each, node, Join.FIELDS) for each in rows))


def of_slices(node: Node, context: Context, made: Chunk, batches: Chunk, counts: Indices) -> Chunk:
    """For elements that are `made` by cutting each of the `batches` into so many rows.

    A function may have sorted or mixed the rows of a batch. Each then comes of the whole batch.
    """
    if not context.execution.has_lineage:
        return made
    memo = context.op(node).memo
    if (untouched := memo.get(Join)) is None:
        untouched = memo[Join] = _with_no_function_after(node.input)
    pairs = zip(batches.origins.tolist(), counts.tolist(), strict=True)
    return _with_origins(made, (row for pair in pairs for row in _rows(*pair, untouched)))


def _with_no_function_after(root: Node) -> set[Identity]:
    """The ops whose elements get to `root` as they were made."""
    changing = (
        node
        for node in walk(root)
        if not node.traits.keeps_elements
        and any(each.fn is not None for each in (node, *children(node)[len(node.inputs) :]))
    )
    changed = {each.identity for node in changing for each in walk(node)}
    return {node.identity for node in walk(root)} - changed


def _rows(origin: int, count: int, untouched: set[Identity]) -> Sequence[int]:
    if type(origin) is _Joined and origin.node.identity in untouched:
        if origin.how is Join.FIELDS:
            rows = zip(*(_rows(part, count, untouched) for part in origin.parts), strict=True)
            return [_join(each[0], each, origin.node, Join.FIELDS) for each in rows]
        if len(origin.parts) == count:
            return origin.parts
    return [origin] * count


def of_inner(node: Node, context: Context, made: Chunk, inner: Chunk, outer: int) -> Chunk:
    """For the elements of a dataset that a function has made of an element with the origin `outer`.

    A record of a file stands for itself. Data in memory is taken to be made of the outer element, which
    stands for it. What the user's own code reads, or the user has named, can be found only by both.
    """
    if not context.execution.has_lineage:
        return made

    def parts_of(record: _Record) -> Sequence[int]:
        source = record.node
        if record.find is not None:
            return [record]
        if isinstance(source, GroupSource):
            rows = outer.parts if type(outer) is _Joined and outer.how is Join.GROUP else ()
            return [rows[record.number] if len(rows) == source.cardinality else outer]
        is_in_memory = source.fn is None or type(source.fn) in (list, tuple, range, np.ndarray)
        return [outer] if is_in_memory and source.name is None else [outer, record]

    def joined(number: int, origin: int) -> int:
        parts = [part for record in _records_in(origin) for part in parts_of(record)]
        return _join(number, parts, node, Join.FIELDS)

    return _with_origins(made, map(joined, made.origins.tolist(), inner.origins.tolist()))


def _records_in(origin: int) -> list[_Record]:
    """In order, and each once: a document that was cut may be in several rows of a batch."""
    found, pending = dict[int, _Record](), [origin]
    while pending:
        if type(each := pending.pop()) is _Joined:
            pending += reversed(each.parts)
        elif type(each) is _Record:
            found.setdefault(id(each), each)
    return list(found.values())


def named(origins: Iterable[int]) -> list[list[Origin]]:
    """For each of these, its records. To find their indices may take reading their files."""
    elements = list(map(_records_in, origins))
    if not all(elements):
        raise Error("an op has lost the origins of an element; this is a bug in mploader")
    wanted = defaultdict[Find, set[int]](set)
    for record in (record for records in elements for record in records):
        if record.find is not None:
            wanted[record.find].add(record.number)
    found = {
        find: dict(zip(sorted(numbers), find(sorted(numbers)), strict=True))
        for find, numbers in wanted.items()
    }

    def origin_of(record: _Record) -> Origin:
        find, number = record.find, record.number
        file, index = (None, number) if find is None else found[find][number]
        return Origin(record.node.label, file, index, record.value)

    return [list(map(origin_of, records)) for records in elements]
