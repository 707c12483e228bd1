"""What the processes of one user on a machine have learned of the Hub, so that only one has to ask.

It holds what cannot change at a commit, such as its listing, and no data but Parquet's footers.
"""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from mploader.io.remote.disk_cache import DiskCache, entry_name

_MOST_BYTES = 2 << 30


@cache
def _cache_in(folder: str) -> DiskCache:
    with suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    # Clusters often mount Hugging Face's cache read-only.
    return DiskCache(folder if os.access(folder, os.W_OK) else tempfile.gettempdir(), _MOST_BYTES)


def hub_cache() -> DiskCache:
    from huggingface_hub import constants

    return _cache_in(str(constants.HF_ASSETS_CACHE))


def kept(kind: str, key: object, make: Callable[[], bytes]) -> bytes:
    """Others wait while one makes it. `make` may ask for entries of another `kind`."""
    folder, name = hub_cache(), entry_name(kind, key)
    if (content := folder.get(name)) is None:
        with folder.making(kind, name):
            if (content := folder.get(name)) is None:
                folder.put(name, content := make())
    return content
