"""Noticing the zeros that a broken download or copy leaves. Decoders often take them for pictures."""

from collections.abc import Iterator

from mploader.io.damage import Damage
from mploader.video.nal_units import NalUnits

_IN_A_SLICE = bytes(16)
"""H.264 and HEVC escape every run of three."""
_SECTOR = bytes(512)
"""VP9 and AV1 escape none, and a still picture may take some dozens."""
_AV1_TILE_GROUP, _AV1_FRAME = 4, 6


def check_for_holes(codec: str, units: NalUnits | None, packet: bytes) -> None:
    hole = _IN_A_SLICE if units else _SECTOR
    if units:
        parts = units.slices(packet)
    elif codec == "libdav1d":
        parts = _av1_tiles(packet)
    else:
        parts = iter([(0, len(packet))] if codec == "vp9" else [])
    for start, end in parts:
        at = packet.find(hole, start, end)
        # Some encoders of H.264 and VP9 keep their rate up with zeros at a frame's end.
        if at >= 0 and (codec not in ("h264", "vp9") or any(packet[at:end])):
            raise Damage("a part of it is all zeros")


def _av1_tiles(packet: bytes) -> Iterator[tuple[int, int]]:
    """Where the units with picture data start and end. Those of padding may hold anything."""
    at = 0
    while at < len(packet):
        header, length = packet[at], len(packet)
        at += 2 if header & 4 else 1
        if header & 2:
            length = 0
            for place, byte in enumerate(packet[at : at + 8]):
                length, at = length | (byte & 127) << 7 * place, at + 1
                if byte < 128:
                    break
        if header >> 3 & 15 in (_AV1_TILE_GROUP, _AV1_FRAME):
            yield at, at + length
        at += length
