"""Which fields of a sequence `pack` ends with a separator, and with which value."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mploader import arguments
from mploader.data.columns.padding import scalar_for, with_sign
from mploader.data.columns.types import ARRAYS, Array, Dense, RaggedColumn
from mploader.data.elements.padding_roles import (
    IGNORED,
    PADDING,
    Role,
    ambiguity,
    role_of,
    tokens_beside,
)
from mploader.errors import ChoiceNeeded

Sequences = dict[Any, RaggedColumn]
"""Field by field. A bare sequence has the key None."""

_LONG_SEQUENCE = 256
"""From this mean length on, copying sequences one by one beats `np.insert`."""

_OWN = object()
"""Instead of a value, for a field whose role decides it."""


class Separator(NamedTuple):
    """The arguments of `pack` that say what ends a sequence."""

    given: Any
    """None, a number, or a dict of numbers. Only this is part of fingerprints."""
    omitted: tuple[Any, ...]
    """The fields for which the user's dict has None."""
    broadcast: bool

    @classmethod
    def of(cls, separator: Any, broadcast: bool) -> "Separator":
        omitted: tuple[Any, ...] = ()
        if isinstance(separator, Mapping):
            omitted = tuple(key for key, value in separator.items() if value is None)
            separator = {key: value for key, value in separator.items() if value is not None}
        given = None if separator is None else arguments.number_by_key("separator", separator)
        return cls(given, omitted, broadcast)

    def appended(self, sequences: Sequences) -> Sequences | None:
        """None if the sequences need different separators, and so must be taken one by one."""
        if self.given is None:
            return sequences
        values = self._named(sequences) if isinstance(self.given, dict) else self._lone(sequences)
        if values is None:
            return None
        return {key: _appended(key, field, values[key]) for key, field in sequences.items()}

    def dtype_of_empty(self, key: Any) -> np.dtype[Any]:
        value = self.given.get(key, 0) if isinstance(self.given, dict) else self.given
        return np.dtype(float if value is None else np.asarray(value).dtype)

    def _lone(self, sequences: Sequences) -> dict[Any, Any]:
        """One number is for the tokens. A field with no role holds them, unless another may."""
        unknown = [key for key in sequences if role_of(key) is None]
        integers = [key for key in unknown if sequences[key].dense.dtype.kind in "iu"]
        for key in () if self.broadcast else unknown:
            tokens = tokens_beside(key, sequences)
            if tokens is None and integers and key not in integers:
                tokens = integers[0]
            if tokens is not None:
                example = {tokens: self.given, key: 0}
                raise ChoiceNeeded(ambiguity("separator", self.given, called(key), tokens, example))
        return {key: _following(key, self.given) for key in sequences}

    def _named(self, sequences: Sequences) -> dict[Any, Any] | None:
        """A field that is not named goes with a named one of its length, to stay aligned with it."""
        values: dict[Any, Any] = self.given | dict.fromkeys(self.omitted)
        check_keys("separator", values, sequences)
        named = list(values)
        for key in (key for key in sequences if key not in named):
            lengths = np.diff(sequences[key].offsets)
            equal = {other: np.diff(sequences[other].offsets) == lengths for other in named}
            if any(rows.any() and not rows.all() for rows in equal.values()):
                return None
            values[key] = self._beside(key, [other for other in named if equal[other].all()])
        return values

    def _beside(self, key: Any, equally_long: list[Any]) -> Any:
        separated = [other for other in equally_long if other in self.given]
        if not separated:
            return None
        leaders = [other for other in equally_long if role_of(other) not in PADDING]
        if role_of(key) not in PADDING or not leaders:
            raise ChoiceNeeded(
                f"separator names {separated[0]!r} but not {key!r}, which is equally long and would "
                f"be shifted against it. Give {key!r} a value in that dict, or None if the two "
                "are not aligned"
            )
        # So decoder_attention_mask goes with decoder_input_ids.
        prefix = key.partition("_")[0]
        leader = max(
            leaders,
            key=lambda other: (role_of(other) is Role.TOKENS, str(other).startswith(prefix)),
        )
        return _following(key, self.given[leader]) if leader in self.given else None


def _following(key: Any, token: Any) -> Any:
    role = role_of(key)
    return _OWN if role in PADDING and role is not Role.LABELS else token


def _appended(key: Any, field: RaggedColumn, value: Any) -> RaggedColumn:
    if value is None:
        return field
    role, values, ends = role_of(key), field.dense.array, field.offsets[1:]
    if is_own := value is _OWN:
        value = 0 if role in (Role.POSITIONS, Role.TYPE_IDS) else 1
    values = with_sign(values, role, value, called(key))
    last = scalar_for(values.dtype, "the separator", value, called(key))
    if key != "special_tokens_mask" and (
        role is Role.LABELS or (is_own and role is not Role.TYPE_IDS)
    ):
        filled = ends > field.offsets[:-1]
        before, last = values[ends[filled] - 1], np.full((len(ends), *values.shape[1:]), last)
        if role is Role.LABELS:
            last[filled] = np.where(is_ignored(before), before, last[filled])
        else:
            last[filled] = before + 1 if role is Role.POSITIONS else before
    offsets = field.offsets + np.arange(len(field.offsets))
    if len(values) < _LONG_SEQUENCE * len(ends):
        return RaggedColumn(Dense(np.insert(values, ends, last, axis=0), ARRAYS), offsets)
    longer = np.empty((offsets[-1], *values.shape[1:]), values.dtype)
    for row, (start, stop) in enumerate(pairwise(field.offsets.tolist())):
        longer[start + row : stop + row] = values[start:stop]
    longer[offsets[1:] - 1] = last
    return RaggedColumn(Dense(longer, ARRAYS), offsets)


def is_ignored(labels: Array) -> Array:
    """No token or class is negative, but a target of regression may be."""
    ignored: Array = labels == IGNORED if labels.dtype.kind == "f" else labels < 0
    return ignored


def check_keys(what: str, given: Any, keys: Collection[Any]) -> None:
    if isinstance(given, dict) and (unknown := [key for key in given if key not in keys]):
        has = "are bare sequences" if None in keys else f"have only {list(keys)}"
        raise ChoiceNeeded(f"{what} names {unknown[0]!r}, but the elements {has}")


def called(key: Any) -> str:
    return "the element" if key is None else f"field {key!r}"
