"""Tokenising conversations, with a loss on the assistant's turns alone."""

import copy
import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from mploader.data.columns.types import Array
from mploader.data.elements.padding_roles import IGNORED
from mploader.errors import ChoiceNeeded, ElementError, ElementTypeError
from mploader.text.documents import field_of, without_surrogates
from mploader.text.encoders import encoder_of, libraries_of, load
from mploader.text.turns import Messages, Span, Turns

_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class TokenizeChat:
    """A function for `map` that tokenises a conversation with the tokenizer's chat template.

    It takes a list of messages, or a dict that holds one, and gives a dict of `input_ids` and
    `labels`. If the input has `tools`, they are passed to the template. Nothing is truncated or
    padded.

    The labels are -100 outside the assistant's turns, so that only those turns are trained on. If
    the template marks them with `{% generation %}`, its marks decide. Otherwise a turn runs from
    after its header through the token that ends it, and a template that rewrites earlier turns is
    an error.

    Args:
        tokenizer: A tokenizer of transformers or torchtitan that has a chat template. It is copied,
            so set its template and tokens first. You may also pass the name of a model on the
            Hugging Face Hub, or the path of a folder.
        field: The key under which a dict holds its messages.

    Examples:
        >>> from mploader.text import TokenizeChat
        >>> from transformers import ByT5Tokenizer
        >>> tokenizer = ByT5Tokenizer()
        >>> turn = "{{ m.role[0] }}:{{ m.content }}</s>"
        >>> tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}"
        >>> messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
        >>> TokenizeChat(tokenizer)({"messages": messages})["labels"].tolist()
        [-100, -100, -100, -100, -100, -100, 36, 1]
    """

    def __init__(self, tokenizer: Any, field: str = "messages") -> None:
        if isinstance(tokenizer, (str, os.PathLike)):
            tokenizer, _ = load(tokenizer)
        if not hasattr(tokenizer, "apply_chat_template"):
            raise TypeError(
                "TokenizeChat needs a tokenizer that can hold a chat template, as those of "
                f"transformers and torchtitan do, not a {type(tokenizer).__name__}. To load one by "
                "its name or folder, install transformers"
            )
        self._is_of_transformers = "transformers" in libraries_of(tokenizer)
        self._encoder = encoder_of(tokenizer, as_text=False)
        if self._is_of_transformers and not tokenizer.chat_template:
            raise ValueError(
                "this tokenizer has no chat template. Load that of the model's chat variant, or "
                "set tokenizer.chat_template"
            )
        self._tokenizer, self._field = copy.copy(tokenizer), field
        self._ends = tuple(sorted(self._encoder.added_tokens(only_special=False)))

    def __call__(self, row: Any) -> dict[str, Array]:
        messages, tools = _messages(field_of(row, self._field, "TokenizeChat")), _tools(row)
        text, spans = self._marked(messages, tools) or self._unmarked(messages, tools)
        self._check_tool_calls(messages, tools)
        ids, is_trained = self._encoded(text, spans)
        if not is_trained.any():
            raise ElementError(
                "this conversation has nothing to train on, since the chat template gives no turn of "
                f'the "assistant" for the roles {[message["role"] for message in messages]}. '
                "Rename the role that answers, or filter such conversations out"
            )
        return {"input_ids": ids, "labels": np.where(is_trained, ids, np.int32(IGNORED))}

    def _marked(self, messages: Messages, tools: Any) -> tuple[str, list[Span]] | None:
        if not self._is_of_transformers:
            return None
        template = self._tokenizer.get_chat_template(tools=tools)
        if not _MARK.search(template):
            return None
        # apply_chat_template gives these spans only as a mask, and only for some tokenizers.
        from transformers.utils.chat_template_utils import render_jinja_template

        (text,), (spans,) = render_jinja_template(
            [messages],
            tools=tools,
            chat_template=template,
            return_assistant_tokens_mask=True,
            **self._tokenizer.special_tokens_map,
        )
        return text, spans

    def _unmarked(self, messages: Messages, tools: Any) -> tuple[str, list[Span]]:
        turns = Turns(messages, self._renderer(tools), self._ends, self._tokenizer.eos_token or "")
        return turns.text, turns.spans()

    def _renderer(self, tools: Any) -> Callable[..., str]:
        tokenizer = self._tokenizer
        options: dict[str, Any] = {"tokenize": False}
        if not self._is_of_transformers:  # torchtitan's leaves these to its caller.
            options = {key: getattr(tokenizer, key) or "" for key in ("bos_token", "eos_token")}
        return partial(tokenizer.apply_chat_template, tools=tools, **options)

    def _check_tool_calls(self, messages: Messages, tools: Any) -> None:
        """Writes them under names of their own, since a tool's name may stand elsewhere too."""
        if not any(message.get("tool_calls") for message in messages):
            return
        renamed, names = copy.deepcopy(messages), dict[str, str]()
        for call in (call for message in renamed for call in message.get("tool_calls", ())):
            function = (call.get("function") or call) if isinstance(call, dict) else None
            if isinstance(function, dict) and function.get("name"):
                names[own := f"mploader_call_{len(names)}_"] = function["name"]
                function["name"] = own
        text = self._renderer(tools)(renamed, add_generation_prompt=False)
        if missing := [name for own, name in names.items() if own not in text]:
            raise ChoiceNeeded(
                f"the chat template leaves out the call of the tool {missing[0]!r}, so the model "
                "would not learn it. Use a template that writes `tool_calls`, or filter such "
                "conversations out"
            )

    def _encoded(self, text: str, spans: list[Span]) -> tuple[Array, Array]:
        """The ids, and whether each overlaps a span, which is transformers' rule."""
        encoder, text = self._encoder, without_surrogates(text)
        found, offsets = encoder.with_offsets(text)
        ids = np.array(found, np.int32)
        is_trained = np.zeros(len(ids), bool)
        if offsets is None:
            for start, stop in spans:
                before, through = encoder.encode(text[:start]), encoder.encode(text[:stop])
                last = _shared(ids, through)
                is_trained[_shared(ids, before) : last + (last < len(through))] = True
        else:
            starts, stops = np.array(offsets, np.int64).reshape(-1, 2).T
            for start, stop in spans:
                is_trained |= (starts < stop) & (stops > start)
        return ids, is_trained


def _shared(ids: Array, prefix: Any) -> int:
    """How many tokens both begin with."""
    count = min(len(ids), len(prefix))
    return int(np.append(ids[:count] != prefix[:count], True).argmax())


def _plain(value: Any) -> Any:
    """Tables give their lists as arrays."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    return list(map(_plain, value)) if isinstance(value, (list, tuple)) else value


def _messages(value: Any) -> Messages:
    messages = _plain(value)
    if not (
        isinstance(messages, list)
        and messages
        and all(isinstance(each, dict) and each.get("role") for each in messages)
    ):
        raise ElementTypeError(
            'TokenizeChat needs a list of one or more messages, such as {"role": "user", "content": '
            '"Hello"}. Map other layouts to that one first'
        )
    # A table gives every message every key, and templates ask whether `tool_calls` is there.
    return [
        {key: each for key, each in message.items() if each is not None} for message in messages
    ]


def _tools(row: Any) -> Any:
    """Datasets often hold their schemas as JSON, since those fit no one type of column."""
    tools = _plain(row.get("tools")) if isinstance(row, Mapping) else None
    return (json.loads(tools) if tools and isinstance(tools, str) else tools) or None
