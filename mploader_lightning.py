"""Lightning calls one of these for each Trainer that is made, in any job of the environment.

A job may first import mploader in `train_dataloader`, when its callbacks are settled, so every Trainer
gets this one. It stands outside the package, and does nothing until the job or its checkpoint has a use
for mploader: other jobs import nothing more.
"""

import functools
import importlib
import sys
from typing import Any

STATE_KEY = "mploader"
"""Where a checkpoint has the loaders' states."""


class _Hooks:
    """Passes Lightning's calls on to `mploader.lightning.resume`."""

    _package: str
    _resuming: Any = None

    def _pass_on(self, hook: str, *arguments: Any, is_needed: bool = False) -> None:
        if self._resuming is None and (is_needed or "mploader" in sys.modules):
            from mploader.lightning.resume import hooks_for

            self._resuming = hooks_for(self._package.partition(".")[0])
        if hasattr(self._resuming, hook):
            getattr(self._resuming, hook)(*arguments)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        # This comes before `train_dataloader`.
        is_ours = STATE_KEY in checkpoint and trainer.state.fn == "fit"
        self._pass_on("on_load_checkpoint", trainer, module, checkpoint, is_needed=is_ours)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._pass_on("on_save_checkpoint", trainer, module, checkpoint)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._pass_on("on_train_start", trainer, module)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._pass_on("on_train_epoch_start", trainer, module)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._pass_on("on_train_batch_start", trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._pass_on("on_train_epoch_end", trainer, module)

    def on_exception(self, *_: Any) -> None:
        self._pass_on("on_exception")

    def __reduce__(self) -> tuple[Any, ...]:
        """Strategies that spawn pickle the Trainer, and this class has no name to import it by."""
        return _callback, (self._package,), vars(self)


@functools.cache
def _callback_class(package: str) -> type:
    base = importlib.import_module(package).Callback
    return type("ExactResume", (_Hooks, base), {"_package": package})


def _callback(package: str) -> Any:
    return _callback_class(package)()


def for_lightning() -> list[Any]:
    return [_callback("lightning.pytorch")]


def for_pytorch_lightning() -> list[Any]:
    return [_callback("pytorch_lightning")]
