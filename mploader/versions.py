"""The oldest releases that we work with, of the libraries that users bring.

pip cannot see to these, so each is checked where a feature needs it, and never for a mere import.
`scripts/test-lowest` installs them.
"""

import functools
import re
import sys

from mploader.errors import OldLibrary

LOWEST = {
    "jax": "0.4.35",
    "lightning": "2.5.5",
    "pytorch_lightning": "2.5.5",
    "scipy": "1.15",
    "torch": "2.6",
}


@functools.cache
def _numbers(version: str) -> tuple[int, ...]:
    """A vendor's build such as "2.6.0a0+df5bbc0" counts as the release that it names."""
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))


def is_older(package: str, version: str) -> bool:
    """`package` has been imported."""
    return _numbers(sys.modules[package].__version__) < _numbers(version)


def require(package: str, feature: str) -> None:
    if is_older(package, lowest := LOWEST[package]):
        raise OldLibrary(
            f"{feature} needs {package} {lowest} or newer, and this is "
            f"{sys.modules[package].__version__}; run `pip install '{package}>={lowest}'`"
        )
