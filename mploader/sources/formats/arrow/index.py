"""Where the wanted columns lie in each record batch of all files of one schema."""

from __future__ import annotations

import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Array, Indices, offsets_of
from mploader.io.damage import Damage, Refusal
from mploader.sources.formats.arrow.messages import Message, Schema

_Ranges = dict[int, tuple[int, int]]
"""For each dictionary's id, which of all the values under that id make up the dictionary in force."""
_Listed = list[tuple[int, Message, _Ranges]]
"""Batches, each with the number of its file."""


def storage_of(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def is_view(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_string_view(kind) or types.is_binary_view(kind))


class _Stored(NamedTuple):
    """An array of a batch, with those below it."""

    kind: Any
    buffers: int
    children: list[_Stored]
    dictionary: int | None

    def walk(self) -> Iterator[_Stored]:
        yield self
        for child in self.children:
            yield from child.walk()


class Structure:
    """The arrays that each message of a schema holds. The id None stands for its record batches."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema.arrow
        self.arrays: dict[int | None, list[_Stored]] = {}
        ids = iter(schema.dictionary_ids)
        self.arrays[None] = self._fields(self.schema, ids)
        self._counts = {}
        for dictionary, arrays in self.arrays.items():
            every = [each for array in arrays for each in array.walk()]
            views = sum(is_view(storage_of(each.kind)) for each in every)
            self._counts[dictionary] = len(every), sum(each.buffers for each in every), views

    def _fields(self, fields: Iterable[Any], ids: Iterator[int]) -> list[_Stored]:
        # A damaged name raises when it is first asked for, which should be while its file is known.
        named = [(field.name, field.type) for field in fields]
        return [self._stored(kind, ids) for _, kind in named]

    def _stored(self, kind: Any, ids: Iterator[int]) -> _Stored:
        from pyarrow import types

        storage, dictionary = storage_of(kind), None
        if types.is_dictionary(storage):
            dictionary = next(ids)
            self.arrays[dictionary] = [self._stored(storage.value_type, ids)]
        children = self._fields(map(storage.field, range(storage.num_fields)), ids)
        lacks_bitmap = types.is_null(storage) or _is_unreadable(storage)
        return _Stored(kind, storage.num_buffers - lacks_bitmap, children, dictionary)

    def check(self, message: Message) -> Message:
        views = struct.unpack(f"<{len(message.view_buffers) // 8}q", message.view_buffers)
        counts = len(message.nodes) // 16, len(message.buffers) // 16 - sum(views), len(views)
        first_length = struct.unpack_from("<q", message.nodes)[0] if message.nodes else message.rows
        if counts != self._counts.get(message.dictionary) or min(views, default=0) < 0:
            raise Damage("it is damaged: a record batch has other columns than the schema")
        if not 0 <= message.rows == first_length:
            raise Damage("it is damaged: a record batch and its columns differ in length")
        return message


def _is_unreadable(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_union(kind) or types.is_run_end_encoded(kind))


class Layout(NamedTuple):
    """An array that is wanted, by its places in the `nodes` and `buffers` of its `Batches`."""

    kind: Any
    node: int
    buffers: range
    children: list[Layout]
    dictionary: Batches | None
    ranges: Indices | None
    """For each batch, the first row and the end of its own dictionary in that."""


@dataclass(frozen=True, eq=False)
class Batches:
    """Record batches laid end to end, or the batches of one dictionary. Arrays have a row for each."""

    columns: list[Layout]
    firsts: Indices
    """The first row of each, and the end."""
    files: Indices
    codecs: Array
    nodes: Indices
    """The length and the count of nulls of each array."""
    buffers: Indices
    """The offset in the file, and the length, of each."""

    @cached_property
    def stored_bytes(self) -> Indices:
        sizes: Indices = self.buffers[..., 1].sum(axis=1)
        return sizes

    @cached_property
    def total_bytes(self) -> int:
        return int(self.stored_bytes.sum())


def index_batches(
    structure: Structure, files: Mapping[int, Sequence[Message]], names: Sequence[str]
) -> Batches:
    """Its columns are those of `names`. A stream may add to a dictionary, or replace it, at any time."""
    listed, totals = defaultdict[int | None, _Listed](list), Counter[int]()
    for file, messages in files.items():
        ranges: _Ranges = {}
        for message in messages:
            if message.rows:
                listed[message.dictionary].append((file, message, ranges))
            if (key := message.dictionary) is not None:
                start = ranges[key][0] if message.is_delta and key in ranges else totals[key]
                totals[key] += message.rows
                ranges = ranges | {key: (start, totals[key])}
    wanted = {structure.schema.get_field_index(name): name for name in names}
    return _Indexer(structure, listed, None).batches(wanted)


class _Indexer:
    """Goes through the arrays in their stored order, for all batches at once."""

    def __init__(
        self, structure: Structure, listed: Mapping[int | None, _Listed], dictionary: int | None
    ) -> None:
        self._structure, self._all_listed = structure, listed
        self._arrays, self._listed = structure.arrays[dictionary], listed[dictionary]
        self._messages = [message for _, message, _ in self._listed]
        self._next_buffer = offsets_of([len(each.buffers) // 16 for each in self._messages])[:-1]
        self._view_buffers = self._joined("view_buffers")
        self._node_numbers, self._view_numbers = count(), count()
        self._nodes: list[int] = []
        self._buffers: list[Indices] = []

    def _joined(self, field: str) -> Indices:
        """With a row for each message, of which it holds equally many numbers."""
        numbers = np.frombuffer(b"".join([getattr(each, field) for each in self._messages]), "<i8")
        return numbers.reshape(len(self._messages), len(numbers) // max(1, len(self._messages)))

    def _numbers(self, field: str) -> Indices:
        return np.array([getattr(each, field) for each in self._messages], np.int64)

    def batches(self, wanted: Mapping[int, str]) -> Batches:
        layouts = [self._layout(array, wanted.get(n)) for n, array in enumerate(self._arrays)]
        size = len(self._messages)
        nodes = self._joined("nodes").reshape(size, next(self._node_numbers), 2)
        # The last is an empty one, for the batches that have fewer buffers of text than others.
        every = b"".join([*(each.buffers for each in self._messages), bytes(16)])
        picks = np.array(self._buffers, np.int64).reshape(len(self._buffers), size).T
        buffers = np.frombuffer(every, "<i8").reshape(-1, 2)[picks]
        starts, lengths = buffers[..., 0], buffers[..., 1]
        room = self._numbers("body_bytes")[:, None] - starts
        # One that is outside its body is made empty, so that only the rows which need it fail.
        buffers[(starts < 0) | (lengths < 0) | (room < lengths)] = 0
        starts += self._numbers("body")[:, None]
        return Batches(
            columns=[layouts[number] for number in wanted],
            firsts=offsets_of(self._numbers("rows")),
            files=np.array([file for file, _, _ in self._listed], np.int64),
            codecs=np.array([each.codec for each in self._messages], "S4"),
            nodes=np.ascontiguousarray(nodes[:, self._nodes]),
            buffers=np.ascontiguousarray(buffers),
        )

    def _layout(self, array: _Stored, name: str | None) -> Layout:
        """`name` is its column's. With None, it is only passed over."""
        storage, node, first = storage_of(array.kind), len(self._nodes), len(self._buffers)
        picks = [self._next_buffer + number for number in range(array.buffers)]
        self._next_buffer = self._next_buffer + array.buffers
        if is_view(storage) and self._messages:
            counts = self._view_buffers[:, next(self._view_numbers)]
            picks += [np.where(n < counts, self._next_buffer + n, -1) for n in range(counts.max())]
            self._next_buffer = self._next_buffer + counts
        number, values, ranges = next(self._node_numbers), None, None
        if name is not None:
            if _is_unreadable(storage):
                raise Refusal(
                    f"column {name!r} holds {storage}, which cannot be read; leave it out with columns="
                )
            self._nodes.append(number)
            self._buffers += picks
            if (key := array.dictionary) is not None:
                values = _Indexer(self._structure, self._all_listed, key).batches({0: name})
                ranges = np.array([own.get(key, (0, 0)) for _, _, own in self._listed], np.int64)
                ranges = ranges.reshape(-1, 2)
        children = [self._layout(child, name) for child in array.children]
        return Layout(array.kind, node, range(first, first + len(picks)), children, values, ranges)
