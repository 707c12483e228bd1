"""Finding the assistant's turns in the text of a chat template that does not mark them.

A turn starts where the prompt for it ends, and stops where the conversation up to it does. That holds
only if both of those texts begin the whole conversation's, which is checked for every turn.
"""

from collections.abc import Callable
from typing import Any

from mploader.errors import ChoiceNeeded

Messages = list[dict[str, Any]]
Span = tuple[int, int]
"""A range of characters."""

_PROBE = "MPLOADERPROBE"


class Turns:
    """`render` is the template, and `ends` are the texts of the tokens that may end a turn."""

    def __init__(
        self, messages: Messages, render: Callable[..., str], ends: tuple[str, ...], eos: str
    ) -> None:
        self._messages, self._render, self._ends, self._eos = messages, render, ends, eos
        self._roles, self._writes_prompts = [message["role"] for message in messages], False
        self.text = self._through(len(messages))

    def spans(self) -> list[Span]:
        return [self._span(index) for index, role in enumerate(self._roles) if role == "assistant"]

    def _through(self, count: int, prompt: bool = False) -> str:
        return self._render(self._messages[:count], add_generation_prompt=prompt)

    def _span(self, index: int) -> Span:
        prompt = self._prompt(index)
        if not self.text.startswith(prompt):
            raise _refusal(index, "the prompt for it is not how the whole conversation begins")
        is_last = index + 1 == len(self._messages)
        through = self._trimmed(self.text if is_last else self._through(index + 1))
        if not self.text.startswith(through) and self._closes_with_eos():
            through = self._trimmed(through.removesuffix(self._eos))
        if not self.text.startswith(through) or len(through) < len(prompt):
            raise _refusal(index, "it is written differently once other messages follow")
        return len(prompt), len(through)

    def _prompt(self, index: int) -> str:
        """What the model is given when it is to write this message."""
        if index:
            prompt = self._through(index, prompt=True)
            self._writes_prompts = self._writes_prompts or prompt != self._through(index)
            if self._writes_prompts:
                return prompt
        # The template ignores add_generation_prompt, so the header is all that precedes a content.
        has_parts = isinstance(self._messages[index].get("content"), list)
        content = [{"type": "text", "text": _PROBE}] if has_parts else _PROBE
        probed = [*self._messages[:index], {"role": "assistant", "content": content}]
        header, found, tail = self._render(probed, add_generation_prompt=False).partition(_PROBE)
        if not found:
            raise _refusal(index, "its content is left out")
        if "assistant" in tail.lower() and header.endswith(
            tail[tail.lower().rindex("assistant") :]
        ):
            raise _refusal(index, "the header of another turn follows it")
        return header.rstrip(" ")  # A space is part of the first word's token.

    def _trimmed(self, text: str) -> str:
        """The model stops at the token that ends its turn, and never writes the line break after it."""
        stripped = text.rstrip()
        return stripped if stripped.endswith(self._ends) else text

    def _closes_with_eos(self) -> bool:
        """Whether the template ends any conversation with an EOS that is part of no turn."""
        count = self._roles.index("user") + 1 if "user" in self._roles else len(self._roles)
        closed, prompt = self._through(count).rstrip(), self._through(count, prompt=True)
        return closed.endswith(self._eos) and not prompt.startswith(closed)


def _refusal(index: int, reason: str) -> ChoiceNeeded:
    return ChoiceNeeded(
        f"TokenizeChat cannot tell which tokens are the assistant's in message {index}: by this chat "
        f"template, {reason}. Templates that drop earlier reasoning or move the system prompt do "
        "that. Set tokenizer.chat_template to one that leaves earlier turns as they are, or put "
        "{% generation %} and {% endgeneration %} around the assistant's part of it"
    )
