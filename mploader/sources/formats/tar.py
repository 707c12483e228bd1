"""`from_tar`: neighbouring files that share a name up to its first dot make one sample.

`tarfile` parses all but the plainest headers. The walk is ours, because its own takes a damaged or
missing header for the end of the archive, and allocates whatever a long name's length field says.
"""

import io
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mploader.io.byte_stream import ByteStream
from mploader.io.damage import Damage
from mploader.io.files import File
from mploader.sources.records.format import NO_STOP, Decoder, Format, RawRecords, grouped

_SECTOR = tarfile.BLOCKSIZE
_ZEROS = bytes(_SECTOR)
_MOST_METADATA_BYTES = 1 << 20
_METADATA = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)
_PLAIN = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE, tarfile.GNUTYPE_SPARSE)
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_RESERVED = re.compile(r"__[^/]*__(/|$)")
_HIDDEN_FOLDER = re.compile(r"(?:^|/)(\.(?!\.?/)[^/]*)/")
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
                fileobj=io.BytesIO(self.headers + stored + _ZEROS), mode="r:"
            ) as archive:
                member: Any = archive.next()
                if member.size == self.full_size:
                    return archive.extractfile(member).read()  # type: ignore[union-attr]
        except (tarfile.TarError, AttributeError, ValueError):
            pass
        return Damage("the map of a sparse member is damaged")


class _Member(NamedTuple):
    key: str
    extension: str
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


def _members(data: ByteStream) -> Iterator[_Member]:
    """The members that belong to samples. After each, the caller moves past its `size` bytes."""
    closed, start, overrides = False, data.offset, dict[bytes, bytes]()
    pax = b""
    while sector := data.read(_SECTOR):
        if not any(sector) if len(sector) < _SECTOR else sector == _ZEROS:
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
            named = _NAME.fullmatch(name)
            if named is None or header.type == tarfile.DIRTYPE or _RESERVED.match(name):
                data.skip(size, name)
            else:
                yield _Member(
                    named[1], named[2].lower(), size, header.type in _PLAIN, start, sparse
                )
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


def _hidden_folder(samples: Sequence[dict[str, Any]]) -> str | None:
    for key in (sample["__key__"] for sample in samples):
        if ("/." in key or key.startswith(".")) and (found := _HIDDEN_FOLDER.search(key)):
            return (
                f"the files in its hidden folder {found[1]} are samples too. To leave them out, "
                'filter by "__key__", or make the archive with `tar --exclude`.'
            )
    return None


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


@dataclass(frozen=True, kw_only=True)
class Tar(Format):
    kind = "from_tar"
    unit = "sample"

    def read(
        self, file: File, data: ByteStream, start: int, stop: int, skim: bool
    ) -> Iterator[RawRecords]:
        if start and start == data.size:
            return iter(())
        data.seek(start)
        return grouped(self._samples(data, stop, skim), data)

    def _samples(self, data: ByteStream, stop: int, skim: bool) -> Iterator[tuple[Any, int, int]]:
        """A sample ends where the next begins, so that resuming there passes over nothing."""
        sample: dict[str, Any] = {}
        start, total = data.offset, 0
        damage: Damage | None = None
        for member in _members(data):
            if sample and member.key != sample["__key__"]:
                yield damage or sample, start, member.start
                sample, start, total, damage = {}, member.start, 0, None
                if start >= stop:
                    return
            sample.setdefault("__key__", member.key)
            total += max(member.size, member.sparse.full_size if member.sparse else 0)
            damage = damage or self._fault(member, sample, total)
            if skim or damage:
                data.skip(member.size, member.key)
                sample[member.extension] = None
            else:
                content: Any = data.exactly(member.size, f"{member.key}.{member.extension}")
                content = member.sparse.expand(content) if member.sparse else content
                sample[member.extension] = content
                damage = content if isinstance(content, Damage) else None
        if sample:
            yield damage or sample, start, NO_STOP if data.size is None else data.size

    def _fault(self, member: _Member, sample: dict[str, Any], total: int) -> Damage | None:
        name = f"{member.key}.{member.extension}"
        if member.extension in sample:
            return Damage(f"{name} is in the sample twice")
        if not member.is_plain:
            return Damage(
                f"{name} is a link or a special file; make the archive with `tar -h --hard-dereference`"
            )
        return self.too_large() if total > self.max_record_bytes else None

    def record_of(self, file: File, data: bytes) -> Any:
        archive = data + _ZEROS
        return next(self._samples(ByteStream(io.BytesIO(archive), len(archive)), NO_STOP, False))[0]

    def decoder(self, file: File) -> Decoder:
        return Decoder(dict, warning=_hidden_folder)
