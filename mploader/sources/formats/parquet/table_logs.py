"""Tables whose log says which files in their folder are current: Delta, Iceberg and Hudi."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from mploader.errors import SourceError
from mploader.graph.measuring.heartbeat import beat
from mploader.io.damage import reaching
from mploader.io.globbing import Found, as_files
from mploader.io.remote.access import side_by_side
from mploader.io.remote.fetching import listing
from mploader.io.remote.file_system import FileSystem
from mploader.io.remote.services import Entry
from mploader.io.web_paths import plain_path
from mploader.terminal import printable, without_secrets

_LOG = "_delta_log"
_ALL_FILES = "all_files=True reads the files as they are, with any rows that the table has dropped"


class DeltaTable(NamedTuple):
    root: str
    schema: Any
    partitions: dict[str, dict[str, str | None]]
    """For each current file, by its path below the root."""

    def name_of(self, path: str) -> str:
        name = path.removeprefix(f"{self.root}/")
        return unquote(name) if "://" in path else name

    def path_of(self, name: str) -> str:
        return f"{self.root}/{quote(name, '/=') if '://' in self.root else name}"


def _refusal(system: FileSystem, root: str, kind: str, trouble: str) -> SourceError:
    where = root if system.is_local else without_secrets(system.url_of(root))
    return SourceError(printable(f"the {kind} table {where} {trouble}; {_ALL_FILES}"))


def _files_in(system: FileSystem, folder: str) -> dict[str, Entry]:
    """A user may be allowed to list a part of a bucket, and nothing beside it."""
    with reaching(without_secrets(system.url_of(folder))):
        try:
            found = listing(system, folder)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return {}
    return {path: entry for path, entry in found.items() if not entry.is_folder}


def _parent(path: str) -> str | None:
    """None for a bucket or a host, whose neighbours are other people's."""
    parent = path.rpartition("/")[0]
    return parent if parent and not parent.endswith(":/") else None


def _folders_above(found: list[Found], top: str) -> Iterator[str]:
    """Those up to `top`, and above it for as long as they are partitions."""
    seen = set()
    for each in found:
        folder = _parent(each.path)
        while folder is not None and folder not in seen:
            seen.add(folder)
            is_partition, is_below = "=" in _name(plain_path(folder)), len(folder) > len(top)
            if each.system.is_local or not (is_partition and is_below):  # Each costs requests.
                yield folder
            folder = _parent(folder) if is_below or is_partition else None


def delta_roots(found: list[Found], top: str) -> list[str]:
    """The Delta tables that files are in. `top` is the folder in which they were looked for.

    Raises if they are in a table of another format.
    """
    system, folders = found[0].system, list(_folders_above(found, top))
    roots = {each.path.partition(f"/{_LOG}/")[0] for each in found if f"/{_LOG}/" in each.path}
    roots = {root for root in roots if len(root) >= len(top)}
    folders = [each for each in folders if not f"{each}/".startswith(tuple(f"{r}/" for r in roots))]
    logs = side_by_side(partial(_is_delta, system), folders)
    return sorted(
        roots | {folder for folder, is_delta in zip(folders, logs, strict=True) if is_delta}
    )


def _is_delta(system: FileSystem, folder: str) -> bool:
    if _files_in(system, f"{folder}/{_LOG}"):
        return True
    advice = "may hold files that it has dropped. Pass a list of its current files"
    if _files_in(system, f"{folder}/.hoodie"):
        raise _refusal(system, folder, "Hudi", f"{advice}, or export it to Parquet")
    if folder.endswith("/data") and (root := _parent(folder)) is not None:
        notes = _files_in(system, f"{root}/metadata")
        if any(re.search(r"/(v\d+|\d+-[^/]*)(\.gz)?\.metadata\.json", path) for path in notes):
            raise _refusal(system, root, "Iceberg", f"{advice}, as pyiceberg's plan_files gives")
    return False


def read_delta(system: FileSystem, root: str) -> DeltaTable:
    """deltalake sees only a local folder, so credentials, retries and protocols are those of other files."""
    if importlib.util.find_spec("deltalake") is None:
        raise _refusal(system, root, "Delta", "needs deltalake. Run `pip install deltalake`")
    if system.is_local:
        answer = _ask_deltalake(root)
    else:
        with tempfile.TemporaryDirectory() as folder:
            _copy_log(system, f"{root}/{_LOG}", Path(folder, _LOG))
            answer = _ask_deltalake(folder)
    if "trouble" in answer:
        raise _refusal(system, root, "Delta", answer["trouble"])
    names = list(map(unquote, answer["paths"]))
    if outside := [name for name in names if re.search(r"^/|^[\w+.-]+:/|(^|/)\.\./", name)]:
        trouble = (
            f"names the file {without_secrets(outside[0])} by a path of its own, as a clone does"
        )
        raise _refusal(system, root, "Delta", f"{trouble}. Pass a list of its files")
    import pyarrow

    schema = pyarrow.ipc.read_schema(pyarrow.py_buffer(bytes.fromhex(answer["schema"])))
    columns = answer["partitions"].items()
    partitions = {
        name: {key: values[row] for key, values in columns} for row, name in enumerate(names)
    }
    return DeltaTable(root, schema, partitions)


def _ask_deltalake(folder: str) -> Any:
    command = [sys.executable, str(Path(__file__).with_name("delta_log.py")), folder]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, check=False
    )
    beat()
    if result.returncode:
        lines = result.stderr.decode(errors="replace").strip().splitlines()
        starts = [row for row, line in enumerate(lines) if line.startswith(" ")]
        cause = " ".join(lines[max(starts, default=-1) + 1 :] or lines[-3:])
        return {"trouble": f"cannot be read by deltalake ({cause or result.returncode})"}
    return json.loads(result.stdout)


def _copy_log(system: FileSystem, log: str, target: Path) -> None:
    """From its last checkpoint on."""

    def copy(path: str, entry: Entry, folder: Path) -> None:
        (file,) = as_files([Found(without_secrets(system.url_of(path)), system, path, entry)], None)
        folder.mkdir(parents=True, exist_ok=True)
        with reaching(file), file.raw() as source, (folder / _name(path)).open("wb") as sink:
            shutil.copyfileobj(source, sink)

    entries, first = _files_in(system, log), 0
    if (pointer := f"{log}/_last_checkpoint") in entries:
        copy(pointer, entries[pointer], target)
        with reaching(without_secrets(system.url_of(pointer))):
            first = int(json.loads((target / _name(pointer)).read_bytes())["version"])
    copies = [
        (path, entry, target)
        for path, entry in entries.items()
        if re.match(r"\d{20}\.", _name(path)) and int(_name(path)[:20]) >= first
    ]
    sidecars = _files_in(system, f"{log}/_sidecars").items()
    copies += [(path, entry, target / "_sidecars") for path, entry in sidecars]
    side_by_side(copy, *zip(*copies, strict=True))


def _name(path: str) -> str:
    return path.rpartition("/")[2]
