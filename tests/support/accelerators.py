"""Accelerate in the test's own process."""

import contextlib

from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState


def forget_settings():
    """Accelerate keeps its settings in globals, which later tests must not find."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@contextlib.contextmanager
def accelerator():
    try:
        yield Accelerator(cpu=True)
    finally:
        forget_settings()
