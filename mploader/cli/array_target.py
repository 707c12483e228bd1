"""A TARGET that is an HDF5 file or a Zarr store, with the names of arrays after a colon."""

import os
import re
from typing import Any

import click

from mploader.dataset.dataset import Dataset
from mploader.io.damage import reaching, require
from mploader.io.opening import open_file
from mploader.sources.arrays.stored import ZARR_FILES

HDF5 = (".h5", ".hdf5", ".hdf", ".he5")
_STORE = re.compile(rf"(.*(?:{'|'.join(map(re.escape, (*HDF5, '.zarr')))})/?)(?::([^:]+))?", re.I)
_MOST_NAMED = 12


def split(target: str) -> tuple[str, str | None] | None:
    """Its path and its names. None for other targets, such as `module:name`."""
    if (found := _STORE.fullmatch(target)) and not re.search(r"[*{]", found[1]):
        path = os.path.expanduser(found[1])
        is_module = found[2] and all(map(str.isidentifier, path.split(".")))
        return None if is_module and not os.path.exists(path) else (path, found[2])
    path, _, names = os.path.expanduser(target).rpartition(":")
    is_zarr = path and any(os.path.isfile(os.path.join(path, name)) for name in ZARR_FILES)
    return (path, names) if is_zarr and names else None


def arrays_in(path: str, names: str | None) -> Dataset:
    """The only array, or those that are named. A group, or several names, give dicts."""
    with reaching(path):
        root = _opened(path)
    if hasattr(root, "shape"):
        if names is not None:
            raise click.UsageError(f"{path} is one array, so leave out :{names}")
        return Dataset.from_source(root)
    with reaching(path):
        wanted = names.split(",") if names else []
        found = {name: root if name == "/" else root.get(name) for name in wanted}
        lacking = [name for name, value in found.items() if value is None]
        arrays = _arrays(root) if lacking or not found else {}
    if not found and len(arrays) == 1:
        found = arrays
    elif lacking or not found:
        raise _unnamed(path, lacking, arrays)
    return Dataset.from_source(found if len(found) > 1 else next(iter(found.values())))


def _opened(path: str) -> Any:
    is_local = "://" not in path
    if not (path if is_local else path.partition("?")[0]).lower().endswith(HDF5):
        zarr = require("zarr", "zarr", "a Zarr store")
        return zarr.open(os.path.expanduser(path), mode="r")
    return require("h5py", "h5py", "an HDF5 file").File(path if is_local else open_file(path), "r")


def _arrays(root: Any) -> dict[str, Any]:
    """Those that have rows, at any depth."""
    members: dict[str, Any] = {}
    if hasattr(root, "visititems"):
        root.visititems(members.__setitem__)
    else:
        members.update(root.members(max_depth=None))
    return {name: members[name] for name in sorted(members) if getattr(members[name], "shape", ())}


def _unnamed(path: str, lacking: list[str], arrays: dict[str, Any]) -> click.UsageError:
    has = (
        f"{path} has no {lacking[0]!r}" if lacking else f"cannot tell which array of {path} to read"
    )
    if not arrays:
        return click.UsageError(f"{has}; no array with rows is listed in it")
    shown = [f"{name} {array.shape}" for name, array in list(arrays.items())[:_MOST_NAMED]]
    shown += [f"{len(arrays) - _MOST_NAMED:,} more"] * (len(arrays) > _MOST_NAMED)
    base, mark, query = path.partition("?") if "://" in path else (path, "", "")
    return click.UsageError(
        f"{has}; it has {', '.join(shown)}. Name one, as in {base}:{next(iter(arrays))}{mark}{query} "
        "or several of one length, with commas between them"
    )
