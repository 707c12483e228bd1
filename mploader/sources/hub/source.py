"""`from_hub`."""

import dataclasses
import importlib.metadata
import json
import re
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from mploader.errors import SourceError
from mploader.io.damage import reaching, require
from mploader.io.files import File
from mploader.io.globbing import Found, as_files
from mploader.io.remote.commits import at_its_commit, hub_of
from mploader.io.remote.file_system import FileSystem
from mploader.io.remote.hub_cache import kept
from mploader.sources.file_source import FileSource, Versioned
from mploader.sources.hub.builders import Split, source_of
from mploader.sources.hub.resolution import Resolved, resolve

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PURPOSE = "'mploader[hub]'", "from_hub"


class HubDataset(NamedTuple):
    """The arguments of `from_hub`."""

    repo: str
    config: str | None
    split: str
    revision: str | None
    columns: tuple[str, ...] | None

    def source(self, commit: str | None = None) -> FileSource:
        """At `commit`, or else at that of its revision."""
        if not _NAME.fullmatch(self.repo):
            raise ValueError(
                f'repo must be a name such as "org/dataset", not {self.repo!r}. The config, split '
                "and revision are arguments of their own. Give an hf:// path or a local folder to "
                "a source such as from_parquet or from_arrow"
            )
        require("huggingface_hub", *_PURPOSE)
        url, revision = f"hf://datasets/{self.repo}", commit or self.revision
        with reaching(url):
            at = f"@{quote(revision, safe='')}" if revision else ""
            system = at_its_commit(FileSystem.of(url + at, None)[0], None)
            assert system.repository is not None
            # The revision is left out of paths, so that a cached file outlasts a commit.
            repository = system.repository._replace(root=f"datasets/{self.repo}")
            system, commit = dataclasses.replace(system, repository=repository), repository.commit
            found = {
                repository.name_of(path): Found(path, system, path, entry)
                for entries in hub_of(system).folders().values()
                for path, entry in entries.items()
                if not entry.is_folder
            }
            key = system.options["endpoint"], self[:3], commit, _version_of_datasets()
            make = partial(self._resolved, f"{url}@{commit}", found)
            resolved = Resolved(*json.loads(kept("split", key, make)))
            is_packed = resolved.format not in ("parquet", "arrow")
            files = as_files(
                [found[name] for name in resolved.files], "infer" if is_packed else None
            )
            label = self.repo if self.config is None else f"{self.repo}/{self.config}"
            source: FileSource = source_of(Split(resolved, files, self.columns, label))
        name = f"{label}, split {self.split}, revision {self.revision or 'main'}"
        return dataclasses.replace(source, hub=Versioned(name, str(commit), self.source))

    def _resolved(self, url: str, found: dict[str, Found]) -> bytes:
        def read(name: str) -> bytes:
            file: File = as_files([found[name]], None)[0]
            return file.read_ranges([0], [file.size])[0]

        return json.dumps(resolve(url, found, read, self.config, self.split), default=str).encode()


def _version_of_datasets() -> str:
    """It takes seconds to import, and most ranks need only what another has found with it."""
    try:
        return importlib.metadata.version("datasets")
    except importlib.metadata.PackageNotFoundError:
        raise SourceError("from_hub needs datasets; run `pip install 'mploader[hub]'`") from None
