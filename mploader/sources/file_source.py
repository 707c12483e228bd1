"""What all sources over a list of files have in common."""

from typing import ClassVar

from mploader.graph.node import Node, Traits
from mploader.sources.io.files import File, fingerprint


class FileSource(Node):
    shown: ClassVar[tuple[str, ...]] = ("files",)
    traits = Traits(costly=True)

    file_list: tuple[File, ...]

    @property
    def files(self) -> str:
        return fingerprint([file.size for file in self.file_list])
