"""mploader under Hugging Face's `Trainer` and Accelerate."""

from typing import TYPE_CHECKING, Any

from mploader.hf.preparing import prepare

if TYPE_CHECKING:
    from mploader.hf.trainer import Trainer

__all__ = ["Trainer", "prepare"]


def __getattr__(name: str) -> Any:
    """`prepare` does not need transformers."""
    if name != "Trainer":
        raise AttributeError(f"module 'mploader.hf' has no attribute {name!r}")
    from mploader.hf.trainer import Trainer

    return Trainer
