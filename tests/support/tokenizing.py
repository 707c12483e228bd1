"""A small tokenizer, and what it is trained on. No framework is imported."""

import functools

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL = ["<s>", "<|endoftext|>", "<|start|>", "<|end|>", "<|call|>"]
BOS, EOS, START, END, CALL = range(len(SPECIAL))
WORDS = "the a cat dog sat ran on under mat hill user assistant system tool yes no 1 2 é".split(" ")  # noqa: SIM905


def sentences(count, most=30, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(1, most))) for _ in range(count)]


@functools.cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(sentences(200), trainer)
    return tokenizer.to_str()


def small_bpe():
    """A new one each time, so that a test may change it."""
    return Tokenizer.from_str(_trained())


class TitanLike:
    """The interface of torchtitan's tokenizer, which holds its chat template compiled."""

    bos_id, eos_id, bos_token, eos_token = BOS, EOS, *SPECIAL[:2]

    def __init__(self, template=""):
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
        environment.filters["shout"] = lambda text: text.upper()
        self.tokenizer, self._template = small_bpe(), environment.from_string(template)

    def apply_chat_template(self, messages, **variables):
        return self._template.render(messages=messages, **variables)
