"""Single requests to a store, with no retries."""

import os

from mploader.io.remote.file_system import FileSystem, Repository
from mploader.io.remote.services.gcs import Gcs
from mploader.io.remote.services.generic import Body, Service
from mploader.io.remote.services.http import Http
from mploader.io.remote.services.hub import Hub
from mploader.io.remote.services.s3 import S3
from mploader.io.remote.versions import Entry

__all__ = ["Body", "Entry", "service_of"]

# By exact class, since a subclass may well change what it reads.
_KINDS: dict[str, type[Service]] = {
    "fsspec.implementations.http.HTTPFileSystem": Http,
    "s3fs.core.S3FileSystem": S3,
    "gcsfs.core.GCSFileSystem": Gcs,
    "gcsfs.extended_gcsfs.ExtendedGcsFileSystem": Gcs,
}
_services: dict[tuple[int, str, Repository | None], Service] = {}
"""By process too. A fork keeps its parent's, since to close them would disturb the parent."""


def service_of(system: FileSystem) -> Service:
    from fsspec.utils import tokenize

    token = tokenize(system.kind, system.args, sorted(system.options.items()))
    key = os.getpid(), token, system.repository
    if (service := _services.get(key)) is None:
        kind = _KINDS.get(f"{system.kind.__module__}.{system.kind.__name__}", Service)
        service = _services.setdefault(key, (kind if system.repository is None else Hub)(system))
    return service
