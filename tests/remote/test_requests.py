"""Each byte is fetched once, from servers and URLs as they are."""

import gzip
import resource
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mploader import Dataset, Loader, SourceError
from support import python, read, script, through_json
from support.remote import SOURCES, digests, epoch, size_of, source
from support.server import Server


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("kind", SOURCES)
def test_four_ranks_with_lanes_fetch_the_files_once(kind, scheme, server):
    server.latency = 0.03

    def ranks(scheme, workers):
        for rank in range(4):
            dataset = source(kind, server, scheme).shuffle_blocks().lanes(4)
            yield epoch(dataset, workers, rank=rank, world_size=4, remainder="keep")

    assert list(ranks(scheme, int(scheme == "http"))) == list(ranks("local", 0))
    assert server.take_log()[1] <= 1.05 * size_of(kind, server)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["jsonl", "gz", "csv", "tfrecord", "tar"])
def test_a_file_in_order_is_one_request(kind, workers, server):
    with Loader(source(kind, server, "http"), workers, start_method="fork") as loader:
        assert digests(loader) == epoch(source(kind, server, "local"))
        requests, sent = server.take_log()
        assert sent <= 1.03 * size_of(kind, server)
        assert requests == 4 or (
            kind == "csv" and requests < 30
        )  # The first file's header names all columns.
        remote = loader.stats().to_dict()["remote"]
        assert (remote["bytes"], remote["requests"]) == (sent, requests)
        assert f"in {requests} requests, with 0 retries" in str(loader.stats())


@pytest.mark.parametrize("kind", ["jsonl", "gz", "csv", "tfrecord", "tar", "parquet"])
def test_a_resume_fetches_what_is_left_and_states_move_between_places(kind, server):
    local, remote = (Loader(source(kind, server, scheme), 0) for scheme in ("local", "s3"))
    expected = digests(local)
    for saver, resumer in [(remote, local), (local, remote)]:
        saver.set_epoch(0)
        assert len(list(islice(saver, 2340))) == 2340
        state = through_json(saver.state_dict())
        server.take_log()
        resumer.load_state_dict(state)
        assert digests(resumer) == expected[2340:]
    assert server.take_log()[1] <= (0.51 if kind == "gz" else 0.33) * size_of(kind, server)


def test_parquet_fetches_only_its_columns_in_merged_ranges(server):
    rows = Dataset.from_parquet(f"{server.url}/{{0..3}}.parquet", ["n", "text"])
    server.take_log()
    assert sum(1 for _ in rows) == 3200
    requests, sent = server.take_log()
    assert requests == 16 + 4 and sent < 0.51 * size_of("parquet", server)


@pytest.mark.parametrize(
    "options", [{"ranges": False}, {"ranges": False, "lengths": False}, {"lengths": False}]
)
@pytest.mark.parametrize("kind", ["jsonl", "tar", "parquet", "npy"])
def test_servers_without_ranges_or_lengths_give_the_same_elements(kind, options, shards):
    def pipeline(scheme):
        rows = source(kind, server, scheme)
        return (
            (rows.shuffle_blocks() if kind == "parquet" else rows.shuffle())
            .take(9)
            .concatenate(rows.take(900))
        )

    with Server(shards, **options) as server:
        assert epoch(pipeline("http")) == epoch(pipeline("local"))


def test_urls_as_they_are(scratch):
    folder, url = scratch.folder, scratch.url
    names = [
        "a[1].txt",
        "a1.txt",
        "b*.txt",
        "b2.txt",
        "c?.txt",
        "{x,y}.txt",
        "s-08.txt",
        "s-09.txt",
        "s-10.txt",
    ]
    for name in names:
        (folder / name).write_text(name)
    (folder / "empty").touch()
    (folder / "z.gz").write_bytes(gzip.compress(b"z"))
    assert list(Dataset.from_text([f"{url}/empty", f"{url}/z.gz?X-Amz-Signature=a*b"])) == ["z"]
    options = {"storage_options": scratch.s3_options}
    listed = Dataset.list_files("s3://bucket/*.txt", **options)
    assert list(listed.flat_map(lambda path: Dataset.from_text(path, **options))) == sorted(names)
    for root, given in [(folder, {}), (url, {}), ("s3://bucket", options)]:
        assert list(Dataset.from_text(f"{root}/{{s-{{08..10}},a1}}.txt", **given)) == [
            *names[-3:],
            "a1.txt",
        ]
        assert list(Dataset.from_text(f"{root}/{{x,y}}.txt", **given)) == ["{x,y}.txt"]
        with pytest.raises(SourceError, match=r"no file matches .*s-11\.txt"):
            Dataset.from_text(f"{root}/s-{{10..11}}.txt", **given)
    with pytest.raises(SourceError, match="over 1,000,000 names"):
        Dataset.from_text("{0..99999999999}.txt")
    chained = {"simplecache": {"cache_storage": str(folder / "fsspec")}}
    assert (
        read(Dataset.from_text(f"simplecache::{url}/s-*.txt", storage_options=chained), 1)
        == names[-3:]
    )
    with_user = url.replace("//", "//me:word@")
    assert list(Dataset.list_files(f"{with_user}/a1.txt")) == [f"{with_user}/a1.txt"]
    scratch.fault = lambda handler: 403 if handler.command == "HEAD" else None
    assert list(Dataset.from_text([f"{url}/empty", f"{url}/a1.txt"])) == ["a1.txt"]


def test_sizes_come_from_the_listing_and_only_a_few_files_are_asked_for_their_encoding(scratch):
    for number in range(100):
        (scratch.folder / f"{number}.tar").touch()
    methods = []
    scratch.fault = lambda handler: methods.append(handler.command)
    source("tar", scratch, "s3")
    assert methods.count("GET") == 1 and methods.count("HEAD") <= 32


def test_hundreds_of_open_shards_under_a_low_limit_on_descriptors(scratch, tmp_path):
    for shard in range(300):
        (scratch.folder / f"{shard}.txt").write_text(f"{shard:999}\n" * 400)
    code = f"""
        import resource
        from itertools import islice
        from mploader import Dataset
        resource.setrlimit({resource.RLIMIT_NOFILE}, (200, 200))
        rows = Dataset.from_text("{scratch.url}/{{0..299}}.txt").lanes(300)
        print(sum(map(int, islice(rows, 900))))
    """
    assert int(python(script(tmp_path, code)).stdout) == 3 * sum(range(300))


def test_a_partitioned_folder_on_a_web_server(scratch):
    pq.write_to_dataset(
        pa.table({"city": ["New York", "a/b"], "n": [1, 2]}), scratch.folder / "t", ["city"]
    )
    expected = list(Dataset.from_parquet(scratch.folder / "t"))
    assert list(Dataset.from_parquet(f"{scratch.url}/t/")) == expected
    assert (
        list(Dataset.from_parquet(f"{scratch.url}/t/*/*.parquet", partitioning="hive")) == expected
    )
