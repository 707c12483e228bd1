"""The mark for tests that resize images."""

import platform
from importlib.util import find_spec

import pytest

needs_resizer = pytest.mark.hardware(
    platform.machine() != "aarch64" or find_spec("cykooz_resizer") is not None,
    reason="cykooz-resizer has no wheel for Linux on ARM",
)
