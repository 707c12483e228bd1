"""Whole samples in a batch, even steps, and limits on counts. The battery has more resumes."""

import random
from itertools import islice

import numpy as np
import pytest

from mploader import CheckpointError, Dataset, Loader, merge_states
from support import model, plain, read, through_json
from support.edits import reports

MOST = 8192
SIZES = np.minimum(np.random.default_rng(0).lognormal(5.5, 1.0, 100_000).astype(int) + 1, MOST)


def size_of(number):
    return SIZES[number]


def by_size(numbers, most=MOST, **options):
    return numbers.batch_by_size(size_of, most, **{"padded": False, "collate": np.array} | options)


def busy(batches, power, ranks=8):
    costs = np.array([(SIZES[batch] ** power).sum() for batch in batches])
    steps = costs[: len(costs) // ranks * ranks].reshape(-1, ranks)
    return steps.mean(axis=1).sum() / steps.max(axis=1).sum()


@pytest.mark.parametrize(("most", "window"), [(MOST, 1024), (4 * MOST, 256)])
def test_whole_samples_fill_their_rows_and_stats_say_how_well(most, window):
    samples = Dataset.range(8000).map(lambda n: {"n": int(n), "image": np.full((n % 3, 2), n)})
    packed = samples.batch_by_size(lambda s: SIZES[s["n"]], most, padded=False, window=window)
    with Loader(packed, 1, start_method="fork") as loader:
        rows, stats = list(loader), loader.stats()
    assert all(type(row) is list for row in rows)
    found = sorted((s["n"], s["image"].tolist()) for row in rows for s in row)
    assert found == [(n, [[n, n]] * (n % 3)) for n in range(8000)]
    totals = np.array([sum(SIZES[s["n"]] for s in row) for row in rows])
    assert totals.max() <= most and totals.mean() > 0.97 * most
    assert stats.padding_fraction == pytest.approx(1 - totals.mean() / most)


@pytest.mark.parametrize(("lanes", "padded"), [(None, True), (4, False), (8, False)])
def test_steps_are_even_early_and_late(lanes, padded):
    batches = by_size(Dataset.range(len(SIZES)).shuffle().repeat(), padded=padded, balance=8)
    batches = list((batches.lanes(lanes) if lanes else batches).take(4096))
    for part in batches[:2048], batches[2048:]:
        assert busy(part, 1) > 0.85 and busy(part, 2) > 0.85
    totals = [(SIZES[batch] ** 2).sum() for batch in batches[::8]]
    assert abs(np.corrcoef(totals[:128], range(128))[0, 1]) < 0.2


def test_lanes_with_other_numbers_of_batches_do_not_drift_apart():
    """Odd lanes have many more elements of size 0, and so fewer batches in each window and pass."""
    sizes = np.random.default_rng(1).integers(1, 100, 12_000)
    sizes[(np.arange(12_000) % 2 == 1) & (np.arange(12_000) % 7 < 3)] = 0
    numbers = Dataset.from_tensor_slices(sizes)
    batches = numbers.batch_by_size(int, 300, padded=False, balance=4, window=64, collate=np.array)
    with Loader(batches.repeat().lanes(4), 0) as loader:
        steps = iter(loader)
        costs = np.array([(batch**2).sum() for batch in islice(steps, 6000)]).reshape(-1, 4)
        state, rest = through_json(loader.state_dict()), plain(list(islice(steps, 2400)))
        loader.load_state_dict(state)
        assert plain(list(islice(loader, 2400))) == rest
    for part in np.split(costs, 3):
        assert np.corrcoef(part.T).min() > 0.85


@pytest.mark.seeds(40)
def test_each_element_comes_once_within_the_limits_and_in_whole_steps(seed):
    rng = random.Random(seed)
    most, top = rng.choice([(10, 10), (10, 3), (40, 9), (2.5, 2), (7, 0)])
    sizes = [rng.randint(0, top) for _ in range(rng.randint(0, 150))]
    padded, balance, max_count = rng.random() < 0.5, rng.randint(1, 5), rng.choice([None, 1, 2, 6])
    failing = set(rng.sample(range(150), rng.choice([0, 0, 5])))
    size_func = lambda n: -1 if n in failing else sizes[n]
    options = {"padded": padded, "max_count": max_count, "balance": balance, "collate": list}
    numbers = Dataset.range(len(sizes))
    dataset = numbers.batch_by_size(size_func, most, window=rng.randint(2, 30), **options)
    with Loader(dataset.ignore_errors(), 0) as loader:
        steps = [(plain(batch), through_json(loader.state_dict())) for batch in loader]
        batches = [batch for batch, _ in steps]
        for step in rng.sample(range(len(steps)), min(3, len(steps))):
            loader.load_state_dict(steps[step][1])
            assert plain(list(loader)) == batches[step + 1 :]
    assert sorted(n for batch in batches for n in batch) == sorted({*range(len(sizes))} - failing)
    for batch in batches:
        own = [sizes[n] for n in batch]
        assert (len(own) * max(own) if padded else sum(own)) <= most
        assert 0 < len(batch) <= (max_count or len(sizes))
    if short := len(batches) % balance:
        assert all(len(batch) == 1 for batch in batches[-short - balance :])


@pytest.mark.parametrize("lanes", [None, 4])
def test_ranks_get_one_order_decode_only_their_own_and_resume_on_others(lanes, calls):
    batches = by_size(Dataset.range(1500).shuffle(), balance=4, window=32).repeat()
    decoded = (batches.lanes(lanes) if lanes else batches).map(calls)
    whole, states = plain(list(islice(decoded, 200))), []
    for rank in range(4):
        calls.path.write_text("")
        with Loader(decoded.take(200), rank % 2, rank=rank, world_size=4) as loader:
            steps = iter(loader)
            assert plain(list(islice(steps, 9))) == whole[rank:36:4]
            states.append(through_json(loader.state_dict()))
            assert plain(list(steps)) == whole[36 + rank :: 4]
        others = [batch for batch in whole if batch not in whole[rank::4]]
        assert calls.values and not any(batch in others for batch in calls.values)
    with Loader(decoded.take(200), 0, rank=1, world_size=2) as loader:
        loader.load_state_dict(merge_states(states))
        assert plain(list(loader)) == whole[37::2]


@pytest.mark.parametrize("lanes", [1, 2])
def test_each_epoch_has_another_order_of_the_same_batches(lanes):
    with Loader(by_size(Dataset.range(900), balance=2, window=100).lanes(lanes), 0) as loader:
        first, second = plain(list(loader)), plain(list(loader))
    assert first != second and sorted(first) == sorted(second)


def test_a_lane_that_passes_over_its_window_stays_in_step_with_the_others():
    def build(blocked):
        numbers = Dataset.range(40_000).filter(lambda n: n != blocked)
        return by_size(numbers, balance=2, window=128).lanes(2)

    with Loader(build(-1), 0) as loader:
        seen = list(islice(loader, 22))
        state = loader.state_dict()
    edited = build(seen[0][0])
    with (
        Loader(edited, 0) as loader,
        pytest.raises(CheckpointError, match="input of batch_by_size"),
    ):
        loader.load_state_dict(state)
        next(iter(loader))
    with reports() as counts, Loader(edited, 0, on_change="continue") as loader:
        loader.load_state_dict(state)
        rest = list(loader)
    numbers = np.concatenate(seen + rest).tolist()
    assert len(numbers) == len(set(numbers)) == 40_000 - sum(counts)
    assert busy(rest[:1600], 2, ranks=2) > 0.85


def test_padded_batches_with_a_count_are_padded_and_counted():
    rows = Dataset.range(500).map(lambda n: np.full(SIZES[n], n + 1))
    with Loader(rows.batch_by_size(len, MOST, max_count=12, balance=3), 0) as loader:
        batches, stats = list(loader), loader.stats()
    counts = sum(np.bincount(batch.ravel(), minlength=501) for batch in batches)
    assert (counts[1:] == SIZES[:500]).all() and len(batches) % 3 == 0
    assert max(map(len, batches)) == 12 and max(batch.size for batch in batches) <= MOST
    assert stats.padding_fraction == pytest.approx(counts[0] / counts.sum())


def test_a_limit_on_the_count_takes_few_more_rows_than_it_must():
    least = max(4000 / 20, SIZES[:4000].sum() / MOST)
    assert len(list(by_size(Dataset.range(4000), max_count=20))) < 1.05 * least
    documents = Dataset.range(4000).map(lambda n: np.ones(SIZES[n], np.int8))
    assert (
        len(list(documents.pack(MOST, mode="best_fit", window=4000, max_segments=20)))
        < 1.05 * least
    )


@pytest.mark.parametrize("mode", ["next_fit", "concatenate", "best_fit"])
@pytest.mark.parametrize("most", [1, 3])
def test_a_row_has_at_most_so_many_segments(mode, most, erratic_sizes):
    sequences = [[n + 1] * (size // 40) for n, size in enumerate(SIZES[:150].tolist())]
    source = Dataset.from_source(sequences)
    packed = source.pack(32, mode=mode, window=40, max_segments=most)
    with Loader(packed, 0) as loader:
        steps = [(plain(row), through_json(loader.state_dict())) for row in loader]
        rows, padding = [row for row, _ in steps], loader.stats().padding_fraction
        for step in range(0, len(rows), 9):
            loader.load_state_dict(steps[step][1])
            assert plain(list(loader)) == rows[step + 1 :]
    assert max(max(row["segment_ids"]) for row in rows) == most
    tokens = np.array([row["tokens"] for row in rows])
    assert sorted(tokens[tokens > 0]) == [token for each in sequences for token in each]
    assert padding == pytest.approx((tokens == 0).mean())
    if by_model := {"next_fit": model.pack, "concatenate": model.concatenated}.get(mode):
        assert rows == by_model(sequences, 32, most)
    unlimited = plain(read(source.pack(32, mode=mode), 0))
    assert plain(read(source.pack(32, mode=mode, max_segments=1 << 62), 0)) == unlimited
    other = Loader(source.pack(32, mode=mode, window=40, max_segments=2), 0)
    with other, pytest.raises(CheckpointError, match="max_segments"):
        other.load_state_dict(steps[0][1])


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda d: d.batch_by_size(len, 4, padded=False, padding_values=0), "nothing is padded"),
        (lambda d: d.batch_by_size(len, 4, max_count=0), "max_count must be at least 1"),
        (lambda d: d.batch_by_size(len, 4, balance=0), "balance must be at least 1"),
        (lambda d: d.pack(4, max_segments=0), "max_segments must be at least 1"),
    ],
)
def test_arguments_are_checked(build, words):
    with pytest.raises(ValueError, match=words):
        build(Dataset.from_source([[1]]))
