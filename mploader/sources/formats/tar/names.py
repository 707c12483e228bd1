"""Which sample and field a member's name stands for, and when the names leave that in doubt."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from mploader.io.damage import Refusal
from mploader.io.globbing import is_hidden
from mploader.sources.formats.tar.members import Member

UNDECIDED = "/"
"""The field of a file without an extension, where the user has not said what to do with those."""

_NOTES = re.compile(
    r"(readme|licen[cs]e|copying|notice|authors|changelog|manifest|makefile|version|\w*sums)\b.*"
    r"|_success|__.*__",
    re.IGNORECASE,
)
_NOTE_FIELDS = frozenset(["md", "txt", "rst", "db", "ini"])
_NOTES_WITH_EXTENSIONS = re.compile(
    # In lower case, most of these are words that may well be a sample's key.
    r"((?i:readme)|LICEN[CS]E(-[A-Z]+)?|COPYING|NOTICE|AUTHORS|CHANGELOG|(MD|SHA)\d+SUMS)"
    r"\.(md|txt|rst)|(?i:(eh)?thumbs\.db|desktop\.ini)"
)
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|lz4)\Z")
_WORD = re.compile(r"[a-z_][\w-]*")


@dataclass(frozen=True)
class Naming:
    """The arguments of `from_tar` that have these names."""

    key_dot: str | None = None
    extensionless: str | None = None
    hidden_folders: bool = False

    def of(self, member: Member) -> tuple[str, str] | None:
        """Its key and its field, or None if it is passed over."""
        name = member.name
        first = name.rfind("/") + 1
        dot = name.find(".", first)
        if dot == first or (first and self.hides(name)):
            return None
        if dot > 0:
            dot = name.rfind(".") if self.key_dot == "last" else dot
            return name[:dot], name[dot + 1 :].lower()
        if self.extensionless == "skip" or not member.is_plain or first == len(name):
            return None
        if self.extensionless == "keep":
            return name, ""
        return None if _NOTES.fullmatch(name, first) else (name, UNDECIDED)

    def is_sample(self, files: Mapping[str, Any]) -> bool:
        """Not a note that is alone. `LICENSE.txt` beside `LICENSE.jpg` is a caption."""
        if len(files) != 2 or _NOTE_FIELDS.isdisjoint(files) or self.extensionless == "keep":
            return True
        _, field = files
        return not _NOTES_WITH_EXTENSIONS.fullmatch(
            f"{files['__key__'].rpartition('/')[2]}.{field}"
        )

    def hides(self, name: str) -> bool:
        """Whether it is in a folder that is passed over."""
        if self.hidden_folders or not ("/." in name or "__" in name or name.startswith(".")):
            return False
        return any(is_hidden(part) for part in name.split("/")[:-1] if part not in (".", ".."))

    def doubt(self, key: str, fields: Collection[str]) -> Refusal | None:
        """About a sample. Whether there is one depends on its fields alone."""
        if UNDECIDED in fields:
            return Refusal(
                f'{key} has no extension to name its field by. Pass extensionless="keep" to get '
                'such files in the field "", or extensionless="skip" to leave them out'
            )
        if self.key_dot is None and _may_be_several_samples(fields):
            first, *_, last = fields
            return Refusal(
                f"{key}.{first} and {key}.{last} would be in one sample, since a key ends at the "
                'first dot of a name. If the dots are part of the keys, pass key_dot="last"; if '
                'these are fields of one sample, pass key_dot="first"'
            )
        return None


def _may_be_several_samples(fields: Collection[str]) -> bool:
    """`05.11.png` and `05.12.png` may. `left.png` and `right.png` are WebDataset's own usage.

    A plain field, as `json`, shows that the key is a whole name.
    """
    stems = {_COMPRESSED.sub("", field).rpartition(".")[0] for field in fields}
    if "" in stems or len(stems) < 2:
        return False
    return len(fields) >= 2 * len(stems) or not all(map(_WORD.fullmatch, stems))
