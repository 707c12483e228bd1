"""Finding token files, and what each holds."""

import struct
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.errors import SourceError
from mploader.io.damage import Damage, Refusal, is_transient, reaching
from mploader.io.files import File
from mploader.io.globbing import entry_of, find, patterns_of
from mploader.io.placeholders import refuse_placeholder
from mploader.io.remote.access import side_by_side
from mploader.io.remote.file_system import Options
from mploader.sources.formats.npy import SURPLUS, read_npy_header
from mploader.sources.formats.tokens.dtypes import (
    PADDED_SAMPLE_BYTES,
    SAMPLE_BYTES,
    is_padding,
    refuse_wrong_dtype,
)
from mploader.sources.formats.tokens.megatron import MegatronIndex

LLMC_HEADER_BYTES = 1024
"""llm.c writes 256 int32: a magic number, a version, the count of tokens, and zeros."""
_LLMC_DTYPES: dict[bytes, np.dtype[Any]] = {
    struct.pack("<2i", 20240520, 1): np.dtype("<u2"),  # GPT-2
    struct.pack("<2i", 20240801, 7): np.dtype("<u4"),  # Llama 3
}


class TokenFile(NamedTuple):
    file: File
    dtype: np.dtype[Any]
    offset: int
    tokens: int
    megatron: MegatronIndex | None = None
    is_llmc: bool = False


def token_files(
    paths: Any, options: Options, dtype: np.dtype[Any] | None, check_dtype: bool
) -> list[TokenFile]:
    files = [file for pattern in patterns_of(paths) for file in _found(pattern, options)]
    found = side_by_side(partial(_described, given=dtype, check_dtype=check_dtype), files)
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


def _described(file: File, given: np.dtype[Any] | None, check_dtype: bool) -> TokenFile:
    with reaching(file):
        if file.compression:
            raise Refusal("it is compressed, so no window can be reached directly; unpack it first")
        (head,) = file.read_ranges([0], [min(file.size, SAMPLE_BYTES)])
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            return _npy(file)
        # A token of one byte may be any character.
        refuse_placeholder(head, allow_html=given is not None and given.itemsize == 1)
        if (beside := _index_beside(file)) is not None:
            with reaching(beside):
                index = MegatronIndex.read(beside, file.size)
            return TokenFile(file, index.dtype, 0, file.size // index.dtype.itemsize, index)
        if head[:8] in _LLMC_DTYPES:
            return _llmc(file, head, given)
        if given is None:
            raise Refusal('it has no header and no .idx, so pass its dtype, such as dtype="uint16"')
        if file.size % given.itemsize:
            raise Damage(
                f"its {file.size:,} bytes are no whole number of {given}; is that its dtype?"
            )
        if check_dtype:
            if file.size > len(head) and is_padding(head):
                (head,) = file.read_ranges([0], [min(file.size, PADDED_SAMPLE_BYTES)])
            refuse_wrong_dtype(head, given, file.size)
        return TokenFile(file, given, 0, file.size // given.itemsize)


def _llmc(file: File, head: bytes, given: np.dtype[Any] | None) -> TokenFile:
    """Its forks keep the magic number with other dtypes, so one that fits the count is believed."""
    tokens, size = int.from_bytes(head[8:12], "little"), file.size - LLMC_HEADER_BYTES
    usual = _LLMC_DTYPES[head[:8]]
    dtype = given if given is not None and tokens * given.itemsize == size else usual
    if tokens * dtype.itemsize == size:
        return TokenFile(file, dtype, LLMC_HEADER_BYTES, tokens, is_llmc=True)
    raise Damage(
        f"its llm.c header promises {tokens:,} tokens of {usual}, but {max(0, size):,} bytes follow; "
        "it is cut off, or needs another dtype"
    )


def _npy(file: File) -> TokenFile:
    with file.open(peek=True) as data:
        header = read_npy_header(data, mappable=True)
    if len(header.shape) != 1 or header.dtype.kind not in "iuf":
        raise Refusal(
            f"it holds {header.dtype} of shape {header.shape}, not one run of numbers; use from_npy"
        )
    if file.size != header.end:
        cut = f"it is cut off; its header promises {header.shape[0]:,} tokens"
        raise Damage(cut) if file.size < header.end else Refusal(SURPLUS)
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
