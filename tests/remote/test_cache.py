"""The cache on disk."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from mploader import Dataset, Error, Loader
from mploader.sources.records.index import IndexedRecords
from support import eventually, python, script, start_python
from support.remote import SOURCES, digests, epoch, size_of, source


def entries(cache):
    return list(cache.glob("*/??/*"))


@pytest.mark.parametrize("kind", SOURCES)
def test_jobs_at_once_fetch_a_file_once_and_a_second_epoch_nothing(kind, server, tmp_path):
    dataset, expected = source(kind, server, "s3"), epoch(source(kind, server, "local"))
    server.take_log()
    with ThreadPoolExecutor(3) as jobs:
        assert (
            list(jobs.map(lambda _: epoch(dataset, cache_dir=tmp_path), range(3))) == [expected] * 3
        )
    assert server.take_log()[1] == size_of(kind, server)
    with Loader(dataset, 2, cache_dir=tmp_path, start_method="fork") as loader:
        assert digests(loader) == expected and server.take_log() == (0, 0)
        assert loader.stats().remote.cache_hits and not loader.stats().remote.requests


def test_it_is_bounded_and_the_least_recently_used_goes_first(server, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLOADER_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("MPLOADER_CACHE_SIZE", "9MB")
    fetched = []
    for shard in (0, 1, 0, 2, 0, 1):
        assert (
            sum(
                1
                for _ in Dataset.from_jsonl(f"{server.url}/{shard}.jsonl?Signature={len(fetched)}")
            )
            == 800
        )
        fetched.append(server.take_log()[1] > 0)
        assert sum(path.stat().st_size for path in entries(tmp_path)) <= 9e6
    assert fetched == [True, True, False, True, False, True]
    assert epoch(source("tar", server, "http"), cache_size="1kB") == epoch(
        source("tar", server, "local")
    )


def test_it_survives_damage_and_a_remote_file_that_changes(scratch, tmp_path):
    lines = lambda: list(iter(Loader(Dataset.from_text(f"{scratch.url}/a"), 0, cache_dir=tmp_path)))
    (scratch.folder / "a").write_text("old")
    assert lines() == ["old"]
    (entry,) = entries(tmp_path)
    for content in [b"odd" + entry.read_bytes()[3:], b""]:
        entry.write_bytes(content)
        assert lines() == ["old"]
    (scratch.folder / "a").write_text("new")
    assert lines() == ["new"]


@pytest.mark.parametrize(
    ("query", "is_same"),
    [
        ("X-Amz-Date={0}&X-Amz-Signature={0}&x=1", True),
        ("X-Goog-Date={0}&X-Goog-Signature={0}", True),
        ("Expires={0}&Signature={0}&Key-Pair-Id={0}", True),
        ("sv={0}&se={0}&skoid={0}&sig={0}", True),
        ("ses={0}&sduoid={0}&skdutid={0}&srh={0}&srq={0}&sig={0}", True),
        ("X-Amz-S3session-Token={0}&X-Amz-Region-Set={0}&X-Amz-Signature={0}", True),
        *((f"{name}={{0}}", False) for name in ["skip", "sku", "st", "policy", "x-amz-part"]),
        *((f"{name}={{0}}&sig=1", False) for name in ["skip", "snapshot", "expires", "rsce"]),
        ("versionId={0}&X-Amz-Signature=1", False),
    ],
)
def test_only_a_signature_is_left_out_of_a_url(query, is_same, scratch, tmp_path):
    (scratch.folder / "a").write_text("line")
    for value in (1, 2):
        scratch.take_log()
        dataset = Dataset.from_text(f"{scratch.url}/a?{query.format(value)}")
        assert list(iter(Loader(dataset, 0, cache_dir=tmp_path))) == ["line"]
    assert scratch.take_log()[0] == (not is_same)


def test_options_that_may_choose_the_content_count_and_credentials_do_not(scratch, tmp_path):
    (scratch.folder / "a").write_text("line")
    fetched = []
    for page, token in [(1, "a"), (1, "b"), (2, "b")]:
        options = {"params": {"page": page}, "headers": {"Authorization": token}}
        dataset = Dataset.from_text(f"{scratch.url}/a", storage_options=options)
        list(iter(Loader(dataset, 0, cache_dir=tmp_path)))
        fetched.append(scratch.take_log()[0])
    assert fetched == [1, 0, 1]


@pytest.mark.parametrize("has_etag", [True, False])
@pytest.mark.parametrize("kind", ["text", "images", "store", "listed"])
def test_neither_cache_hides_a_change_that_keeps_the_size(
    kind, has_etag, scratch, tmp_path, monkeypatch
):
    if not has_etag:
        monkeypatch.setattr("support.server.etag", lambda path: "")
    folder, url = scratch.folder / "data", f"{scratch.url}/data"
    for word in ("old", "new"):
        shutil.rmtree(folder, ignore_errors=True)
        if kind == "store":
            Dataset.from_source([word]).save(folder, workers=0)
            dataset = Dataset.load(url)
        else:
            (folder / "cat").mkdir(parents=True)
            (folder / "cat/a.png").write_text(word)
            dataset = Dataset.from_text(f"{url}/cat/a.png")
        if kind == "images":
            dataset = Dataset.from_image_folder(f"{url}/", decode=False)
            dataset = dataset.map(lambda row: row["image"].decode())
        if kind == "listed":
            dataset = Dataset.list_files(f"{url}/cat/a.png").flat_map(Dataset.from_text)
        with Loader(dataset.cache(tmp_path / "kept"), 0, cache_dir=tmp_path) as loader:
            assert list(iter(loader)) == [word]
            scratch.take_log()
            assert list(iter(loader)) == [word] and not scratch.take_log()[0]


COUNT = """
    import resource, signal, sys
    from mploader import Dataset, Loader
    if len(sys.argv) > 3:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[3]),) * 2)
    print(sum(1 for _ in Loader(Dataset.from_tar(sys.argv[1]), 0, cache_dir=sys.argv[2])))
"""


def test_it_survives_a_kill_and_a_disk_that_takes_no_more(server, tmp_path):
    command = script(tmp_path, COUNT), f"{server.url}/0.tar"
    server.fault = lambda handler: "stall"
    with start_python(*command, tmp_path / "killed") as job:
        eventually(lambda: entries(tmp_path / "killed"))
        job.kill()
    server.fault = lambda handler: None
    assert python(*command, tmp_path / "killed").stdout == "800\n"
    server.take_log()
    result = python(*command, tmp_path / "full", 1000)
    assert result.stdout == "800\n" and result.stderr.count("keeps no more") == 1
    assert not entries(tmp_path / "full") and server.take_log()[0] == 1


def test_others_can_neither_read_nor_plant_its_files(server, tmp_path):
    dataset = Dataset.from_tar(f"{server.url}/0.tar")
    epoch(dataset, cache_dir=tmp_path)
    own = tmp_path / f"mploader-{os.getuid()}"
    assert {stat.S_IMODE(path.stat().st_mode) & 0o77 for path in [own, *entries(tmp_path)]} == {0}
    own.chmod(0o777)
    with pytest.raises(Error, match="folder of your own"):
        Loader(dataset, cache_dir=tmp_path)
    own.rename(tmp_path / "elsewhere")
    own.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(Error, match="folder of your own"):
        Loader(dataset, cache_dir=tmp_path)


@pytest.mark.parametrize("scheme", ["local", "http"])
def test_a_scan_is_made_once(scheme, server, tmp_path, monkeypatch):
    scans, scanned = [], IndexedRecords._scanned
    monkeypatch.setattr(
        IndexedRecords, "_scanned", lambda *given: scans.append(1) or scanned(*given)
    )
    first, second = (
        epoch(source("csv", server, scheme).shuffle().take(9), cache_dir=tmp_path) for _ in range(2)
    )
    assert first == second and len(scans) == 4
    other = Dataset.from_csv(server.folder / "0.csv", column_names=["a", "b"]).shuffle()
    assert len(Loader(other, cache_dir=tmp_path)) == 801
