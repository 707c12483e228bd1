"""Opening a file with FFmpeg, which must open nothing else."""

import mmap
import os
from typing import Any, BinaryIO

from mploader.io.damage import Damage, require
from mploader.io.placeholders import HEAD_BYTES, refuse_placeholder

av = require("av", "av", "Decoding with FFmpeg")

MOST_PIXELS = 8192 * 8192
_AMPLE_BYTES = 256 << 20
"""More than opening an undamaged file takes."""
_FORMATS = "mov,matroska,avi,flv,mpegts,asf,ogg,wav,w64,aiff,caf,au,flac,mp3,aac,ac3,eac3,amr,wv,nistsphere"
"""Those that hold their own data. Playlists, concat lists and manifests are not among them."""
_ONLY_THIS_FILE = {"format_whitelist": _FORMATS, "protocol_whitelist": "none", "enable_drefs": "0"}


class _Nameless:
    """Without a name, FFmpeg goes by the content alone, and knows no folder to look in."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, file.seek(0, os.SEEK_END)
        self._has_failed = False
        self.tell = file.tell
        file.seek(0)

    def read(self, count: int) -> bytes:
        # FFmpeg tries again after a fault, and PyAV would print the first error and drop it.
        if self._has_failed:
            return b""
        self._has_failed = True
        data = self._file.read(count)
        self._has_failed = False
        return data

    def seek(self, offset: int, whence: int) -> int:
        """A damaged header may point anywhere, which is no fault of the file system."""
        offset += (0, self._file.tell(), self._size)[whence]
        return self._file.seek(offset) if 0 <= offset <= self._size else -1


def open_container(file: BinaryIO, **options: str) -> Any:
    """A PyAV container on `file`, which closing it leaves open. `options` are FFmpeg's.

    Raises `Damage` or `av.FFmpegError`. After any error, the container is of no more use.
    """
    file.seek(0)
    if not (head := file.read(HEAD_BYTES)):
        raise Damage("the file is empty")
    refuse_placeholder(head)
    try:
        return av.open(
            _Nameless(file),
            "r",
            options={"max_pixels": str(MOST_PIXELS), "threads": "1", **options},
            container_options=_ONLY_THIS_FILE,
            metadata_errors="replace",
        )
    except av.error.MemoryError:
        # FFmpeg says this of a length that it refuses too. In a real shortage, this line raises.
        mmap.mmap(-1, _AMPLE_BYTES, mmap.MAP_PRIVATE).close()
        raise Damage("its header declares an absurd size") from None
    except (av.error.InvalidDataError, av.error.ArgumentError, av.error.EOFError) as error:
        raise Damage(
            f"it is cut off, damaged, or in no known format of video or audio ({error.strerror}). "
            "Playlists and other lists of files are not followed"
        ) from error
