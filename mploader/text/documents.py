"""Tokenising documents, for pretraining."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mploader import arguments
from mploader.data.columns.types import Array
from mploader.errors import ElementError, ElementTypeError
from mploader.text.encoders import encoder_of


class Tokenize:
    """For `map`: turns a row or a string into `{"input_ids": array}`, in int32.

    A document is never truncated or padded, whatever the tokenizer's settings. Text that spells a
    special token stays text. The tokenizer is copied, so add any tokens to it first.

    Args:
        tokenizer: One of transformers, tokenizers, tiktoken or torchtitan. Or a name: of a model on
            the Hugging Face Hub, a folder, a `tokenizer.json`, or an encoding of tiktoken.
        field: The key of a row's text.
        eos: Whether each document ends with the tokenizer's end token, or the id to end it with.
            It comes once, also if the tokenizer adds one itself. With False, a document has only
            what the tokenizer adds.

    >>> from tokenizers import Tokenizer, models
    >>> letters = Tokenizer(models.BPE({"<eos>": 0, "a": 1, "b": 2}, []))
    >>> Tokenize(letters, eos=0)({"text": "abba"})
    {'input_ids': array([1, 2, 2, 1, 0], dtype=int32)}
    """

    def __init__(self, tokenizer: Any, field: str = "text", eos: bool | int = True) -> None:
        self._field = field
        self._encoder = encoder = encoder_of(tokenizer, as_text=True)
        before, after = encoder.before, encoder.after
        if eos is not False:
            end = encoder.eos if eos is True else arguments.integer("eos", eos, 0, (1 << 31) - 1)
            if end is None:
                raise ValueError(
                    "this tokenizer does not say which token ends a document. Pass that token's id "
                    "as eos, or eos=False for none"
                )
            if end not in after:
                after = [*(token for token in after if token != encoder.eos), end]
        self._start = len(before)
        self._added = [*enumerate(before), *enumerate(after, -len(after))]

    def __call__(self, row: Any) -> dict[str, Array]:
        text = row.get(self._field) if type(row) is dict else row
        if not isinstance(text, str):
            text = self._text_of(row)
        try:
            ids = self._encoder.encode(text)
        except (TypeError, UnicodeEncodeError):
            ids = self._encoder.encode(without_surrogates(text))
        count, start = len(ids), self._start
        tokens = np.empty(count + len(self._added), np.int32)
        tokens[start : start + count] = ids
        for index, token in self._added:
            tokens[index] = token
        return {"input_ids": tokens}

    def _text_of(self, row: Any) -> str:
        text = field_of(row, self._field, "Tokenize")
        if isinstance(text, str):
            return text
        advice = "Map it over single rows, before any batch"
        if isinstance(text, bytes):
            advice = "Decode them first, as with bytes.decode"
        raise ElementTypeError(
            f"Tokenize needs a string, or a row whose {self._field!r} is one, but got "
            f"{type(text).__name__}. {advice}"
        )


def field_of(row: Any, field: str, reader: str) -> Any:
    """An element that is no row is the value itself."""
    if isinstance(row, Mapping):
        if field not in row:
            raise ElementError(
                f"{reader} reads the field {field!r}, but the row has only {list(row)}. Pass the "
                "right name as field=, or filter such rows out"
            )
        row = row[field]
    if row is None:
        raise ElementError(
            f"the {field!r} of this row is null, so {reader} has nothing to read. Leave such rows "
            f"out, with filter(lambda row: row[{field!r}] is not None)"
        )
    return row


def without_surrogates(text: str) -> str:
    """JSON may hold half of a surrogate pair, which no tokenizer takes. It becomes U+FFFD."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def token_count(row: Mapping[str, Any]) -> int:
    """The length of a row's `input_ids`. It is the `size_func` that mixes or batches by tokens.

    >>> token_count({"input_ids": [5, 6, 7]})
    3
    """
    try:
        return len(row["input_ids"])
    except (IndexError, KeyError, TypeError):
        raise ElementTypeError(
            "token_count needs a row with a sequence of `input_ids`, so tokenise before it. For "
            "bare sequences of tokens, use len"
        ) from None
