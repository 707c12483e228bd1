"""A replaced object is noticed, and an unchanged one is not called changed."""

import zipfile

import fsspec
import pytest

from mploader import Dataset, Loader, SourceError
from mploader.io.remote.services import gcs
from remote.bucket import SCHEMES

TIME = "Mon, 01 Jan 2024 00:00:{:02} GMT"


def check(dataset, replace):
    assert list(iter(dataset)) == ["old"]
    replace()
    with pytest.raises(SourceError, match="has changed"):
        list(iter(dataset.ignore_errors()))


@pytest.mark.parametrize("new", [b"new", b"n", b"newer"])
@pytest.mark.parametrize(
    ("scheme", "name"), [*((each, "a.txt") for each in SCHEMES), ("s3", "*"), ("gs", "*")]
)
def test_on_each_service(bucket, scheme, name, new):
    bucket.put("a.txt", b"old")
    check(bucket.source(Dataset.from_text, scheme, name), lambda: bucket.put("a.txt", new))


@pytest.mark.parametrize(
    ("head", "get"),
    [
        ({"ETag": 'W/"{}"'}, {"ETag": '"{}"'}),
        ({"ETag": "{}"}, {"ETag": 'W/"{}"'}),
        ({}, {"ETag": '"{}"'}),
        ({"Last-Modified": TIME.format(0)}, {"ETag": '"{}"', "Last-Modified": TIME.format(0)}),
        ({"ETag": '"{}"', "Last-Modified": TIME}, {"Last-Modified": TIME}),
        ({"Last-Modified": TIME}, {"Last-Modified": TIME}),
    ],
)
def test_head_and_get_may_state_other_validators(bucket, head, get):
    bucket.validators = lambda method, generation: {
        name: value.format(generation) for name, value in (get if method == "GET" else head).items()
    }
    bucket.put("a.txt", b"old")
    check(bucket.source(Dataset.from_text, "http", "a.txt"), lambda: bucket.put("a.txt", b"new"))


def test_a_listing_may_leave_out_the_quotes_and_shares_the_cache(bucket, tmp_path):
    bucket.listed_etag = str
    bucket.put("a.txt", b"old")
    for name in ("*.txt", "a.txt"):
        with Loader(bucket.source(Dataset.from_text, "s3", name), 0, cache_dir=tmp_path) as loader:
            assert list(iter(loader)) == ["old"]
            assert bool(loader.stats().remote.cache_hits) == (name == "a.txt")
    check(bucket.source(Dataset.from_text, "s3", "*.txt"), lambda: bucket.put("a.txt", b"new"))


def test_between_two_blocks_of_one_read(bucket, monkeypatch):
    def replace_at_second_block(handler):
        if handler.headers.get("Range", "").startswith("bytes=400-"):
            bucket.put("a.txt", b"new\n" * 300)

    monkeypatch.setattr(gcs, "BLOCK_BYTES", 400)
    bucket.put("a.txt", b"old\n" * 300)
    bucket.fault, got = replace_at_second_block, []
    with pytest.raises(SourceError, match="has changed"):
        got.extend(iter(bucket.source(Dataset.from_text, "gs", "a.txt")))
    assert "new" not in got


@pytest.mark.parametrize("name", ["a.txt", "*.txt"])
def test_in_memory_and_in_an_archive(name, tmp_path):
    def write(word):
        fsspec.filesystem("memory").pipe(f"{tmp_path}/a.txt", word)
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            archive.writestr("a.txt", word)

    for url in (f"memory://{tmp_path}/{name}", f"zip://{name}::{tmp_path}/a.zip"):
        write(b"old")
        check(Dataset.from_text(url), lambda: write(b"new"))
    fsspec.filesystem("memory").rm(f"{tmp_path}/a.txt")


def test_before_a_cache_of_fsspec_has_its_copy(bucket, tmp_path):
    bucket.put("a.txt", b"old")
    options = {"simplecache": {"cache_storage": str(tmp_path)}}
    dataset = Dataset.from_text(f"simplecache::{bucket.url}/a.txt", storage_options=options)
    bucket.put("a.txt", b"new")
    with pytest.raises(SourceError, match="has changed"):
        list(iter(dataset))
