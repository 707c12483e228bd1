"""Which sequences `pack` may cut in two unasked: plain text, but no prompt with its answer."""

from collections.abc import Iterator

import numpy as np

from mploader.data.columns.types import Array, Indices
from mploader.data.elements.roles import MASKS_NOT_OF_LOSS, Role, role_of
from mploader.errors import ChoiceNeeded
from mploader.ops.sequences.separators import Sequences, called, is_ignored

OVERFLOWS = ("split", "truncate", "drop", "error")


def reason_not_to_split(sequences: Sequences, rows: Indices) -> str | None:
    """Why one of these rows is not plain text, if one is not."""
    return next((reason for reason, applies in _reasons(sequences, rows) if applies.any()), None)


def must_stay_whole(sequences: Sequences, rows: Indices) -> Array:
    """For each of these rows, whether it is more than plain text."""
    found = np.zeros(len(rows), bool)
    for _, applies in _reasons(sequences, rows):
        found |= applies
    return found


def _reasons(sequences: Sequences, rows: Indices) -> Iterator[tuple[str, Array]]:
    lengths = [field.offsets[rows + 1] - field.offsets[rows] for field in sequences.values()]
    for (key, field), own in zip(sequences.items(), lengths, strict=True):
        if own is not lengths[0]:
            yield "its fields are not equally long", own != lengths[0]
        role = role_of(key)
        is_of_loss = role in (Role.MASK, Role.WEIGHTS) and not key.endswith(MASKS_NOT_OF_LOSS)
        if role is Role.LABELS or is_of_loss:
            values = field.dense.array
            masked = np.nonzero(values == 0 if is_of_loss else is_ignored(values))[0]
            firsts, stops = np.searchsorted(masked, [field.offsets[rows], field.offsets[rows + 1]])
            yield f"its {called(key)} masks some tokens", stops > firsts


def too_long(size: int, length: int, has_separator: bool, reason: str | None) -> ChoiceNeeded:
    cause = (
        f"and {reason}, so cutting it may part an answer from its prompt"
        if reason
        else 'and overflow is "error"'
    )
    return ChoiceNeeded(
        f"a sequence of length {size:,}{' with its separator' * has_separator} does not fit a row "
        f'of {length:,}, {cause}. Use longer rows, or pass overflow="truncate" to keep its start, '
        '"drop" to leave it out, or "split" to go on in another row'
    )


def cut_at_end_of_row() -> ChoiceNeeded:
    return ChoiceNeeded(
        'mode="concatenate" would cut a sequence with masked tokens where a row is full, which may '
        'part an answer from its prompt. Use mode="best_fit" or "next_fit", which keep a sequence '
        'whole, or pass overflow="split" to cut it'
    )
