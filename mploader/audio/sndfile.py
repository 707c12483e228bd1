"""WAV, AIFF, SPHERE, FLAC and Ogg Vorbis, which libsndfile enters at an exact sample."""

import os
from typing import Any, BinaryIO

import numpy as np

from mploader.audio import headers
from mploader.data.columns.types import Array
from mploader.io.damage import Damage, require

soundfile = require("soundfile", "soundfile", "mploader.audio")

_UNKNOWN_LENGTH = (1 << 63) - 1
_READ_BYTES = 1 << 18
"""libsndfile asks for 8 kB at a time, and each read of a file is checked for a change."""
_BLOCK = 1 << 22
"""The most values that are allocated on a header's word alone."""


_FLAC_LENGTH = {21: 0xF0, 22: 0, 23: 0, 24: 0, 25: 0}
"""For each byte of a FLAC file that has some of its length, the other bits."""


class _Callbacks:
    """What libsndfile reads a file through, from `start` on.

    soundfile's own callbacks print an exception and drop it. Ctrl-C would then be lost, and look like
    the end of the file.
    """

    def __init__(self, file: BinaryIO, start: int, masks: dict[int, int]) -> None:
        self._masks = masks
        self._file, self._start, self._size = file, start, file.seek(0, os.SEEK_END) - start
        self._offset, self._held, self._held_at = 0, memoryview(b""), 0
        self.error: BaseException | None = None

    def get_filelen(self, _: Any) -> int:
        return self._size

    def tell(self, _: Any) -> int:
        return self._offset

    def seek(self, offset: int, whence: int, _: Any) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read(self, pointer: Any, count: int, _: Any) -> int:
        if self.error is not None or not 0 <= self._offset < self._size:
            return 0
        at, count = self._offset - self._held_at, min(count, self._size - self._offset)
        if not 0 <= at <= len(self._held) - count:
            size = min(max(count, _READ_BYTES), self._size - self._offset)
            self._held = self._masked(headers.read_at(self._file, self._start + self._offset, size))
            self._held_at, at, count = self._offset, 0, min(count, len(self._held))
        soundfile._ffi.memmove(pointer, self._held[at:], count)
        self._offset += count
        return count

    def _masked(self, data: bytes) -> memoryview:
        held = memoryview(bytearray(data) if self._masks else data)
        for offset, mask in self._masks.items():
            if 0 <= (at := offset - self._offset) < len(held):
                held[at] &= mask
        return held

    def failed(self, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        self.error = self.error or error

    def check(self) -> None:
        if self.error is not None:
            raise self.error


class _SoundFile(soundfile.SoundFile):  # type: ignore[misc,name-defined]
    def __init__(self, file: BinaryIO, start: int, masks: dict[int, int], **raw: Any) -> None:
        self._callbacks = _Callbacks(file, start, masks)
        try:
            super().__init__(self._callbacks, "r", **raw)
        finally:
            self._callbacks.check()

    def _init_virtual_io(self, _: Any) -> Any:
        ffi, callbacks = soundfile._ffi, self._callbacks
        self._virtual_io = {
            name: ffi.callback(f"sf_vio_{name}", getattr(callbacks, name), onerror=callbacks.failed)
            for name in ("get_filelen", "seek", "read", "tell")
        }
        return ffi.new("SF_VIRTUAL_IO*", self._virtual_io)

    def finish(self) -> None:
        self.close()
        self._callbacks.check()

    def seekable(self) -> bool:
        """Else `read` seeks to where it has stopped, which costs FLAC a search, and can fail."""
        return False


class SndfileTrack:
    def __init__(
        self,
        file: BinaryIO,
        start: int,
        *,
        unsized_from: int | None = None,
        last_page: int = 0,
        first: int = 0,
    ) -> None:
        """`unsized_from` is where the samples begin, in a WAV file that does not give its length.

        `last_page` counts the samples of Vorbis's last page, in which a seek goes to a wrong one.
        `first` is the number of a FLAC file's first sample. If that is not 0, the length in its header
        may be that of the file it was cut from, and a seek past that length would be refused.
        """
        self._last_page, self._first = last_page, first
        self._sound = _SoundFile(file, start, _FLAC_LENGTH if first else {})
        self.rate, self.channels = int(self._sound.samplerate), int(self._sound.channels)
        self.subtype = subtype = str(self._sound.subtype)
        if unsized_from and soundfile.check_format("RAW", subtype):
            self._sound.finish()
            shape = {"samplerate": self.rate, "channels": self.channels, "subtype": subtype}
            self._sound = _SoundFile(file, unsized_from, {}, format="RAW", endian="LITTLE", **shape)

    def close(self) -> None:
        self._sound.finish()

    def length(self) -> int:
        if self._sound.frames != _UNKNOWN_LENGTH:
            if self._sound.format == "FLAC":  # Its size in bytes does not show whether it is cut.
                self._seek(self._sound.frames - 1)
            return int(self._sound.frames)
        length = 0  # FLAC that was written to a pipe.
        while count := len(self._sound.read(_BLOCK // self.channels, "int16")):
            length += count
        return length

    def read(self, start: int, stop: int) -> Array:
        stop = min(stop, self._sound.frames)
        if start >= stop:
            return np.empty((self.channels, 0), np.float32)
        can_seek = soundfile.SoundFile.seekable(self._sound)  # GSM, for one, cannot.
        latest = max(0, self._sound.frames - self._last_page - 1) if can_seek else 0
        if start > latest:
            return self.read(latest, stop)[:, start - latest :]
        if start:
            self._seek(start)
        blocks = []
        while start < stop:
            count = min(stop - start, _BLOCK // self.channels)
            blocks.append(self._sound.read(count, "float32", always_2d=True))
            start += len(blocks[-1])
            if len(blocks[-1]) < count:
                if self._sound.frames == _UNKNOWN_LENGTH:
                    break
                raise self._missing(start)
        samples: Array = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        return samples.T

    def _seek(self, sample: int) -> None:
        try:
            self._sound.seek(self._first + sample)
        except soundfile.LibsndfileError:
            raise self._missing(sample) from None

    def _missing(self, sample: int) -> Damage:
        if self._sound.frames == _UNKNOWN_LENGTH:
            return Damage(
                f"the offset is past the end: it has no sound at {sample / self.rate:g} s"
            )
        return Damage(
            f"the file is cut off or damaged: its header gives {self._sound.frames / self.rate:g} s, "
            f"and it has no sound at {sample / self.rate:g} s. If it was shortened on purpose, "
            f"{headers.ENCODE_AGAIN}"
        )


def open_track(file: BinaryIO, start: int, size: int) -> SndfileTrack | None:
    """None for another format. libsndfile opens MP3 too, but guesses its length and seeks badly."""
    head = headers.read_at(file, start, 12)
    if head[:4] in (b"RIFF", b"RIFX", b"RF64", b"FORM") and head[8:] in (b"WAVE", b"AIFF", b"AIFC"):
        track = SndfileTrack(file, start, unsized_from=headers.check_chunks(file, start, size))
        if not track.subtype.startswith("MPEG"):
            return track
        track.close()
        return None
    if head.startswith(b"OggS"):
        last_page = headers.check_ogg(file, start, size)
        # libsndfile would play a trimmed start, and then leave out as much of the end.
        if last_page is None or headers.trimmed_vorbis(file, start):
            return None
        return SndfileTrack(file, start, last_page=last_page)
    if head.startswith(b"NIST_1A"):
        headers.check_sphere(file, start, size)
        return SndfileTrack(file, start)
    if head.startswith(b"fLaC"):
        return SndfileTrack(file, start, first=headers.first_flac_sample(file, start))
    return None
