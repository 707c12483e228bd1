"""`list_files`."""

from typing import Any

from mploader.graph.node import Node
from mploader.graph.saving.fingerprint import HasEvidence
from mploader.sources.io.file_sample import FileSample
from mploader.sources.io.files import FileSystem, Options
from mploader.sources.io.globbing import match, new_listing, patterns_of
from mploader.sources.memory.from_tensors import FromTensorSlices


class FileList(FromTensorSlices, HasEvidence):
    """To a fingerprint, any list of as many paths is the same. Its evidence tells them apart."""

    options: Options
    listing: int

    def evidence(self, brief: bool) -> FileSample:
        return FileSample.of(
            self.tensors,
            lambda row: FileSystem.of(self.tensors[row], self.options),
            self.listing,
            brief,
        )


def list_files(patterns: Any, options: Options, name: str) -> Node:
    paths = sorted({path for each in patterns_of(patterns) for path in match(each, options)})
    return FileList(
        tensors=paths, count=len(paths), options=options, listing=new_listing(), name=name
    )
