"""Rows of record batches, from a mapped file, from batches kept in memory, or by reading each span.

Only workers map files. A mapped file that is cut short kills its reader, and a worker can be replaced.
"""

import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.arrow import arrow_of
from mploader.data.columns.types import Indices
from mploader.graph.measuring.heartbeat import beat
from mploader.io.damage import Damage, is_transient, source_error
from mploader.io.files import File
from mploader.io.local_versions import on_this_machine
from mploader.io.recent import Recent, most_open
from mploader.io.remote.access import side_by_side
from mploader.sources.formats.arrow.gather import Gather, Memory, Runs
from mploader.sources.formats.arrow.index import Batches

_SHORT_SPAN_BYTES = 1 << 12
_BUFFER_OVERHEAD_BYTES = 256
_FETCHED_AT_ONCE = 8
_FEW_RUNS = 16
_MOST_OPEN_FILES = 128
_MOST_RATIO = 1 << 16
"""zstd unpacks to at most half of this, and LZ4 to far less."""

_maps = Recent(lambda: 8192)
"""They hold no descriptor. Linux allows a process 65,530."""


class _Loaded(NamedTuple):
    """The wanted buffers of one batch, decompressed."""

    buffers: list[Any]
    places: Indices
    """The address and the length of each."""
    nbytes: int


class _Kept:
    """The batches that this process has used last. As `Recent`, but bounded in bytes."""

    def __init__(self) -> None:
        self._entries = OrderedDict[tuple[int, int], tuple[_Loaded, Any]]()
        self.nbytes = self._largest = 0

    def get(self, batches: Batches, number: int) -> _Loaded | None:
        if (entry := self._entries.pop(key := (id(batches), number), None)) is None:
            return None
        self._entries[key] = entry
        return entry[0]

    def add(self, batches: Batches, number: int, loaded: _Loaded, room: int) -> None:
        """One batch may pass the `room`, or a huge one would be decompressed again for each step."""
        self._drop(key := (id(batches), number))
        self._largest = max(loaded.nbytes, self._largest if self._entries else 0)
        self._entries[key] = loaded, weakref.ref(batches, lambda _: self._drop(key))
        self.nbytes += loaded.nbytes
        while self._entries and self.nbytes > room + self._largest:
            self._drop(next(iter(self._entries)))

    def _drop(self, key: tuple[int, int]) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self.nbytes -= entry[0].nbytes


_kept = _Kept()


class BatchReader:
    """`room` bounds the bytes of the batches that the process keeps."""

    def __init__(self, files: Sequence[File], may_map: bool, room: int) -> None:
        self._files, self._may_map, self.room = files, may_map, room
        self._is_remote = any(file.remote is not None for file in files)
        self._decompressed = set[tuple[int, int]]()
        self.rows_taken = self.rows_decompressed_again = 0

    def take(self, batches: Batches, rows: Indices) -> list[Any]:
        """An array for each column. None of them refers to a file's memory."""
        import pyarrow

        own = np.searchsorted(batches.firsts, rows, "right") - 1
        numbers, places = np.unique(own, return_inverse=True)
        within, done, picks, parts = rows - batches.firsts[own], 0, [], list[list[Any]]()
        every = Runs.of_rows(places, within)
        while done < len(numbers) or not parts:
            with self._memory(batches, numbers[done:], every) as memory:
                here = np.flatnonzero((places >= done) & (places < done + len(memory.numbers)))
                gather = Gather(batches, memory, self.take)
                is_all = len(here) == len(rows)
                wanted = every if is_all else Runs.of_rows(places[here] - done, within[here])
                parts.append([gather.array(column, wanted) for column in batches.columns])
            picks.append(here)
            done += len(memory.numbers)
            del memory, gather
        self.rows_taken += len(rows)
        if len(parts) == 1:
            return parts[0]
        order = arrow_of(np.argsort(np.concatenate(picks)))
        return [pyarrow.concat_arrays(list(each)).take(order) for each in zip(*parts, strict=True)]

    @contextmanager
    def _memory(self, batches: Batches, numbers: Indices, runs: Runs) -> Iterator[Memory]:
        """For as many of the first batches as can be had at once."""
        with ExitStack() as stack:
            if not len(numbers):
                memory = Memory(numbers, batches.buffers[numbers], lambda *_: b"")
            elif (batches.codecs[numbers] != b"").any():
                memory = self._loaded(batches, numbers)
            elif self._may_map:
                memory = self._mapped(batches, numbers)
            elif self._are_worth_loading(batches, numbers, runs):
                memory = self._loaded(batches, numbers)
            elif self._is_remote:
                fetch = partial(self._fetched, batches.files[numbers])
                memory = Memory(numbers, batches.buffers[numbers], fetch)
            else:
                memory = self._opened(batches, numbers, stack)
            try:
                yield memory
            finally:  # A change explains any other error, and may have come during the read.
                for index in set(batches.files[memory.numbers].tolist()):
                    self._files[index].check_if_there()

    def _are_worth_loading(self, batches: Batches, numbers: Indices, runs: Runs) -> bool:
        """If all fit in memory; or if they are remote, and more of their rows are likely to follow."""
        if self._is_remote and 2 * len(numbers) <= runs.counts.sum():
            return bool(batches.stored_bytes[numbers].sum() <= self.room)
        is_cheap_to_read = len(runs.counts) <= _FEW_RUNS and not self._is_remote
        if is_cheap_to_read or batches.total_bytes > self.room:
            return False
        missing = [number for number in numbers.tolist() if _kept.get(batches, number) is None]
        return not missing or _kept.nbytes + int(batches.stored_bytes[missing].sum()) <= self.room

    def _mapped(self, batches: Batches, numbers: Indices) -> Memory:
        indices, own = np.unique(batches.files[numbers], return_inverse=True)
        maps, buffers = [], batches.buffers[numbers]
        for index in indices.tolist():
            maps.append(_maps.get(batches, index, partial(_map, self._files[index])))
            self._files[index].check_if_there()
        buffers[..., 0] += np.array([each.address for each in maps])[own, None]
        return _at_addresses(numbers, buffers, maps)

    def _opened(self, batches: Batches, numbers: Indices, stack: ExitStack) -> Memory:
        indices, own = np.unique(batches.files[numbers], return_inverse=True)
        opened = []
        for index in indices[: max(1, most_open(_MOST_OPEN_FILES))].tolist():
            opened.append(self._files[index].descriptor())
            stack.callback(os.close, opened[-1])
        here = own < len(opened)
        descriptors = np.array(opened)[own[here]]

        def read(places: Indices, starts: Indices, sizes: Indices) -> bytes:
            spans = descriptors[places].tolist(), sizes.tolist(), starts.tolist()
            return b"".join(map(os.pread, *spans))

        return Memory(numbers[here], batches.buffers[numbers[here]], read)

    def _fetched(self, files: Indices, places: Indices, starts: Indices, sizes: Indices) -> bytes:
        owners, pieces = files[places], [b""] * len(places)

        def fetch(index: int) -> None:
            here = np.flatnonzero(owners == index)
            found = self._read(index, starts[here], sizes[here])
            for place, piece in zip(here.tolist(), found, strict=True):
                pieces[place] = piece

        side_by_side(fetch, np.unique(owners).tolist())
        return b"".join(pieces)

    def _read(self, index: int, starts: Indices, sizes: Indices) -> list[bytes]:
        try:
            return self._files[index].read_ranges(starts.tolist(), (starts + sizes).tolist())
        except Exception as error:
            if is_transient(error):  # No other try will tell which file it was.
                raise source_error(self._files[index], error) from error
            raise

    def _loaded(self, batches: Batches, numbers: Indices) -> Memory:
        wanted, found, nbytes = numbers.tolist(), list[_Loaded](), 0
        while len(found) < len(wanted) and (nbytes <= self.room or not found):
            some = wanted[len(found) : len(found) + (_FETCHED_AT_ONCE if self._is_remote else 1)]
            known = {number: _kept.get(batches, number) for number in some}
            missing = [number for number in some if known[number] is None]
            fresh = side_by_side(partial(self._load, batches), missing) if missing else []
            for number, loaded in zip(missing, fresh, strict=True):
                _kept.add(batches, number, loaded, self.room)
                known[number] = loaded
            found += filter(None, known.values())
            nbytes += sum(each.nbytes for each in found[-len(some) :])
        return _at_addresses(
            numbers[: len(found)], np.array([each.places for each in found]), found
        )

    def _load(self, batches: Batches, number: int) -> _Loaded:
        import pyarrow

        beat()
        (starts, sizes), codec = batches.buffers[number].T, batches.codecs[number].decode()
        stored = self._read(batches.files[number], starts[sizes > 0], sizes[sizes > 0])
        if codec:
            if (key := (id(batches), number)) in self._decompressed:
                self.rows_decompressed_again += int(np.diff(batches.firsts[number : number + 2])[0])
            self._decompressed.add(key)
        buffers = [pyarrow.py_buffer(each) for each in stored]
        buffers = [_decompressed(each, codec) for each in buffers] if codec else buffers
        places = np.zeros((len(sizes), 2), np.int64)
        places[sizes > 0] = np.reshape([(each.address, each.size) for each in buffers], (-1, 2))
        nbytes = int(places[:, 1].sum()) + _BUFFER_OVERHEAD_BYTES * (1 + len(buffers))
        return _Loaded(buffers, places, nbytes)


def _map(file: File) -> Any:
    """Unlike Python's own maps, pyarrow's outlive their descriptors."""
    import pyarrow

    with on_this_machine(pyarrow.memory_map, file.path, file.version) as mapped:
        file.check(os.fstat(mapped.fileno()))
        memory = mapped.read_buffer()
    if memory.size != file.size:
        raise Damage("it was being written while it was opened")
    return memory


def _decompressed(stored: Any, codec: str) -> Any:
    """A buffer starts with its size, or with -1 if its writer has left it as it was."""
    import pyarrow

    size, rest = int.from_bytes(stored[:8], "little", signed=True), stored[8:]
    if size == -1:
        return rest
    if not 0 <= size <= _MOST_RATIO * rest.size:
        raise Damage(f"it is damaged: {rest.size:,} compressed bytes claim to hold {size:,}")
    # `pyarrow.decompress` would not tell that LZ4 gave too few bytes.
    with pyarrow.CompressedInputStream(pyarrow.BufferReader(rest), codec) as stream:
        data = stream.read_buffer(size + 1)
    if data.size != size:
        raise Damage(f"it is damaged: a compressed buffer does not hold its {size:,} bytes")
    return data


def _at_addresses(numbers: Indices, buffers: Indices, owner: object) -> Memory:
    """For buffers anywhere in this process, which `owner` keeps there.

    One view spans them all, so that one call copies from any number of files. What lies between them
    must never be touched, and `Gather` reads only inside a buffer.
    """
    import pyarrow

    starts, sizes = buffers[buffers[..., 1] > 0].T
    first, end = (int(starts.min()), int((starts + sizes).max())) if len(sizes) else (0, 0)
    whole = pyarrow.foreign_buffer(first, end - first, owner)

    def read(_: Indices, starts: Indices, sizes: Indices) -> Any:
        starts, size = starts - first, int(sizes[0])
        if size <= _SHORT_SPAN_BYTES and (sizes == size).all():
            shape = whole.size - size + 1
            return np.ndarray(shape, f"V{size}", whole, 0, 1)[starts].view(np.uint8)
        span: Callable[[slice], memoryview] = memoryview(whole).__getitem__
        return b"".join(map(span, map(slice, starts.tolist(), (starts + sizes).tolist())))

    return Memory(numbers, buffers, read)
