"""Lightning calls one of these for each Trainer that is made, in any job of the environment.

So this module stands outside the package: a job that has not imported mploader gets no callback, and
imports nothing more.
"""

import sys
from typing import Any


def for_lightning() -> list[Any]:
    if "mploader" not in sys.modules:
        return []
    from mploader.lightning.for_lightning import ExactResume

    return [ExactResume()]


def for_pytorch_lightning() -> list[Any]:
    if "mploader" not in sys.modules:
        return []
    from mploader.lightning.for_pytorch_lightning import ExactResume

    return [ExactResume()]
