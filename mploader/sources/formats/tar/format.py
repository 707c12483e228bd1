"""`from_tar`: neighbouring files that share a key make one sample."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mploader.io.byte_stream import ByteStream
from mploader.io.damage import Damage, Refusal
from mploader.io.files import File
from mploader.sources.formats.tar.members import ZEROS, Member, members
from mploader.sources.formats.tar.names import UNDECIDED, Naming
from mploader.sources.formats.tar.sorting import SortCheck
from mploader.sources.formats.tar.values import decoded
from mploader.sources.records.format import (
    NO_STOP,
    Decoder,
    Format,
    RawRecords,
    are_sound,
    grouped,
)

DEFAULT_SAMPLE_BYTES = 2_000_000_000
"""Room for a long video. Reading a sample takes twice its size in memory."""


@dataclass(frozen=True, kw_only=True)
class Tar(Format):
    kind = "from_tar"
    unit = "sample"

    naming: Naming
    allow_unsorted: bool
    has_default_limit: bool
    decode: bool

    @property
    def settings(self) -> str:
        dot, extensionless = self.naming.key_dot, self.naming.extensionless
        given = ['key_dot="last"'] * (dot == "last")
        return ", ".join(given + ['extensionless="keep"'] * (extensionless == "keep"))

    @property
    def layout(self) -> tuple[Any, ...]:
        return *super().layout, repr(self.naming), self.allow_unsorted

    def read(
        self, file: File, data: ByteStream, start: int, stop: int, skim: bool
    ) -> Iterator[RawRecords]:
        if start and start == data.size:
            return
        data.seek(start)
        for raw in grouped(self._samples(data, stop, skim), data):
            yield self._checked(file, raw)

    def _checked(self, file: File, raw: RawRecords) -> RawRecords:
        """It looks once at each different list of fields, of which there is mostly one."""
        records = raw.records
        sound = records if are_sound(records) else [r for r in records if type(r) is dict]
        shapes = set(map(tuple, filter(self.naming.is_sample, sound)))
        if doubted := {shape for shape in shapes if self.naming.doubt("", shape[1:])}:
            records = [self._doubt(r) or r if type(r) is dict else r for r in records]
        if not self.allow_unsorted:
            field_sets = [frozenset(shape[1:]) for shape in shapes - doubted]
            check = SortCheck.of(file, self.naming)
            if refusal := check.refusal(file, self.naming, field_sets, self.max_record_bytes):
                records = [refusal] * len(records)
        return raw._replace(records=records)

    def _doubt(self, sample: dict[str, Any]) -> Refusal | None:
        return self.naming.doubt(sample["__key__"], list(sample)[1:])

    def _samples(self, data: ByteStream, stop: int, skim: bool) -> Iterator[Any]:
        """A sample ends where the next begins, so that resuming there passes over nothing."""
        sample: dict[str, Any] = {}
        start, total, name_of = data.offset, 0, self.naming.of
        damage: Damage | None = None
        is_given, hidden = False, None
        for member in members(data):
            if (named := name_of(member)) is None:
                hidden = member.name if not sample and self.naming.hides(member.name) else hidden
                data.skip(member.size, member.name)
                continue
            key, field = named
            if sample and key != sample["__key__"]:
                if not is_given:
                    yield damage or sample, start, member.start
                sample, start, total, damage, is_given = {}, member.start, 0, None, False
                if start >= stop:
                    return
            sample.setdefault("__key__", key)
            total += max(member.size, member.sparse.full_size) if member.sparse else member.size
            if field in sample or not member.is_plain or total > self.max_record_bytes:
                damage = damage or self._fault(member, field, sample)
                if data.size is None and member.size > self.max_record_bytes and not is_given:
                    # To find the true end would take decompressing it. Any offset before that does.
                    yield damage, start, min(NO_STOP, data.offset + member.size)
                    is_given = True
            if is_given:
                yield from data.skipping(member.size, member.name)
                sample[field] = None
            elif skim or damage:
                data.skip(member.size, member.name)
                sample[field] = None
            else:
                content: Any = data.exactly(member.size, member.name)
                content = member.sparse.expand(content) if member.sparse else content
                sample[field] = content
                damage = content if isinstance(content, Damage) else None
        end = NO_STOP if data.size is None else data.size
        if sample and not is_given:
            yield damage or sample, start, end
        elif hidden and not sample:
            advice = "pass hidden_folders=True to read those"
            yield (
                Refusal(f"all its files are in hidden folders, as is {hidden}; {advice}"),
                start,
                end,
            )

    def _fault(self, member: Member, field: str, sample: dict[str, Any]) -> Damage:
        if field in sample and field != UNDECIDED:
            return Damage(f"{member.name} is in the sample twice")
        if not member.is_plain:
            return Damage(
                f"{member.name} is a link or a special file; make the archive with "
                "`tar -h --hard-dereference`"
            )
        return self._doubt(sample | {field: None}) or self.too_large()

    def record_of(self, file: File, data: bytes) -> Any:
        archive = data + ZEROS
        return next(self._samples(ByteStream(io.BytesIO(archive), len(archive)), NO_STOP, False))[0]

    def decoder(self, file: File) -> Decoder:
        return Decoder(decoded if self.decode else dict, self.naming.is_sample)
