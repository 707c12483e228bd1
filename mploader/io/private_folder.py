"""A folder under a common one, such as /tmp, that no other user can read or write."""

import os
import stat
from pathlib import Path

from mploader.errors import Error


def private_folder(path: Path, advice: str) -> Path:
    """Makes it, or checks the one that is there."""
    try:
        path.mkdir(mode=0o700, exist_ok=True)
        status = path.lstat()
    except OSError as error:
        raise Error(f"cannot use {path}: {error.strerror}; {advice}") from None
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise Error(f"{path} must be a folder of your own with mode 700; or {advice}")
    return path
