"""URLs and options without their credentials, which say who asks for a file and not which it is."""

import re
from typing import Any

_V4_FIELDS = ("algorithm", "credential", "date", "expires", "signedheaders")
_SIGNING_FIELDS = {
    # S3, as in botocore's auth.py. The set of regions is that of SigV4a.
    "x-amz-signature": {
        f"x-amz-{name}"
        for name in (
            *_V4_FIELDS,
            "security-token",
            "s3session-token",
            "content-sha256",
            "region-set",
        )
    },
    # Google Cloud Storage, as in google-cloud-storage's _signing.py.
    "x-goog-signature": {f"x-goog-{name}" for name in _V4_FIELDS},
    # The older signatures of those two, and CloudFront's, as in botocore's signers.py.
    "signature": {
        *("awsaccesskeyid", "x-amz-security-token", "googleaccessid"),
        *("expires", "policy", "key-pair-id"),
    },
    # Azure's shared access signatures, as in azure-storage-blob's shared_access_signature.py. Those
    # of its fields that set the answer's headers, such as `rsce`, may change what is read.
    "sig": {
        *("sv", "ss", "srt", "sr", "sp", "st", "se", "si", "sip", "spr", "sdd"),
        *("skoid", "sktid", "skt", "ske", "sks", "skv", "saoid", "suoid", "scid"),
        *("ses", "srh", "srq", "skdutid", "sduoid"),
    },
}
"""The fields that go with each kind of signature. Without it, `policy=` or `st=` may mean anything."""

_CREDENTIALS = {
    *("key", "secret", "token", "password", "anon", "profile", "auth", "authorization"),
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
    *("account_key", "sas_token", "credential", "client_secret"),
}
_NESTED_OPTIONS = {"client_kwargs", "headers", "target_options"}


def without_signature(url: str) -> str:
    base, _, query = url.partition("?")
    fields = [(field.partition("=")[0].lower(), field) for field in query.split("&") if field]
    signing = set[str]()
    for name, _ in fields:
        if name in _SIGNING_FIELDS:
            signing |= {name, *_SIGNING_FIELDS[name]}
    kept = "&".join(field for name, field in fields if name not in signing)
    return f"{base}?{kept}" if kept else base


def without_credentials(options: dict[str, Any]) -> list[tuple[str, Any]]:
    """Any other of a file system's options may choose the content, as an endpoint or an archive does."""
    return [
        (name, _option(name, options[name]))
        for name in sorted(options)
        if name.lower() not in _CREDENTIALS
    ]


def _option(name: str, value: Any) -> Any:
    if name in _NESTED_OPTIONS and isinstance(value, dict):
        return without_credentials(value)
    is_url = isinstance(value, str) and re.match(r"https?://", value)
    return without_signature(value) if is_url else value
