"""The page on which a process shows what it is working on. It names crashes and stalls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Indices
from mploader.graph.origins import locate
from mploader.terminal import printable

_PAGE_BYTES = 256
TASK, BEAT, ELEMENT = range(3)
"""The page's first words. The op's label follows them."""
NO_ELEMENT = -1
_LABEL_AT = 32
_ORDINAL_BITS = 4
NEXT_ORIGIN = 1 << _ORDINAL_BITS


class Activity(NamedTuple):
    """One reading of a page. Two readings are equal only if nothing moved between them."""

    task: int
    beat: int
    tag: int
    op: str

    @property
    def element(self) -> int | None:
        return None if self.tag == NO_ELEMENT else self.tag >> _ORDINAL_BITS

    def __str__(self) -> str:
        if not self.op:
            return "on the next element"
        return printable(f"in {self.op}" if self.element is None else locate(self.op, self.element))


class Heartbeat:
    """A worker's is in shared memory, and outlives a crash. Hot loops write to `words` directly."""

    def __init__(self, memory: Any = None) -> None:
        view = memoryview(bytearray(_PAGE_BYTES) if memory is None else memory)
        self.words = view[:_LABEL_AT].cast("q")
        self._label = view[_LABEL_AT:_PAGE_BYTES]

    def claim_process(self) -> None:
        """Makes this the page that `beat` writes to."""
        _own_words[0] = self.words

    def start_task(self, task: int) -> None:
        self.words[TASK] = task

    def enter(self, label: bytes | None) -> None:
        """Shows that work has moved on, to the op with that `page_label` if there is one."""
        self.words[BEAT] += 1
        self.words[ELEMENT] = NO_ELEMENT
        if label is not None:
            self._label[:] = label

    def read(self) -> Activity:
        label = bytes(self._label).rstrip(b"\0").decode(errors="replace")
        return Activity(self.words[TASK], self.words[BEAT], self.words[ELEMENT], label)


_own_words = [Heartbeat().words]


def beat() -> None:
    """Shows that our own code is making headway, as through a file, so that no timeout is due."""
    _own_words[0][BEAT] += 1


def page_label(label: str) -> bytes:
    size = _PAGE_BYTES - _LABEL_AT
    return label.encode(errors="replace")[:size].ljust(size, b"\0")


def tags(origins: Indices) -> Sequence[int]:
    """What to write in the ELEMENT word for each row. Neighbours differ even if origins do not."""
    ordinals = np.arange(len(origins)) & ((1 << _ORDINAL_BITS) - 1)
    return ((np.asarray(origins, np.int64) << _ORDINAL_BITS) | ordinals).data
