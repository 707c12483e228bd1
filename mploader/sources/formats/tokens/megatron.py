"""The `.idx` that Megatron-LM and NeMo keep beside a `.bin` of tokens.

All is little-endian. After the header come an int32 length in tokens for each sequence, an int64
byte offset for each, and int64 sequence numbers at which documents start, the last being the end.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Indices
from mploader.io.damage import Damage
from mploader.io.files import File
from mploader.sources.file_source import read_spans

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


class MegatronIndex(NamedTuple):
    file: File
    dtype: np.dtype[Any]
    sequences: int
    documents: int

    @classmethod
    def read(cls, file: File, data_bytes: int) -> "MegatronIndex":
        """Reads the header and the last sequence's entries, whatever the file's size."""
        (head,) = file.read_ranges([0], [min(file.size, _HEADER.size)])
        if len(head) < _HEADER.size or not head.startswith(_MAGIC):
            raise Damage("it is not an index of Megatron's, which starts with MMIDIDX")
        _, version, code, sequences, bounds = _HEADER.unpack(head)
        if version != 1 or code not in _DTYPES:
            raise Damage(f"it has version {version} and dtype code {code}; we know 1, and 1 to 8")
        if file.size < _HEADER.size + 12 * sequences + 8 * bounds:
            raise Damage(f"it is cut off; its header promises {sequences:,} sequences")
        index = cls(file, np.dtype(_DTYPES[code]), sequences, max(0, bounds - 1))
        end = int(index._spans(np.array([sequences - 1]))[1][0]) if sequences else 0
        if end != data_bytes:
            raise Damage(f"it describes {end:,} bytes of tokens, and its .bin has {data_bytes:,}")
        return index

    def _entries(self, start: int, dtype: str, rows: Indices) -> Indices:
        width = np.dtype(dtype).itemsize
        data = read_spans(self.file, _HEADER.size + start + rows * width, width)
        return np.frombuffer(data, dtype).astype(np.int64)

    def _spans(self, sequences: Indices) -> tuple[Indices, Indices]:
        starts = self._entries(4 * self.sequences, "<i8", sequences)
        return starts, starts + self._entries(0, "<i4", sequences) * self.dtype.itemsize

    def document_spans(self, documents: Indices, data_bytes: int) -> tuple[Indices, Indices]:
        """The bytes at which each starts and ends. One may have several sequences, or none."""
        firsts, stops = (self._entries(12 * self.sequences, "<i8", documents + i) for i in (0, 1))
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
