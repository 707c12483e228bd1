"""`from_tar`: neighbouring files that share a name up to its first dot make one sample.

`tarfile` parses the headers. The walk is ours, because its own takes a damaged or missing header
for the end of the archive, and allocates whatever a long name's length field says.
"""

import io
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from mploader.sources.io.damage import Damage
from mploader.sources.io.files import ByteStream, File
from mploader.sources.records.format import NO_STOP, Decoder, Format, RawRecords, grouped

_SECTOR = tarfile.BLOCKSIZE
_ZEROS = bytes(_SECTOR)
_MOST_METADATA_BYTES = 1 << 20
_METADATA = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)
_PLAIN = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_RESERVED = re.compile(r"__[^/]*__(/|$)")
_PAX_LENGTH = re.compile(rb"(\d{1,7}) ")


class _Member(NamedTuple):
    key: str
    extension: str
    size: int
    is_plain: bool
    start: int


def _members(data: ByteStream) -> Iterator[_Member]:
    """The members that belong to samples. After each, the caller moves past its `size` bytes."""
    closed, start, overrides = False, data.offset, dict[bytes, bytes]()
    while sector := data.read(_SECTOR):
        if not any(sector) if len(sector) < _SECTOR else sector == _ZEROS:
            closed = closed or len(sector) == _SECTOR
            start = data.offset
            continue
        closed = False
        try:
            sector += data.exactly(_SECTOR - len(sector), "a tar header")
            header = tarfile.TarInfo.frombuf(sector, "utf-8", "surrogateescape")
            stated = {} if header.type in _METADATA else overrides
            size = int(stated.get(b"size", header.size))
        except (tarfile.HeaderError, ValueError) as error:
            raise Damage(f"a tar header is damaged ({error})") from None
        if size < 0 or (header.type in _METADATA and size > _MOST_METADATA_BYTES):
            raise Damage(f"a tar header is damaged (it gives a size of {size:,})")
        if header.isdir() or header.islnk() or header.issym():
            size = 0
        if header.type in _METADATA:
            overrides |= _metadata(header.type, data.exactly(size, "a tar header"))
        else:
            name = header.name
            if b"path" in overrides:
                name = overrides[b"path"].decode(errors="surrogateescape")
            sparse = any(key.startswith(b"GNU.sparse") for key in overrides)
            named = _NAME.fullmatch(name)
            if named is None or header.isdir() or _RESERVED.match(name):
                data.skip(size, name)
            else:
                is_plain = header.type in _PLAIN and not sparse
                yield _Member(named[1], named[2].lower(), size, is_plain, start)
            start, overrides = data.offset + -size % _SECTOR, {}
        data.skip(-size % _SECTOR, "a member's padding")
    if not closed:
        raise Damage("the file is cut off: a tar archive ends with empty blocks")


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
        return grouped(self._samples(data, stop, skim))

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
            total += member.size
            damage = damage or self._fault(member, sample, total)
            if skim or damage:
                data.skip(member.size, member.key)
                sample[member.extension] = None
            else:
                sample[member.extension] = data.exactly(
                    member.size, f"{member.key}.{member.extension}"
                )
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
        return Decoder(dict)
