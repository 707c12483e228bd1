"""The index that Megatron-LM, NeMo and fairseq keep beside a `.bin` of tokens."""

import struct
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Indices
from mploader.io.damage import Damage
from mploader.io.files import File
from mploader.io.placeholders import HEAD_BYTES, refuse_placeholder
from mploader.sources.file_source import read_spans

_HEADER = struct.Struct("<9sQBQ")
_COUNT_BYTES = 8
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


class MegatronIndex(NamedTuple):
    """All of the `.idx` is little-endian.

    After the header come a count of boundaries, an int32 length in tokens for each sequence, an int64
    byte offset for each, and the boundaries: int64 sequence numbers at which documents start, the last
    being the end. fairseq has no boundaries, nor their count. A sequence that lies outside them, as when
    a writer did not call `end_document`, is a document by itself.
    """

    file: File
    dtype: np.dtype[Any]
    sequences: int
    boundaries: int
    start: int
    """The offset of the lengths."""
    before: int = 0
    after: int = 0
    """How many sequences come before the first boundary, and after the last."""

    @property
    def documents(self) -> int:
        return self.before + max(0, self.boundaries - 1) + self.after

    @classmethod
    def read(cls, file: File, data_bytes: int) -> "MegatronIndex":
        """Reads the header and a few entries, whatever the file's size."""
        (head,) = file.read_ranges([0], [min(file.size, HEAD_BYTES)])
        refuse_placeholder(head)
        if len(head) < _HEADER.size or not head.startswith(_MAGIC):
            raise Damage("it is not an index of Megatron's, which starts with MMIDIDX")
        _, version, code, sequences = _HEADER.unpack_from(head)
        if version != 1 or code not in _DTYPES:
            raise Damage(f"it has version {version} and dtype code {code}; we know 1, and 1 to 8")
        is_fairseq = file.size == _HEADER.size + 12 * sequences
        start = _HEADER.size + (0 if is_fairseq else _COUNT_BYTES)
        boundaries = int.from_bytes(head[_HEADER.size : start], "little")
        if file.size < start + 12 * sequences + 8 * boundaries:
            raise Damage(f"it is cut off; its header promises {sequences:,} sequences")
        index = cls(file, np.dtype(_DTYPES[code]), sequences, boundaries, start)
        end = int(index._spans(np.array([sequences - 1]))[1][0]) if sequences else 0
        if end != data_bytes:
            raise Damage(f"it describes {end:,} bytes of tokens, and its .bin has {data_bytes:,}")
        first, last = index._boundaries(np.array([0, index.documents])).tolist()
        # A boundary that is out of range fails with its own document.
        before, after = (n if 0 <= n <= sequences else 0 for n in (first, sequences - last))
        return index._replace(before=before, after=after)

    def _entries(self, start: int, dtype: str, rows: Indices) -> Indices:
        width = np.dtype(dtype).itemsize
        data = read_spans(self.file, self.start + start + rows * width, width)
        return np.frombuffer(data, dtype).astype(np.int64)

    def _spans(self, sequences: Indices) -> tuple[Indices, Indices]:
        starts = self._entries(4 * self.sequences, "<i8", sequences)
        return starts, starts + self._entries(0, "<i4", sequences) * self.dtype.itemsize

    def _boundaries(self, documents: Indices) -> Indices:
        """The sequence with which each starts."""
        if not self.boundaries:
            return documents
        stored = np.clip(documents - self.before, 0, self.boundaries - 1)
        return self._entries(12 * self.sequences, "<i8", stored) + documents - self.before - stored

    def document_spans(self, documents: Indices, data_bytes: int) -> tuple[Indices, Indices]:
        """The bytes at which each starts and ends. One may have several sequences, or none."""
        firsts, stops = self._boundaries(documents), self._boundaries(documents + 1)
        starts, ends = np.zeros((2, len(documents)), np.int64)
        if ((firsts < 0) | (firsts > stops) | (stops > self.sequences)).any():
            raise Damage(f"{self.file} is damaged: it names sequences that it lacks")
        if (full := firsts < stops).any():
            starts[full], ends[full] = self._spans(firsts[full])[0], self._spans(stops[full] - 1)[1]
        if (
            (starts < 0)
            | (starts > ends)
            | (ends > data_bytes)
            | ((ends - starts) % self.dtype.itemsize != 0)
        ).any():
            raise Damage(f"{self.file} is damaged: it points outside of the tokens")
        return starts, ends
