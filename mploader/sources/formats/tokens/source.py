"""Reading the windows or documents of token files."""

from functools import cached_property
from typing import Any

import numpy as np

from mploader.data.columns.deferred import gather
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
from mploader.io.damage import Refusal, reaching
from mploader.io.files import are_worth_mapping
from mploader.sources.file_source import RowFiles, read_spans
from mploader.sources.formats.tokens.files import TokenFile


def from_tokens(
    files: list[TokenFile],
    length: int | None,
    stride: int | None,
    skip_short: bool,
    name: str | None,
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
    if not skip_short and (short := [each for each in files if 0 < each.tokens < length]):
        refusal = Refusal(
            f"{len(short):,} of {len(files):,} files are shorter than a window of {length:,} tokens, "
            f"and would not be read; {short[0].file} has {short[0].tokens:,}. Join the files, ask for "
            "a shorter length, or pass skip_short_files=True"
        )
        raise SourceError(str(refusal)) from refusal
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
        file, offset = self.layouts[index].file, self.layouts[index].offset
        shape, width = (len(rows), self.length), self.dtype.itemsize
        if not self._may_map:
            data = read_spans(file, offset + rows * self.row_bytes, self.length * width)
            return Dense(np.frombuffer(data, self.dtype).reshape(shape), ARRAYS)
        memory = recent.descriptors.get(context.op(self), index, file.mapped)
        file.check_if_there()
        count = int(self._firsts[index + 1] - self._firsts[index])
        windows = np.ndarray(
            (count, self.length), self.dtype, memory, offset, (self.row_bytes, width)
        )

        def copy_rows(out: Array) -> None:
            with reaching(file):  # This may run later, when the file has been cut.
                file.check_if_there()
            gather(windows, rows, out)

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
        file, megatron = self.layouts[index].file, self.layouts[index].megatron
        assert megatron is not None
        starts, ends = megatron.document_spans(rows, file.size)
        full = starts < ends
        data = read_spans(file, starts[full], (ends - starts)[full]) if full.any() else bytearray()
        values = Dense(np.frombuffer(data, self.dtype), ARRAYS)
        return RaggedColumn(values, offsets_of((ends - starts) // self.dtype.itemsize))
