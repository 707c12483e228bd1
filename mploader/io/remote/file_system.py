"""Which of fsspec's file systems a URL names."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from mploader.errors import SourceError

Options = dict[str, Any] | None


@dataclass(frozen=True)
class FileSystem:
    """How to make a file system. The object itself may hold connections, which no fork can use."""

    kind: Any
    args: tuple[Any, ...]
    options: dict[str, Any]

    @classmethod
    def of(cls, url: str, options: Options) -> tuple[FileSystem, str]:
        import fsspec
        from fsspec.implementations.local import LocalFileSystem, make_path_posix

        if "://" not in url:  # To fsspec, a "::" in a name would chain two URLs.
            return cls(LocalFileSystem, (), {}), make_path_posix(os.path.join(".", url))
        try:
            fs, path = fsspec.url_to_fs(url, **(options or {}))
        except (ImportError, ValueError) as error:
            package = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
            package |= {"http": "aiohttp", "https": "aiohttp", "hf": "huggingface_hub"}
            scheme = url.partition("://")[0]
            advice = f"; run `pip install {package[scheme]}`" if scheme in package else ""
            raise SourceError(f"cannot open {url}: {error}{advice}") from None
        return cls(type(fs), fs.storage_args, fs.storage_options), path

    @property
    def fs(self) -> Any:
        return self.kind(*self.args, **self.options)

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
