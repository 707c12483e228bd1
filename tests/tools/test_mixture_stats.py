"""`stats().mixtures`, against a count of what the consumer got."""

import json
import os
import random
from collections import Counter
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from rich.console import Console

from mploader import Dataset, Loader, merge_states
from mploader.cli import top
from support import through_json
from support.battery import OPS

KINDS = {
    "endless": lambda d: d.repeat(),
    "finite": lambda d: d,
    "streams": lambda d: d.filter(bool),
    "endless streams": lambda d: d.filter(bool).repeat(),
}
WORDS = {"a": ("a", 400), "unread": ("u", 5), "b": ("bbbbb", 40)}
SCHEDULE = {0: [0, 0, 1], 10: [3, 0, 1], 90: [1, 0, 1]}


def mixture(kind, size_func=None):
    sources = [
        KINDS[kind](Dataset.from_source([word] * count, name=name))
        for name, (word, count) in WORDS.items()
    ]
    return Dataset.sample_from_datasets(sources, SCHEDULE, size_func=size_func)


def expected(words, size_func=None):
    counts = Counter(map(str, words))
    sizes = {word: counts[word] * (len(word) if size_func else 1) for word, _ in WORDS.values()}
    return [
        {
            "name": name,
            "elements": counts[word],
            "size": sizes[word],
            "share": pytest.approx(sizes[word] / max(1, sum(sizes.values()))),
            "passes": pytest.approx(counts[word] / count),
        }
        for name, (word, count) in WORDS.items()
    ]


@pytest.mark.parametrize("size_func", [None, len])
@pytest.mark.parametrize("kind", KINDS)
def test_totals_leave_out_read_ahead_and_last_through_resumes_and_epochs(kind, size_func):
    dataset, words, state = mixture(kind, size_func), [], None
    for workers, steps in [(0, 0), (1, 50), (0, 200), (0, 300), (0, 30), (0, 1)]:
        with Loader(dataset, workers, start_method="fork") as loader:
            if state:
                loader.load_state_dict(state)
            assert loader.stats().mixtures == expected(words, size_func)
            words += islice(loader, steps)
            state = through_json(loader.state_dict())
        assert through_json(loader.stats().to_dict())["mixtures"] == expected(words, size_func)
    with Loader(dataset, 0) as loader:
        words = [word for _ in range(3) for word in islice(loader, 100)]
        assert loader.stats().mixtures == expected(words, size_func)


@pytest.mark.parametrize(
    ("kind", "size_func"), [("endless", len), ("streams", None), ("endless streams", None)]
)
def test_a_rank_has_the_totals_of_its_lanes(kind, size_func):
    dataset, words, states = mixture(kind, size_func).lanes(4), [], []
    for rank in range(2):
        loader = Loader(dataset, 0, rank=rank, world_size=2, remainder="keep")
        own = [word for _ in range(2) for word in islice(loader, 150)]
        for got, wanted in zip(loader.stats().mixtures, expected(own, size_func), strict=True):
            assert got | {"passes": got["passes"] / 2} == wanted
        words += own
        states.append(loader.state_dict())
    whole = Loader(dataset, 0)
    whole.load_state_dict(merge_states(states))
    assert whole.stats().mixtures == expected(words, size_func)


def test_lanes_that_share_an_indexed_mixture_add_up():
    for kind in ("endless", "finite"):
        loader = Loader(mixture(kind).filter(bool).lanes(4), 0)
        words = list(islice(loader, 80))
        for got, wanted in zip(loader.stats().mixtures, expected(words), strict=True):
            assert abs(got["elements"] - wanted["elements"]) <= 2


@pytest.mark.parametrize("name", [name for name in OPS if name != "from_generator"])
def test_totals_are_found_through_every_op(name):
    apply = OPS[name](random.Random(name))[0]
    inputs = [apply(Dataset.range(3, 30).filter(bool)), Dataset.range(20, name="plain")]
    loader = Loader(apply(Dataset.sample_from_datasets(inputs, size_func=lambda _: 2)), 0)
    counts = [
        max(each["elements"] for each in loader.stats().mixtures if each["name"] == "plain")
        for _ in loader
    ]
    assert 0 < max(counts) <= 20


@pytest.mark.parametrize("lanes", [1, 3])
def test_passes_count_through_files(tmp_path, lanes):
    rows = [{"text": f"{number:04}"} for number in range(100)]
    for shard in range(24):
        (tmp_path / f"{shard}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pq.write_table(pa.Table.from_pylist(rows * 6), tmp_path / "all.parquet", row_group_size=100)
    sources = [
        Dataset.from_jsonl(f"{tmp_path}/*.jsonl", name="lines").shuffle_blocks(1).repeat(),
        Dataset.from_jsonl(f"{tmp_path}/1.jsonl").repeat().map(dict, name="one file"),
        Dataset.from_parquet(tmp_path / "all.parquet").repeat(),
    ]
    dataset = Dataset.sample_from_datasets(sources, size_func=lambda _: 1).batch(10).lanes(lanes)
    loader = Loader(dataset, 0)
    assert len(list(islice(loader, 312))) == 312
    assert {each["name"]: each["passes"] for each in loader.stats().mixtures} == {
        "lines": pytest.approx(1040 / 2400, abs=0.13),
        "one file": pytest.approx(10.4, abs=0.2),
        "dataset 2": pytest.approx(1040 / 600, abs=0.02),
    }


def test_top_shows_the_mix_and_names_stay_text(monkeypatch):
    monkeypatch.setattr(top, "_INTERVAL_SECONDS", 0.01)
    named = Dataset.from_source(["aaa"] * 4).repeat().map(str, name="[red]web\x1b[2J")
    dataset = Dataset.sample_from_datasets(
        [named, Dataset.from_tensors("b").repeat()], [3, 1], size_func=len
    )
    with Loader(dataset, 0) as loader:
        assert len(list(islice(loader, 12))) == 12
        console = Console(width=80, record=True)
        console.print(next(top.screens(os.getpid())))
        for text in (console.export_text(), str(loader.stats())):
            lines = [line.split() for line in text.splitlines()]
            assert [r"[red]web\x1b[2J", "6", "18", "75.0%", "1.50"] in lines


def test_an_input_is_not_named_after_a_step_that_a_method_has_added():
    web = Dataset.range(4, name="web").batch(2, collate=sum)
    code = Dataset.range(4).group_by_window(bool, lambda _, group: group, 2, name="code")
    with Loader(Dataset.sample_from_datasets([web, code]), 0) as loader:
        list(loader)
        assert [each["name"] for each in loader.stats().mixtures] == ["web", "code"]
