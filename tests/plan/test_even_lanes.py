"""Lanes get equal shares of files, and each record goes to exactly one lane in a pass."""

import gzip
import random
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mploader import Dataset, Loader, SourceError
from mploader.graph.lane import Lane
from mploader.io.files import LocalFile
from mploader.order import shares as rule
from mploader.plan import repeated_work
from mploader.sources.records import stream
from mploader.sources.records.shares import Blocks, Group, RowSharder, Shares
from support import read, through_json
from support.server import Server
from support.shards import FORMATS, INDEXED, number, source, write_shard

STREAMS = [suffix for suffix in FORMATS if suffix not in INDEXED]
LAYOUTS = {
    "few large": [700, 90, 210],
    "many small": [random.Random(index).randint(1, 40) for index in range(50)],
    "empty and tiny": [0, 1, 0, 2, 300, 0, 1],
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 5000)


def write(folder, suffix, sizes, first=0):
    starts = np.cumsum([first, *sizes]).tolist()
    return [
        write_shard(folder / f"{index:04}.{suffix}", range(start, start + size), width=200)
        for index, (start, size) in enumerate(zip(starts, sizes))
    ]


def by_lane(dataset, count):
    ranks = (Loader(dataset, 0, rank=r, world_size=count, remainder="keep") for r in range(count))
    return [list(iter(loader)) for loader in ranks]


def unseen(dataset, total):
    return 1 - len(set(islice(dataset, total))) / total


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", STREAMS)
def test_every_record_comes_once_a_pass_in_equal_shares(suffix, layout, shuffled, tmp_path):
    rows, total = source(suffix)(write(tmp_path, suffix, LAYOUTS[layout])), sum(LAYOUTS[layout])
    rows = (rows.shuffle_blocks(3) if shuffled else rows).map(number)
    lanes = by_lane(rows.lanes(7), 7)
    assert sorted(x for lane in lanes for x in lane) == list(range(total))
    # A tar's padding weighs as much as up to ten of its samples, and a lane may get several.
    slack = 45 if suffix == "tar" else 3
    assert all(abs(len(lane) - total / 7) <= slack for lane in lanes)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("suffix", STREAMS)
def test_lanes_resume_at_every_step_inside_shared_blocks(suffix, shuffled, tmp_path):
    rows = source(suffix)(write(tmp_path, suffix, [13, 0, 2, 4]))
    dataset = (rows.shuffle_blocks() if shuffled else rows).map(number).lanes(4)
    whole = list(iter(dataset))
    assert sorted(whole) == list(range(19))
    with Loader(dataset, 0) as saver, Loader(dataset, 0) as resumer:
        for step, _ in enumerate(saver, 1):
            resumer.load_state_dict(through_json(saver.state_dict()))
            assert list(iter(resumer)) == whole[step:]


@pytest.mark.parametrize("suffix", ["txt", "txt.gz", "parquet"])
def test_fewer_records_than_lanes(suffix, tmp_path):
    rows = source(suffix)(write(tmp_path, suffix, [2, 0, 3])).shuffle_blocks().map(number)
    assert Counter(rows.repeat(3).lanes(16)) == dict.fromkeys(range(5), 3)
    assert set(islice(rows.repeat().lanes(16), 64)) == set(range(5))


def test_compressed_and_plain_files_side_by_side(tmp_path):
    paths = write(tmp_path, "txt", [300, 100, 200, 400])
    for index in (1, 3):  # To a fiftieth of their size.
        paths[index] = paths[index].with_suffix(".gz")
        paths[index].write_bytes(gzip.compress(paths[index].with_suffix(".txt").read_bytes()))
    lanes = by_lane(Dataset.from_text(paths).shuffle_blocks().map(int).lanes(5), 5)
    assert sorted(x for lane in lanes for x in lane) == list(range(1000))
    assert all(abs(len(lane) - 200) <= 20 for lane in lanes)


def test_a_filter_on_sorted_row_groups_leaves_lanes_even(tmp_path):
    pq.write_table(pa.table({"n": range(2000)}), tmp_path / "a.parquet", row_group_size=20)
    rows = Dataset.from_parquet(tmp_path / "a.parquet", filters=[("n", "<", 800)])
    lanes = by_lane(rows.map(lambda row: row["n"]).lanes(4), 4)
    assert [len(lane) for lane in lanes] == [200] * 4
    assert all(lane == sorted(lane) for lane in lanes)


@pytest.mark.parametrize("shards", [5, 40])
def test_one_datasets_worth_is_one_pass_alone_and_in_a_mixture(shards, tmp_path):
    sizes = np.random.default_rng(0).lognormal(0, 0.7, shards)
    sizes = (sizes / sizes.sum() * 3000).astype(int).tolist()
    total = sum(sizes)
    web = Dataset.from_text(write(tmp_path, "txt.gz", sizes)).shuffle_blocks().repeat().map(int)
    assert unseen(web.lanes(16), total) < 0.01
    counts = Counter(islice(web.lanes(16), 10 * total))
    assert len(counts) == total and set(counts.values()) <= {9, 10, 11}
    code = Dataset.from_parquet(write(tmp_path, "parquet", sizes, total)).repeat().map(number)
    both = Dataset.choose_from_datasets([web, code], Dataset.range(2).repeat())
    assert unseen(both.lanes(16), 2 * total) < 0.01


def test_plain_text_is_entered_and_nearly_equal_files_are_not_shared(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 1 << 21)
    counts, readinto = [], LocalFile.readinto
    monkeypatch.setattr(
        LocalFile, "readinto", lambda *args: counts.append(readinto(*args)) or counts[-1]
    )
    for suffix, sizes in [("txt", [9000]), ("tfrecord", [1500, 1501, 1499, 1500])]:
        paths = write(tmp_path, suffix, sizes)
        counts.clear()
        assert len(list(source(suffix)(paths).lanes(4))) == sum(sizes)
        assert sum(counts) < 1.1 * sum(path.stat().st_size for path in paths)


@pytest.mark.parametrize("suffix", ["txt", "txt.gz"])
def test_remote_files_have_the_shares_of_local_ones_with_more_workers_than_lanes(suffix, tmp_path):
    paths = write(tmp_path, suffix, LAYOUTS["many small"])
    with Server(tmp_path) as server:
        remote = source(suffix)([f"{server.url}/{path.name}" for path in paths]).lanes(2)
        assert read(remote, 3, start_method="fork") == list(source(suffix)(paths).lanes(2))


def test_an_empty_compressed_file_is_reported(tmp_path):
    paths = write(tmp_path, "txt.gz", [50, 0, 50])
    paths[1].write_bytes(b"")
    with pytest.raises(SourceError, match=r"0001.*empty"):
        list(Dataset.from_text(paths).lanes(4))


def shares_of(counts, lasts, can_enter, lanes, seed):
    """Those of files with so many blocks, each of weight 1,000 but for the last."""
    blocks = Blocks.of(range(len(counts)), counts)
    weights = rule.Weights(blocks.total, 1000, blocks.firsts[1:] - 1, np.array(lasts), can_enter)
    shares = Shares(blocks)
    return (shares.of(Lane(n, lanes), seed, lambda: [Group(blocks, weights)]) for n in range(lanes))


@pytest.mark.seeds(100)
def test_the_rule_gives_every_unit_of_weight_to_one_lane(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(rule, "SHUFFLED_COLUMNS", rng.choice([3, 64]))
    counts = [rng.choice([1, 1, 2, 9]) for _ in range(rng.choice([1, 3, 20]))]
    lasts = [rng.choice([1, 2, 999, rng.randint(1, 30_000)]) for _ in counts]
    weights = {
        (file, block): lasts[file] if block == count - 1 else 1000
        for file, count in enumerate(counts)
        for block in range(count)
    }
    lanes, order = rng.choice([2, 3, 7, 50]), rng.choice([None, seed])
    owners = {key: np.zeros(weight, int) for key, weight in weights.items()}
    for share in shares_of(counts, lasts, rng.random() < 0.3, lanes, order):
        parts, own = share.parts(0, len(weights) + 1), 0
        for file, block, (start, stop, spacings) in parts:
            units = owners[file, block][start:stop]
            rows = RowSharder(spacings).own_rows(len(units))
            units[rows] += 1
            own += len(units[rows])
        fair = sum(weights.values()) / lanes
        assert abs(own - fair) <= fair / 256 + 4
        assert order is not None or parts == sorted(parts, key=lambda part: part[:2])
    assert all((each == 1).all() for each in owners.values())


@pytest.mark.parametrize("seed", [None, 1])
def test_a_lane_starts_without_going_through_all_blocks(seed):
    """No memory holds a number for each of these."""
    for share in islice(shares_of([10**7] * 100_000, [7] * 100_000, True, 1024, seed), 3):
        assert len({part[:2] for part in share.parts(9 * 10**8, 8)}) == 8


def test_reads_that_are_multiplied_by_over_three_are_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr(repeated_work, "_WORTH_SHARING_BYTES", 0)
    rows = Dataset.from_text(write(tmp_path, "txt.gz", [20] * 10)).shuffle_blocks()
    with pytest.warns(UserWarning, match=r"about 7\.3 times.*lanes\(16\).* 32 or more files"):
        Loader(rows.lanes(64), 0, world_size=8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Loader(rows.lanes(16), 0, world_size=8)
        Loader(Dataset.from_text(write(tmp_path, "txt", [20])).lanes(64), 0, world_size=8)


def test_a_repeated_list_of_few_shards_is_refused_with_advice_that_works(tmp_path):
    paths = list(map(str, write(tmp_path, "txt.gz", [10, 90, 30, 70])))
    listed, held = Dataset.list_files(paths), Dataset.from_source(paths)
    for dataset in [
        listed.shuffle().repeat().interleave(Dataset.from_text),
        held.filter(bool).flat_map(Dataset.from_text).map(int).repeat(3),
        Dataset.sample_from_datasets([listed, held]).repeat().flat_map(Dataset.from_text),
    ]:
        with pytest.raises(ValueError, match=r"only [48] inputs a pass.*allow_uneven=True"):
            dataset.lanes(2)
        assert next(iter(dataset.lanes(2, allow_uneven=True))) is not None
        dataset.lanes(1)
    assert unseen(Dataset.from_text(paths).shuffle_blocks().repeat().lanes(2), 200) < 0.02
    assert len(list(listed.interleave(Dataset.from_text).lanes(2))) == 200
    with pytest.raises(ValueError, match="at most 2 lanes"):
        Dataset.range(300).repeat().flat_map(range).lanes(3)
    for inputs in [Dataset.range(300), Dataset.from_tensors(1), Dataset.from_text(paths).map(int)]:
        inputs.repeat().flat_map(range).lanes(2)
