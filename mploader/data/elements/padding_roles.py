"""What a field's name says about its values, and so what every op pads and separates it with."""

import re
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache
from typing import Any

IGNORED = -100
"""The label on which torch and transformers take no loss."""


class Role(Enum):
    """Each has a pattern for the last words of a name."""

    TOKENS = r"tokens|inputs|targets|(input|target|token)_ids|^ids"
    LABELS = r"labels?|label_ids"
    MASK = r"masks?"
    WEIGHTS = r"weights?"
    POSITIONS = r"positions?|(position|pos)_ids"
    TYPE_IDS = r"type_ids"
    SEGMENT_IDS = r"segment_ids"


PADDING = {
    Role.LABELS: IGNORED,
    Role.MASK: 0,
    Role.WEIGHTS: 0,
    Role.POSITIONS: 0,
    Role.TYPE_IDS: 0,
    Role.SEGMENT_IDS: 0,
}
"""The roles of the fields that describe tokens, which the tokens' padding value must not reach."""

MASKS_NOT_OF_LOSS = ("attention_mask", "special_tokens_mask")
"""A 0 in these does not mark a prompt."""

_WORD_BREAK = re.compile(r"\W+|(?<=[a-z])(?=[A-Z])")


@lru_cache(maxsize=4096)
def role_of(name: Any) -> Role | None:
    if not isinstance(name, str):
        return None
    words = _WORD_BREAK.sub("_", name).lower()
    return next((role for role in Role if re.search(rf"(^|_)({role.value})$", words)), None)


def tokens_beside(name: Any, names: Iterable[Any]) -> Any:
    """For a field with no role, a field of tokens next to it: a lone token id is meant for that."""
    if role_of(name) is not None:
        return None
    return next((other for other in names if role_of(other) is Role.TOKENS), None)


def may_be_token_id(padding_value: Any) -> bool:
    """Zero and negative numbers mean "nothing here" in a field of any kind."""
    return (
        hasattr(padding_value, "__index__")
        and not getattr(padding_value, "shape", ())
        and bool(padding_value > 0)
    )


def ambiguity(argument: str, value: Any, field: str, tokens: Any, example: Any) -> str:
    """The text of the error for one number that may or may not be meant for a field."""
    return (
        f"{argument}={value!r} looks like a token id for {tokens!r}, and the name of {field} does "
        f"not say whether that holds tokens too. Give a value for each field, as in "
        f"{argument}={example!r}. If the number is meant for both, or to resume a state that was "
        "saved with it, pass broadcast=True"
    )
