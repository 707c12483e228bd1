"""A state's list of ops, which tells how another pipeline differs from the one that saved it.

A state holds it as text for people, which loses its middle if it is long, and then also as a short
hash of each op. `written` makes that text, and `Outline.read` is the only code that parses it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from mploader.checkpoint.envelope import short_hash
from mploader.graph.node import Node, describe_parameters

_MOST_CHARACTERS = 400
_GAP, _ARROW = " ... ", " > "
_HASH_CHARACTERS = 3
_PARAMETER = re.compile(r"(?:\(|, )(\w+)=([^,()]*)")


class Op(NamedTuple):
    text: str
    kind: str
    parameters: dict[str, str]
    """Values that hold a comma or a bracket are cut off there, in an op that has been read."""

    @classmethod
    def of(cls, node: Node) -> Op:
        shown = {name: str(getattr(node, name)) for name in node.shown}
        return cls(f"{node.kind}({describe_parameters(node)})", node.kind, shown)

    @classmethod
    def read(cls, text: str) -> Op:
        # Reversed, so that its own parameters win over those of the values nested in later ones.
        return cls(text, text.partition("(")[0], dict(reversed(_PARAMETER.findall(text))))

    @property
    def size(self) -> int | None:
        text = self.parameters.get("size", "")
        return int(text) if text.isdecimal() and len(text) < 19 else None

    @property
    def hash(self) -> str:
        return short_hash(self.text)[:_HASH_CHARACTERS]


def written(ops: Sequence[Op]) -> tuple[str, str]:
    """The text, and the hashes if that has had to be shortened."""
    text, half = _ARROW.join(op.text for op in ops), _MOST_CHARACTERS // 2
    if len(text) <= _MOST_CHARACTERS:
        return text, ""
    return f"{text[:half]}{_GAP}{text[-half:]}", "".join(op.hash for op in ops)


class Difference(NamedTuple):
    text: str
    ops: Sequence[Op] = ()
    """Those that the text names."""


class Outline(NamedTuple):
    first_ops: list[Op]
    """All of them, unless the text was shortened."""
    later_ops: list[Op]
    """Those around the gap and after it, of which two are only fragments."""
    ending: str
    """The text after the gap."""
    hashes: list[str]

    @classmethod
    def read(cls, text: str, hashes: str) -> Outline:
        head, gap, tail = text.partition(_GAP)
        first = head.split(_ARROW)
        later = [first.pop(), *tail.split(_ARROW)] if gap else []
        starts = range(0, len(hashes), _HASH_CHARACTERS)
        each = [hashes[start : start + _HASH_CHARACTERS] for start in starts]
        return cls(list(map(Op.read, first)), list(map(Op.read, later)), tail, each)

    def difference(self, ops: Sequence[Op]) -> Difference:
        """The first in which a pipeline of `ops` differs, as far as the state tells."""
        compared = ops[: len(self.first_ops)] if self.later_ops else ops
        pairs = list(zip_longest(self.first_ops, compared))
        differs = [not (then and now and then.text == now.text) for then, now in pairs]
        if (index := _first_to_name(differs, ops)) is not None:
            then, now = pairs[index]
            change = f"was {then.text if then else 'not there'}, and is now {_text(now)}"
            named = [op for op in (then, now) if op]
            return Difference(f"op {index + 1} {change}{_of_files(now)}", named)
        hashed = list(zip_longest(self.hashes, ops)) if self.hashes else []
        differs = [not now or saved != now.hash for saved, now in hashed]
        if (index := _first_to_name(differs, ops)) is not None:
            now = hashed[index][1]
            text = f"op {index + 1} is now {_text(now)}, which it was not{_of_files(now)}"
            return Difference(text, [now] if now else [])
        if self.later_ops and not self.hashes:
            agreeing = f"the first {len(self.first_ops)} ops agree"
            text = f"{agreeing}, and the state's last ones are {self.ending}"
            return Difference(text, self.later_ops[1:])
        return Difference("it has the same ops, but joins them in another way")


def _first_to_name(differs: list[bool], ops: Sequence[Op]) -> int | None:
    """A file source stands on ranges that users never wrote, which change when its files do."""
    indices = [index for index, is_different in enumerate(differs) if is_different]
    past_ranges = [index for index in indices if index < len(ops) and ops[index].kind != "range"]
    if past_ranges and "files" in ops[past_ranges[0]].parameters:
        return past_ranges[0]
    return indices[0] if indices else None


def _text(op: Op | None) -> str:
    return op.text if op else "gone"


def _of_files(op: Op | None) -> str:
    if op is None or "files" not in op.parameters:
        return ""
    return ". Files were added, removed or rewritten, or new names have changed their order"
