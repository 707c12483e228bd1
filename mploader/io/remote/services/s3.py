"""S3, through the aiobotocore client that s3fs sets up."""

import threading
from collections.abc import Callable
from email.utils import formatdate
from typing import Any, TypeVar

from mploader.io.remote.file_system import FileSystem
from mploader.io.remote.retries import LONGEST_TIMEOUT_SECONDS, may_be_credentials, status_of
from mploader.io.remote.services.generic import Body, Page
from mploader.io.remote.services.streaming import Streaming, extent, range_header
from mploader.io.remote.versions import Entry, version_in

T = TypeVar("T")
_CONNECTIONS = 100


class S3(Streaming):
    def __init__(self, system: FileSystem) -> None:
        super().__init__(system)
        self._renewing = threading.Lock()

    def _new_fs(self) -> Any:
        # Retries in botocore and in s3fs would multiply ours, and go uncounted.
        own = {"max_pool_connections": _CONNECTIONS, "retries": {"max_attempts": 0}}
        # s3fs would give up after 5 and 15 s, however long a later try is willing to wait.
        own |= dict.fromkeys(["connect_timeout", "read_timeout"], LONGEST_TIMEOUT_SECONDS)
        given = self._system.options.get("config_kwargs") or {}
        fs = self._system.private_fs(config_kwargs=own | given)
        fs.retries = 1
        return fs

    def call(self, request: Callable[[Any], T]) -> T:
        """botocore reads a file of credentials only once, so a refusal gets a try with a new client.

        The old one is not closed, since other threads may still be reading its answers.
        """
        fs = self._fs
        try:
            return request(fs)
        except Exception as error:
            if not may_be_credentials(error):
                raise
        with self._renewing:
            if self._fs is fs:
                self._fs = self._new_fs()
        return request(self._fs)

    def _request(self, method: str, timeout: float, **request: Any) -> tuple[Any, Any]:
        """The answer, and the file system that must be kept for as long as that is read."""

        async def send(fs: Any) -> Any:
            await fs.set_session()
            client = await fs.get_s3(request["Bucket"])
            operation = client.meta.method_to_api_mapping[method]
            known = client.meta.service_model.operation_model(operation).input_shape.members
            given = fs.s3_additional_kwargs | fs.req_kw | request
            wanted = {
                name: given[name] for name in given if name in known and given[name] is not None
            }
            return await getattr(client, method)(**wanted)

        return self.call(lambda fs: (self._run(send(fs), timeout), fs))

    def _object(self, path: str) -> dict[str, Any]:
        return dict(zip(("Bucket", "Key", "VersionId"), self._fs.split_path(path), strict=True))

    def open(self, path: str, start: int, end: int | None, timeout: float) -> Body:
        request = self._object(path) | range_header(start, end)
        answer, fs = self._request("get_object", timeout, **request)
        stream = answer["Body"]
        return self._body(*_extent(answer, start), stream.read, lambda fs=fs: stream.close())  # type: ignore[misc]

    def stat(self, path: str, timeout: float) -> Entry:
        if not (request := self._object(path))["Key"]:
            return super().stat(path, timeout)
        try:
            return _extent(self._request("head_object", timeout, **request)[0], 0)[1]
        except Exception as error:
            if status_of(error) in (400, 403):  # An answer to HEAD has no body to say why.
                return self._stat_by_reading(path, timeout)
            if status_of(error) != 404:
                raise
        answer = self._listing(path, timeout, MaxKeys=1)
        if not (
            answer.get("Contents") or answer.get("CommonPrefixes") or answer.get("IsTruncated")
        ):
            raise FileNotFoundError(path)
        return Entry(0, None, True)

    def _listing(self, path: str, timeout: float, **request: Any) -> Any:
        bucket, key, _ = self._fs.split_path(path.rstrip("/"))
        request |= {"Bucket": bucket, "Prefix": key and f"{key}/", "Delimiter": "/"}
        return self._request("list_objects_v2", timeout, **request)[0]

    def list(self, path: str, timeout: float, page: str | None = None) -> Page:
        if not (bucket := self._fs.split_path(path)[0]):
            return super().list(path, timeout)
        answer = self._listing(path, timeout, ContinuationToken=page)
        entries = {
            f"{bucket}/{each['Key']}": Entry(each["Size"], _listed_version(each))
            for each in answer.get("Contents", ())
        }
        for each in answer.get("CommonPrefixes", ()):
            entries[f"{bucket}/{each['Prefix']}"] = Entry(0, None, True)
        if not answer.get("IsTruncated"):
            return Page(entries)
        if answer.get("NextContinuationToken") in (None, "", page):
            raise OSError("the server cut its listing short, and gave no way to go on with it")
        return Page(entries, answer["NextContinuationToken"])


def _extent(answer: Any, asked: int) -> tuple[int, Entry]:
    details = answer["ResponseMetadata"]
    return extent(details["HTTPStatusCode"], details["HTTPHeaders"], asked)


def _listed_version(listed: dict[str, Any]) -> str | None:
    """The ETag; or without one the time, as a header would spell it."""
    if listed.get("ETag") or not (time := listed.get("LastModified")):
        return version_in({"etag": listed.get("ETag")}, None)
    return version_in({"last-modified": formatdate(time.timestamp(), usegmt=True)}, None)
