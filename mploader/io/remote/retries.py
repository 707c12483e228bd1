"""Telling a fault of the network from one of the file, and trying again after the first kind."""

import copy
import email.utils
import errno
import logging
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from typing import Any, TypeVar

from mploader.errors import SourceError, is_transport_error, transport_error
from mploader.graph.failure import is_shortage
from mploader.graph.measuring.heartbeat import beat
from mploader.io.remote.access import Access
from mploader.terminal import printable, without_secrets

log = logging.getLogger("mploader")
T = TypeVar("T")
FIRST_TIMEOUT_SECONDS, FIRST_WAIT_SECONDS = 5.0, 0.1
LONGEST_TIMEOUT_SECONDS, _LONGEST_WAIT_SECONDS, _LONGEST_ASKED_SECONDS = 60.0, 30.0, 300.0
_WAIT_GROWTH = 3
"""The default 8 retries then take 48 to 96 s, in which a server can restart."""
_WORTH_RETRYING = {408, 425, 429, *range(500, 600)} - {501, 505}
_GONE = {404, 410}
_USED_UP = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")
"""In a `RateLimit` header: no requests remain, for so many seconds."""
_WORTH_A_WARNING_SECONDS = 10
_next_outage_warning = 0.0
_CODES_WORTH_RETRYING = {
    *("RequestTimeout", "RequestTimeoutException", "PriorRequestNotComplete", "BadDigest"),
    *("Throttling", "ThrottlingException", "ThrottledException", "EC2ThrottledException"),
    *("RequestThrottled", "RequestThrottledException", "TooManyRequestsException", "SlowDown"),
    *("RequestLimitExceeded", "BandwidthLimitExceeded", "LimitExceededException"),
    *("ProvisionedThroughputExceededException", "TransactionInProgressException"),
    *("IDPCommunicationError", "XAmzContentSHA256Mismatch"),
}
"""Those of S3 that botocore or s3fs try again, whatever their status. Theirs are private lists."""
_EXPIRED_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
_NETWORK_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EHOSTDOWN}
# By name, since aiohttp, botocore, httpx, requests and urllib3 are optional and share no base class.
_NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError", "FSTimeoutError", "gaierror", "SSLError"),
    *("ClientConnectionError", "ClientPayloadError", "HTTPClientError", "IncompleteReadError"),
    *(
        "ResponseStreamingError",
        "TransportError",
        "Timeout",
        "ChunkedEncodingError",
        "ProtocolError",
        "ResponseParserError",
    ),
}


class Changed(OSError):
    """The file is no longer the one that was found."""


class StatusError(Exception):
    """An HTTP status of failure. Unlike aiohttp's error, it holds no URL and no credentials."""

    def __init__(self, status: int, headers: Mapping[str, str], code: str) -> None:
        super().__init__(status)
        self.status, self.headers, self.response = status, headers, {"Error": {"Code": code}}


def _chain(error: BaseException | None) -> Iterator[Any]:
    """Libraries wrap errors, and some make any refusal look like a missing file."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__


def _response(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The status and the headers behind an error of aiohttp, botocore, gcsfs, httpx or requests."""
    for each in _chain(error):
        response = getattr(each, "response", None)
        if isinstance(response, dict) and (details := response.get("ResponseMetadata")):
            return details.get("HTTPStatusCode"), details.get("HTTPHeaders") or {}
        own = "code" if type(each).__name__ == "HttpError" else "status"
        for holder, name in [(each, own), (response, "status_code")]:
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status < 600:
                return status, getattr(holder, "headers", None) or {}
    return None, {}


def status_of(error: BaseException) -> int | None:
    return _response(error)[0]


def _code(error: BaseException) -> str:
    """S3's name for what went wrong. Where it gives none, botocore puts the status there."""
    for each in _chain(error):
        if isinstance(response := getattr(each, "response", None), dict):
            code = str(response.get("Error", {}).get("Code") or "")
            return "" if code.isdecimal() else code
    return ""


def may_be_credentials(error: BaseException) -> bool:
    """Whether other credentials might have got further."""
    is_refusal = status_of(error) in (400, 401, 403) and not _is_worth_retrying(error)
    return is_refusal or "Credential" in type(error).__name__


def _is_untrusted(error: BaseException) -> bool:
    """botocore and httpx keep only the text of the error that `ssl` raised."""
    return any(
        "CertificateError" in type(each).__name__ or "CERTIFICATE_VERIFY_FAILED" in str(each)
        for each in _chain(error)
    )


def _is_worth_retrying(error: BaseException) -> bool:
    if _code(error) in _CODES_WORTH_RETRYING:
        return True
    if (status := status_of(error)) is not None:
        return status in _WORTH_RETRYING
    kinds = {kind.__name__ for each in _chain(error) for kind in type(each).__mro__}
    if is_transport_error(error) or is_shortage(error) or _is_untrusted(error):
        return False
    return not kinds.isdisjoint(_NETWORK_ERRORS) or getattr(error, "errno", None) in _NETWORK_ERRNOS


def _asked_wait(error: BaseException) -> float:
    """`Retry-After` is a number of seconds, or a date. `RateLimit` rounds its seconds down."""
    status, headers = _response(error)
    text, seconds = headers.get("retry-after") or "0", 0.0
    with suppress(ValueError, TypeError):
        is_date = text.lstrip()[:1].isalpha()
        seconds = (
            email.utils.parsedate_to_datetime(text).timestamp() - time.time()
            if is_date
            else float(text)
        )
    if status == 429 and (resets := _USED_UP.findall(headers.get("ratelimit") or "")):
        seconds = max(seconds, max(map(int, resets)) + 1)
        if seconds > _WORTH_A_WARNING_SECONDS:
            _warn_of_limit(int(time.monotonic() // _LONGEST_ASKED_SECONDS))
    return min(max(0.0, seconds), _LONGEST_ASKED_SECONDS)


@lru_cache(1)
def _warn_of_limit(period: int) -> None:
    log.warning(
        "A server's rate limit is used up, so reading waits for up to five minutes. A cache_dir "
        "spares requests, and the Hugging Face Hub allows more to those who are logged in."
    )


def _warn_of_outage(url: str, seconds: float, error: BaseException) -> None:
    """Otherwise a job would stand still for minutes without a word. Many requests fail together."""
    global _next_outage_warning
    if seconds > _WORTH_A_WARNING_SECONDS and time.monotonic() >= _next_outage_warning:
        _next_outage_warning = time.monotonic() + LONGEST_TIMEOUT_SECONDS
        reason = printable(_reason(error))
        log.warning(
            "%s has failed for %.0f s, and is tried again: %s", printable(url), seconds, reason
        )


def _sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        beat()
        time.sleep(min(left, 0.05))


def persisting(
    call: Callable[[float], T],
    access: Access,
    url: str,
    on_network: bool,
    is_wanted: Callable[[], bool] = lambda: True,
) -> T:
    """Calls with the seconds after which to give up on silence, which are more with each try.

    Raises a `transport_error` for all that says nothing about the file itself.
    """
    import tenacity

    backing_off = tenacity.wait_exponential(FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS, _WAIT_GROWTH)

    def wait(state: Any) -> float:
        # Not from the global generator, or a fault would change what a user's function draws next.
        jitter = random.SystemRandom().uniform(0.5, 1)
        return jitter * float(backing_off(state)) + _asked_wait(state.outcome.exception())

    def note_retry(state: Any) -> None:
        access.count(retries=1)
        _warn_of_outage(url, state.seconds_since_start, state.outcome.exception())

    retrying = tenacity.Retrying(
        stop=tenacity.stop_after_attempt(access.retries + 1),
        retry=tenacity.retry_if_exception(lambda error: is_wanted() and _is_worth_retrying(error)),
        wait=wait,
        before_sleep=note_retry,
        sleep=_sleep,
        reraise=True,
    )
    tries = 0

    def attempt() -> T:
        nonlocal tries
        tries += 1
        beat()
        return call(min(FIRST_TIMEOUT_SECONDS * 2.0 ** min(tries - 1, 30), LONGEST_TIMEOUT_SECONDS))

    try:
        return retrying(attempt)
    except Exception as error:
        verdict = _verdict(error, url, tries, on_network)
        cause = error if is_shortage(error) else None
    # Out here, the library's error is not its context. That one may hold the URL, and credentials.
    raise verdict from (cause and _harmless(cause))


def _harmless(error: Exception) -> Exception:
    """A copy with no causes and no secrets, which still tells of a shortage."""
    error = next((each for each in reversed([*_chain(error)]) if is_shortage(each)), error)
    if all(text == without_secrets(text) for text in (str(error), repr(error))):
        return copy.copy(error)
    number = getattr(error, "errno", None)
    text = without_secrets(f"{type(error).__name__}: {error}")
    return OSError(number, text) if number else OSError(text)


def _reason(error: BaseException) -> str:
    if (status := status_of(error)) is None:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    phrase, code = HTTPStatus(status).phrase if status in set(HTTPStatus) else "", _code(error)
    return f"the server answered {status} {phrase}".rstrip() + (f" ({code})" if code else "")


def _verdict(error: Exception, url: str, tries: int, on_network: bool) -> Exception:
    status, code, is_transient = status_of(error), _code(error), _is_worth_retrying(error)
    is_missing = isinstance(error, (FileNotFoundError, IsADirectoryError, NotADirectoryError))
    if status in _GONE or (is_missing and not (status or is_transient)):
        return FileNotFoundError("there is no such file")
    if status == 416:
        return Changed("it has changed since the dataset was built, and is shorter")
    if isinstance(error, (Changed, SourceError)) or not (on_network or status or is_transient):
        return _harmless(error)
    reason = _reason(error)
    if is_transient:
        reason += f", at the last of {tries} tries. The file is not at fault; "
        reason += "read on to try again, or raise retries="
    elif _is_untrusted(error):
        reason += (
            ". The server's certificate is not trusted. If your own authority signed it, name that "
            "authority's PEM file in SSL_CERT_FILE, or for s3:// in AWS_CA_BUNDLE, before the "
            "program starts"
        )
    elif code in _EXPIRED_CODES:
        reason += (
            ". The session token has expired. Renew it in the credentials file, and read on; if it "
            "is in the URL, storage_options or the environment, start again with a new one"
        )
    elif status in (401, 403):
        reason += ". Check the credentials in storage_options, and whether a signed URL has expired"
    return transport_error(printable(f"{url}: {reason}"))
