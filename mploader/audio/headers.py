"""What a file's header promises. The decoders do not check it, and pass a cut file as a short one."""

import re
from itertools import accumulate, pairwise
from typing import BinaryIO, Literal, NamedTuple

from mploader.io.damage import Damage

_LOWEST_RATE, _HIGHEST_RATE, _MOST_CHANNELS = 1000, 1_536_000, 256
_LONGEST_OGG_PAGE = 27 + 255 + 255 * 255
_SHORTEST_MP3_FRAME = 24
_MOST_CHUNKS = 1000
ENCODE_AGAIN = "encode it again, as with `ffmpeg -i FILE NEW.flac`"
_XING = re.compile(rb"(?s)\xff[\xe0-\xff](?:.{11}|.{19}|.{34})(?:Xing|Info)...(.)(.{4})(.{4})")


def check_shape(rate: int, channels: int) -> None:
    if not (_LOWEST_RATE <= rate <= _HIGHEST_RATE and 1 <= channels <= _MOST_CHANNELS):
        raise Damage(
            f"its header gives {channels:,} channels at {rate:,} Hz. Sound has 1 to "
            f"{_MOST_CHANNELS} channels, at {_LOWEST_RATE:,} to {_HIGHEST_RATE:,} Hz"
        )


def read_at(file: BinaryIO, start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)


def _check_end(end: int, size: int) -> None:
    if end > size:
        raise Damage(f"the file is cut off: it has {size:,} bytes, and its header gives {end:,}")


def after_id3(file: BinaryIO, size: int) -> int:
    """Where the file begins, behind any ID3 tags."""
    start = 0
    while len(tag := read_at(file, start, 10)) == 10 and tag.startswith(b"ID3"):
        start += 20 if tag[5] & 0x10 else 10
        start += tag[6] << 21 | tag[7] << 14 | tag[8] << 7 | tag[9]
        _check_end(start, size)
    return start


def check_chunks(file: BinaryIO, start: int, size: int) -> int | None:
    """For WAV and AIFF. If the header does not know the length, returns where the samples begin."""
    head = read_at(file, start, 36)
    order: Literal["big", "little"] = "big" if head[:4] in (b"RIFX", b"FORM") else "little"
    at = start + 12
    for _ in range(_MOST_CHUNKS):
        _check_end(at + 8, size)
        chunk, at = read_at(file, at, 8), at + 8
        length = int.from_bytes(chunk[4:], order)
        if chunk[:4] in (b"data", b"SSND"):
            break
        at += length + length % 2
    else:
        raise Damage("its header is damaged: it has no chunk of samples")
    if head[:4] == b"RF64":
        length = int.from_bytes(head[28:], order)
    elif head[:4] == b"RIFF":
        is_last = at + length >= start + 8 + int.from_bytes(head[4:8], order)
        # A program that writes to a pipe puts 0 here, or about 2 GiB (sox, arecord) or 4 GiB.
        is_marker = 0x7FFF0000 <= length <= 0x80000000 or length >= 0xFFFF0000
        if (length == 0 and is_last) or (is_marker and not 0 <= size - at - length < 1 << 16):
            return at
        if length in (size - start, size - start - 8):  # Some count the header too.
            return None
    _check_end(at + length, size)
    return None


def check_sphere(file: BinaryIO, start: int, size: int) -> None:
    head, length = read_at(file, start, 1024), 1
    for field in (b"sample_count", b"channel_count", b"sample_n_bytes"):
        found = re.search(field + rb" -\w+ (\d+)", head)
        length *= int(found[1]) if found else 0
    if b"shorten" in head:
        raise Damage("it is compressed with Shorten; convert it with sph2pipe")
    _check_end(start + 1024 + length, size)


def check_ogg(file: BinaryIO, start: int, size: int) -> int | None:
    """If the file is one stream of Vorbis, returns at most how many samples its last page has."""
    tail = read_at(file, max(start, size - 2 * _LONGEST_OGG_PAGE), 2 * _LONGEST_OGG_PAGE)
    pages = [b"OggS\0" + rest for rest in tail.split(b"OggS\0")[1:]]
    page = pages[-1] if pages else b""
    length = 27 + page[26] + sum(page[27 : 27 + page[26]]) if len(page) >= 27 else 27
    # A recording of a live stream ends with a whole page that is not marked as the last.
    if length > len(page) or (length < len(page) and not page[5] & 4):
        raise Damage("the file is cut off: its last page is not whole")
    first = read_at(file, start, 35)
    if first[28:] != b"\x01vorbis" or first[14:18] != page[14:18]:
        return None
    *earlier, last = (int.from_bytes(each[6:14], "little", signed=True) for each in pages)
    return last - max([0, *earlier])


class FirstPage(NamedTuple):
    packets: int
    samples: int
    """Those of them that are to be heard: the last ones."""


def trimmed_vorbis(file: BinaryIO, start: int) -> FirstPage | None:
    """The first page of sound, if it seems to hold more samples than it counts.

    That is how a stream is cut without encoding it again. Block sizes are taken to go by the lowest
    bit of a packet's mode, as libvorbis has them.
    """
    first = read_at(file, start, 58)
    if len(first) < 58 or first[28:35] != b"\x01vorbis":
        return None
    sizes, heads, begins = (1 << (first[56] & 15), 1 << (first[56] >> 4)), list[bytes](), True
    ended = 0
    while len(page := read_at(file, start, 27 + 255)) >= 27 and page.startswith(b"OggS"):
        lacing = page[27 : 27 + page[26]]
        *offsets, start = accumulate(lacing, initial=start + 27 + len(lacing))
        for offset, length in zip(offsets, lacing, strict=True):
            heads += [read_at(file, offset, 1)] if begins else []
            begins = length < 255
            ended += begins
        if ended > 3:  # The first three packets are headers.
            blocks = [sizes[int.from_bytes(head, "big") >> 1 & 1] for head in heads[3:ended]]
            held = sum((before + after) // 4 for before, after in pairwise(blocks))
            counted = int.from_bytes(page[6:14], "little", signed=True)
            is_last = page[5] & 4  # There, the count cuts the end.
            return None if is_last or counted >= held else FirstPage(len(blocks), counted)
    return None


def first_flac_sample(file: BinaryIO, start: int) -> int:
    """Its number. In a part that was cut out without encoding it again, frames keep their numbers."""
    block, at = int.from_bytes(read_at(file, start + 10, 2), "big"), start + 4
    for _ in range(_MOST_CHUNKS):
        head = read_at(file, at, 4)
        at += 4 + int.from_bytes(head[1:], "big")
        if not head or head[0] & 0x80:
            break
    frame = read_at(file, at, 11)
    if len(frame) < 11 or frame[:2] not in (b"\xff\xf8", b"\xff\xf9"):
        return 0
    ones = 8 - (frame[4] ^ 0xFF).bit_length()  # As in UTF-8, they count the number's bytes.
    number = frame[4] & 0x7F >> ones
    for byte in frame[5 : 4 + ones]:
        number = number << 6 | byte & 0x3F
    return number if frame[1] & 1 else number * block


def check_container(file: BinaryIO, size: int) -> None:
    """For MP4 and Matroska."""
    head = read_at(file, 0, 128)
    if head.startswith(b"\x1a\x45\xdf\xa3") and (at := head.find(b"\x18\x53\x80\x67")) > 0:
        at += 4
        width = 9 - int.from_bytes(head[at : at + 1], "big").bit_length()
        unknown = (1 << 7 * width) - 1
        if (length := int.from_bytes(head[at : at + width], "big") & unknown) != unknown:
            _check_end(at + width + length, size)
    at = 0
    while head[4:8] == b"ftyp" and (box := read_at(file, at, 16))[4:8].isalpha():
        if (length := int.from_bytes(box[:4], "big")) == 1:
            length = int.from_bytes(box[8:], "big")
        if length < 8:
            break
        at += length
        if box[4:8] in (b"moov", b"moof", b"mdat"):  # Phones append data that is no box.
            _check_end(at, size)
        at = min(at, size)


def check_xing(file: BinaryIO, start: int, size: int) -> bool:
    """Returns whether an MP3 file has a header that gives its length."""
    found = _XING.search(read_at(file, start, 2048))
    if not found or found[1][0] & 3 != 3:
        return False
    frames, length = int.from_bytes(found[2], "big"), int.from_bytes(found[3], "big")
    if length != size:  # Some count the tags too.
        _check_end(start + length, size)
    _check_end(frames * _SHORTEST_MP3_FRAME, size)
    # More than an ID3v1 tag may be another file, joined to this one.
    return frames > 0 and size - start - length <= 128
