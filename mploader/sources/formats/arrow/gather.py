"""Copying rows out of any number of record batches into one array, a buffer at a time.

pyarrow would take a call for each batch and column, and a shuffle has about one row in each batch.
Every offset is checked before it is followed, so damage fails only the rows that it touches.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.arrow import arrow_of, dtype_of
from mploader.data.columns.offsets import offsets_of, rows_in_runs
from mploader.data.columns.types import Array, Indices
from mploader.io.damage import Damage
from mploader.sources.formats.arrow.index import Batches, Layout, is_view, storage_of

_WORTH_JOINING_ROWS = 8
_VIEW_BYTES, _MOST_INLINE_BYTES = 16, 12


class Memory(NamedTuple):
    """Some batches, and the way to their bytes."""

    numbers: Indices
    buffers: Indices
    """The start and the length of each buffer of each."""
    read: Callable[[Indices, Indices, Indices], Any]
    """Joins spans of bytes, given each one's batch as a place in `numbers`, its start and its size."""


class Runs(NamedTuple):
    """Runs of an array's items. Each is in one batch, which it names by its place in a `Memory`."""

    batches: Indices
    starts: Indices
    counts: Indices

    @classmethod
    def of_rows(cls, batches: Indices, rows: Indices) -> Runs:
        """A few neighbours are not joined, since runs of one length are the quickest to copy."""
        cuts = np.flatnonzero((np.diff(rows) != 1) | (np.diff(batches) != 0)) + 1
        if len(cuts) * _WORTH_JOINING_ROWS >= len(rows):
            return cls(batches, rows, np.ones(len(rows), np.int64))
        cuts = np.append(0, cuts)
        return cls(batches[cuts], rows[cuts], np.diff(cuts, append=len(rows)))

    def where(self, mask: Array) -> Runs:
        return Runs(self.batches[mask], self.starts[mask], self.counts[mask])


def _check(is_sound: Any) -> None:
    if not is_sound.all():
        raise Damage("it is damaged: a value of this row lies outside its column")


class Gather:
    """Dictionaries and views become plain values. `take` gives rows of a dictionary's batches."""

    def __init__(
        self, batches: Batches, memory: Memory, take: Callable[[Batches, Indices], list[Any]]
    ) -> None:
        self._nodes, self._memory, self._take = batches.nodes[memory.numbers], memory, take

    def array(self, layout: Layout, runs: Runs) -> Any:
        array, storage = self._storage(layout, runs), storage_of(layout.kind)
        array.validate()
        is_extension = storage is not layout.kind and array.type == storage
        return layout.kind.wrap_array(array) if is_extension else array

    def _storage(self, layout: Layout, runs: Runs) -> Any:
        import pyarrow
        from pyarrow import types

        if not runs.counts.all():  # An empty array need not have even its first offset.
            runs = runs.where(runs.counts != 0)
        kind, (lengths, nulls) = storage_of(layout.kind), self._nodes[runs.batches, layout.node].T
        _check((runs.starts >= 0) & (runs.counts > 0) & (runs.counts <= lengths - runs.starts))
        count, valid, second = int(runs.counts.sum()), None, layout.buffers.start + 1
        if types.is_null(kind):
            return pyarrow.nulls(count)
        if nulls.any():
            valid = np.ones(count, bool)
            valid[np.repeat(nulls != 0, runs.counts)] = self._bits(
                second - 1, runs.where(nulls != 0)
            )
        if layout.dictionary is not None:
            return self._decoded(layout, runs, valid)
        children = None
        if types.is_nested(kind):
            kind, buffers, children = self._nested(layout, runs, valid)
        elif is_view(kind):
            kind = pyarrow.large_string() if types.is_string_view(kind) else pyarrow.large_binary()
            buffers = self._viewed(layout, runs, valid)
        elif len(layout.buffers) == 3:
            offsets, spans = self._offsets(second, runs, _offset_dtype(kind))
            buffers = [offsets, self._bytes(second + 1, *spans)]
        elif types.is_boolean(kind):
            buffers = [_packed(self._bits(second, runs))]
        else:
            buffers = [self._items(second, runs, kind.bit_width // 8)]
        return _built(kind, count, valid, buffers, children)

    def _nested(self, layout: Layout, runs: Runs, valid: Array | None) -> tuple[Any, Any, Any]:
        """Its type, its buffers after the bitmap, and its children."""
        import pyarrow
        from pyarrow import types

        kind, second = storage_of(layout.kind), layout.buffers.start + 1
        buffers, below, is_large = [], runs, _offset_dtype(kind).itemsize == 8
        if types.is_fixed_size_list(kind):
            below = Runs(runs.batches, runs.starts * kind.list_size, runs.counts * kind.list_size)
        elif len(layout.buffers) == 3:  # Views of lists.
            starts, sizes = (self._integers(second + n, runs, _offset_dtype(kind)) for n in (0, 1))
            sizes = sizes if valid is None else sizes * valid
            below = Runs(np.repeat(runs.batches, runs.counts), starts, sizes)
            buffers, is_large = [offsets_of(sizes)], True
        elif not types.is_struct(kind):
            offsets, below = self._offsets(second, runs, _offset_dtype(kind))
            buffers = [offsets]
        children = [self.array(child, below) for child in layout.children]
        fields = [kind.field(n).with_type(child.type) for n, child in enumerate(children)]
        if types.is_struct(kind):
            return pyarrow.struct(fields), buffers, children
        if types.is_map(kind):
            # pyarrow would abort the process.
            if children[0].null_count or children[0].field(0).null_count:
                raise Damage("it is damaged: a key of a map in this row is null")
            return pyarrow.map_(*fields[0].type, kind.keys_sorted), buffers, children
        size = getattr(kind, "list_size", -1)
        kind = pyarrow.large_list(fields[0]) if is_large else pyarrow.list_(fields[0], size)
        return kind, buffers, children

    def _decoded(self, layout: Layout, runs: Runs, valid: Array | None) -> Any:
        import pyarrow

        assert layout.dictionary is not None and layout.ranges is not None
        dtype = dtype_of(storage_of(layout.kind).index_type)
        codes = self._integers(layout.buffers[1], runs, dtype)
        here = slice(None) if valid is None else valid
        batches = np.repeat(self._memory.numbers[runs.batches], runs.counts)
        starts, ends = layout.ranges[batches[here]].T
        _check((codes[here] >= 0) & (codes[here] < ends - starts))
        rows, codes[here] = np.unique(starts + codes[here], return_inverse=True)
        (values,) = self._take(layout.dictionary, rows)
        return values.take(_built(pyarrow.int64(), len(codes), valid, [codes], None))

    def _viewed(self, layout: Layout, runs: Runs, valid: Array | None) -> list[Any]:
        """A view has a length, and then a short text itself; or its prefix, buffer and offset."""
        own = layout.buffers[1]
        views = np.frombuffer(self._items(own, runs, _VIEW_BYTES), np.int32).astype(np.int64)
        sizes, _, numbers, starts = views.reshape(-1, 4).T
        sizes = sizes if valid is None else sizes * valid
        is_inline = sizes <= _MOST_INLINE_BYTES
        _check(is_inline | ((numbers >= 0) & (numbers < len(layout.buffers) - 2)))
        places = rows_in_runs(runs.starts, offsets_of(runs.counts)) * _VIEW_BYTES + 4
        buffers, starts = (
            np.where(is_inline, own, own + 1 + numbers),
            np.where(is_inline, places, starts),
        )
        text = self._bytes(buffers, np.repeat(runs.batches, runs.counts), starts, sizes)
        return [offsets_of(sizes), text]

    def _offsets(self, buffer: int, runs: Runs, dtype: np.dtype[Any]) -> tuple[Array, Runs]:
        """The offsets of the result, and the runs that the items cover in what is below them."""
        stored = self._integers(buffer, runs._replace(counts=runs.counts + 1), dtype)
        bounds = offsets_of(runs.counts + 1)
        lengths = np.delete(np.diff(stored), bounds[1:-1] - 1)
        _check(stored >= 0)
        _check(lengths >= 0)
        offsets, starts = offsets_of(lengths), stored[bounds[:-1]]
        if offsets[-1] > np.iinfo(dtype).max:
            raise Damage("its rows are too large to be read together")
        return offsets.astype(dtype), Runs(runs.batches, starts, stored[bounds[1:] - 1] - starts)

    def _integers(self, buffer: int, runs: Runs, dtype: np.dtype[Any]) -> Indices:
        return np.frombuffer(self._items(buffer, runs, dtype.itemsize), dtype).astype(np.int64)

    def _bits(self, buffer: int, runs: Runs) -> Array:
        starts, shifts = np.divmod(runs.starts, 8)
        sizes = (shifts + runs.counts + 7) // 8
        packed = np.frombuffer(self._bytes(buffer, runs.batches, starts, sizes), np.uint8)
        places = rows_in_runs(offsets_of(sizes)[:-1] * 8 + shifts, offsets_of(runs.counts))
        bits: Array = np.unpackbits(packed, bitorder="little").view(bool)[places]
        return bits

    def _items(self, buffer: int, runs: Runs, width: int) -> Any:
        return self._bytes(buffer, runs.batches, runs.starts * width, runs.counts * width)

    def _bytes(
        self, buffer: int | Indices, batches: Indices, starts: Indices, sizes: Indices
    ) -> Any:
        """All reading goes through here, and so stays inside its buffer whatever the file says."""
        firsts, lengths = self._memory.buffers[batches, buffer].T
        _check((starts >= 0) & (sizes >= 0) & (sizes <= lengths - starts))
        starts = firsts + starts
        if not sizes.all():
            batches, starts, sizes = Runs(batches, starts, sizes).where(sizes != 0)
        return self._memory.read(batches, starts, sizes) if len(sizes) else b""


def _offset_dtype(kind: Any) -> np.dtype[Any]:
    return np.dtype(np.int64 if str(kind).startswith("large_") else np.int32)


def _packed(bits: Array) -> Any:
    return arrow_of(bits).buffers()[1]


def _built(kind: Any, count: int, valid: Array | None, buffers: list[Any], children: Any) -> Any:
    import pyarrow

    bitmap = None if valid is None else _packed(valid)
    memory = [bitmap, *map(pyarrow.py_buffer, buffers)]
    return pyarrow.Array.from_buffers(kind, count, memory, children=children)
