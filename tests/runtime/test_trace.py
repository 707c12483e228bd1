"""`Loader.trace`: files and records, inner datasets, lanes and ranks, and what it leaves alone.

`tests/ops/test_origins.py` holds each op against the model.
"""

import gc
import gzip
import json
import random
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mploader import Dataset, Loader, Origin, merge_states
from mploader.graph.origins import Traced
from mploader.runtime.session import Session
from mploader.sources.records import counting
from support import exact, plain, shards, through_json
from support.battery import random_pipeline
from support.samples import SAMPLES
from support.server import Server

ALL = 10**6


def traced(dataset, steps=ALL, skip=0, **options):
    with Loader(dataset, 0, **options) as loader:
        return Session.of(loader).trace(steps, skip)


def values(steps):
    return [[plain(origin.value) for origin in step] for step in steps]


def places(steps):
    return [[(origin.file, origin.record) for origin in step] for step in steps]


@pytest.mark.parametrize("suffix", shards.FORMATS)
def test_each_format_names_file_and_record_however_it_is_read(suffix, tmp_path):
    paths = list(map(str, shards.write_shards(tmp_path, suffix, 3, rows=20)))
    read = shards.source(suffix)
    records = {path: plain(list(iter(read(path)))) for path in paths}
    datasets = [
        read(paths),
        read(paths).shuffle_blocks(2).repeat(2).lanes(7),
        Dataset.list_files(paths).interleave(read, 2).shuffle(5),
        *([] if suffix in ("txt.gz", "parquet") else [read(paths).shuffle()]),
    ]
    for dataset in datasets:
        with Loader(dataset, 0) as loader:
            loader.skip(27)
            steps = loader.trace(ALL)
            assert values(steps) == [[plain(element)] for element in iter(loader)]
        for (origin,) in steps:
            assert origin.source.startswith("from_")
            assert records[origin.file][origin.record] == plain(origin.value)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_headers_blank_lines_and_quoted_newlines_do_not_count(sample, data):
    steps = traced(sample.source(data / sample.name), skip=3)
    if sample.name == "images":
        assert {origin.record for (origin,) in steps} == {0}
        assert [int(origin.file.rpartition("/")[2][:2]) for (origin,) in steps] == [*range(3, 30)]
    else:
        rows = range(3, len(sample.expected))
        assert places(steps) == [[(str(data / sample.name), row)] for row in rows]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_long_file_on_a_server_that_is_entered_in_the_middle(name, tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "_LANDMARK_GAP", 1 << 16)
    lines = (json.dumps({"n": n, "text": "x" * 2000}) + "\n" * (1 + n % 2) for n in range(5000))
    text = "".join(lines).encode()
    (tmp_path / name).write_bytes(gzip.compress(text, 1) if name.endswith("gz") else text)
    with Server(tmp_path) as server:
        url = f"{server.url}/{name}?Signature="
        dataset = Dataset.from_jsonl(url + "hunter2").shuffle_blocks().batch(50).lanes(3)
        with Loader(dataset, 0) as loader:
            loader.skip(20)
            traffic = loader.stats().to_dict()["remote"]
            for _ in range(2):
                origins = [origin for step in loader.trace(3) for origin in step]
                assert [each[1:3] for each in origins] == [
                    (url + "***", each.value["n"]) for each in origins
                ]
            assert loader.stats().to_dict()["remote"] == traffic


def test_rows_of_parquet_count_before_its_filter_and_a_store_names_its_own(tmp_path):
    pq.write_table(
        pa.table({"n": range(50)}), path := str(tmp_path / "a.parquet"), row_group_size=8
    )
    dataset = Dataset.from_parquet(path, filters=[("n", "in", [3, 20, 21, 49])])
    assert places(traced(dataset.batch(3))) == [[(path, 3), (path, 20), (path, 21)], [(path, 49)]]
    dataset.save(tmp_path / "store", workers=0)
    ((origin,),) = traced(Dataset.load(tmp_path / "store"), 1, skip=2)
    assert origin.file.startswith(str(tmp_path / "store"))
    assert (origin.source, origin.record, origin.value) == ("load", 2, {"n": 21})


def test_values_are_as_the_source_gave_them():
    def edit(row):
        row["ids"] += 1
        row["tags"].append("seen")
        return row

    rows = lambda: ({"ids": np.array([n]), "tags": []} for n in range(3))
    for source in (Dataset.from_source(list(rows())), Dataset.from_generator(rows)):
        assert values(traced(source.map(edit).filter(bool))) == [[row] for row in plain([*rows()])]


def test_a_cut_document_is_in_both_rows_and_once_in_their_batch():
    documents = [[1] * 3, [], [2] * 3, [3] * 6]
    rows = Dataset.from_source(documents).pack(4, mode="concatenate")
    records = lambda dataset: [[each.record for each in step] for step in traced(dataset)]
    assert records(rows) == [[0, 2], [2, 3], [3]]
    assert records(rows.batch(3)) == [[0, 2, 3]]
    assert records(rows.repeat(2).batch(6)) == [[0, 2, 3, 0, 2, 3]]


def test_rows_of_a_batch_keep_their_own_origins_unless_a_function_may_have_moved_them():
    numbers = Dataset.range(4)
    batches, own = numbers.batch(2), [[0], [1], [2], [3]]
    assert values(traced(batches.batch(2).filter(len).unbatch().unbatch())) == own
    pairs = Dataset.zip(batches, Dataset.range(5, 9).batch(2)).unbatch()
    assert values(traced(pairs)) == [[n, n + 5] for n in range(4)]
    flipped, whole = batches.map(np.flip), [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert values(traced(flipped.unbatch())) == whole
    assert values(traced(flipped.batch(2).unbatch().unbatch())) == whole
    assert values(traced(numbers.window(4).flat_map(lambda w: w.skip(1).batch(2)))) == [[1, 2], [3]]
    groups = Dataset.range(8).group_by_window(lambda x: x % 2, lambda _, g: g.batch(2), 4)
    assert values(traced(groups)) == [[0, 2], [4, 6], [1, 3], [5, 7]]


def test_what_a_generator_reads_of_a_path_has_both_origins():
    paths = Dataset.from_source(["ab", "cd"], name="paths")
    inner = lambda path: Dataset.from_generator(iter, args=(path,))
    both = [Origin("paths", None, 1, "cd"), Origin("from_generator(iter)", None, 1, "d")]
    assert traced(paths.flat_map(inner), skip=3) == [both]
    named = paths.flat_map(lambda path: Dataset.from_source(list(path), name="lines"))
    assert traced(named, skip=3) == [[both[0], Origin("lines", None, 1, "d")]]
    assert traced(paths.flat_map(list), skip=3) == [both[:1]]
    assert traced(Dataset.from_generator(lambda: paths), skip=1) == [both[:1]]


PIPELINES = {
    "indexed": lambda numbers: numbers.shuffle().batch(3),
    "stream": lambda numbers: numbers.filter(bool).shuffle(5).map(int).batch(3),
    "finite lanes": lambda numbers: numbers.filter(lambda x: x % 4 or x < 20).batch(3).lanes(4),
    "endless lanes": lambda numbers: numbers.filter(bool).repeat().shuffle(5).batch(3).lanes(4),
    "an empty lane": lambda numbers: (
        numbers.filter(lambda x: x % 8 != 2).repeat().batch(3).lanes(8)
    ),
    "take": lambda numbers: numbers.filter(bool).repeat().batch(3).lanes(4).take(17),
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("world_size", [1, 3, 8])
def test_each_rank_traces_what_it_then_gets(name, world_size):
    dataset = PIPELINES[name](Dataset.range(52))
    may_end = name in ("finite lanes", "an empty lane")
    with Loader(dataset, 0) as first:
        first.skip(3 * (name != "an empty lane"))
        state = through_json(first.state_dict())
    for rank in range(world_size):
        for remainder in ["keep"] if may_end else ["keep", "drop", "pad"]:
            with Loader(
                dataset, 0, rank=rank, world_size=world_size, remainder=remainder
            ) as loader:
                loader.load_state_dict(state)
                steps, later = values(loader.trace(9)), values(Session.of(loader).trace(2, 5))
                batches = [list(batch) for batch in plain(list(islice(loader, 9)))]
            assert steps == batches and later == batches[5:7]


def test_only_the_lane_of_the_step_runs_and_only_once(calls):
    dataset = Dataset.range(8000).map(calls).repeat().filter(bool).shuffle(50).batch(2).lanes(8)
    with Loader(dataset, 0) as loader:
        loader.skip(16)
        before = len(calls.values)
        (step,) = values(Session.of(loader).trace(1, 803))
        called = calls.values[before:]
        assert {value % 8 for value in called} == {3} and len(called) == len(set(called))
        loader.skip(803)
        assert step == next(iter(loader)).tolist()


def test_it_needs_none_of_the_last_maps_and_raises_the_errors_of_others():
    fails = lambda x: 1 // int(x - 2)
    assert values(traced(Dataset.range(4).map(fails).batch(2).map(fails))) == [[0, 1], [2, 3]]
    assert values(traced(Dataset.range(4).filter(fails), 2)) == [[0], [1]]
    with pytest.raises(ZeroDivisionError) as caught:
        traced(Dataset.range(4).shuffle(1).filter(fails))
    assert "source element 2" in caught.value.__notes__[0]
    with pytest.raises(ValueError, match="steps"):
        Loader(Dataset.range(4), 0).trace(-1)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_its_caches_and_the_generators_notice_nothing(workers, tmp_path):
    noisy = Dataset.range(40).filter(lambda x: random.random() < 0.8)
    dataset = noisy.cache(tmp_path / "cache").cache().shuffle(4).batch(2)
    with Loader(dataset, workers, start_method="fork") as loader:
        drawn, ops = random.getstate(), loader.stats().to_dict()["ops"]
        loader.trace(ALL)
        assert random.getstate() == drawn and not list(tmp_path.glob("cache/*"))
        assert loader.stats().to_dict()["ops"] == ops
        for _ in range(2):
            steps, batches = values(loader.trace(ALL)), iter(loader)
            assert plain(list(islice(batches, 3))) == steps[:3]
            state = through_json(loader.state_dict())
            assert values(loader.trace(ALL)) == steps[3:]
            assert through_json(loader.state_dict()) == state
            assert plain(list(batches)) == steps[3:]


@pytest.mark.filterwarnings("ignore:.*goes on after the last record")
@pytest.mark.parametrize("lanes", [None, 3])
@pytest.mark.parametrize("size", [8, 5])
def test_it_goes_on_as_a_continued_run_does(lanes, size):
    def build(keep, size):
        dataset = Dataset.range(1, 200).filter(keep).shuffle(size).batch(2)
        return dataset.lanes(lanes) if lanes else dataset

    with Loader(build(bool, 8), 0) as first:
        first.skip(10)
        state = merge_states([first.state_dict()])
    with Loader(build(lambda x: x % 5, size), 0, on_change="continue") as loader:
        loader.load_state_dict(state)
        assert values(loader.trace(ALL)) == plain(list(iter(loader)))


def test_records_are_forgotten_with_their_elements():
    alive = []

    def keep(x):
        if x == 59_999:
            alive.append(sum(isinstance(each, Traced) for each in gc.get_objects()))
        return x % 50 == 0

    dataset = Dataset.range(70_000).filter(keep).shuffle(100)
    assert len(traced(dataset, 1, skip=1200)) == 1
    assert 100 < max(alive) < 10_000


@pytest.mark.seeds(15)
def test_a_random_pipeline_has_the_same_origins_from_any_position(seed, erratic_sizes):
    rng = random.Random(seed)
    dataset, _, names = random_pipeline(rng)
    with Loader(dataset, 0, seed=seed) as loader:
        steps = loader.trace(ALL)
        skip, elements = rng.randint(0, len(steps)), iter(loader)
        assert exact(Session.of(loader).trace(ALL, skip)) == exact(steps[skip:]), names
        list(islice(elements, skip))
        assert exact(loader.trace(ALL)) == exact(steps[skip:]), names
        assert len(list(elements)) == len(steps) - skip
