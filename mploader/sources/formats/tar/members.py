"""The files of a tar archive, from its headers.

`tarfile` parses all but the plainest headers. The walk is ours, because its own takes a damaged or
missing header for the end of the archive, and allocates whatever a long name's length field says.
"""

import io
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from mploader.io.byte_stream import ByteStream
from mploader.io.damage import Damage

_SECTOR = tarfile.BLOCKSIZE
ZEROS = bytes(_SECTOR)
_MOST_METADATA_BYTES = 1 << 20
_METADATA = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)
_PLAIN = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE, tarfile.GNUTYPE_SPARSE)
# The name, the size, the checksum and the name's prefix, where the type is that of a regular file.
_PLAIN_HEADER = re.compile(
    rb"(.{100}).{24}([0-7]{11})[ \0].{12}([0-7]{6}\0 )0.{188}([^\0]{0,155})", re.S
)
_ADLER_MODULUS = 65521
_PAX_LENGTH = re.compile(rb"(\d{1,7}) ")


class _Sparse(NamedTuple):
    """A member that is stored without its holes."""

    headers: bytes
    full_size: int

    def expand(self, stored: bytes) -> bytes | Damage:
        try:
            with tarfile.open(
                fileobj=io.BytesIO(self.headers + stored + ZEROS), mode="r:"
            ) as archive:
                member: Any = archive.next()
                if member.size == self.full_size:
                    return archive.extractfile(member).read()  # type: ignore[union-attr]
        except (tarfile.TarError, AttributeError, ValueError):
            pass
        return Damage("the map of a sparse member is damaged")


class Member(NamedTuple):
    name: str
    size: int
    is_plain: bool
    start: int
    sparse: _Sparse | None


class _Header(NamedTuple):
    name: str
    size: int
    type: bytes


def _header(sector: bytes) -> _Header:
    """`tarfile` takes ten times as long over a plain file's, most of it on fields that we do not use."""
    if plain := _PLAIN_HEADER.match(sector):
        name, size, checksum, prefix = plain.groups()
        # The low half of Adler-32 is one more than the sum of the bytes. The checksum counts as spaces.
        total = (zlib.adler32(sector) & 0xFFFF) - 1 - sum(checksum) + 8 * ord(" ")
        if (total - int(checksum[:6], 8)) % _ADLER_MODULUS == 0:
            name = name.partition(b"\0")[0]
            path = prefix + b"/" + name if prefix else name
            return _Header(path.decode(errors="surrogateescape"), int(size, 8), tarfile.REGTYPE)
    header = tarfile.TarInfo.frombuf(sector, "utf-8", "surrogateescape")
    return _Header(header.name, header.size, header.type)


def members(data: ByteStream) -> Iterator[Member]:
    """All but the folders. After each, the caller moves past its `size` bytes."""
    closed, start, overrides = False, data.offset, dict[bytes, bytes]()
    pax = b""
    while sector := data.read(_SECTOR):
        if not any(sector) if len(sector) < _SECTOR else sector == ZEROS:
            closed = closed or len(sector) == _SECTOR
            start = data.offset
            continue
        closed = False
        try:
            if len(sector) < _SECTOR:
                sector += data.exactly(_SECTOR - len(sector), "a tar header")
            header = _header(sector)
            stated = {} if header.type in _METADATA else overrides
            size = int(stated.get(b"size", header.size))
        except (tarfile.HeaderError, ValueError) as error:
            raise Damage(f"a tar header is damaged ({error})") from None
        if size < 0 or (header.type in _METADATA and size > _MOST_METADATA_BYTES):
            raise Damage(f"a tar header is damaged (it gives a size of {size:,})")
        if header.type in (tarfile.DIRTYPE, tarfile.LNKTYPE, tarfile.SYMTYPE):
            size = 0
        if header.type in _METADATA:
            body = data.exactly(size, "a tar header")
            overrides |= _metadata(header.type, body)
            if header.type == tarfile.XHDTYPE:
                pax = sector + body + bytes(-size % _SECTOR)
        else:
            name = header.name
            for key in (b"path", b"GNU.sparse.name"):
                name = overrides[key].decode(errors="surrogateescape") if key in overrides else name
            sparse = _sparse(header, sector, pax, overrides, data)
            if header.type != tarfile.DIRTYPE:
                yield Member(name, size, header.type in _PLAIN, start, sparse)
            start, overrides = data.offset + -size % _SECTOR, {}
        data.skip(-size % _SECTOR, "a member's padding")
    if not closed:
        raise Damage("the file is cut off: a tar archive ends with empty blocks")


def _sparse(
    header: _Header,
    sector: bytes,
    pax: bytes,
    overrides: dict[bytes, bytes],
    data: ByteStream,
) -> _Sparse | None:
    """In GNU's own format, a long map of holes goes on in sectors of its own, which this reads."""
    try:
        if header.type == tarfile.GNUTYPE_SPARSE:
            headers, goes_on = sector, sector[482]
            while goes_on and len(headers) < _MOST_METADATA_BYTES:
                headers += data.exactly(_SECTOR, "a tar header")
                goes_on = headers[-8]
            return _Sparse(headers, tarfile.nti(sector[483:495]))  # type: ignore[attr-defined]
        size = overrides.get(b"GNU.sparse.realsize") or overrides.get(b"GNU.sparse.size")
        return None if size is None else _Sparse(pax + sector, int(size))
    except (tarfile.HeaderError, ValueError) as error:
        raise Damage(f"a tar header is damaged ({error})") from None


def _metadata(kind: bytes, body: bytes) -> dict[bytes, bytes]:
    if kind == tarfile.GNUTYPE_LONGNAME:
        return {b"path": body.rstrip(b"\0")}
    fields, at = {}, 0
    while kind == tarfile.XHDTYPE and at < len(body):
        length = _PAX_LENGTH.match(body, at)
        if length is None or at + int(length[1]) <= length.end():
            raise Damage("an extended tar header is damaged")
        at += int(length[1])
        key, _, value = body[length.end() : at - 1].partition(b"=")
        fields[key] = value
    return fields
