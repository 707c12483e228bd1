"""Which of fsspec's file systems a URL names."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from mploader.errors import SourceError
from mploader.io.remote.access import current
from mploader.io.remote.retries import persisting

Options = dict[str, Any] | None
_WEB = ("http", "https")
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_PACKAGES |= {"http": "aiohttp", "https": "aiohttp", "hf": "huggingface_hub"}


@dataclass(frozen=True)
class FileSystem:
    """How to make a file system. The object itself may hold connections, which no fork can use."""

    kind: Any
    args: tuple[Any, ...] = field(repr=False)
    options: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, url: str, options: Options) -> tuple[FileSystem, str]:
        from fsspec.implementations.local import LocalFileSystem, make_path_posix

        if "://" not in url:  # To fsspec, a "::" in a name would chain two URLs.
            return cls(LocalFileSystem, (), {}), make_path_posix(os.path.join(".", url))
        # The file system of an archive fetches its index as it is made.
        fs, path = persisting(lambda _: _resolved(url, options or {}), current(), url, False)
        return cls(type(fs), fs.storage_args, fs.storage_options), path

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
