"""One way to call the tokenizers of all libraries, whatever their truncation and padding.

A tokenizer is known by its class's module, so that no library is imported only to be ruled out.
"""

import copy
import importlib.util
import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mploader.errors import Error

_TIKTOKEN_NAME = re.compile(r"[a-z]\d+k_[a-z]+")
_END_NAMES = re.compile(r"[<\[]\W*(eos|/s|end.?of.?(text|sentence))\W*[>\]]", re.IGNORECASE)
_PROBE = "a 1."


class Encoder:
    """Text to ids. `before` and `after` are the tokens that its tokenizer puts around a text."""

    before: list[int]
    after: list[int]
    eos: int | None

    def encode(self, text: str, framed: bool = False) -> Any:
        """A list or an array. Only if `framed` has it the tokens before and after."""
        raise NotImplementedError

    def with_offsets(self, text: str) -> tuple[Any, list[tuple[int, int]] | None]:
        """The ids, and the characters that each stands for, if the library tells."""
        return self.encode(text), None

    def added_tokens(self, only_special: bool) -> dict[str, int]:
        raise NotImplementedError


def _by_text(tokens: dict[int, Any], only_special: bool) -> dict[str, int]:
    return {each.content: at for at, each in tokens.items() if each.special or not only_special}


class _Tokenizers0(Encoder):
    """Before 1.0 all settings are the tokenizer's state, so this has a copy of its own."""

    def __init__(self, tokenizer: Any, as_text: bool) -> None:
        own = type(tokenizer).from_str(tokenizer.to_str())
        own.no_truncation()
        own.no_padding()
        self.__setstate__({"_tokenizer": own, "_as_text": as_text})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._tokenizer, self._as_text = state["_tokenizer"], state["_as_text"]
        self._tokenizer.encode_special_tokens = self._as_text  # Its pickle leaves that out.
        vars(self).update(state)

    def encode(self, text: str, framed: bool = False) -> Any:
        # The only call that does not work out offsets.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=framed)[0].ids

    def with_offsets(self, text: str) -> tuple[Any, list[tuple[int, int]] | None]:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def added_tokens(self, only_special: bool) -> dict[str, int]:
        return _by_text(self._tokenizer.get_added_tokens_decoder(), only_special)


class _Tokenizers1(Encoder):
    def __init__(self, compiled: Any, as_text: bool) -> None:
        self._compiled, self._as_text = compiled, as_text

    def encode(self, text: str, framed: bool = False) -> Any:
        encoding = self._compiled.encode(
            text,
            add_special_tokens=framed,
            encode_special_tokens=self._as_text,
            padding=None,
            truncation=None,
        )
        return np.from_dlpack(encoding.ids_dlpack)

    def added_tokens(self, only_special: bool) -> dict[str, int]:
        return _by_text(self._compiled.added_tokens, only_special)


class _Tiktoken(Encoder):
    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding

    def encode(self, text: str, framed: bool = False) -> Any:
        return self._encoding.encode_to_numpy(text, disallowed_special=())

    def added_tokens(self, only_special: bool) -> dict[str, int]:
        encoding = self._encoding
        return {name: encoding.encode_single_token(name) for name in encoding.special_tokens_set}


class _InPython(Encoder):
    """One of transformers' that has no backend of tokenizers."""

    def __init__(self, tokenizer: Any, as_text: bool) -> None:
        self._tokenizer, self._as_text = copy.deepcopy(tokenizer), as_text

    def encode(self, text: str, framed: bool = False) -> Any:
        return self._tokenizer.encode(
            text, add_special_tokens=framed, split_special_tokens=self._as_text, verbose=False
        )

    def added_tokens(self, only_special: bool) -> dict[str, int]:
        return _by_text(self._tokenizer.added_tokens_decoder, only_special)


def libraries_of(tokenizer: Any) -> Collection[str]:
    return {kind.__module__.partition(".")[0] for kind in type(tokenizer).__mro__}


def _is_of_torchtitan(tokenizer: Any) -> bool:
    backend = getattr(tokenizer, "tokenizer", None)
    return "tokenizers" in libraries_of(backend) and hasattr(tokenizer, "eos_id")


def encoder_of(tokenizer: Any, *, as_text: bool) -> Encoder:
    """With `as_text`, text that spells a special token is encoded like any other text."""
    eos_token = None
    if isinstance(tokenizer, (str, os.PathLike)):
        tokenizer, eos_token = load(tokenizer)
    encoder = _plain_encoder(tokenizer, as_text)
    if _is_of_torchtitan(tokenizer):  # It adds these itself, and not through its backend.
        encoder.before, encoder.after = [tokenizer.bos_id] * (tokenizer.bos_id is not None), []
        encoder.eos = tokenizer.eos_id
    else:
        encoder.before, encoder.after = _frame(encoder)
        encoder.eos = getattr(tokenizer, "eos_token_id", None)
    if eos_token is not None:
        encoder.eos = encoder.added_tokens(only_special=False).get(eos_token)
    if encoder.eos is None:
        special = encoder.added_tokens(only_special=True)
        ends = encoder.after[-1:] or [
            special[name] for name in special if _END_NAMES.fullmatch(name)
        ]
        encoder.eos = ends[0] if len(ends) == 1 else None
    return encoder


def _plain_encoder(tokenizer: Any, as_text: bool) -> Encoder:
    libraries = libraries_of(tokenizer)
    if "tiktoken" in libraries:
        return _Tiktoken(tokenizer)
    if "transformers" in libraries and hasattr(tokenizer, "eos_token_id"):
        if not hasattr(tokenizer, "backend_tokenizer"):
            return _InPython(tokenizer, as_text)
        # Workers then need not import transformers, which takes seconds.
        return _plain_encoder(tokenizer.backend_tokenizer, as_text)
    if _is_of_torchtitan(tokenizer):
        return _plain_encoder(tokenizer.tokenizer, as_text)
    if "tokenizers" not in libraries or not type(tokenizer).__name__.endswith("Tokenizer"):
        raise TypeError(
            "tokenizer must be one of transformers, tokenizers, tiktoken or torchtitan, or a name, "
            f"not a {type(tokenizer).__name__}. Of a processor, pass its `tokenizer`"
        )
    tokenizer = getattr(tokenizer, "_tokenizer", tokenizer)  # As in ByteLevelBPETokenizer.
    if getattr(getattr(tokenizer, "model", None), "dropout", None):
        raise ValueError(
            "this tokenizer has BPE dropout, which cannot be seeded, so its ids would differ from "
            "run to run. Set its model's `dropout` to None"
        )
    if hasattr(tokenizer, "no_truncation"):
        return _Tokenizers0(tokenizer, as_text)
    return _Tokenizers1(
        tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer, as_text
    )


def _frame(encoder: Encoder) -> tuple[list[int], list[int]]:
    """The tokens that it puts before a text, and after it."""
    if not len(encoder.encode("", framed=True)):
        return [], []
    bare, framed = (list(map(int, encoder.encode(_PROBE, each))) for each in (False, True))
    start = next(at for at in range(len(framed)) if framed[at : at + len(bare)] == bare)
    return framed[:start], framed[start + len(bare) :]


def load(name: Any) -> tuple[Any, str | None]:
    """The tokenizer of a name or a path; and its end token, where the object does not know that."""
    name, path = os.fspath(name), Path(name)
    if _TIKTOKEN_NAME.fullmatch(name) and not path.exists():
        return _library("tiktoken", name).get_encoding(name), None
    if not path.is_file() and importlib.util.find_spec("transformers") is not None:
        return _library("transformers", name).AutoTokenizer.from_pretrained(name), None
    kind, config = _library("tokenizers", name).Tokenizer, path / "tokenizer_config.json"
    if path.is_file():
        tokenizer, config = kind.from_file(name), path.with_name(config.name)
    elif path.is_dir():
        tokenizer = kind.from_file(str(path / "tokenizer.json"))
    else:
        tokenizer, hub = kind.from_pretrained(name), _library("huggingface_hub", name)
        with suppress(hub.errors.EntryNotFoundError):
            config = Path(hub.hf_hub_download(name, config.name))
    token = json.loads(config.read_bytes()).get("eos_token") if config.is_file() else None
    return tokenizer, token["content"] if isinstance(token, dict) else token


def _library(package: str, name: str) -> Any:
    if importlib.util.find_spec(package) is None:
        raise Error(f"loading the tokenizer {name!r} needs {package}; run `pip install {package}`")
    return importlib.import_module(package)
