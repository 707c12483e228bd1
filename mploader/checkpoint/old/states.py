"""Translating the states of formats 1 and 2, whose parts stand in lists, to named fields.

Format 1 has no hashes of data or of inner datasets, so those go unchecked.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mploader.checkpoint.envelope import short_hash
from mploader.checkpoint.outline import Op

_LANE_FIELDS = ("epoch", "elements", "position", "taken", "ended", "earlier")
_GAP, _ARROW = " ... ", " > "
_HASH_CHARACTERS = 3
_PARAMETER = re.compile(r"(?:\(|, )(\w+)=([^,()]*)")


def _parts(state: Mapping[str, Any]) -> tuple[dict[str, Any], str] | None:
    """The shared fields, and the hashes of the ops. None if `position` has not the shape for them."""
    body = [state["position"], None, ""] if state["format"] == 1 else state["position"]
    if not (type(body) is list and len(body) in (3, 4)):
        return None
    position, content_hashes, op_hashes, *earlier = body
    fields = {"position": position, "earlier": earlier, "content_hashes": content_hashes}
    if type(op_hashes) is list and len(op_hashes) == 2:
        op_hashes, fields["schedules"] = op_hashes
    return {"rules": 2} | fields, str(op_hashes)


def shared_fields(state: Mapping[str, Any]) -> dict[str, Any] | None:
    parts = _parts(state)
    return parts and parts[0]


def lane_fields(entry: Any) -> dict[str, Any] | None:
    is_whole = type(entry) is list and len(entry) == len(_LANE_FIELDS)
    return dict(zip(_LANE_FIELDS, entry, strict=True)) if is_whole else None


def ops(state: Mapping[str, Any], now: Sequence[Op]) -> list[Op]:
    """The outline is text for people, and a long one lacks its middle.

    Format 2 then has a hash of each op, by which those that are in `now` as well are recognised.
    Format 1 has nothing, so its middle is taken to be that of `now`.
    """
    head, gap, tail = str(state["outline"]).partition(_GAP)
    if not gap:
        return list(map(_read, head.split(_ARROW)))
    (*first, cut_off), (cut_in, *last) = head.split(_ARROW), tail.split(_ARROW)
    middle = list(now[len(first) : max(0, len(now) - len(last))])
    if (parts := _parts(state)) and (hashes := parts[1]):
        own = [_hash(op) for op in now]
        starts = range(0, len(hashes) - len(last) * _HASH_CHARACTERS, _HASH_CHARACTERS)
        saved = [hashes[start : start + _HASH_CHARACTERS] for start in starts]
        by_hash = dict(zip(own, now, strict=True))
        middle = [
            now[index] if own[index : index + 1] == [each] else by_hash.get(each, _unknown(""))
            for index, each in enumerate(saved)
        ][len(first) :]
    # The ops at the two ends of the gap are there in part, which may be the part with a size.
    if middle and not f"{middle[0].text}{_ARROW}".startswith(cut_off):
        middle[0] = _unknown(cut_off)
    if middle and not f"{_ARROW}{middle[-1].text}".endswith(cut_in):
        middle[-1] = _unknown(cut_in)
    return [*map(_read, first), *middle, *map(_read, last)]


def _hash(op: Op) -> str:
    return short_hash(op.text)[:_HASH_CHARACTERS]


def _read(text: str) -> Op:
    """Values that hold a comma or a bracket are cut off there."""
    # Reversed, so that its own parameters win over those of the values nested in later ones.
    return Op(text, text.partition("(")[0], dict(reversed(_PARAMETER.findall(text))))


def _unknown(fragment: str) -> Op:
    return Op("", "", _read(fragment).parameters)
