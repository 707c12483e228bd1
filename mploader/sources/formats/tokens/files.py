"""Finding token files, and what each holds."""

import os
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.errors import SourceError
from mploader.io.damage import Damage, is_transient, reaching
from mploader.io.files import File
from mploader.io.globbing import find, patterns_of
from mploader.io.remote import fetching
from mploader.io.remote.access import side_by_side
from mploader.io.remote.file_system import Options
from mploader.io.remote.services import Entry
from mploader.sources.formats.npy_header import read_npy_header
from mploader.sources.formats.tokens.megatron import MegatronIndex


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
        size, version, _ = (
            Entry(os.path.getsize(path)) if system.is_local else fetching.stat(system, path)
        )
    except FileNotFoundError:
        return None
    return File(system, path, size or 0, None, file.listing, version)
