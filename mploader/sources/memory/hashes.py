"""A hash of a bounded sample of data in memory, by which states and ranks notice that it differs.

States hold it, so it depends on values alone: not on pickles, addresses or versions of libraries. It runs
none of the user's code, and leaves out what it cannot read without doing so.
"""

import os
import re
import sys
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from mploader.checkpoint.fingerprint import ValueHash
from mploader.data.elements.sparse import SparseRows
from mploader.data.elements.structure import types_of
from mploader.data.elements.tensors import as_array, is_tensor
from mploader.sources.memory.packed_text import PackedText
from mploader.terminal import printable

_ROOM_BYTES, _BRIEF_ROOM_BYTES = 32 << 20, 32 << 10
_VALUE_BYTES, _ARRAY_BYTES = 128, 4096
"""What each counts as, for the time that it takes."""
_SAMPLED_ROWS, _MOST_FIELDS, _MOST_DEPTH = 1024, 32, 8
_SIGNED_QUERY = re.compile(r"\?[^\0?]*(?:Signature|\bsig)=[^\0]*")
_TEXT = (str, os.PathLike)


def memory_hash(data: Any, label: str, brief: bool = False) -> ValueHash:
    hasher = _Hasher()
    hasher.values([data], _BRIEF_ROOM_BYTES if brief else _ROOM_BYTES, 0)
    return ValueHash.of(
        "" if data is None else f"{hasher.crc:08x}",
        f"{printable(label)} has other elements, or has them in another order. Sort what comes from "
        "os.listdir, glob or a set, seed what is random, and correct values only as they are read",
    )


def data_of(source: Any) -> Any:
    """What stands for the elements of anything with `__getitem__`, without a call of that; or None."""
    if isinstance(source, (list, tuple, range, dict, np.ndarray, PackedText)) or is_tensor(source):
        return source
    if (torch := sys.modules.get("torch.utils.data")) is not None:
        if type(source) is torch.Subset:
            return source.indices, data_of(source.dataset)
        if type(source) is torch.ConcatDataset:
            return tuple(map(data_of, source.datasets))
        if type(source) is torch.TensorDataset:
            return source.tensors
    return next(iter(text_lists_of(source)), None)


def text_lists_of(source: Any) -> list[Any]:
    """The attributes of a dataset object that have a text for each element, such as its paths.

    Its other attributes may well be caches and counters.
    """
    held = getattr(source, "__dict__", {}).values()
    lists = [each for each in held if type(each) in (list, tuple) and each and _has_text(each[0])]
    with suppress(TypeError, NotImplementedError):  # The drop-in's datasets need no length.
        return [each for each in lists if len(each) == len(source)]
    return []


def _has_text(row: Any) -> bool:
    fields = row.values() if type(row) is dict else row if isinstance(row, (list, tuple)) else [row]
    return any(isinstance(field, _TEXT) for field in fields)


def _step(count: int, most: int) -> int:
    return max(1, -(-count // max(1, most)))


def _every(step: int, values: Any) -> Sequence[Any]:
    if isinstance(values, PackedText):
        return [values[row] for row in range(0, len(values), step)]
    return values if step == 1 else values[::step]  # type: ignore[no-any-return]


def _kind_of(kind: type) -> str:
    """The name of the method that hashes values of a type."""
    torch = sys.modules.get("torch")
    for name, bases in [
        ("texts", _TEXT),
        ("blobs", bytes),
        ("integers", (int, np.integer, np.bool_)),
        ("floats", (float, np.floating)),
        ("sequences", (list, tuple, range, PackedText)),
        ("dicts", dict),
        ("arrays", (np.ndarray, np.datetime64, *([torch.Tensor] if torch else []))),
        ("sparse", SparseRows),
    ]:
        if issubclass(kind, bases):  # type: ignore[arg-type]
            return name
    return "dataclasses" if is_dataclass(kind) else "others"


class _Hasher:
    """Takes many like values at a time, such as one field of all rows. `room` bounds its work on them."""

    crc = 0

    def _add(self, data: Any) -> None:
        self.crc = zlib.crc32(data, self.crc)

    def _lengths(self, values: Sequence[Any]) -> Any:
        self._add((lengths := np.fromiter(map(len, values), "<i8", len(values))).data)
        return lengths

    def values(self, values: Sequence[Any], room: int, depth: int) -> None:
        if depth > _MOST_DEPTH or not values:
            return
        kinds = {kind: _kind_of(kind) for kind in types_of(list(values))}
        names = sorted(set(kinds.values()))
        if len(names) > 1:
            self._add(bytes(names.index(kinds[type(value)]) for value in values))
        for name in names:
            own = [v for v in values if kinds[type(v)] == name] if len(names) > 1 else values
            getattr(self, name)(own, room // len(names), depth + 1)

    def others(self, values: Sequence[Any], room: int, depth: int) -> None:
        pass

    def integers(self, values: Sequence[Any], room: int, depth: int) -> None:
        try:
            self._add(np.array(values, "<i8").data)
        except OverflowError:
            self._add(",".join(hex(int(value)) for value in values).encode())

    def floats(self, values: Sequence[Any], room: int, depth: int) -> None:
        self._add(np.array(values, "<f8").data)

    def blobs(self, values: Sequence[bytes], room: int, depth: int) -> None:
        self._add(b"".join(self._within(values, room)))

    def texts(self, values: Sequence[Any], room: int, depth: int) -> None:
        """Without the folder that all paths among them are in, so that files can be moved."""
        texts = list(map(os.fsdecode, values) if types_of(list(values)) != {str} else values)
        if "://" in texts[0] and _SIGNED_QUERY.search(texts[0]):  # It is new for each run.
            texts = [_SIGNED_QUERY.sub("", text) for text in texts]
        if paths := [text for text in texts if text.find("/", 0, _ARRAY_BYTES) >= 0]:
            first, last = min(paths)[:_ARRAY_BYTES], max(paths)[:_ARRAY_BYTES]
            shared = os.path.commonprefix([first, last])  # noqa: RUF071
            root = shared[: shared.rfind("/") + 1]
            texts = [text.removeprefix(root) for text in texts]
        self._add("".join(self._within(texts, room)).encode("utf-8", "surrogatepass"))

    def _within(self, values: Sequence[Any], room: int) -> Sequence[Any]:
        """The start of each, if all would not fit."""
        if self._lengths(values).sum() <= room:
            return values
        return list(map(itemgetter(slice(max(1, room // len(values)))), values))

    def sequences(self, values: Sequence[Any], room: int, depth: int) -> None:
        lengths, most = self._lengths(values), room // _VALUE_BYTES
        width = int(lengths.max())
        if lengths.min() == width <= _MOST_FIELDS and (len(values) > 1 or type(values[0]) is tuple):
            self._fields(values, range(width), room, depth)
            return
        values = _every(_step(len(values), most), values)
        step = _step(sum(map(len, values)), most)
        self.values(list(chain.from_iterable(_every(step, each) for each in values)), room, depth)

    def dicts(self, values: Sequence[Any], room: int, depth: int) -> None:
        """By key, since a dict's order may be that of a set. Keys that the first lacks are left out."""
        keys = [key for key in values[0] if type(key) in (str, int)]
        keys = sorted(keys if len(keys) * _VALUE_BYTES <= room else [], key=str)
        if len(values) == 1 and len(keys) > _MOST_FIELDS:
            self.values([dict.get(values[0], key) for key in keys], room, depth)
        else:
            self._fields(values, keys, room, depth, dict.get)

    def _fields(
        self, rows: Sequence[Any], keys: Sequence[Any], room: int, depth: int, get: Any = None
    ) -> None:
        room //= max(1, len(keys))
        rows = _every(_step(len(rows), room // _VALUE_BYTES), rows)
        for key in keys:
            field = [get(row, key) for row in rows] if get else list(map(itemgetter(key), rows))
            self.values(field, room, depth)

    def dataclasses(self, values: Sequence[Any], room: int, depth: int) -> None:
        rows = _every(_step(len(values), room // _ARRAY_BYTES), values)
        fields = [
            {key: getattr(row, key, None) for key in row.__dataclass_fields__} for row in rows
        ]
        self.dicts(fields, room, depth)

    def sparse(self, values: Sequence[SparseRows], room: int, depth: int) -> None:
        parts = [part for each in values for part in (each.offsets, each.data, *each.coords)]
        self.arrays(parts, room, depth)

    def arrays(self, values: Sequence[Any], room: int, depth: int) -> None:
        values = _every(_step(len(values), room // _ARRAY_BYTES), values)
        for array in values:
            if not is_tensor(array):
                self._array(np.asarray(array), room // len(values), depth)
            elif str(array.layout) == "torch.strided" and not (
                array.is_nested or array.is_quantized or array.is_meta
            ):
                sample = _sample(array.detach(), array.element_size(), room // len(values))
                self._array(as_array(sample.cpu()), room // len(values), depth)

    def _array(self, array: Any, room: int, depth: int) -> None:
        kind = array.dtype.kind
        if array.dtype.names:  # The bytes between its fields may be anything.
            self.arrays([array[name] for name in array.dtype.names], room, depth)
        elif kind in "OUST":
            array = array.flat[:: _step(array.size, room // _VALUE_BYTES)]
            self.values(array.tolist(), room, depth)
        else:
            array = _sample(array, array.itemsize, room)
            # Versions of pandas differ in their unit of time, and a long double has padding.
            plain = {"M": "<M8[us]", "m": "<m8[us]", "g": "<f8", "G": "<c16"}.get(array.dtype.char)
            dtype = plain or (array.dtype.newbyteorder("<") if kind != "V" else None)
            self._add(np.array(array.shape, "<i8").data)
            self._add(np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data)


def _sample(array: Any, item_bytes: int, room: int) -> Any:
    """A view of all of an array or tensor, or of few rows: it may be a map of a huge file."""
    for axis, length in enumerate(array.shape):
        nbytes = item_bytes * int(np.prod(array.shape))
        if nbytes <= room:
            break
        rows = min(_SAMPLED_ROWS, max(_MOST_FIELDS, length * room // nbytes))
        array = array[(*[slice(None)] * axis, slice(None, None, _step(length, rows)))]
    return array
