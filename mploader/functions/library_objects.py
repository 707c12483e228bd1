"""Reductions for the objects of libraries whose own pickles do not give them back."""

import sys
from typing import Any


def reduce_library_object(value: Any) -> Any:
    """Like `Pickler.reducer_override`."""
    kind, jinja = type(value), sys.modules.get("jinja2.environment")
    if jinja is not None and issubclass(kind, (jinja.Template, jinja.Environment)):
        # A template's `__new__` wants the source, which it has not kept. It needs only its compiled
        # functions, and those go by value. An environment's cache has weak references for keys.
        state = vars(value)
        if issubclass(kind, jinja.Environment):
            state = state | {"cache": jinja.copy_cache(value.cache)}
        return object.__new__, (kind,), state
    if kind.__module__ == "tokenizers" and getattr(value, "encode_special_tokens", False):
        return _encoding_special_tokens, (kind, value.to_str())
    return NotImplemented


def _encoding_special_tokens(kind: Any, json: str) -> Any:
    tokenizer = kind.from_str(json)
    tokenizer.encode_special_tokens = True
    return tokenizer
