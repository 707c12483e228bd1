"""`Dataset.load`."""

import dataclasses
from functools import cached_property

import numpy as np

from mploader.data.columns.types import Column, Indices
from mploader.errors import SourceError
from mploader.graph import Chunk, Context, Request
from mploader.io.damage import Damage, reaching, require
from mploader.io.files import File, are_worth_mapping
from mploader.io.globbing import new_listing
from mploader.io.placeholders import explained
from mploader.sources.file_source import RowFiles
from mploader.store.format.classes import Classes, UndefinedClass, class_called
from mploader.store.format.folder import MANIFEST, Folder, is_part, unsealed
from mploader.store.format.part import read_description
from mploader.store.reader import PartReader


def load(folder: Folder, name: str | None, stand_ins: bool) -> "Store":
    require("pyarrow", "pyarrow", "a store")
    with reaching(folder):
        if (found := folder.file(MANIFEST, listing := new_listing())) is None:
            raise _no_store(folder)
    with reaching(found), found.raw() as stream:
        manifest = unsealed(stream.read())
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
        files = [_as_listed(file, present) for file in files]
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


def _no_store(folder: Folder) -> SourceError:
    if "http" not in folder.system.protocols and any(map(is_part, folder.files())):
        return SourceError(
            f"the store in {folder} is unfinished; run its save again, which goes on"
        )
    return SourceError(f"there is no store in {folder}: it has no {MANIFEST}")


def _as_listed(file: File, present: dict[str, File]) -> File:
    listed = present.get(file.path.rpartition("/")[2])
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

    def get(self, request: Request, context: Context) -> Chunk:
        """Sorted indices spare each file a sort, and this a merge."""
        if (np.diff(request.indices) >= 0).all():
            return super().get(request, context)
        order = np.argsort(request.indices, kind="stable")
        chunk = super().get(request.select(order, request.indices[order]), context)
        return chunk.take(np.argsort(order))

    def read_rows(self, index: int, rows: Indices, context: Context) -> Column:
        readers = context.op(self).memo
        if index not in readers:
            part = read_description(self.file_list[index])
            if part.checksum != self.ids[index]:
                raise Damage("it is not the file that the manifest names")
            readers[index] = PartReader(self.file_list[index], part, self.classes, self._may_map)
        reader: PartReader = readers[index]
        return reader.take(rows)
