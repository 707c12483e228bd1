"""Mixtures whose weights are shares of a size."""

import os
import random
import re
from itertools import islice

import numpy as np
import pytest

from mploader import CheckpointError, Dataset, ElementError, Loader, merge_states
from support import exact, plain, through_json
from support.edits import reports

MILLION = 1_000_000


def size_of(document):
    return document["size"]


def source(number, sizes):
    return Dataset.from_source([{"id": (number, n), "size": s} for n, s in enumerate(sizes)])


def mixed(datasets, weights=None, **options):
    return Dataset.sample_from_datasets(datasets, weights, size_func=size_of, **options)


def ids(documents):
    return [tuple(map(int, document["id"])) for document in documents]


def one_by_one(sizes, weights, stops):
    """The rule, for one document at a time."""
    taken, given, order = [0] * len(sizes), [0] * len(sizes), []
    while True:
        due = [
            ((given[i] + sum(own[taken[i] : taken[i] + 1]) / 2) / weight, i)
            for i, (own, weight) in enumerate(zip(sizes, weights, strict=True))
            if weight and (stops or taken[i] < len(own))
        ]
        if not due or taken[i := min(due)[1]] == len(sizes[i]):
            return order
        order.append((i, taken[i]))
        given[i], taken[i] = given[i] + sizes[i][taken[i]], taken[i] + 1


def run(dataset, steps=None, state=None, workers=0, **options):
    with Loader(dataset, workers, start_method="fork", **options) as loader:
        if state:
            loader.load_state_dict(state)
        return list(islice(loader, steps)), through_json(loader.state_dict())


@pytest.mark.seeds(20)
def test_it_follows_its_rule_at_any_cut_and_across_resumes(seed, erratic_sizes):
    rng = random.Random(seed)
    scale, count, stops = rng.choice([1, 0.1]), rng.randint(1, 5), rng.random() < 0.3
    sizes = [
        [rng.choice([0, 1, 2, 2, 7, 90]) * scale for _ in range(rng.choice([0, 30, 200]))]
        for _ in range(count)
    ]
    weights = [rng.choice([1, 0.3, 2]), *(rng.choice([0, 1, 1, 0.3, 7]) for _ in sizes[1:])]
    dataset = mixed(list(map(source, range(count), sizes)), weights, stop_on_empty_dataset=stops)
    got, state, expected = [], None, one_by_one(sizes, weights, stops)
    for steps in (len(expected) // 3, len(expected) // 3, None):
        part, state = run(dataset, steps, state, workers=2 * (rng.random() < 0.15))
        got += part
    assert ids(got) == expected


def corpora(typical, spread):
    """Each token is the number of its corpus, from 1."""
    rng = np.random.default_rng(0)
    lengths = [np.rint(mean * rng.lognormal(0, spread, 9973)).astype(int) for mean in typical]
    return [
        Dataset.from_tensor_slices(own).repeat().map(lambda n, token=token: token * int(n))
        for token, own in zip([b"\1", b"\2", b"\3"], lengths, strict=True)
    ]


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize(
    ("lanes", "typical", "spread"),
    [
        (None, (20, 2000, 200), 0.5),
        (64, (8, 800, 80), 0.3),
        (256, (4, 400, 40), 0.3),
        (256, (10, 1000, 100), 0),
    ],
)
def test_any_million_tokens_have_each_share_to_within_a_point(lanes, typical, spread, packs):
    weights = [0.6, 0.3, 0.1]
    dataset = Dataset.sample_from_datasets(corpora(typical, spread), weights, size_func=len)
    if packs:
        arrays = dataset.map(lambda text: np.frombuffer(text, np.uint8))
        dataset = arrays.pack(2048, mode="concatenate").map(lambda row: row["tokens"].tobytes())
    tokens = bytearray()
    for text in dataset.lanes(lanes) if lanes else dataset:
        tokens += text
        if len(tokens) > 2 * MILLION:
            break
    for number, weight in enumerate(weights, 1):
        counts = np.cumsum(np.frombuffer(b"\0" + tokens, np.uint8) == number)
        assert np.abs((counts[MILLION:] - counts[:-MILLION]) / MILLION - weight).max() < 0.01


def endless(count):
    sizes = [[1, 2, 3], [40, 25], [7]][:count]
    return [source(n, own * 500).shuffle().repeat() for n, own in enumerate(sizes)]


def sizes_by_source(documents):
    return np.bincount([n for n, _ in ids(documents)], list(map(size_of, documents)), 3)


def test_a_schedule_counts_size_and_short_phases_add_up():
    documents = list(mixed(endless(3), {0: [1, 1, 0], 2000: [0, 1, 3]}).take(700))
    cut = np.cumsum(list(map(size_of, documents))).searchsorted(2000) + 1
    assert np.allclose(sizes_by_source(documents[:cut]), [1000, 1000, 0], atol=25)
    later = sizes_by_source(documents[cut:])
    assert not later[0] and abs(later[1] - later.sum() / 4) < 40
    assert len(set(ids(documents))) == len(documents)
    # Each phase is shorter than a document of the second source.
    flickering = {first: [9, 1 + first % 20 / 1000] for first in range(0, 5000, 10)}
    short, long, _ = sizes_by_source(list(mixed(endless(2), flickering).take(2000)))
    assert abs(long - short / 9) < 40


def test_a_phase_whose_datasets_have_ended_gives_way_to_the_next():
    sources = [source(0, [5, 5]), source(1, [1] * 9), source(2, [1, 1])]
    dataset = mixed(sources, {0: [1, 0, 0], 100: [0, 1, 0], 103: [1, 0, 1]})
    expected = [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (2, 0), (2, 1)]
    for steps in range(len(expected)):
        first, state = run(dataset, steps)
        assert ids(first + run(dataset, None, state)[0]) == expected


@pytest.mark.parametrize(
    "finish",
    [lambda d: d.batch(3, collate=list), lambda d: d.shuffle(20), lambda d: d.shuffle(5).lanes(4)],
)
def test_a_dataset_is_appended_from_the_size_that_a_refusal_names(finish):
    before, state = run(finish(mixed(endless(2), [3, 1])), 60)
    longer = lambda first: finish(mixed(endless(3), {0: [3, 1, 0], first: [1, 1, 2]}))
    with pytest.raises(CheckpointError, match="differ from size 9 on") as caught:
        run(longer(9), 1, state)
    first = int(re.search(r"from size (\d+) or later", str(caught.value))[1])
    after = run(longer(first), 200, state, workers=1)[0]
    assert exact(before + after) == exact(list(longer(first).take(260)))
    with pytest.raises(CheckpointError, match=f"come to size {first};"):
        run(longer(first - 1), 1, state)


def test_ranks_share_its_lanes_and_resume_on_another_number():
    dataset = mixed(endless(3), {0: [2, 1, 0], 900: [1, 1, 1]}).batch(4, collate=list).lanes(4)
    expected = list(dataset.take(120))
    parts = [run(dataset, 20, rank=rank, world_size=2) for rank in range(2)]
    assert all(exact(own) == exact(expected[rank:40:2]) for rank, (own, _) in enumerate(parts))
    state = merge_states(state for _, state in parts)
    assert exact(run(dataset, 80, state, workers=2)[0]) == exact(expected[40:])
    documents = [document for batch in expected for document in batch]
    first = next(n for n, (number, _) in enumerate(ids(documents)) if number == 2)
    assert 600 < sum(map(size_of, documents[:first])) < 1200


def test_it_continues_under_other_ops_without_repeats():
    def build(scale, extra):
        sizes = lambda document: {**document, "size": document["size"] * scale}
        return extra(mixed([each.map(sizes) for each in endless(2)], [1, 1])).shuffle(10)

    before, state = run(build(1, lambda d: d), 300)
    other = build(3, lambda d: d.filter(bool))
    with pytest.raises(CheckpointError, match='on_change="continue"'):
        run(other, 1, state)
    with reports() as counts:
        after = run(other, 600, state, on_change="continue")[0]
    assert len(set(ids(before + after))) == 900 and 0 < counts[0] <= 10
    short, long, _ = sizes_by_source(after)
    assert abs(short - long) < 300
    with pytest.raises(CheckpointError, match="mixtures"):
        by_count = Dataset.sample_from_datasets(endless(2), [1, 1]).shuffle(10)
        run(by_count, 1, state, on_change="continue")


@pytest.mark.parametrize("bad", [-1, float("nan"), float("inf"), "7", None, np.ones(2)])
def test_a_bad_size_fails_its_element_alone(bad):
    dataset = mixed([source(0, [1, bad, 1]), source(1, [1, 1])])
    with pytest.raises((ElementError, TypeError), match=r"size.*must be"):
        list(dataset)
    assert ids(dataset.ignore_errors()) == [(0, 0), (1, 0), (0, 2), (1, 1)]


def test_endless_elements_without_size_are_an_error():
    empty = Dataset.from_tensors("", name="blank").repeat()
    dataset = Dataset.sample_from_datasets([Dataset.from_tensors("x"), empty], size_func=len)
    got = []
    with pytest.raises(ElementError, match=r"10,000 elements in a row .* from blank"):
        got.extend(dataset.ignore_errors())
    assert len(got) == 10_000
    with pytest.raises(TypeError, match="size_func must be callable"):
        Dataset.sample_from_datasets([empty], size_func="length")


def test_an_input_s_failure_comes_in_its_turn():
    def broken():
        yield from ["aa", "bb"]
        raise OSError("gone")

    inputs = [Dataset.from_generator(broken), Dataset.from_tensors("x").repeat()]
    got = []
    with pytest.raises(OSError, match="gone"):
        got.extend(Dataset.sample_from_datasets(inputs, size_func=len))
    assert plain(got) == ["x", "aa", "x", "x", "bb", "x"]
    # This one ends the stream, and so cannot be skipped.
    inputs[0] = Dataset.from_source(["aa"]).map(lambda x: x * random.randint(1, 2), threads=2)
    with pytest.raises(Exception, match="cannot be seeded"):
        list(Dataset.sample_from_datasets(inputs, size_func=len).ignore_errors().take(9))


def test_sizes_are_measured_in_workers_and_a_weight_of_0_reads_nothing():
    here, never = os.getpid(), Dataset.range(3).map(lambda _: os._exit(1))
    inputs = [Dataset.range(50), never, Dataset.range(50, 99).filter(bool).shuffle(5)]
    size = lambda _: 1 / (os.getpid() != here)
    dataset = Dataset.sample_from_datasets(inputs, {0: [1, 0, 1], 99: [1, 0, 2]}, size_func=size)
    assert sorted(run(dataset, workers=1)[0]) == list(range(99))
    assert dataset.element_spec == Dataset.range(1).element_spec
    assert "dataset 1:" in dataset.explain()


@pytest.mark.parametrize(
    "measured",
    [
        lambda rows: Dataset.sample_from_datasets([rows, rows], size_func=len),
        lambda rows: rows.batch_by_size(len, 10),
        lambda rows: rows.bucket_by_sequence_length(len, [2], [1, 1]),
    ],
)
def test_len_is_no_size_of_a_dict(measured):
    with pytest.raises(ElementError, match="len would count the keys"):
        list(measured(Dataset.from_source([{"input_ids": [1, 2, 3]}])).ignore_errors())


@pytest.mark.parametrize("size_func", [None, size_of])
@pytest.mark.parametrize("options", [{}, {"on_change": "continue"}])
def test_new_weights_are_refused_in_plain_words(size_func, options):
    def loader(weights):
        datasets = [source(n, [3] * 50) for n in range(2)]
        mixture = Dataset.sample_from_datasets(datasets, weights, size_func=size_func)
        return Loader(mixture, 0, **options)

    first = loader([0.7, 0.3])
    list(islice(first, 10))
    with pytest.raises(CheckpointError) as caught:
        loader([0.2, 0.8]).load_state_dict(first.state_dict())
    said = "weights of sample_from_datasets were [0.7, 0.3] at the start, and are now [0.2, 0.8]"
    assert said in str(caught.value) and "it had another" not in str(caught.value)
    with pytest.raises(CheckpointError) as caught:
        loader({0: [0.7, 0.3], 1: [0.2, 0.8]}).load_state_dict(first.state_dict())
    earliest = int(re.search(r"(\d+) or later", str(caught.value))[1])
    loader({0: [0.7, 0.3], earliest: [0.2, 0.8]}).load_state_dict(first.state_dict())
