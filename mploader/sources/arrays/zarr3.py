"""An array of Zarr 3. Each process reads it through a store of its own, which tells outages from damage."""

import os
import pickle
import secrets
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import zarr
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath, WrapperStore, ZipStore

from mploader.data.columns.types import Array, Indices
from mploader.errors import SourceError, transport_error
from mploader.graph.measuring.heartbeat import beat
from mploader.io import recent
from mploader.io.local_versions import check_unchanged, local_stamp, settled, version_of
from mploader.io.remote.access import current
from mploader.io.remote.retries import persisting
from mploader.sources.arrays.stored import StoredArray
from mploader.terminal import printable, without_secrets

_VERSION_FIELDS = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime")


class _WatchedStore(WrapperStore):  # type: ignore[misc]
    """Marks the store's errors, and notes missing chunks, for which Zarr gives the fill value."""

    has_missed = False

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        beat()
        try:
            found = await self._store.get(key, prototype, byte_range)
        except Exception as error:
            vars(error)["_in_store"] = not isinstance(error, (zipfile.BadZipFile, zlib.error))
            raise
        self.has_missed |= found is None
        return found


class ZarrArray(StoredArray):
    def __init__(self, array: Any) -> None:
        store, inner = array.store, _innermost(array.store)
        self._metadata, self._prefix, self._pid = array.metadata, array.path, os.getpid()
        self._token = secrets.token_hex(8)
        self._zip: tuple[str, int, str] | None = None
        self._is_written = isinstance(inner, ZipStore) and _is_being_written(inner)
        if type(store) is LocalStore:
            store = LocalStore(store.root.absolute(), read_only=True)
        elif type(store) is ZipStore and not self._is_written:
            status = settled(os.stat(path := os.path.abspath(store.path)))
            store, self._zip = None, (path, status.st_size, version_of(status))
        self._store = store
        self.is_remote = not isinstance(inner, (LocalStore, MemoryStore, ZipStore))
        root = inner.path if isinstance(inner, FsspecStore) else str(inner).removeprefix("file://")
        location = printable(without_secrets(f"{root}/{array.path}".rstrip("/")))
        super().__init__(location, array.shape, array.dtype, array.chunks[0] if array.shape else 1)

    def __getstate__(self) -> dict[str, Any]:
        """To unpickle a zip store that is being written would empty its file."""
        return vars(self) | {"_pid": None} | ({"_store": None} if self._is_written else {})

    def stamp(self) -> Iterator[Any]:
        yield self._prefix, repr(self._metadata)
        if self._zip is not None:
            self._check_zip(*self._zip)
            yield local_stamp(self._zip[0])
        else:
            stamps = store_stamps(self._store, self._prefix)
            yield self._token if stamps is None else stamps

    def _own_store(self) -> Any:
        if self._zip is not None:
            return sync(ZipStore.open(self._zip[0], mode="r"))
        if self._pid != os.getpid() and isinstance(_innermost(self._store), FsspecStore):
            # After a fork, its connections belong to an event loop that no longer runs.
            return pickle.loads(pickle.dumps(self._store))
        return self._store

    def read_sorted(self, rows: Indices) -> Array:
        is_home = self._pid == os.getpid()
        if self._is_written and not (is_home and _is_being_written(_innermost(self._store))):
            raise transport_error(
                f"{self.location}: its zip file was open for writing when the dataset was built, so "
                "it can be read only with workers=0, until it is closed. Close it, open it in mode "
                '"r", and build the dataset from that'
            )
        found = persisting(lambda _: self._attempt(rows), current(), self.location, True)
        if isinstance(found, Exception):
            raise found
        return found

    def _attempt(self, rows: Indices) -> Array | Exception:
        """Raises the errors of the store, and returns those of decoding."""
        if self._zip is not None:
            self._check_zip(*self._zip)
        store = _WatchedStore(recent.descriptors.get(self, os.getpid(), self._own_store))
        place = StorePath(store, self._prefix)
        array = zarr.Array(zarr.AsyncArray(self._metadata, place))
        first, stop = int(rows[0]), int(rows[-1]) + 1
        try:
            values: Array = array[first:stop] if stop - first == len(rows) else array.oindex[rows]
        except Exception as error:
            if isinstance(error, FileNotFoundError):
                raise self._gone() from None
            if vars(error).get("_in_store") or isinstance(error, TimeoutError):
                raise
            return error
        name = "zarr.json" if self._metadata.zarr_format == 3 else ".zarray"
        if store.has_missed and sync((place / name).get()) is None:
            raise self._gone()
        return values

    def _check_zip(self, path: str, size: int, version: str) -> None:
        if not os.path.exists(path):
            raise self._gone()
        check_unchanged(path, size, version, os.stat(path))

    def _gone(self) -> SourceError:
        return transport_error(
            f"{self.location}: the array is not there any more, or not for this process. Every "
            "worker must find it at this place"
        )


def _innermost(store: Any) -> Any:
    return _innermost(store._store) if isinstance(store, WrapperStore) else store


def _is_being_written(store: Any) -> bool:
    return bool(store._is_open and store._zmode != "r")


def store_stamps(store: Any, prefix: str) -> Any:
    """What changes with any key below `prefix`. None if the store cannot tell."""
    store = _innermost(store)
    if type(store) is MemoryStore:
        held = sorted(store._store_dict.items())
        return [(key, data.as_numpy_array()) for key, data in held if key.startswith(prefix)]
    if type(store) is ZipStore and _is_being_written(store):
        return [(each.filename, each.CRC, each.file_size) for each in store._zf.infolist()]
    if type(store) is ZipStore:
        return local_stamp(store.path)
    if type(store) is LocalStore:
        found = os.walk(store.root / prefix, followlinks=True)
        return sorted(
            local_stamp(f"{folder}/{name}") for folder, _, names in found for name in names
        )
    if type(store) is not FsspecStore or "http" in store.fs.protocol:  # A page may list only some.
        return None
    root = f"{store.path}/{prefix}".rstrip("/")

    def listed(_: float) -> Any:
        store.fs.invalidate_cache()
        return sync(store.fs._find(root, detail=True))

    entries = sorted(persisting(listed, current(), root, True).items())
    versions = [[str(entry[f]) for f in _VERSION_FIELDS if entry.get(f)] for _, entry in entries]
    sizes = [(name, entry["size"]) for name, entry in entries]
    return (sizes, versions) if versions and all(versions) else None
