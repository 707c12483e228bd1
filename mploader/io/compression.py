"""Which compressor a file needs, and opening it through that."""

import io
import os
import sys
import zipfile
import zlib
from typing import Any

from mploader.errors import SourceError
from mploader.io.damage import Damage, Refusal

_EXTRA_SUFFIXES = {
    ".tgz": "gzip",
    ".gzip": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
    ".zlib": "zlib",
}
_CODEC_PACKAGES = {"lz4": "lz4", "snappy": "python-snappy"}
_SIGNATURES = {
    b"\x1f\x8b\x08": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ\0": "xz",
    b"PK\x03\x04": "zip",
}
_SIGNATURES |= {b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)}
_WEAK_SIGNATURES = {b"x" + bytes([level]): "zlib" for level in b"\x01\x5e\x9c\xda"}
"""Sound text may start like this too."""
_PIECE_BYTES = 1 << 16
_WINDOW_BYTES = {"bz2": 7 << 19, "xz": 8 << 20, "lzma": 8 << 20}
"""At the default level. The others' are small, but for zstd's, which each file chooses."""
_BUFFER_BYTES, _USUAL_RATIO = 1 << 17, 5


def compression_hint(head: bytes, unreadable: bool = False) -> str:
    """Advice, if these first bytes of a file that was read as it is are a compressor's."""
    for signature, name in (_SIGNATURES | _WEAK_SIGNATURES if unreadable else _SIGNATURES).items():
        if head.startswith(signature):
            return f'it looks {name}-compressed, so pass compression="{name}"'
    return ""


def compression_of(path: str, compression: str | None) -> str | None:
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    if compression == "infer":
        compression = _EXTRA_SUFFIXES.get(os.path.splitext(path)[1].lower()) or infer_compression(
            path
        )
    name = compression.lower() if compression else None
    if name in ("zstd", "zlib"):
        return name
    if name in _CODEC_PACKAGES and name not in compr:
        raise SourceError(
            f"{path} needs a {name} library; run `pip install {_CODEC_PACKAGES[name]}`"
        )
    if name not in compr:
        names = [*compr, "zlib"]
        raise ValueError(f'compression must be "infer" or one of {names}, not {compression!r}')
    return name


def decompressor_bytes(compression: str, stream: Any, size: int) -> int:
    """About how much memory it takes to read the `size` bytes of `stream`."""
    window = _WINDOW_BYTES.get(compression, 0)
    if compression == "zstd":
        # RFC 8878, 3.1.1.1: a frame that is a single segment names no window, and is its own.
        head = stream.read(6).ljust(6, b"\0")
        window = sys.maxsize if head[4] & 0x20 else (1024 << (head[5] >> 3)) + 4 * _BUFFER_BYTES
    return min(window + _BUFFER_BYTES, size * _USUAL_RATIO)


class _Zlib(io.RawIOBase):
    """TensorFlow's ZLIB files, for which the standard library has a codec but no file."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._codec = stream, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            codec = self._codec
            piece = (
                codec.unused_data if codec.eof else codec.unconsumed_tail
            ) or self._stream.read(_PIECE_BYTES)
            if codec.eof and not piece:
                return 0
            if codec.eof:
                codec = self._codec = zlib.decompressobj()
            if data := codec.decompress(piece, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not (piece or codec.eof):
                raise EOFError("the zlib stream does not end")


def decompressed(stream: Any, compression: str) -> Any:
    from fsspec.compression import compr

    if compression == "zstd":
        # Not through fsspec, which may pick a library that takes a cut file for a whole one.
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        longest = zstd.DecompressionParameter.window_log_max
        return zstd.ZstdFile(stream, options={longest: longest.bounds()[1]})
    if compression == "gzip":
        from mploader.io.gzip_stream import open_gzip

        return open_gzip(stream)
    if compression == "zlib":
        return io.BufferedReader(_Zlib(stream))
    if compression != "zip":
        return compr[compression](stream, mode="rb")
    # fsspec would read the first member, whatever it is, and say nothing of the rest.
    archive = zipfile.ZipFile(stream)
    names = [name for name in archive.namelist() if not name.endswith("/")]
    names = [name for name in names if not name.startswith("__MACOSX/")]
    names = [name for name in names if "/." not in f"/{name}".replace("/./", "/")] or names
    if len(names) != 1:
        raise (Refusal if names else Damage)(
            f"the archive holds {len(names)} files; choose among them with a URL such as "
            '"zip://*.csv::archive.zip"'
        )
    return archive.open(names[0])
