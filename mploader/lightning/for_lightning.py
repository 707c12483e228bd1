"""The callback, for the package `lightning`."""

from lightning.pytorch import Callback

from mploader.lightning.resume import Resuming


class ExactResume(Resuming, Callback):  # type: ignore[misc]
    pass
