"""Each figure of a profile has the right unit, and each piece of advice can be followed."""

import time
from itertools import islice

import numpy as np
import pytest

from mploader import Dataset, Loader
from mploader.plan.repeated_work import repeated_work
from mploader.tools.profiling.advice import advice
from mploader.tools.profiling.tables import as_text, profile_report
from mploader.tools.profiling.units import Flow
from mploader.tools.profiling.verdict import judge

NUMBERS = Dataset.range(24)
PAIRS = NUMBERS.map(lambda x: np.array([x, x]), name="pair")


def same(x):
    return x


def verdict_of(loader, workers):
    run = loader.stats().to_dict() | {
        "worker_count": workers,
        "coordinator_cpu_fraction": 0,
        "queued_fraction": 0,
        "step_seconds": 0,
    }
    nodes = Flow(loader._session.engine.root).ops
    return judge([run], nodes, [], 0, cores=2) | {"runs": [run]}, nodes


@pytest.mark.parametrize(
    ("dataset", "name", "taken", "given"),
    [
        (NUMBERS.batch(4), "batch", (24, "sample"), (6, "batch")),
        (NUMBERS.batch(4, collate=sum), "collate", (6, "batch"), (6, "batch")),
        (PAIRS.padded_batch(4), "padded_batch", (24, "sample"), (6, "batch")),
        (PAIRS.ragged_batch(4), "ragged_batch", (24, "sample"), (6, "batch")),
        (NUMBERS.batch(4).rebatch([2, 6]), "rebatch", (24, "sample"), (6, "batch")),
        (NUMBERS.batch(4).unbatch(), "unbatch", (6, "batch"), (24, "sample")),
        (PAIRS.unbatch().batch(4), "unbatch", (24, "element"), (48, "sample")),
        (PAIRS.pack(4), "pack rows", (24, "piece"), (12, "packed row")),
        (PAIRS.pack(4).batch(2), "batch", (12, "packed row"), (6, "batch")),
        (PAIRS.batch_by_size(len, 8), "batch_by_size(len)", (24, "sample"), (24, "sample")),
        (PAIRS.batch_by_size(len, 8, collate=len), "collate", (6, "batch"), (6, "batch")),
        (PAIRS.batch_by_size(len, 8, padded=False), "filled batches", (24, "sample"), (6, "batch")),
        (
            PAIRS.bucket_by_sequence_length(len, [9], [4, 4], collate=len),
            "bucket groups",
            (24, "sample"),
            (6, "batch"),
        ),
        (NUMBERS.batch(4).flat_map(list), "flat_map(list)", (6, "batch"), (24, "element")),
        (PAIRS.interleave(list, 2).batch(4), "interleave(list)", (24, "element"), (48, "sample")),
        (NUMBERS.batch(4).scan(0, lambda s, x: (s, x), "s"), "s", (6, "batch"), (6, "batch")),
        (NUMBERS.window(4), "window", (24, "sample"), (6, "window")),
        (NUMBERS.map(same, batched=True).batch(4), "map(same)", (24, "sample"), (24, "sample")),
        (
            NUMBERS.filter(same, batched=True).batch(4),
            "filter(same)",
            (24, "sample"),
            (23, "sample"),
        ),
        (NUMBERS.filter(np.isfinite).batch(4).lanes(2), "lanes", (6, "batch"), (6, "batch")),
        (NUMBERS.batch(4).enumerate(), "enumerate", (6, "batch"), (6, "batch")),
        (
            Dataset.sample_from_datasets([NUMBERS.batch(4), NUMBERS.batch(8)], name="mix"),
            "mix",
            (9, "batch"),
            (9, "batch"),
        ),
    ],
)
def test_each_count_has_its_unit(dataset, name, taken, given):
    with Loader(dataset, 0) as loader:
        list(loader)
        (op,) = (op for op in loader.stats().ops if op.name == name)
    assert ((op.elements_in, op.unit_in), (op.elements_out, op.unit_out)) == (taken, given)


@pytest.mark.filterwarnings("ignore:every rank runs")
@pytest.mark.parametrize("ranks", [{}, {"rank": 0, "world_size": 2, "remainder": "pad"}])
def test_a_rank_has_the_same_units(ranks):
    with Loader(NUMBERS.filter(np.isfinite).map(same).batch(4), 0, **ranks) as loader:
        count = len(list(loader))
        ops = {op["name"]: op for op in verdict_of(loader, 0)[0]["ops"]}
        assert str(loader.stats()).startswith(f"{count} batches in")
    assert (ops["map(same)"]["elements_in"], ops["map(same)"]["unit"]) == (4 * count, "sample")
    assert (ops["batch"]["elements_out"], ops["batch"]["unit"]) == (count, "batch")


def test_an_op_is_not_made_cheaper_by_input_that_waits_in_a_queue():
    def slowly(value):
        time.sleep(0.01)
        return value

    batches = Dataset.range(10**6).bucket_by_sequence_length(int, [0], [5, 5], collate=slowly)
    with Loader(batches.repeat().filter(slowly, name="test"), 1) as loader:
        list(islice(loader, 5))
        (result, _), stats = verdict_of(loader, 1), loader.stats()
    ops = {op["name"]: op for op in result["ops"]}
    for name, side in ("collate", "out"), ("test", "in"):
        assert ops[name]["seconds_per_element"] >= 0.01
        assert (ops[name]["unit"], ops[name]["side"]) == ("batch", side)
    assert ops["bucket_by_sequence_length(int)"]["unit"] == "sample"
    (worker,) = stats.workers
    assert (worker.elements, worker.unit) == (stats.ops[-1].elements_out, "batch")
    assert "batches/s" in as_text(profile_report(result))


def test_the_dropin_counts_batches():
    torch = pytest.importorskip("torch")
    from mploader.torch.dataloader import DataLoader, started_copy

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(8))

    for dataset in range(8), Stream():
        for size, unit in (4, "batch"), (None, "element"):
            engine, _ = started_copy(DataLoader(dataset, size), 0)
            engine.close()
            assert Flow(engine.root).gives[-1] == unit


def advised(dataset, name, bound):
    """The advice for a real run, in which all the time went to one op."""
    with Loader(dataset, 0) as loader:
        list(loader)
        result, nodes = verdict_of(loader, 0)
    ops = [
        op | {"seconds": (top := op["name"] == name), "share": top, "seconds_per_element": 1e-6}
        for op in result["ops"]
    ]
    assert any(op["share"] for op in ops)
    return " ".join(advice(result["runs"][0], ops, nodes, bound))


SOURCE = list(range(24))


@pytest.mark.parametrize(
    ("dataset", "name", "phrase", "cured"),
    [
        (NUMBERS.map(same), "map(same)", "pass threads=64", NUMBERS.map(same, threads=64)),
        (NUMBERS.map(same, threads=64), "map(same)", "threads=256", NUMBERS.map(same, threads=256)),
        (
            NUMBERS.batch(4, collate=sum),
            "collate",
            "batch(..., collate=list).map(collate, threads=64)",
            NUMBERS.batch(4, collate=list).map(sum, threads=64),
        ),
        (
            PAIRS.batch_by_size(len, 8, collate=len),
            "collate",
            "batch_by_size(..., collate=list).map(collate, threads=64)",
            PAIRS.batch_by_size(len, 8, collate=list).map(len, threads=64),
        ),
        (
            NUMBERS.map(same, seed_globals=True),
            "map(same)",
            "random_map(fn, threads=64)",
            NUMBERS.random_map(lambda x, _: x, threads=64),
        ),
        (
            Dataset.from_source(SOURCE, name="source"),
            "source",
            "Dataset.range(len(source)).map(source.__getitem__, threads=64)",
            Dataset.range(len(SOURCE)).map(SOURCE.__getitem__, threads=64),
        ),
        (
            NUMBERS.filter(same),
            "filter(same)",
            "in a map(fn, threads=64) before it",
            NUMBERS.map(same, threads=64).filter(bool),
        ),
    ],
)
def test_the_cure_for_waiting_gives_the_same_elements(dataset, name, phrase, cured):
    assert phrase in advised(dataset, name, "waiting")
    assert list(cured) == list(dataset)


def test_no_op_is_told_to_take_an_argument_that_it_lacks():
    assert "threads" not in advised(NUMBERS.map(same, batched=True), "map(same)", "waiting")
    assert "batched=True" in advised(NUMBERS.map(same), "map(same)", "cpu")
    for dataset, name in [
        (NUMBERS.batch(4, collate=sum), "collate"),
        (NUMBERS.window(4), "windows as datasets"),
        (NUMBERS.map(same, seed_globals=True), "map(same)"),
        (Dataset.from_generator(lambda: range(9)).shuffle(4), "shuffle"),
    ]:
        assert advised(dataset, name, "cpu") == ""


def test_the_cure_for_a_buffer_suits_its_source(tmp_path):
    (tmp_path / "lines.txt").write_text("a\nb\n")
    lines = Dataset.from_text(tmp_path / "lines.txt")
    for dataset, phrase in [
        (lines.map(same), "shuffle_blocks() straight after from_text"),
        (lines.shuffle_blocks(), "a larger window"),
        (NUMBERS.filter(same), "shuffle() without a size straight after range"),
    ]:
        assert phrase in advised(dataset.shuffle(4), "shuffle", "cpu")


def test_the_cure_for_padding_is_not_what_was_done_already():
    uneven = NUMBERS.map(lambda x: [1] * (5 if x % 2 else 9))
    for dataset, phrase in [
        (uneven.pack(9), 'Pass mode="best_fit"'),
        (uneven.pack(9, mode="best_fit"), "larger window"),
        (uneven.pack(99, mode="concatenate", max_segments=2), "max_segments"),
        (uneven.padded_batch(4), "use batch_by_size"),
        (uneven.bucket_by_sequence_length(len, [99], [4, 4]), "more boundaries"),
        (uneven.batch_by_size(len, 99, window=4), "larger window"),
        (uneven.batch_by_size(len, 99, padded=False, max_count=2), "larger max_count"),
    ]:
        assert phrase in advised(dataset, "range", "cpu")


@pytest.mark.filterwarnings("ignore:every rank runs")
def test_lanes_are_advised_only_where_they_are_accepted():
    for dataset, phrase in [
        (NUMBERS.filter(same).batch(2), "End the pipeline with .lanes(2)"),
        (NUMBERS.take_while(np.isfinite), "but take_while(isfinite) on a stream"),
    ]:
        with Loader(dataset, 0, rank=0, world_size=2, remainder="keep") as loader:
            assert phrase in repeated_work(loader._session.pipeline.root)[0]
