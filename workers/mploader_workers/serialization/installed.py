"""Telling installed libraries from the user's own code."""

import functools
import glob
import os
import site
import sys
import sysconfig


def is_installed(path: str) -> bool:
    """Whether a file is in the standard library, or in a folder that packages are installed into."""
    return path.startswith(_library_folders(tuple(e for e in sys.path if isinstance(e, str))))


@functools.lru_cache(1)
def _library_folders(search_path: tuple[str, ...]) -> tuple[str, ...]:
    """Those of `site`, and any other that holds a package's metadata, as under module systems."""
    own = {os.getcwd(), *map(os.path.abspath, search_path[:1])}
    others = set(map(os.path.abspath, search_path)) - own
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    folders += [folder for folder in others if glob.glob("*.dist-info", root_dir=folder)]
    return tuple(os.path.join(folder, "") for folder in folders)
