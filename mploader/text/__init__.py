"""From documents and conversations to batches that a language model trains on."""

from mploader.text.causal_lm import to_causal_lm
from mploader.text.chat import TokenizeChat
from mploader.text.documents import Tokenize, token_count

__all__ = ["Tokenize", "TokenizeChat", "to_causal_lm", "token_count"]
