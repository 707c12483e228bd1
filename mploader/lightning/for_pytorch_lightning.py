"""The callback, for the package `pytorch_lightning`."""

from pytorch_lightning import Callback

from mploader.lightning.resume import Resuming


class ExactResume(Resuming, Callback):  # type: ignore[misc]
    pass
