"""S3's own faults, listings and credentials."""

import os
from itertools import count

import pytest

from mploader import Dataset, Loader, SourceError
from mploader.io.remote import retries


def test_what_botocore_tries_again_is_tried_again(bucket, monkeypatch):
    from botocore.retries import standard

    monkeypatch.setattr(retries, "_LONGEST_WAIT_SECONDS", 0.002)
    codes = standard.TransientRetryableChecker._TRANSIENT_ERROR_CODES
    codes = [*codes, *standard.ThrottledRetryableChecker._THROTTLED_ERROR_CODES, "BadDigest"]
    bucket.put("a.txt", b"line")
    for scheme in ("s3", "http"):
        faults = [(400, code) for code in codes]
        bucket.fault = lambda handler: None
        dataset = bucket.source(Dataset.from_text, scheme, "a.txt")
        bucket.fault = lambda handler, faults=faults: faults and faults.pop()
        with Loader(dataset, 0, retries=len(codes)) as loader:
            assert list(iter(loader)) == ["line"] and loader.stats().remote.retries == len(codes)
        faults += [(400, "RequestTimeout")] * 3  # HEAD gives the status alone.
        assert list(iter(bucket.source(Dataset.from_text, scheme, "a.txt"))) == ["line"]
        faults += [(400, "InvalidArgument")] * 2
        with pytest.raises(SourceError, match=r"400 Bad Request \(InvalidArgument\)$"):
            list(iter(dataset))


def test_a_listing_goes_on_at_the_page_that_failed(bucket):
    names = [f"d/{number:02}.txt" for number in range(30)] + ["d/e/last.txt"]
    for name in [*names, "d/"]:
        bucket.put(name, b"")
    bucket.page_size, numbers = 2, count()
    bucket.fault = lambda handler: next(numbers) % 2 and (503, "SlowDown")
    listed = bucket.source(Dataset.list_files, "s3", "d/**/*.txt")
    assert list(iter(listed)) == [f"s3://bucket/{name}" for name in names]
    assert len(bucket.requests) == 2 * (16 + 1) - 1


def test_a_listing_that_cannot_go_on_is_an_error(bucket):
    bucket.put("a.txt", b"")
    bucket.page_size = 0
    with pytest.raises(SourceError, match="cut its listing short"):
        bucket.source(Dataset.list_files, "s3", "*")


def test_options_reach_each_request(bucket):
    bucket.put("d/a.txt", b"line")
    seen = []
    bucket.fault = lambda handler: seen.append(handler.headers)
    extra = {"ExpectedBucketOwner": "123", "ACL": "private"}
    options = bucket.s3_options | {"requester_pays": True, "s3_additional_kwargs": extra}
    assert list(iter(Dataset.from_text("s3://bucket/d/*", storage_options=options))) == ["line"]
    sent = {(each["x-amz-request-payer"], each["x-amz-expected-bucket-owner"]) for each in seen}
    assert sent == {("requester", "123")} and len(seen) == 3
    pinned = Dataset.from_text("s3://bucket/d/a.txt?versionId=7", storage_options=options)
    assert list(iter(pinned)) == ["line"]
    assert all(path.endswith("?versionId=7") for _, path in bucket.requests[3:])


@pytest.mark.parametrize("workers", [0, 1])
def test_an_expired_token_is_named_and_a_renewed_one_is_used(
    workers, bucket, tmp_path, monkeypatch
):
    def renew(token):
        keys = "aws_access_key_id=dummy\naws_secret_access_key=dummy"
        (tmp_path / "keys").write_text(f"[default]\n{keys}\naws_session_token={token}\n")

    def accept(token):
        refusal = 400, "ExpiredToken"
        bucket.fault = lambda handler: handler.headers["X-Amz-Security-Token"] != token and refusal

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    options = {"endpoint_url": bucket.s3_options["endpoint_url"]}
    bucket.put("a.txt", b"line")
    renew("first")
    dataset = Dataset.from_text("s3://bucket/a.txt", storage_options=options)
    accept("second")
    with Loader(dataset.ignore_errors(), workers, start_method="fork") as loader:
        elements = iter(loader)
        with pytest.raises(SourceError, match="token has expired"):
            next(elements)
        if not workers:
            with pytest.raises(SourceError, match="token has expired"):
                Dataset.from_text("s3://bucket/a.txt", storage_options=options)
        renew("second")
        assert list(elements) == ["line"]
