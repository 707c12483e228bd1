"""A repository on the Hugging Face Hub.

The Hub allows few calls of its API, so a commit is listed once on a machine, and all else goes to its
*resolver*: the address of a file, which answers with the bytes or redirects to a signed URL.
"""

import json
import re
import threading
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

from mploader.errors import SourceError, transport_error
from mploader.io.damage import require
from mploader.io.remote.access import Access, current
from mploader.io.remote.disk_cache import entry_name
from mploader.io.remote.file_system import FileSystem, Repository
from mploader.io.remote.hub_cache import hub_cache, kept
from mploader.io.remote.retries import StatusError, persisting
from mploader.io.remote.services.generic import Body, Page
from mploader.io.remote.services.http import Http
from mploader.io.remote.services.streaming import extent, range_header
from mploader.io.remote.versions import Entry, version_in

COMMIT = re.compile(r"[0-9a-f]{40}")
_MOST_SIGNED_URLS = 4096
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"


class MissingRevision(SourceError):
    _in_transport = True


class Hub(Http):
    def __init__(self, system: FileSystem) -> None:
        assert system.repository is not None
        self._repository: Repository = system.repository
        self._endpoint, self._token = system.options["endpoint"], system.options.get("token")
        super().__init__(system)
        self._signed: dict[str, str] = {}
        """Where the resolver has sent us for each file. Requests there count against no limit."""
        self._folders: dict[str, dict[str, Entry]] | None = None
        self._listing = threading.Lock()

    def _new_fs(self) -> Any:
        require("aiohttp", "aiohttp", "hf://")
        from fsspec.implementations.http import HTTPFileSystem

        from mploader.io.remote.exact_urls import with_exact_urls

        # aiohttp's own way to find a proxy would also let ~/.netrc clash with the token.
        url = urlsplit(self._endpoint)
        proxy = None if proxy_bypass(url.netloc) else getproxies().get(url.scheme)
        return HTTPFileSystem(**with_exact_urls({"proxy": proxy}), skip_instance_cache=True)

    @property
    def fs(self) -> Any:
        return self._system.fs

    @property
    def _url(self) -> str:
        return self._system.url_of(self._repository.root)

    def _resolve(self, method: str, name: str, headers: dict[str, str], timeout: float) -> Any:
        """aiohttp leaves the token out of a redirect to another host."""
        from huggingface_hub.utils import get_token_to_send

        self._check_online(f"{self._url}/{name}")
        own = self._repository
        revision = own.commit or quote(own.revision, safe="")
        url = f"{self._endpoint}/{own.prefix}{own.name}/resolve/{revision}/{quote(name)}"
        if token := get_token_to_send(self._token):
            headers = headers | {"Authorization": f"Bearer {token}"}
        try:
            return self._run(self._request(method, url, headers), timeout)
        except StatusError as error:
            if refusal := self._refusal(error, bool(token)):
                raise refusal from None
            raise

    def _check_online(self, url: str) -> None:
        if _is_offline():
            raise transport_error(
                f"{url}: HF_HUB_OFFLINE is set, and this machine has not kept it. Unset that; or "
                "first read the dataset once with MPLOADER_CACHE_DIR set, and keep that set"
            )

    def _refusal(self, error: StatusError, has_token: bool) -> SourceError | None:
        own, code = self._repository, error.headers.get("X-Error-Code")
        page = f"{self._endpoint}/{own.prefix}{own.name}"
        if code == "RevisionNotFound":
            return MissingRevision(
                f"{self._url}: it has no revision {own.commit or own.revision!r}. Name a branch, a "
                f"tag or a commit from those at {page}"
            )
        if code == "GatedRepo":
            then = "with the account of your token" if has_token else f"and then {_LOG_IN}"
            reason = f"it is gated. Ask for access at {page} {then}"
        elif code == "RepoNotFound" or error.status == 401:
            reason = "there is no such repository, or it is private. Check its name, and " + (
                "that your token is valid and may read it" if has_token else _LOG_IN
            )
        else:
            return None
        return transport_error(f"{self._url}: {reason}")

    def open(self, path: str, start: int, end: int | None, timeout: float) -> Body:
        name, headers = self._repository.name_of(path), range_header(start, end)
        response = None
        if (signed := self._signed.get(name)) is not None:
            try:
                response = self._run(self._request("GET", signed, headers), timeout)
            except StatusError:  # Stores tell of an expired signature with various statuses.
                self._signed.pop(name, None)
        if response is None:
            response = self._resolve("GET", name, headers, timeout)
            is_elsewhere = not str(response.url).startswith(f"{self._endpoint}/")
            if response.history and is_elsewhere and self._repository.is_fixed:
                if len(self._signed) >= _MOST_SIGNED_URLS:
                    self._signed.clear()
                self._signed[name] = str(response.url)
        start, entry = extent(response.status, response.headers, start)
        encoding = response.headers.get("content-encoding", "")
        version = version_in({"etag": _hash_in(response, self._endpoint)}, encoding)
        entry = entry._replace(version=version)
        return self._body(start, entry, response.content.read, response.close)

    def stat(self, path: str, timeout: float) -> Entry:
        """A process that has not listed the repository asks the resolver, which knows no folders."""
        if self._folders is None:
            return self._stat_by_reading(path, timeout)
        if (path := path.rstrip("/")) in self._folders:
            return Entry(0, None, True)
        if (entry := self._folders.get(path.rpartition("/")[0], {}).get(path)) is None:
            raise FileNotFoundError(path)
        return entry

    def list(self, path: str, timeout: float, page: str | None = None) -> Page:
        folders = self.folders() if self._repository.commit else self._listed(self.commit_now())
        return Page(folders.get(path.rstrip("/"), {}))

    def commit_now(self) -> str:
        """That of its revision. This also finds out whether the user may read the repository."""
        own, access = self._repository, current()
        name = entry_name("commit", self._endpoint, own.prefix, own.name, own.revision)
        if not _is_offline():
            commit = persisting(self._ask_for_commit, access, self._url, True)
            if hub_cache().get(name) != commit.encode():
                with hub_cache().making("commit", name):
                    hub_cache().put(name, commit.encode())
            return commit
        if (known := own.revision if own.is_fixed else hub_cache().get(name)) is None:
            self._check_online(self._url)
        return known.decode() if isinstance(known, bytes) else str(known)

    def _ask_for_commit(self, timeout: float) -> str:
        """The resolver names it even for a file that is missing. A mirror's may not."""
        current().count(requests=1)
        try:
            # Not the README, which a gated repository shows to everyone.
            response = self._resolve("HEAD", ".gitattributes", {}, timeout)
            answers = [each.headers for each in (*response.history, response)]
        except StatusError as error:
            if error.status != 404:
                raise
            answers = [error.headers]
        for headers in answers:
            if COMMIT.fullmatch(commit := headers.get("X-Repo-Commit", "")):
                return str(commit)
        own = self._repository
        info = self._api().repo_info(
            own.name, revision=own.revision, repo_type=own.kind, timeout=timeout
        )
        return str(info.sha)

    def _api(self) -> Any:
        from huggingface_hub import HfApi

        return HfApi(endpoint=self._endpoint, token=self._token, library_name="mploader")

    def folders(self) -> dict[str, dict[str, Entry]]:
        """What is in each folder at its commit, by whole paths."""
        with self._listing:
            if self._folders is None:
                self._folders = self._listed(str(self._repository.commit))
            return self._folders

    def _listed(self, commit: str) -> dict[str, dict[str, Entry]]:
        own = self._repository

        def fetch(timeout: float) -> bytes:
            self._check_online(self._url)
            tree = self._api().list_repo_tree(
                own.name, recursive=True, revision=commit, repo_type=own.kind
            )
            files = (each for each in tree if hasattr(each, "blob_id"))
            rows = [(f.path, f.size, f.lfs.sha256 if f.lfs else f.blob_id) for f in files]
            return json.dumps(rows).encode()

        # The library tries each page again by itself, and waits for a rate limit to end.
        key, access = (self._endpoint, own.prefix, own.name, commit), Access(retries=1)
        listing = kept("listing", key, lambda: persisting(fetch, access, self._url, True))
        folders: dict[str, dict[str, Entry]] = {own.root: {}}
        for name, size, digest in json.loads(listing):
            path, entry = f"{own.root}/{name}", Entry(size, version_in({"etag": digest}, None))
            while (folder := path.rpartition("/")[0]) not in folders:
                folders[folder] = {path: entry}
                path, entry = folder, Entry(0, None, True)
            folders[folder][path] = entry
        return folders


def _is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def _hash_in(response: Any, endpoint: str) -> str | None:
    """That which the listing has too. The ETag of the store behind a redirect is another."""
    for each in (*response.history, response):
        if linked := each.headers.get("X-Linked-Etag"):
            return str(linked)
    is_own = str(response.url).startswith(f"{endpoint}/") and "X-Repo-Commit" in response.headers
    return response.headers.get("ETag") if is_own else None
