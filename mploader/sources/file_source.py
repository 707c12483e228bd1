"""What all sources over a list of files have in common."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

from mploader.graph.node import Traits
from mploader.graph.saving.fingerprint import HasEvidence
from mploader.sources.io.file_sample import FileSample
from mploader.sources.io.files import File, fingerprint
from mploader.sources.remote.access import REQUESTS_AT_ONCE

# Fetching for an epoch that may never be asked for would cost money.
REMOTE_TRAITS = Traits(costly=True, at_once=REQUESTS_AT_ONCE, may_run_early=False)


class FileSource(HasEvidence):
    shown: ClassVar[tuple[str, ...]] = ("files",)

    file_list: tuple[File, ...]

    @property
    def traits(self) -> Traits:
        return REMOTE_TRAITS if self.is_remote else Traits(costly=True)

    @property
    def files(self) -> str:
        return fingerprint([file.size for file in self.file_list])

    @cached_property
    def is_remote(self) -> bool:
        return any(file.remote is not None for file in self.file_list)

    @property
    def settings(self) -> str:
        """The options that change its elements, but that released fingerprints leave out."""
        return ""

    def evidence(self, brief: bool) -> FileSample:
        return self.sample_of(self.file_list, brief)

    def sample_of(self, files: Sequence[File], brief: bool = True) -> FileSample:
        paths = [file.path for file in files]
        return FileSample.of(
            paths,
            lambda row: (files[row].system, paths[row]),
            files[0].listing,
            brief,
            self.settings,
        )
