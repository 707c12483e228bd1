"""Signatures reach the server as they are, and nobody else."""

import io
import pickle
import traceback
import zipfile
from datetime import datetime

import pytest

from mploader import Dataset, SourceError
from mploader.errors import WriteError
from mploader.io.remote.credentials import without_signature
from mploader.terminal import without_secrets

SECRET = "hunter" + "2"  # A traceback shows the source.
QUERY = "?disposition=filename%2A%3DUTF-8%27%27a&plain='~+%7e%2f&Signature=a%2Bb%3D"


def archive():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as members:
        members.writestr("a.txt", "line")
    return data.getvalue()


@pytest.mark.parametrize("chain", ["", "zip://*.txt::", "simplecache::"])
@pytest.mark.parametrize("via", ["directly", "relative", "absolute"])
def test_a_url_is_sent_as_given(bucket, chain, via):
    signed = f"/bucket/day%3D1/a%3Ab{QUERY}" + ("" if chain else "&ip=::1")
    host = bucket.url.removesuffix("/bucket")
    bucket.put("day=1/a:b", archive() if "zip" in chain else b"line")
    redirect = 302, "", {"Location": host * (via == "absolute") + signed}
    bucket.fault = lambda handler: handler.path == "/moved" and redirect
    dataset = Dataset.from_text(chain + host + (signed if via == "directly" else "/moved"))
    assert list(iter(dataset)) == ["line"]
    assert {path for _, path in bucket.requests} - {"/moved"} == {signed}


def test_only_what_no_url_may_hold_is_escaped(bucket):
    bucket.put("a b=é 5%", b"line")
    bucket.fault = lambda handler: (
        handler.path == "/bucket/moved" and (302, "", {"Location": "a b%3D%C3%A9 5%"})
    )
    for name in ("a b%3Dé 5%", "moved"):
        assert list(iter(Dataset.from_text(f"{bucket.url}/{name}"))) == ["line"]
    sent = {path for _, path in bucket.requests}
    assert sent == {"/bucket/moved", "/bucket/a%20b%3D%C3%A9%205%25"}


def test_all_that_the_services_own_libraries_add_is_left_out_of_keys_and_messages():
    import botocore.session
    from botocore.config import Config
    from botocore.signers import CloudFrontSigner
    from google.auth.credentials import AnonymousCredentials, Signing
    from google.cloud.storage import _signing

    class Signer(AnonymousCredentials, Signing):
        signer, signer_email = None, f"{SECRET}@a"

        def sign_bytes(self, message):
            return b"signed"

    host, end = "http://127.0.0.1:1", datetime(2999, 1, 1)
    keys = {"aws_access_key_id": SECRET, "aws_secret_access_key": "x", "aws_session_token": SECRET}
    session, plain = botocore.session.Session(), f"{host}/bucket/a"
    urls = [
        session.create_client(
            "s3", "us-east-1", endpoint_url=host, config=Config(signature_version=version), **keys
        ).generate_presigned_url("get_object", {"Bucket": "bucket", "Key": "a"})
        for version in ("s3", "s3v4")
    ]
    front = CloudFrontSigner(SECRET, lambda message: b"signed")
    urls += [
        front.generate_presigned_url(plain, end),
        front.generate_presigned_url(plain, None, "p"),
    ]
    urls += [
        _signing.generate_signed_url_v2(Signer(), "/bucket/a", end, host),
        _signing.generate_signed_url_v4(Signer(), "/bucket/a", 60, host),
    ]
    for url in urls:
        assert without_signature(url) == plain
        assert SECRET not in without_secrets(url) and "ignature=***" in without_secrets(url)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://me:S@h/a", "http://***@h/a"),
        ("https://S@h/a@b", "https://***@h/a@b"),
        ("https://S:x-oauth-basic@h", "https://***@h"),
        ("ftp://me:S@S'#?@h/a", "ftp://***@h/a"),
        ("s3://id:S/S@bucket/a", "s3://***@bucket/a"),
        ("zip://*.txt::http://me:S@h/a.zip", "zip://*.txt::http://***@h/a.zip"),
        ("'http://h/a b?n=UTF-8''a&sig=S': gone", "'http://h/a b?n=UTF-8''a&sig=***': gone"),
        *((text, text) for text in ["hf://gpt2@main/a", "abfs://c@account/a", "http://h:80/a@b"]),
        *((text, text) for text in ["zip://a@b::s3://c/d@e", "s3://b/?/year=1/a-long-name.txt"]),
    ],
)
def test_what_is_starred(text, shown):
    assert without_secrets(text) == shown == without_secrets(shown)


def all_text_of(error):
    texts = traceback.format_exception(error)
    while error is not None:
        texts += [str(error), repr(error), repr(error.args)]
        error = error.__cause__ or error.__context__
    return "".join(texts)


@pytest.mark.parametrize("status", [None, 302, 403, 404, 503])
@pytest.mark.parametrize("chain", ["", "zip://*::", "simplecache::", "unknown::"])
def test_no_error_or_cause_holds_a_secret(bucket, chain, status, caplog, monkeypatch):
    monkeypatch.setattr("mploader.io.remote.retries._LONGEST_WAIT_SECONDS", 0.001)
    bucket.put("a", b"no archive, table or store")
    bucket.fault = lambda handler: status and (status, "", {"Location": handler.path})
    login = bucket.url.replace("//", f"//{SECRET}:{SECRET}@")
    headers = {"headers": {"Authorization": SECRET}}
    for url, options in [
        (f"{login}/a?sig={SECRET}", None),
        (f"{bucket.url}/a", {"http": headers} if chain else headers),
        (login.replace("/bucket", f"port/a?sig={SECRET}"), None),
    ]:
        for constructor in (Dataset.from_parquet, Dataset.load):
            with pytest.raises((SourceError, OSError, zipfile.BadZipFile)) as caught:
                list(iter(constructor(chain + url, storage_options=options)))
            assert SECRET not in all_text_of(caught.value) + caplog.text


def test_an_error_of_the_system_keeps_its_number():
    error = pickle.loads(pickle.dumps(WriteError(28, f"cannot write ftp://me:{SECRET}@h")))
    assert error.errno == 28 and SECRET not in all_text_of(error) + error.strerror
