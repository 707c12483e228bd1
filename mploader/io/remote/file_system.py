"""Which of fsspec's file systems a URL names."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote

from mploader.errors import SourceError
from mploader.io.remote.access import current
from mploader.io.remote.retries import persisting

Options = dict[str, Any] | None
_WEB = ("http", "https")
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_PACKAGES |= {"http": "aiohttp", "https": "aiohttp", "hf": "huggingface_hub"}
_HUB = "huggingface_hub.hf_file_system.HfFileSystem"
_REPOSITORY = re.compile(
    r"(?:(dataset|space|model)s/)?((?!buckets/|kernels/)[\w.-]+/[\w.-]+)"
    r"(?:@(refs/(?:pr/\d+|convert/[\w.-]+)|[^/]+))?(?=/|\Z)"
)


class Repository(NamedTuple):
    """One on the Hugging Face Hub."""

    root: str
    """How the paths of its files begin."""
    kind: str
    name: str
    revision: str
    commit: str | None = None
    """That at which its files were found. With none, they are read wherever the revision is then."""

    @property
    def prefix(self) -> str:
        return "" if self.kind == "model" else f"{self.kind}s/"

    @property
    def is_fixed(self) -> bool:
        return bool(self.commit or re.fullmatch("[0-9a-f]{40}", self.revision))

    def name_of(self, path: str) -> str:
        return path.removeprefix(self.root).lstrip("/")


@dataclass(frozen=True)
class FileSystem:
    """How to make a file system. The object itself may hold connections, which no fork can use."""

    kind: Any
    args: tuple[Any, ...] = field(repr=False)
    options: dict[str, Any] = field(repr=False)
    repository: Repository | None = None

    @classmethod
    def of(cls, url: str, options: Options) -> tuple[FileSystem, str]:
        from fsspec.implementations.local import LocalFileSystem, make_path_posix

        if "://" not in url:  # To fsspec, a "::" in a name would chain two URLs.
            return cls(LocalFileSystem, (), {}), make_path_posix(os.path.join(".", url))
        # The file system of an archive fetches its index as it is made.
        fs, path = persisting(lambda _: _resolved(url, options or {}), current(), url, False)
        kind = type(fs)
        if f"{kind.__module__}.{kind.__name__}" == _HUB and (found := _REPOSITORY.match(path)):
            own = Repository(found[0], found[1] or "model", found[2], unquote(found[3] or "main"))
            # Workers on other machines must ask the same Hub.
            endpoint = {"endpoint": fs.endpoint.rstrip("/")}
            return cls(kind, fs.storage_args, fs.storage_options | endpoint, own), path
        return cls(kind, fs.storage_args, fs.storage_options), path

    @property
    def fs(self) -> Any:
        return self.kind(*self.args, **self.options)

    def private_fs(self, **options: Any) -> Any:
        """An instance with further options, which fsspec gives to nobody else."""
        return self.kind(*self.args, **self.options | options | {"skip_instance_cache": True})

    @property
    def is_local(self) -> bool:
        """A subclass may well change what it reads, so it does not count."""
        from fsspec.implementations.local import LocalFileSystem

        return self.kind is LocalFileSystem

    @property
    def protocols(self) -> set[str]:
        protocol = self.kind.protocol
        return {protocol} if isinstance(protocol, str) else set(protocol)

    def url_of(self, path: str) -> str:
        protocol = self.kind.protocol
        return (
            path
            if "://" in path
            else f"{protocol if isinstance(protocol, str) else protocol[0]}://{path}"
        )

    def exact_url_of(self, path: str) -> str:
        """With the commit at which it is read, if it has one."""
        if (own := self.repository) is None or own.commit is None:
            return self.url_of(path)
        return self.url_of(f"{own.prefix}{own.name}@{own.commit}/{own.name_of(path)}")


def _resolved(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    import fsspec

    scheme = url.partition("://")[0]
    try:
        if scheme in _WEB:  # It is the end of any chain, so a "::" in it is its own.
            return fsspec.url_to_fs(f"{scheme}://", **options)[0], url
        if (last := url.rpartition("::")[2].partition("://")[0]) in _WEB:
            from mploader.io.remote.exact_urls import with_exact_urls

            options = options | {last: with_exact_urls(options.get(last, {}))}
        fs, path = fsspec.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        advice = f"; run `pip install {_PACKAGES[scheme]}`" if scheme in _PACKAGES else ""
        raise SourceError(f"cannot open {url}: {error}{advice}") from None
    return fs, path
