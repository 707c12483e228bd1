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
    """A function for `map` that tokenises a document, and gives `{"input_ids": array}` in int32.

    It takes a string, or a dict that holds one. A document is never truncated or padded, whatever
    the tokenizer's settings. If the text spells a special token, that is tokenised as ordinary
    text.

    Args:
        tokenizer: A tokenizer of transformers, tokenizers, tiktoken or torchtitan. It is copied, so
            add any tokens to it first. You may also pass the name of a model on the Hugging Face
            Hub or of a tiktoken encoding, or the path of a folder or a `tokenizer.json`.
        field: The key under which a dict holds its text.
        eos: True ends each document with the tokenizer's end token, and an integer ends it with
            that id. The token comes once, even if the tokenizer adds it too. With False, a document
            has only the special tokens that the tokenizer adds.

    Examples:
        >>> from mploader.text import Tokenize
        >>> from tokenizers import Tokenizer, models
        >>> letters = Tokenizer(models.BPE({"<eos>": 0, "a": 1, "b": 2}, []))
        >>> list(Dataset.from_source([{"text": "abba"}]).map(Tokenize(letters, eos=0)))
        [{'input_ids': array([1, 2, 2, 1, 0], dtype=int32)}]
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
    """Returns the number of tokens in a tokenised document.

    Pass it as the `size_func` of `sample_from_datasets` or `batch_by_size`, to mix or batch by
    tokens.

    Args:
        row: A dict with `input_ids`, as `Tokenize` and `TokenizeChat` give it.

    Examples:
        >>> from mploader.text import token_count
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
