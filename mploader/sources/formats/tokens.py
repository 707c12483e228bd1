"""`from_tokens`: finding token files, what each holds, and reading its windows or documents."""

import struct
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import (
    ARRAYS,
    Array,
    Column,
    Dense,
    Indices,
    RaggedColumn,
    offsets_of,
)
from mploader.data.elements.spec import Spec
from mploader.errors import SourceError
from mploader.graph import Context
from mploader.graph.node import Node, SpecOf
from mploader.io import recent
from mploader.io.damage import Damage, is_transient, reaching
from mploader.io.files import File, are_worth_mapping
from mploader.io.globbing import entry_of, find, patterns_of
from mploader.io.remote.access import side_by_side
from mploader.io.remote.file_system import Options
from mploader.sources.file_source import RowFiles, read_spans
from mploader.sources.formats.npy import read_npy_header

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


class MegatronIndex(NamedTuple):
    """The `.idx` that Megatron-LM and NeMo keep beside a `.bin` of tokens.

    All is little-endian. After the header come an int32 length in tokens for each sequence, an int64
    byte offset for each, and int64 sequence numbers at which documents start, the last being the end.
    """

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


class TokenFile(NamedTuple):
    file: File
    dtype: np.dtype[Any]
    offset: int
    tokens: int
    megatron: MegatronIndex | None = None


def token_files(paths: Any, options: Options, dtype: np.dtype[Any] | None) -> list[TokenFile]:
    files = [file for pattern in patterns_of(paths) for file in _found(pattern, options)]
    found = side_by_side(partial(_described, given=dtype), files)
    for each in found:
        if each.dtype != (dtype or found[0].dtype):
            other = (
                f"{found[0].file} holds {found[0].dtype}" if dtype is None else f"dtype is {dtype}"
            )
            raise SourceError(f"{each.file} holds {each.dtype}, but {other}")
    return found


def _found(pattern: str, options: Options) -> list[File]:
    """Megatron names a pair of files by what comes before their extensions."""
    try:
        files = find(pattern, options, "infer")
    except SourceError as error:
        if not is_transient(error):
            with suppress(SourceError):
                return list(find(f"{pattern}.bin", options, "infer"))
        raise
    data = [file for file in files if not file.path.lower().endswith(".idx")]
    if not data and not pattern.lower().endswith(".idx"):
        raise SourceError(f"{pattern} matches only .idx files; name the .bin files")
    return data or _found(f"{pattern[: -len('.idx')]}.bin", options)


def _described(file: File, given: np.dtype[Any] | None) -> TokenFile:
    with reaching(file):
        if file.compression:
            raise Damage("it is compressed, so no window can be reached directly; unpack it first")
        if file.read_ranges([0], [min(file.size, 6)])[0] == np.lib.format.MAGIC_PREFIX:
            return _npy(file)
        if (beside := _index_beside(file)) is not None:
            with reaching(beside):
                index = MegatronIndex.read(beside, file.size)
            return TokenFile(file, index.dtype, 0, file.size // index.dtype.itemsize, index)
        if given is None:
            raise Damage('it has no header and no .idx, so pass its dtype, such as dtype="uint16"')
        if file.size % given.itemsize:
            raise Damage(
                f"its {file.size:,} bytes are no whole number of {given}; is that its dtype?"
            )
        return TokenFile(file, given, 0, file.size // given.itemsize)


def _npy(file: File) -> TokenFile:
    with file.open(peek=True) as data:
        header = read_npy_header(data, mappable=True)
    if len(header.shape) != 1 or header.dtype.kind not in "iuf":
        raise Damage(
            f"it holds {header.dtype} of shape {header.shape}, not one run of numbers; use from_npy"
        )
    if file.size != header.offset + header.shape[0] * header.row_bytes:
        raise Damage(f"its header promises {header.shape[0]:,} tokens, and its size is another")
    return TokenFile(file, header.dtype, header.offset, header.shape[0])


def _index_beside(file: File) -> File | None:
    if not file.path.endswith(".bin"):
        return None
    path, system = f"{file.path.removesuffix('.bin')}.idx", file.system
    try:
        size, version, _ = entry_of(system, path)
    except FileNotFoundError:
        return None
    return File(system, path, size or 0, None, file.listing, version)


def from_tokens(
    files: list[TokenFile], length: int | None, stride: int | None, name: str | None
) -> Node:
    file_list = tuple(each.file for each in files)
    if length is None:
        if lacking := [each.file for each in files if each.megatron is None]:
            raise SourceError(
                f"{lacking[0]} has no .idx to tell its documents apart; give a length"
            )
        return Documents(file_list=file_list, layouts=tuple(files), name=name)
    if (most := max(each.tokens for each in files)) < length:
        raise SourceError(f"no file has {length:,} tokens; the longest has {most:,}")
    return Windows(
        file_list=file_list, layouts=tuple(files), length=length, stride=stride or length, name=name
    )


class _Tokens(RowFiles):
    kind = "from_tokens"

    layouts: tuple[TokenFile, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layouts[0].dtype


class Windows(_Tokens):
    """No window spans two files, so the last tokens of each may be in none."""

    shown = ("files", "length", "stride", "dtype")

    length: int
    stride: int

    def row_counts(self) -> list[int]:
        return [len(range(0, each.tokens - self.length + 1, self.stride)) for each in self.layouts]

    @property
    def row_bytes(self) -> int:
        return self.stride * self.dtype.itemsize

    def spec(self, of: SpecOf) -> Any:
        return Spec((self.length,), self.dtype)

    @cached_property
    def _may_map(self) -> bool:
        return not self.is_remote and are_worth_mapping([file.size for file in self.file_list])

    def read_rows(self, index: int, rows: Indices, context: Context) -> Column:
        file, _, offset, _, _ = self.layouts[index]
        shape, width = (len(rows), self.length), self.dtype.itemsize
        if not self._may_map:
            data = read_spans(file, offset + rows * self.row_bytes, self.length * width)
            return Dense(np.frombuffer(data, self.dtype).reshape(shape), ARRAYS)
        memory = recent.descriptors.get(context.op(self), index, file.mapped)
        file.check_if_there()
        starts = (offset + rows * self.row_bytes).tolist()
        size = self.length * width
        source = memoryview(memory)

        def copy_rows(out: Array) -> None:
            with reaching(file):  # This may run later, when the file has been cut.
                file.check_if_there()
            target = out.reshape(-1).view(np.uint8).data
            for at, start in zip(range(0, len(target), size), starts, strict=True):
                target[at : at + size] = source[start : start + size]

        return Dense.filled(shape, self.dtype, ARRAYS, copy_rows)


class Documents(_Tokens):
    shown = ("files", "count", "dtype")

    def row_counts(self) -> list[int]:
        return [each.megatron.documents for each in self.layouts if each.megatron]

    @property
    def row_bytes(self) -> int:
        return sum(file.size for file in self.file_list) // max(1, self.count)

    def spec(self, of: SpecOf) -> Any:
        return Spec((None,), self.dtype)

    def read_rows(self, index: int, rows: Indices, context: Context) -> Column:
        file, _, _, _, megatron = self.layouts[index]
        assert megatron is not None
        starts, ends = megatron.document_spans(rows, file.size)
        full = starts < ends
        data = read_spans(file, starts[full], (ends - starts)[full]) if full.any() else bytearray()
        values = Dense(np.frombuffer(data, self.dtype), ARRAYS)
        return RaggedColumn(values, offsets_of((ends - starts) // self.dtype.itemsize))
