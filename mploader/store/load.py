"""`Dataset.load`."""

import dataclasses
from contextlib import suppress
from functools import cached_property

from mploader.data.columns.types import Column, Indices
from mploader.errors import SourceError
from mploader.graph import Context
from mploader.io.damage import Damage, reaching, require
from mploader.io.files import File, are_worth_mapping
from mploader.io.globbing import new_listing
from mploader.io.placeholders import explained
from mploader.io.remote.retries import Changed
from mploader.sources.arrays.stored import ZARR_FILES
from mploader.sources.file_source import RowFiles
from mploader.sources.formats.arrow.folders import SPLITS, STATE
from mploader.sources.formats.mds import INDEX
from mploader.store.format.classes import Classes, UndefinedClass, class_called
from mploader.store.format.folder import MANIFEST, Folder, is_part
from mploader.store.format.manifest import read_manifest
from mploader.store.format.part import Part, read_description
from mploader.store.reader import PartReader

_OTHER_FOLDERS = {
    INDEX: "Dataset.from_mds",
    **dict.fromkeys(ZARR_FILES, "Dataset.from_source(zarr.open(...))"),
}
"""By a file that marks each, the way to read it."""


def load(folder: Folder, name: str | None, stand_ins: bool) -> "Store":
    require("pyarrow", "pyarrow", "a store")
    with reaching(folder):
        if (found := folder.file(MANIFEST, listing := new_listing())) is None:
            raise _no_store(folder)
    with reaching(found):
        manifest = read_manifest(found)
    entries, classes = manifest["files"], Classes()
    is_on_web = not folder.system.is_local and "http" in folder.system.protocols
    if is_on_web:
        # No listing gives the files' versions there, but the manifest has a checksum of them all.
        listing = int(manifest["checksum"], 16)
        found = dataclasses.replace(found, listing=listing)
    files = [
        File(folder.system, f"{folder.path}/{e['name']}", e["bytes"], None, listing)
        for e in entries
    ]
    if not is_on_web:
        with reaching(folder):
            present = folder.files(listing)
            files = [_as_listed(file, present, folder) for file in files]
    if files:
        _check_total(files[-1], entries[-1]["id"], manifest["elements"])
    try:
        for each in manifest["classes"]:
            class_called(each, classes, stand_ins)
    except UndefinedClass as error:
        raise SourceError(
            f"the store in {folder} holds {error}. Define or import it before you load the store, "
            "or pass stand_ins=True for a class with the same fields and no methods"
        ) from None
    counts, ids = (tuple(entry[key] for entry in entries) for key in ("elements", "id"))
    return Store(
        file_list=(*files, found), counts=(*counts, 0), ids=ids, classes=classes, name=name
    )


def _check_total(last: File, checksum: str, total: int) -> None:
    """The last part knows how many elements come before it, so `len` is right before any is read."""
    with reaching(last), suppress(Damage, FileNotFoundError):  # Its rows will say so.
        part = read_description(last)
        if part.checksum == checksum and (held := part.extra["first"] + part.count) != total:
            raise SourceError(
                f"the store is damaged: its manifest counts {total:,} elements, but they end with "
                f"{last} at {held:,}"
            )


def _no_store(folder: Folder) -> SourceError:
    if "http" not in folder.system.protocols and any(map(is_part, folder.files())):
        return SourceError(
            f"the store in {folder} is unfinished; run its save again, which goes on"
        )
    if folder.file(STATE) or folder.file(SPLITS):
        return SourceError(
            f"there is no store in {folder}, but what Hugging Face's save_to_disk writes; read that "
            "with Dataset.from_arrow"
        )
    others = (source for name, source in _OTHER_FOLDERS.items() if folder.file(name))
    advice = f". Try {other}" if (other := next(others, None)) else ""
    return SourceError(f"there is no store in {folder}: it has no {MANIFEST}{advice}")


def _as_listed(file: File, present: dict[str, File], folder: Folder) -> File:
    listed = present.get(name := file.path.rpartition("/")[2])
    if listed is not None and listed.size != file.size:  # It may have a Content-Encoding.
        listed = folder.file(name, file.listing, file.size)
    if listed is None or listed.size != file.size:
        state = (
            "missing" if listed is None else f"{listed.size:,} bytes long, and not {file.size:,}"
        )
        error = SourceError(f"the store is damaged: {file} is {state}")
        with reaching(file):
            raise error if listed is None else explained(listed, error)
    return listed


class Store(RowFiles):
    """Its last file is the manifest, which has no rows."""

    kind = "load"

    counts: tuple[int, ...]
    ids: tuple[str, ...]
    classes: Classes

    def row_counts(self) -> list[int]:
        return list(self.counts)

    @property
    def row_bytes(self) -> int:
        return sum(file.size for file in self.file_list) // max(1, self.count)

    @cached_property
    def _may_map(self) -> bool:
        return are_worth_mapping([file.size for file in self.file_list])

    def read_rows(self, index: int, rows: Indices, context: Context) -> Column:
        try:
            return self._reader(index, context).take(rows)
        except Damage:
            if (file := self.file_list[index]).remote is not None and file.version is None:
                # Nothing else tells of a file that was replaced after its description was read.
                self._description(index, dataclasses.replace(file, listing=new_listing()))
            raise

    def _description(self, index: int, file: File) -> Part:
        if (part := read_description(file)).checksum != self.ids[index]:
            raise Changed(
                "it is not the file that the manifest names. If the store has been replaced, load "
                "it again; else copy all of its files anew"
            )
        return part

    def _reader(self, index: int, context: Context) -> PartReader:
        readers = context.op(self).memo
        if index not in readers:
            part = self._description(index, self.file_list[index])
            if part.count != self.counts[index]:
                raise Damage(
                    f"the store is damaged: this part has {part.count:,} elements, and not the "
                    f"{self.counts[index]:,} that the manifest counts"
                )
            readers[index] = PartReader(self.file_list[index], part, self.classes, self._may_map)
        reader: PartReader = readers[index]
        return reader
