"""mploader under Hugging Face's `Trainer` and Accelerate."""

from typing import TYPE_CHECKING, Any

try:
    from mploader.hf.preparing import prepare
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] not in ("accelerate", "torch"):
        raise
    raise ModuleNotFoundError(
        "mploader.hf needs torch and accelerate; run `pip install 'mploader[hf]'`", name=error.name
    ) from None

if TYPE_CHECKING:
    from mploader.hf.trainer import Trainer

__all__ = ["Trainer", "prepare"]


def __getattr__(name: str) -> Any:
    """`prepare` does not need transformers."""
    if name != "Trainer":
        raise AttributeError(f"module 'mploader.hf' has no attribute {name!r}")
    from mploader.hf.trainer import Trainer

    return Trainer
