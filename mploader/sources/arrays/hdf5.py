"""A dataset of h5py. Its handle does not pickle, so a clean worker opens the file again by its path."""

import functools
import importlib
import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import h5py
import numpy as np

from mploader.data.columns.types import Array, Indices
from mploader.errors import SourceError, transport_error
from mploader.io import recent
from mploader.io.local_versions import check_unchanged, settled, version_of
from mploader.sources.arrays.stored import StoredArray, raise_unless_damage
from mploader.terminal import printable

_SPARE_BYTES, _SPARE_BYTES_A_ROW = 64 << 10, 2 << 10
"""So much that is not wanted is read in less time than HDF5 takes to select the rest."""
_ROWS_A_SELECTION = 256
"""The time to build a selection grows with the square of its rows."""
_HASHED_AT_ONCE_BYTES = 16 << 20
_FILE_DRIVERS = ("sec2", "stdio", "direct")


def is_dataset(value: Any) -> bool:
    """Or a view of one, as `asstr`, `astype` and `fields` give. A subclass may read otherwise."""
    is_view = type(value).__module__ == h5py.Dataset.__module__ and hasattr(value, "_dset")
    return type(value) is h5py.Dataset or is_view


class Hdf5Array(StoredArray):
    def __init__(self, given: Any) -> None:
        dataset = given if type(given) is h5py.Dataset else given._dset
        if not dataset:
            raise SourceError(
                "the file of this HDF5 array is closed. Build the dataset while the file is open "
                'in mode "r"; it may be closed after that'
            )
        file = dataset.file
        self._dataset, self._name, self._pid = dataset, dataset.name, os.getpid()
        self._view = None if given is dataset else (type(given), vars(given) | {"_dset": None})
        self._chunk_rows, self._driver = dataset.chunks and dataset.chunks[0], file.driver
        self._is_written = file.mode != "r" and file.driver != "core"
        self._path = _path_of(dataset)
        if self._path is not None:
            status = settled(os.stat(self._path))
            self._size, self._version = status.st_size, version_of(status)
            self._options = _options_of(file)
        self._plugins = [name for name in ("hdf5plugin",) if name in sys.modules]
        self._parts = _other_files(dataset)
        dtype = np.dtype(given.dtype)
        # Values of variable length lie outside the chunks, and are damaged one by one.
        together = 1 if dtype.hasobject or dataset.dtype.hasobject else self._chunk_rows or 1
        location = printable(f"{self._path or file.filename}:{dataset.name}")
        super().__init__(location, dataset.shape, dtype, together)
        self._check_filters(dataset)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_dataset": None, "_pid": None}

    def stamp(self) -> Iterator[Any]:
        yield self._name, self._view, self.shape, self.dtype
        if self._path is not None and self._parts is None:
            with self._opened() as dataset:
                status = settled(_status_of(dataset))
            yield self._path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            return
        # No one file vouches for its values.
        step = max(1, _HASHED_AT_ONCE_BYTES // self.row_bytes)
        for start in range(0, len(self), step):
            values, failures = self.read(np.arange(start, min(start + step, len(self))))
            raise_unless_damage(failures)
            yield values, list(failures)

    def read_sorted(self, rows: Indices) -> Array:
        with self._opened() as dataset:
            source = dataset
            if self._view is not None:
                source = object.__new__(self._view[0])
                vars(source).update(self._view[1], _dset=dataset)
            try:
                pieces = [self._select(source, group) for group in self._groups(rows)]
            except Exception as error:
                # HDF5 gives an errno for a failed read. Other drivers read through unknown code.
                is_direct = self._driver in (*_FILE_DRIVERS, "core")
                if getattr(error, "errno", None) or not is_direct:
                    raise self._unreadable(f"{type(error).__name__}: {error}") from None
                raise
        values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, dtype=self.dtype)
        _mend_runs(values, self.dtype)
        return values

    def _groups(self, rows: Indices) -> list[Indices]:
        """A call for each. One selection of scattered rows would visit every chunk between them."""
        if rows[-1] - rows[0] < len(rows):
            return [rows]
        size = self._chunk_rows
        numbers = rows // size if size else np.arange(len(rows)) // _ROWS_A_SELECTION
        cuts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(rows)]
        return [rows[start:stop] for start, stop in pairwise(cuts)]

    def _select(self, source: Any, rows: Indices) -> Any:
        first, stop = int(rows[0]), int(rows[-1]) + 1
        if stop - first == len(rows):
            return source[first:stop]
        spare_bytes = (stop - first - len(rows)) * self.row_bytes
        is_near = spare_bytes <= _SPARE_BYTES + _SPARE_BYTES_A_ROW * len(rows)
        return source[first:stop][rows - first] if is_near else source[rows]

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """A forked worker keeps the handle that it has inherited, since HDF5 reads by offset."""
        dataset, is_home = self._dataset, self._pid == os.getpid()
        with ExitStack() as stack:
            if is_home and not dataset:  # Left open, it would keep the user from writing.
                stack.enter_context((dataset := self._open()).file)
            elif not is_home and (self._is_written or not dataset):
                dataset = recent.descriptors.get(self, None, self._open)
            stack.callback(self._check_unchanged, dataset)
            yield dataset

    def _check_unchanged(self, dataset: Any) -> None:
        if self._path is not None:
            check_unchanged(self._path, self._size, self._version, _status_of(dataset))

    def _open(self) -> Any:
        if self._path is None:
            raise self._unreadable(self._why_not_by_path())
        try:
            for path in (self._path, *(self._parts or ())):
                os.stat(path)  # HDF5 would give fill values for a missing part.
            check_unchanged(self._path, self._size, self._version, os.stat(self._path))
            for name in self._plugins:
                importlib.import_module(name)
            dataset = h5py.File(self._path, "r", **self._options)[self._name]
        except (OSError, KeyError, ImportError) as error:
            raise self._unreadable(
                f"it cannot be opened again ({type(error).__name__}: {error}). Every worker must "
                "find the file at this path, and nothing may have it open for writing"
            ) from None
        self._check_filters(dataset)
        return dataset

    def _why_not_by_path(self) -> str:
        if self._is_written:
            return (
                "its file was open for writing when the dataset was built, so it can be read only "
                'with workers=0, until it is closed. Close it, open it in mode "r", and build the '
                "dataset from that"
            )
        return (
            "it is in memory, behind a file object, or no longer at its path, so it cannot be opened "
            'again. Keep it open and pass workers=0 or start_method="fork", or open a local file by '
            "its path"
        )

    def _check_filters(self, dataset: Any) -> None:
        """Or every chunk would look damaged."""
        settings = dataset.id.get_create_plist()
        for number in range(settings.get_nfilters()):
            if not h5py.h5z.filter_avail(code := settings.get_filter(number)[0]):
                raise self._unreadable(
                    f"it is compressed with filter {code}, which this HDF5 lacks. Run `pip install "
                    "hdf5plugin`, and import that before building the dataset"
                )

    def _unreadable(self, reason: str) -> SourceError:
        return transport_error(printable(f"{self.location}: {reason}"))


@functools.cache
def _swaps_runs() -> bool:
    """Whether this h5py calls an array of variable length native, whatever the order of its bytes."""
    dtype = np.dtype("i2").newbyteorder()
    with h5py.File(io.BytesIO(), "w") as file:
        runs = file.create_dataset("runs", (1,), h5py.vlen_dtype(dtype))
        runs[0] = np.ones(2, dtype)
        return bool(runs[0][0] != 1)


def _mend_runs(values: Array, dtype: np.dtype[Any]) -> None:
    for name in dtype.names or ():
        _mend_runs(values[name], dtype[name].base)
    base = h5py.check_vlen_dtype(dtype)
    if isinstance(base, np.dtype) and not (base.isnative or base.names) and _swaps_runs():
        for run in values.flat:
            run.byteswap(inplace=True)


def _status_of(dataset: Any) -> os.stat_result:
    return os.fstat(h5py.h5i.get_file_id(dataset.id).get_vfd_handle())


def _path_of(dataset: Any) -> str | None:
    """None unless another process would find the same values there."""
    file = dataset.file
    if file.driver != "sec2" or file.mode != "r" or dataset.name is None:
        return None
    path = os.path.abspath(file.filename)
    is_there = os.path.exists(path) and os.path.samestat(os.stat(path), _status_of(dataset))
    return path if is_there else None


def _options_of(file: Any) -> dict[str, Any]:
    """Those that the user has opened it with."""
    access = file.id.get_access_plist()
    _, slots, nbytes, w0 = access.get_cache()
    options = {"rdcc_nslots": slots, "rdcc_nbytes": nbytes, "rdcc_w0": w0, "swmr": file.swmr_mode}
    return options if access.get_file_locking()[0] else options | {"locking": False}


def _other_files(dataset: Any) -> list[str] | None:
    """Those that are found of a virtual or external dataset. None for any other dataset."""
    if not (dataset.is_virtual or dataset.external):
        return None
    folder = os.path.dirname(os.path.abspath(dataset.file.filename))
    names = {each.file_name for each in dataset.virtual_sources()} if dataset.is_virtual else set()
    paths = [os.path.join(folder, name) for name in sorted(names)]
    return list(filter(os.path.isfile, paths))
