"""A bad network changes no byte, and is never taken for bad data."""

import random
import time
import traceback

import pytest

from mploader import Dataset, Loader, SourceError
from mploader.io.remote import retries
from support.remote import SOURCES, digests, epoch, source


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("kind", SOURCES)
def test_refusals_drops_and_stalls_change_no_byte(kind, scheme, server, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(retries, "_LONGEST_WAIT_SECONDS", 0.02)
    rng, faults = random.Random(kind), [503, 429, 500, "drop", "short", "stall", None]
    server.fault = lambda handler: rng.choices(faults, [20, 5, 5, 10, 3, 3, 54])[0]

    def pipeline(scheme):
        rows = source(kind, server, scheme)
        mixed = (
            rows.shuffle().take(20) if kind in ("csv", "tar") else rows.shuffle_blocks().take(20)
        )
        return rows.concatenate(mixed).ignore_errors()

    with Loader(
        pipeline(scheme), 2 * (scheme == "http"), start_method="fork", retries=30
    ) as loader:
        assert digests(loader) == epoch(pipeline("local"))
        assert loader.stats().remote.retries and not loader.stats().skipped


PIPELINES = {
    "stream": lambda server, scheme: source("gz", server, scheme).shuffle(50).batch(7),
    "parquet": lambda server, scheme: source("parquet", server, scheme).shuffle_blocks(2).lanes(2),
    "index": lambda server, scheme: (
        source("csv", server, scheme).shuffle().take(300).ignore_errors(replace=True)
    ),
    "images": lambda server, scheme: source("images", server, scheme).repeat(9),
    "inner": lambda server, scheme: Dataset.list_files(
        f"{server.url if scheme == 'http' else server.folder}/*.tar"
    ).interleave(Dataset.from_tar, 2),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", PIPELINES)
def test_when_retries_run_out_nothing_is_skipped_and_the_loader_goes_on(name, workers, server):
    def pipeline(scheme):
        dataset = PIPELINES[name](server, scheme)
        return dataset if name == "parquet" else dataset.ignore_errors()

    got, errors, requests = [], 0, iter(range(1 << 30))
    with Loader(pipeline("http"), workers, start_method="fork", retries=1) as loader:
        server.fault = lambda handler: 503 if next(requests) > errors and errors < 2 else None
        elements = iter(loader)
        while True:
            try:
                got += digests([next(elements)])
            except StopIteration:
                break
            except SourceError as error:
                assert "503 Service Unavailable, at the last of 2 tries" in str(error)
                errors += 1
    assert errors >= 2 and got == epoch(pipeline("local"))


@pytest.mark.parametrize("status", [401, 403, 503])
@pytest.mark.parametrize(
    ("kind", "scheme"), [("tar", "http"), ("tar", "s3"), ("images", "s3"), ("parquet", "http")]
)
def test_a_refusal_is_kept_in_no_listing_footer_or_index(kind, scheme, status, server):
    def refuses(handler):
        is_deep = (
            "images%2F2" in handler.path or "2.parquet" in handler.path or "2.tar" in handler.path
        )
        return status if is_deep and handler.command == "GET" else None

    server.fault = refuses
    with pytest.raises(SourceError, match=f"answered {status}"):
        len(source(kind, server, scheme))
    server.fault = lambda handler: status
    with pytest.raises(SourceError, match=f"answered {status}"):
        source(kind, server, scheme)


def test_retry_after_is_honoured(server):
    times = []
    server.retry_after = "1"
    server.fault = lambda handler: (
        times.append(time.monotonic()) or (429 if len(times) == 1 else None)
    )
    Dataset.from_tar(f"{server.url}/0.tar")
    assert times[1] - times[0] >= 1


def test_a_file_that_has_changed_or_gone_is_an_error_of_that_file(scratch):
    for name in "abc":
        (scratch.folder / name).write_text("old")
    lines = Dataset.from_text(f"{scratch.url}/{{a,b,c}}")
    rest = Dataset.from_text(f"{scratch.url}/{{b,c}}")
    (scratch.folder / "a").write_text("new")
    (scratch.folder / "b").unlink()
    for dataset in (lines, lines.ignore_errors()):
        with pytest.raises(SourceError, match="has changed since"):
            list(iter(dataset))
    assert list(iter(rest.ignore_errors())) == ["old"]


@pytest.mark.parametrize("status", [None, 403, 404, 503])
def test_signatures_and_passwords_are_shown_nowhere(scratch, status, caplog):
    (scratch.folder / "a.jsonl").write_text("1\n2\nnot json\n")
    url = (
        scratch.url.replace("//", "//me:hunter2@")
        + f"/a.jsonl?v=3&pad={'p' * 200}&X-Amz-Signature=hunter2"
    )
    shown, direct = [], Dataset.from_jsonl(url).sleep(1000)
    scratch.fault = lambda handler: status
    for dataset in [direct, Dataset.from_source([url]).interleave(Dataset.from_jsonl)]:
        with Loader(dataset, 1, start_method="fork", retries=0) as loader:
            with pytest.raises(SourceError) as caught:
                list(iter(loader))
            shown += [
                *traceback.format_exception(caught.value),
                loader.stats().to_dict(),
                loader.state_dict(),
            ]
    assert "hunter2" not in str(shown) + caplog.text and "a.jsonl?v=3" in str(shown)
