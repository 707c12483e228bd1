"""What the headers inside a packet of H.264 or HEVC say, without decoding it.

FFmpeg can skip frames too, but then a frame that was lost could not be told from one that was skipped.
"""

from collections.abc import Iterator
from typing import NamedTuple

_H264_IDR, _H264_PARAMETERS = 5, (7, 8)
_HEVC_CLOSED, _HEVC_PARAMETERS = (17, 18, 19, 20), (32, 33, 34)


class NalUnits(NamedTuple):
    is_hevc: bool
    length_bytes: int
    layers: int
    """The number of HEVC's temporal layers. 0 is unknown."""

    @classmethod
    def of(cls, codec: str, extradata: bytes) -> "NalUnits | None":
        """None for other codecs, and for units that are not led by their lengths."""
        if codec == "h264" and len(extradata) > 6 and extradata[0] == 1:
            return cls(False, (extradata[4] & 3) + 1, 0)
        if codec == "hevc" and len(extradata) > 22 and extradata[0] == 1:
            return cls(True, (extradata[21] & 3) + 1, extradata[21] >> 3 & 7)
        return None

    def _units(self, packet: bytes) -> Iterator[tuple[int, bool, int, int]]:
        """Each one's type, whether it is a slice of a picture, and its start and end."""
        end = 0
        while (start := end + self.length_bytes) < len(packet) - 1:
            end = start + int.from_bytes(packet[end:start], "big")
            if not start < end <= len(packet):
                return  # Padding, or damage that the decoder reports.
            kind = packet[start] >> 1 & 63 if self.is_hevc else packet[start] & 31
            yield kind, kind < 32 if self.is_hevc else 1 <= kind <= 5, start, end

    def is_disposable(self, packet: bytes) -> bool:
        """Whether no other frame needs this one."""
        for kind, is_slice, start, _ in self._units(packet):
            if kind in (_HEVC_PARAMETERS if self.is_hevc else _H264_PARAMETERS):
                return False
            if is_slice and self.is_hevc:
                # A higher layer may refer to a picture that its own layer does not.
                return kind < 16 and kind % 2 == 0 and packet[start + 1] & 7 == self.layers > 0
            if is_slice:
                return not packet[start] & 0x60
        return False

    def is_closed(self, packet: bytes) -> bool:
        """Whether no frame after this keyframe refers to one before it."""
        closed = _HEVC_CLOSED if self.is_hevc else (_H264_IDR,)
        return any(kind in closed for kind, *_ in self._units(packet))

    def slices(self, packet: bytes) -> Iterator[tuple[int, int]]:
        return ((start, end) for _, is_slice, start, end in self._units(packet) if is_slice)
