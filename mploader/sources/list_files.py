"""`list_files`."""

from functools import cached_property
from typing import Any

from mploader.checkpoint.file_hashes import FileHashes
from mploader.checkpoint.fingerprint import HasContentHash
from mploader.graph.node import Node, Traits
from mploader.io.files import File
from mploader.io.globbing import Found, match, new_listing
from mploader.io.remote.file_system import FileSystem, Options
from mploader.sources.memory.from_tensors import FromTensorSlices


class FileList(FromTensorSlices, HasContentHash):
    """To a fingerprint, any list of as many paths is the same. Its content hash tells them apart."""

    options: Options
    listing: int
    remote_identities: list[str | None]
    """For each path, unless all are local."""

    @cached_property
    def traits(self) -> Traits:
        return Traits(
            may_run_early=not any(
                "://" in path for path in (self.tensors[0], self.tensors[len(self.tensors) - 1])
            )
        )

    def content_hash(self, brief: bool) -> FileHashes:
        return FileHashes.of(
            self.tensors,
            lambda row: FileSystem.of(self.tensors[row], self.options),
            self.listing,
            brief,
        )


def list_files(patterns: Any, options: Options, name: str) -> Node:
    found, listing = {each.url: each for each in match(patterns, options)}, new_listing()
    paths = sorted(found)
    is_remote = any("://" in path for path in paths)
    return FileList(
        tensors=paths,
        count=len(paths),
        options=options,
        listing=listing,
        remote_identities=[_identity(found[path], listing) for path in paths if is_remote],
        name=name,
    )


def _identity(found: Found, listing: int) -> str | None:
    size, version, _ = found.entry
    remote = File(found.system, found.path, size or 0, None, listing, version).remote
    return remote and remote.identity
