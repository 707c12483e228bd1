"""Whether two pipelines would give the same values.

A fingerprint covers only their order, since a resume may change the rest. What is kept on disk may not.
"""

import dataclasses
import hashlib
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from mploader.checkpoint.envelope import FORMAT
from mploader.errors import PicklingError
from mploader.graph.node import Node, children, walk
from mploader.graph.numbering import Ops, number_ops
from mploader.io.files import File
from mploader.io.local_versions import local_stamp
from mploader.sources.arrays.stored import StoredArray
from mploader.sources.formats.parquet.selection import Selection
from mploader.sources.memory.from_source import FromSource
from mploader.store.keys.code_hash import Hasher
from mploader.store.keys.data_hash import Parts, Unhashable
from mploader.store.keys.file_stamps import stamp, stamps_of
from mploader.store.memory_cache import Caching
from mploader_workers.serialization.mapped_files import MappedFiles

_NO_BEARING_ON_VALUES = {
    *("inputs", "fn", "name", "part_of", "identity", "exchange", "listing", "opener"),
    *("prefixes", "folder", "earlier_keys", "peers", "titles", "hub"),
}
_COVERED_BY_STAMPS = {"file_list", "record_batches", "systems", "folders", "options", "versions"}
_WORTH_MAPPING_BYTES = 1 << 20
_ZARR_2 = {("zarr.core", "Array"), ("zarr.hierarchy", "Group")}


class OpKey(NamedTuple):
    """Digests of one op. One that starts with `?` describes a value that could not be hashed."""

    label: str
    function: str
    arguments: str
    files: str


def arguments_of(node: Node) -> dict[str, Any]:
    """All of its fields that may decide its elements, but for its function and its files."""
    found = {
        field.name: getattr(node, field.name)
        for field in dataclasses.fields(node)
        if field.name not in _NO_BEARING_ON_VALUES | _COVERED_BY_STAMPS
    }
    if isinstance(node, FromSource) and node.is_container:
        found["data"] = node.fn
    below = set(map(id, children(node)))
    return {name: value for name, value in found.items() if id(value) not in below}


def function_of(node: Node) -> Any:
    return None if isinstance(node, FromSource) and node.is_container else node.fn


def unkeyed_nodes(root: Node) -> Iterator[Node]:
    """Those for whose functions no `key` of a cache stands in."""
    return walk(root, lambda n: () if isinstance(n, Caching) and n.key is not None else children(n))


class _ContentHasher(Hasher):
    is_keyed = False
    """Whether the user's key stands in for functions, and for what cannot be hashed."""

    def __init__(self) -> None:
        super().__init__()
        self._mapped_files = MappedFiles()

    def array_digest(self, array: Any) -> bytes:
        """A large file that is mapped for reading is not read. Writing to a map may leave its times."""
        found = array.nbytes >= _WORTH_MAPPING_BYTES and self._mapped_files.locate(array)
        if not found or found.writable:
            return super().array_digest(array)
        layout = array.dtype, array.shape, array.strides, found.offset
        return hashlib.sha256(ascii((local_stamp(found.path), layout)).encode()).digest()

    def object_parts(self, value: Any) -> Parts:
        if self.is_keyed and callable(value) and not isinstance(value, type):
            return ("keyed",)
        if isinstance(value, File):
            return "file", stamp(value)
        if isinstance(value, StoredArray):  # It is among the stamps of its node.
            return ("stored array",)
        if (type(value).__module__, type(value).__name__) in _ZARR_2:
            return self.unhashable(value)
        if str(type(value).__module__).startswith("zarr.") and type(value).__name__ == "StorePath":
            return self._zarr_parts(value)
        if isinstance(value, Selection):
            return "selection", *value.settings
        if isinstance(value, Node):  # Of a dataset that a function holds.
            own = value.fn, arguments_of(value), stamps_of(value)
            return "op", type(value), children(value), *own
        return super().object_parts(value)

    def _zarr_parts(self, place: Any) -> Parts:
        """Of an array or group that a function holds. Its pickle would say only where it is."""
        from mploader.sources.arrays.zarr3 import store_stamps

        stamps = store_stamps(place.store, place.path)
        return self.unhashable(place) if stamps is None else ("zarr", place.path, stamps)

    def unhashable(self, value: Any) -> Parts:
        return ("keyed",) if self.is_keyed else super().unhashable(value)

    def described(self, value: Any) -> str:
        try:
            return self.digest(value)
        except Unhashable as error:
            return f"?{error}"


def op_keys(root: Node, ops: Ops | None = None) -> list[OpKey]:
    """`ops` are those of the whole pipeline, in which an op's places seed it."""
    hasher, ops = _ContentHasher(), ops or number_ops(root)
    numbers = {node: number for number, node in enumerate(walk(root))}
    unkeyed, keys = set(unkeyed_nodes(root)), []
    for node in numbers:
        hasher.is_keyed = node not in unkeyed
        function = hasher.described(None if hasher.is_keyed else function_of(node))
        op = ops[node.identity]
        wiring = type(node), [numbers[each] for each in children(node)], op.place, op.function_place
        arguments = hasher.described((wiring, arguments_of(node)))
        keys.append(OpKey(node.label, function, arguments, hasher.digest(stamps_of(node))))
    return keys


def content_key(root: Node, ops: Ops) -> str:
    """Names do not count. The format does, since the same ops may have another order in the next."""
    keys = op_keys(root, ops)
    if (trouble := _unhashable(keys)) is not None:
        raise PicklingError(
            f"cache cannot tell when its elements are out of date, because {trouble}. Pass a key that "
            'you change whenever the functions before it do, as in cache(folder, key="v1").'
        )
    return hashlib.sha256(repr([FORMAT, *(key[1:] for key in keys)]).encode()).hexdigest()


def _unhashable(keys: list[OpKey]) -> str | None:
    for key in keys:
        for digest in (key.function, key.arguments):
            if digest.startswith("?"):
                return f"{key.label} uses {digest[1:]}, which cannot be hashed"
    return None


def difference(then: list[OpKey], now: list[OpKey]) -> str | None:
    """What may make two pipelines give other values."""
    if (trouble := _unhashable(now)) is not None:
        return f"its functions may have changed: {trouble}"
    changes = []
    for old, new in zip_longest(then, now):
        if old is None or new is None:
            return "its ops have changed"
        if old.files != new.files:
            changes.append(f"a file of {new.label} has another path, size or time")
        elif old.arguments != new.arguments:
            changes.append(f"the arguments or the data of {new.label} have changed")
        if old.function != new.function:
            changes.append(
                f"the function of {new.label}, or a value or library that it uses, has changed"
            )
    return "; ".join(changes) or None
