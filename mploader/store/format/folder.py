"""The folder of a store, on any file system: its files appear whole or not at all."""

import json
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from mploader.checkpoint.envelope import as_json, short_hash
from mploader.errors import WriteError
from mploader.io.damage import Damage
from mploader.io.files import File
from mploader.io.globbing import entry_of
from mploader.io.local_versions import local_entry
from mploader.io.placeholders import refuse_placeholder
from mploader.io.remote import fetching
from mploader.io.remote.file_system import FileSystem, Options
from mploader.io.remote.services import Entry, service_of

FORMAT = 1
MANIFEST = "manifest.json"
MOST_SEALED_BYTES = 64 << 20
"""A manifest of this size lists 700,000 parts."""
_LOCK, _UNFINISHED = ".lock", ".unfinished-"
_OBJECT_STORES = {"s3", "gs", "abfs"}
"""Their objects appear whole or not at all."""


def part_name(number: int) -> str:
    return f"part-{number:06}.arrow"


def sealed(fields: dict[str, Any]) -> bytes:
    """As JSON, with the format and a checksum."""
    fields = json.loads(as_json({"format": FORMAT} | fields))
    return as_json(fields | {"checksum": short_hash(fields)}).encode()


def unsealed(data: bytes) -> dict[str, Any]:
    refuse_placeholder(data)
    try:
        fields = dict(json.loads(data))
    except (TypeError, ValueError, RecursionError):
        raise Damage("it is damaged: it is not the JSON that a store has") from None
    if type(fields.get("format")) is int and fields["format"] > FORMAT:
        raise Damage(
            f"it has the newer format {fields['format']}, and this mploader reads up to {FORMAT}; "
            "upgrade mploader"
        )
    if fields.pop("checksum", None) != (checksum := short_hash(fields)):
        raise Damage("it is damaged: its checksum does not match its content")
    return fields | {"checksum": checksum}


def read_sealed(file: File) -> dict[str, Any]:
    if file.size > MOST_SEALED_BYTES:
        raise Damage(
            f"it is damaged, or no store's: it is over the limit of {MOST_SEALED_BYTES >> 20} MiB"
        )
    with file.raw() as stream:
        return unsealed(stream.read())


@dataclass(frozen=True)
class Folder:
    system: FileSystem
    path: str

    @classmethod
    def at(cls, path: Any, options: Options) -> "Folder":
        if isinstance(path, (list, tuple)):
            raise TypeError("a store is one folder; load each, and join them with concatenate")
        if not (url := os.fsdecode(path)):
            raise ValueError("the path of a store is empty")
        system, path = FileSystem.of(url if "://" in url else os.path.expanduser(url), options)
        return cls(system, path.rstrip("/") or "/")

    def __str__(self) -> str:
        return str(File(self.system, self.path, 0))

    def below(self, name: str) -> "Folder":
        return Folder(self.system, f"{self.path}/{name}")

    def files(self, listing: int = 0) -> dict[str, File]:
        """By name, without hidden ones. There are none if the folder is not there."""
        found: dict[str, Entry] = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            if self.system.is_local:
                with os.scandir(self.path) as entries:
                    found = {e.name: local_entry(e.stat()) for e in entries if e.name[0] != "."}
            else:
                found = fetching.listing(self.system, self.path)
        names = {path.rpartition("/")[2]: entry for path, entry in found.items()}
        return {
            name: File(self.system, f"{self.path}/{name}", size or 0, None, listing, version)
            for name, (size, version, _) in names.items()
            if not name.startswith(".")
        }

    def file(self, name: str, listing: int = 0, most: int = MOST_SEALED_BYTES) -> File | None:
        """This needs no list of the folder, which a web server does not give.

        A size that has to be counted is not counted far past `most`.
        """
        path, system = f"{self.path}/{name}", self.system
        try:
            entry = entry_of(system, path, most)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return File(system, path, entry.size or 0, None, listing, entry.version)

    def note_use(self) -> None:
        """Sets a local folder's time, by which users find those that nothing uses."""
        if self.system.is_local:
            with suppress(OSError):  # It is not there yet, or not ours to write.
                os.utime(self.path)

    def write(self, name: str, data: Any) -> None:
        final, hidden = f"{self.path}/{name}", f"{self.path}/{_UNFINISHED}{secrets.token_hex(8)}"
        if not self.system.is_local:
            self._ask(lambda fs: self._upload(fs, bytes(data), final, hidden))
            return
        try:
            with open(hidden, "wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            os.replace(hidden, final)
        except OSError as error:
            raise WriteError(error.errno, f"cannot write {final}: {error.strerror}") from None
        finally:
            with suppress(FileNotFoundError):
                os.unlink(hidden)

    def _upload(self, fs: Any, data: bytes, final: str, hidden: str) -> None:
        """Can be repeated after any fault, even if only the last answer was lost."""
        from fsspec import AbstractFileSystem

        # fsspec's own `mv` is a copy, which is no safer than a write, and takes a path for a glob.
        if self.system.protocols & _OBJECT_STORES or type(fs).mv is AbstractFileSystem.mv:
            fs.pipe_file(final, data)
        else:
            fs.pipe_file(hidden, data)
            fs.mv(hidden, final)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._ask(lambda fs: fs.rm_file(f"{self.path}/{name}"))

    def _ask(self, request: Callable[[Any], object]) -> None:
        fetching.ask(self.system, self.path, lambda *_: service_of(self.system).call(request))

    @contextmanager
    def writing(self) -> Iterator[bool]:
        """Gives False if another has the folder. Only a local one can tell."""
        import filelock

        if not self.system.is_local:
            if "s3" not in self.system.protocols:  # There, this would make a bucket.
                self._ask(lambda fs: fs.makedirs(self.path, exist_ok=True))
            yield True
            return
        lock = filelock.FileLock(f"{self.path}/{_LOCK}", timeout=0, thread_local=False)
        try:
            os.makedirs(self.path, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            yield False
            return
        except OSError as error:
            raise WriteError(error.errno, f"cannot write in {self}: {error.strerror}") from None
        try:
            for name in os.listdir(self.path):
                if name.startswith(_UNFINISHED):
                    self.remove(name)
            yield True
        finally:
            lock.release()


def is_part(name: str) -> bool:
    return re.fullmatch(r"part-\d{6,}\.arrow", name) is not None
