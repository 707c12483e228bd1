"""Sources that are streams: kernels over the numbers of the parts that their files are cut into."""

from __future__ import annotations

from bisect import bisect_right
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from mploader.core import trail
from mploader.core.chunk import Chunk
from mploader.core.cursor import Chunks, Cursor, Reader
from mploader.core.errors import CheckpointError
from mploader.core.failure import Failure
from mploader.core.kernel import Kernel, Transformed
from mploader.core.node import Node
from mploader.core.scope import Scope
from mploader.core.trail import Position
from mploader.ops.range import Range
from mploader.sources.files import File, fingerprint


def over_parts(count: int) -> tuple[Node]:
    return (Range(count=count, name="parts of files"),)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class PartReader(Kernel):
    """Its inner position is a place in the part, and the size that the part's file had.

    The size guards files that an inner dataset opens, which no fingerprint covers.
    """

    expands = expands_without_bound = True

    files: tuple[File, ...]
    counts: list[int]
    """The number of parts of each file."""

    @property
    def is_costly(self) -> bool:
        return True

    def parameters(self) -> dict[str, Any]:
        return {"files": fingerprint([file.size for file in self.files])}

    def read_part(self, index: int, part: int, place: int | None, scope: Scope) -> Chunks:
        """The elements of one part of file `index`. Their trail gives places in the part."""
        raise NotImplementedError

    @cached_property
    def _firsts(self) -> list[int]:
        return [0, *accumulate(self.counts)]

    def transform(self, source: Cursor, scope: Scope, inner: Position) -> Transformed:
        with Reader(source) as reader:
            while part := (yield from reader.read(1)):
                number = int(part.column.rows()[0])
                index = bisect_right(self._firsts, number) - 1
                file, outer = self.files[index], trail.within(part.trail, 0)
                (place, size), inner = inner or (None, file.size), None
                if size != file.size:
                    message = f"{file} had {size:,} bytes when the state was saved, and now has {file.size:,}"
                    yield Chunk.of_failure(Failure(CheckpointError(message), fatal=True), None)
                    return True
                with closing(
                    self.read_part(index, number - self._firsts[index], place, scope)
                ) as chunks:
                    for chunk in chunks:
                        yield chunk.along(
                            trail.listed(outer, trail.listed(chunk.trail, trail.fixed(size)))
                        )
        return None
