"""Finding all of a source's files on the Hub at one commit, and reading them there."""

import dataclasses
import threading
from typing import cast

from mploader.io.remote.file_system import FileSystem, Options
from mploader.io.remote.services import service_of
from mploader.io.remote.services.hub import Hub


class _AtOneCommit(dict[str, object]):
    """A user's `storage_options`, with the commit at which each revision has been found."""

    def __init__(self, options: Options) -> None:
        super().__init__(options or {})
        self.commits: dict[str, str] = {}
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


def at_one_commit(options: Options) -> Options:
    """All that is matched with the result is at the same commit, however often the branch moves."""
    return options if isinstance(options, _AtOneCommit) else _AtOneCommit(options)


def at_its_commit(system: FileSystem, options: Options) -> FileSystem:
    """For a repository on the Hub, the file system of one commit, which has been listed."""
    if (repository := system.repository) is None:
        return system
    known = cast(_AtOneCommit, at_one_commit(options))
    with known.lock:
        if (commit := known.commits.get(repository.root)) is None:
            commit = known.commits[repository.root] = hub_of(system).commit_now()
        system = dataclasses.replace(system, repository=repository._replace(commit=commit))
        hub_of(system).folders()
    return system


def hub_of(system: FileSystem) -> Hub:
    return cast(Hub, service_of(system))
