"""`memory=` with lanes: what they hold, what they give up, and what is said of the rest."""

import gc
import random
import re
import tracemalloc
import warnings
from contextlib import contextmanager
from itertools import islice

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mploader import Dataset, Loader
from mploader.sources.records import reopening
from support import exact, read
from support.server import Server
from support.shards import FORMATS, INDEXED, number, source, write_shard, write_shards

MIB = 1 << 20
STREAMS = [suffix for suffix in FORMATS if suffix not in INDEXED]


def held_here():
    gc.collect()
    return tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes()


@contextmanager
def tracing():
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


def held_after(dataset, steps, **options):
    """The elements, and the bytes that the open loader holds after them."""
    with tracing(), Loader(dataset, 0, **options) as loader:
        before, elements = held_here(), iter(loader)
        got = [element if np.isscalar(element) else None for element in islice(elements, steps)]
        return got, held_here() - before


def warnings_of(dataset, steps, workers=0, **options):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        read(dataset, workers, limit=steps, **options)
    return [str(each.message) for each in said if "will hold" in str(each.message)]


def noise(count, width, seed=0):
    rng = np.random.default_rng(seed)
    return [f"{rng.bytes(width // 2).hex()}{row:018}" for row in range(count)]


def bytes_read():
    return psutil.Process().io_counters().read_chars


@pytest.mark.filterwarnings("ignore:.*lanes")
@pytest.mark.parametrize("suffix", STREAMS)
def test_closing_a_source_anywhere_changes_no_element_key_or_state(suffix, tmp_path, monkeypatch):
    paths = write_shards(tmp_path, suffix, 3, rows=14, width=1500)
    files, rng = source(suffix)(paths), random.Random(0)

    def epoch(dataset, memory):
        with Loader(dataset, 0, memory=memory) as loader:
            return [(element, loader.state_dict()) for element in loader]

    for rows in (files, files.shuffle_blocks(2)):
        dataset = rows.random_map(lambda row, rng: (number(row), rng.random())).lanes(2)
        expected = epoch(dataset, None)
        assert sorted(element[0] for element, _ in expected) == list(range(42))
        with monkeypatch.context() as patch:
            patch.setattr(reopening, "_is_worth_closing", lambda *_: rng.random() < 0.7)
            assert epoch(dataset, 1) == epoch(dataset, "24kB") == expected


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("suffix", "rows", "width"),
    [
        ("parquet", 400, 2500),
        ("tar", 4, MIB),
        ("jsonl", 2, MIB),
        ("csv", 4, MIB),
        ("txt", 2000, 900),
    ],
)
def test_sources_keep_to_the_budget(suffix, rows, width, shuffled, tmp_path):
    files = source(suffix)([write_shard(tmp_path / f"a.{suffix}", range(rows), width)] * 32)
    dataset = (files.shuffle_blocks(2) if shuffled else files).map(number).lanes(16)
    expected = read(dataset, 0, limit=32)
    got, held = held_after(dataset, 32, memory="8MiB")
    assert got == expected
    assert held < 8 * MIB


def test_decoded_bytes_count(tmp_path):
    repeated = pa.DictionaryArray.from_arrays(np.zeros(4000, np.int32), ["x" * 1000])
    pq.write_table(pa.table({"n": repeated}), tmp_path / "a.parquet", store_schema=False)
    assert (tmp_path / "a.parquet").stat().st_size < 10_000
    texts = Dataset.from_parquet([tmp_path / "a.parquet"] * 16).map(lambda row: len(row["n"]))
    got, held = held_after(texts.lanes(16), 64, memory="8MiB")
    assert got == [1000] * 64 and held < 8 * MIB


def test_a_run_of_parquet_is_sized_by_its_decoded_rows(tmp_path):
    repeated = pa.DictionaryArray.from_arrays(np.zeros(40_000, np.int32), ["x" * 2000])
    pq.write_table(pa.table({"n": repeated}), tmp_path / "a.parquet", store_schema=False)
    lengths = Dataset.from_parquet(tmp_path / "a.parquet").map(lambda row: len(row["n"]))
    got, held = held_after(lengths, 5000)
    assert got == [2000] * 5000 and held < 20 * MIB


def test_damage_costs_the_same_rows_of_a_row_group_that_is_opened_again(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(
        pa.table({"n": noise(1500, 2000)}),
        path,
        compression=None,
        use_dictionary=False,
        write_batch_size=50,
        data_page_size=1 << 16,
        write_page_checksum=True,
        write_statistics=False,
    )
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    dataset = Dataset.from_parquet([path] * 2).map(number).ignore_errors().lanes(2)
    expected = read(dataset, 0)
    assert 0 < len(expected) < 3000
    assert read(dataset, 0, memory="600kB") == read(dataset, 1, memory="1MB") == expected


@pytest.mark.parametrize("suffix", ["parquet", "txt.gz"])
def test_what_is_dear_to_open_again_is_read_once(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    if suffix == "parquet":
        table = pa.table({"n": noise(6000, 2000)})
        pq.write_table(table, path, compression=None, use_dictionary=False, write_batch_size=50)
    else:
        write_shard(path, range(6000), 2000)
    dataset = source(suffix)([path] * 2).map(number).lanes(2)
    before = bytes_read()
    assert read(dataset, 0, memory="600kB") == [row for row in range(6000) for _ in range(2)]
    assert bytes_read() - before < 3 * path.stat().st_size


def test_a_remote_row_group_is_fetched_once_however_small_the_budget(tmp_path):
    path = write_shard(tmp_path / "a.parquet", range(400), 2500)
    with Server(tmp_path) as server:
        dataset = Dataset.from_parquet([f"{server.url}/a.parquet"] * 4).map(number).lanes(4)
        assert read(dataset, 0, memory="600kB") == [row for row in range(400) for _ in range(4)]
        assert server.take_log()[1] < 5 * path.stat().st_size


def test_remote_read_ahead_keeps_to_the_budget(tmp_path):
    write_shard(tmp_path / "a.txt", range(2000), 1000)
    with Server(tmp_path) as server:
        dataset = Dataset.from_text([f"{server.url}/a.txt"] * 24).map(number).lanes(24)
        got, held = held_after(dataset, 48, memory="8MiB")
        assert got == [0] * 24 + [1] * 24 and held < 8 * MIB
        assert server.take_log()[1] < 8 * MIB


def large(_):
    return np.ones(MIB, np.uint8)


NUMBERS = Dataset.range(10**6).filter(lambda _: True)
LARGE = NUMBERS.map(large)
HOLDING_NOTHING = {
    "batch": LARGE.batch(1).map(np.negative),
    "unbatch": LARGE.batch(1).unbatch(),
    "repeat": LARGE.concatenate(LARGE).repeat(),
    "enumerate": LARGE.enumerate(),
    "mixture": Dataset.sample_from_datasets([LARGE, LARGE]),
    "inner dataset": NUMBERS.flat_map(lambda _: Dataset.range(9).map(large)),
    "generator": NUMBERS.flat_map(lambda _: map(large, range(9))),
    "ignore_errors": LARGE.ignore_errors(),
    "rebatch": LARGE.batch(1).rebatch([1, 1]),
    "threads": NUMBERS.map(large, threads=1),
}


@pytest.mark.parametrize("name", HOLDING_NOTHING)
def test_an_idle_lane_keeps_no_element_that_it_has_given(name):
    assert held_after(HOLDING_NOTHING[name].lanes(12), 24, memory="1MiB")[1] < 6 * MIB


def test_workers_and_their_rings_keep_to_the_budget(tmp_path):
    path = write_shard(tmp_path / "a.tar", range(3), MIB)
    samples = Dataset.from_tar([path] * 192).shuffle_blocks(4)
    batches = samples.map(lambda sample: np.frombuffer(sample["n"], np.uint8)).batch(2).lanes(48)
    with Loader(batches, 2, memory="32MiB") as loader:
        family = [psutil.Process(), *map(psutil.Process, loader.worker_pids)]
        before, steps = sum(each.memory_info().rss for each in family), iter(loader)
        got = [exact(batch[:, -1]) for batch in islice(steps, 48)]
        # Both ends of a ring count its pages, and the allocator keeps the most that was ever in use.
        assert sum(each.memory_info().rss for each in family) - before < 128 * MIB
    assert got == [exact(batch[:, -1]) for batch in islice(batches, 48)]


@pytest.mark.parametrize("workers", [0, 1])
def test_buffers_that_cannot_fit_are_named_once_with_their_size_before_they_fill(workers):
    rows = NUMBERS.map(lambda _: np.ones(10_000, np.uint8))
    dataset = rows.shuffle(100).lanes(1000)
    (said,) = warnings_of(dataset, 3, workers, memory="64MiB")
    assert re.search(r"1,000 lanes of this rank will hold about 9\d\d MiB", said)
    assert "budget is 64 MiB" in said and "100 elements that shuffle keeps" in said
    assert not warnings_of(dataset, 3, memory=re.search(r'memory="(\w+)"', said)[1])
    assert not warnings_of(dataset, 3, memory="64MiB", rank=0, world_size=50)
    assert not warnings_of(rows.shuffle(5).lanes(1000), 3, memory="64MiB")


def test_a_decompressor_counts_by_the_window_that_its_file_names(tmp_path):
    with pa.output_stream(tmp_path / "usual.zst") as file:
        file.write("\n".join(noise(2000, 2000)).encode())
    data = bytearray((tmp_path / "usual.zst").read_bytes())
    data[5] = (23 - 10) << 3  # The frame's header asks for 2**23 bytes.
    (tmp_path / "long.zst").write_bytes(data)
    usual, long = (Dataset.from_text([tmp_path / name] * 64) for name in ("usual.zst", "long.zst"))
    assert not warnings_of(usual.lanes(64), 1, memory="256MiB")
    (said,) = warnings_of(long.lanes(64), 1, memory="256MiB")
    assert 512 < int(re.search(r"(\d+) MiB is for decompressors", said)[1]) < 620


def test_row_groups_that_stay_open_are_named_with_about_what_they_hold(tmp_path):
    path = tmp_path / "a.parquet"
    table = pa.table({"n": noise(8000, 2000)})
    pq.write_table(table, path, compression="zstd", use_dictionary=False, write_batch_size=50)
    dataset = Dataset.from_parquet([path] * 24).map(number).lanes(24)
    with pytest.warns(UserWarning, match="is for open row groups") as said:
        _, held = held_after(dataset, 24, memory="8MiB")
    figure = int(re.search(r"about (\d+) MiB", str(said[0].message))[1]) * MIB
    assert 0.7 * held < figure < 1.3 * held


def test_a_chunk_too_large_for_one_reply_comes_whole_and_resumes_anywhere():
    documents = Dataset.range(24).map(lambda n: np.arange(n, n + 150_000 + 7 * n, dtype=np.int32))
    dataset = documents.pack(1000).batch(4).lanes(4)
    expected = [int(batch["tokens"].sum()) for batch in read(dataset, 0)]
    with Loader(dataset, 2, memory="16MiB") as loader:
        found = [int(batch["tokens"].sum()) for batch in islice(loader, 333)]
        loader.load_state_dict(loader.state_dict())
        found += [int(batch["tokens"].sum()) for batch in loader]
    assert found == expected
