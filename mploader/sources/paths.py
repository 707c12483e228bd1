"""From the patterns that users give to the files that they mean."""

from __future__ import annotations

import glob
import os
from typing import Any

from mploader.core.errors import SourceError


def expand(patterns: Any) -> list[str]:
    """The files of each pattern in turn, sorted within it."""
    if isinstance(patterns, (str, bytes, os.PathLike)):
        patterns = [patterns]
    paths = [path for pattern in patterns for path in _matches(os.fsdecode(pattern))]
    if not paths:
        raise SourceError("the list of files is empty")
    return paths


def _matches(pattern: str) -> list[str]:
    pattern = os.path.expanduser(pattern)
    found = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    files = sorted({path for path in found if not os.path.isdir(path)})
    if not files:
        raise SourceError(f"no file matches {pattern!r}")
    return files
