"""Accelerate in the test's own process."""

import contextlib

from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState


@contextlib.contextmanager
def accelerator():
    """Accelerate keeps its settings in globals, which later tests must not find."""
    try:
        yield Accelerator(cpu=True)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
