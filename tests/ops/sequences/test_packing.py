"""Full rows and batches by size. The battery has their orders and resumes."""

import json
from itertools import islice

import numpy as np
import pytest
from transformers import BatchEncoding

from mploader import Dataset, Error, Loader
from mploader.ops.sequences import pieces
from support import exact, model, plain, read

LENGTHS = np.random.default_rng(0).lognormal(5.5, 1.0, 6000).astype(int) + 1


def document(number):
    return np.full(LENGTHS[number], number + 1, np.int32)


def documents():
    return Dataset.range(len(LENGTHS)).map(document)


@pytest.mark.parametrize(
    ("group", "most"),
    [
        (lambda d: d.pack(2048, mode="concatenate").map(lambda row: row["tokens"]), 0.001),
        (lambda d: d.pack(2048, mode="best_fit").map(lambda row: row["tokens"]), 0.01),
        (lambda d: d.batch_by_size(len, 16384), 0.1),
        (lambda d: d.padded_batch(8), 0.9),
        (lambda d: d.padded_batch(8, padded_shapes=[20_000]), 1),
        (lambda d: d.bucket_by_sequence_length(len, [200.5, 800], [16, 8, 4]), 0.6),
    ],
)
def test_little_is_padding_no_token_is_lost_and_stats_say_so(group, most):
    with Loader(group(documents()), 2) as loader:
        counts = sum(np.bincount(rows.ravel(), minlength=len(LENGTHS) + 1) for rows in loader)
        stats = loader.stats()
    assert (counts[1:] == LENGTHS).all() and counts[0] / counts.sum() < most
    assert stats.padding_fraction == pytest.approx(counts[0] / counts.sum())
    assert stats.tokens_per_second == pytest.approx(LENGTHS.sum() / stats.seconds)
    assert "Padding: " in str(stats)


@pytest.mark.parametrize("mode", ["next_fit", "concatenate", "best_fit"])
@pytest.mark.parametrize(("length", "dtype"), [(60, "<u2"), (700, ">i8")])
def test_rows_that_are_written_late_and_in_parts_are_those_of_the_model(mode, length, dtype):
    sizes = LENGTHS[:200] * (np.arange(200) % 7 > 0)
    sequences = [np.arange(1, size + 1, dtype=dtype) for size in sizes]
    lists = [sequence.tolist() for sequence in sequences]
    by_model = {"next_fit": model.pack, "concatenate": model.concatenated}.get(mode)
    expected = by_model(lists, length) if by_model else model.best_fit(lists, length, 1024)
    rows = Dataset.from_source(sequences).pack(length, mode=mode)
    assert plain(list(rows.skip(3).batch(7).skip(1).unbatch())) == plain(expected[10:])

    pairs = Dataset.from_source(sequences).map(lambda ids: np.array([ids, ids + 1], np.float32).T)
    batches = pairs.pack(length, mode=mode, padding_values=-1).batch(5)
    tokens = np.array([row["tokens"] for row in expected])[..., None]
    found = np.concatenate([batch["tokens"] for batch in batches])
    assert (found == np.where(tokens, tokens + np.arange(2), -1)).all()


def test_long_sequences_get_their_separators():
    sequences = [list(range(1, size)) for size in (900, 1, 2, 700)]
    masked = [{"ids": ids, "labels": [-100] * len(ids)} for ids in sequences]
    (row,) = Dataset.from_source(masked).pack(1603, separator=7)
    assert row["ids"].tolist() == [token for ids in sequences for token in [*ids, 7]]
    assert row["labels"].tolist() == [-100] * 900 + [7] + [-100] * 702


def test_best_fit_cuts_no_sequence_that_fits_a_row():
    rows = [set(row["tokens"].tolist()) for row in documents().take(900).pack(512, mode="best_fit")]
    for number in np.flatnonzero(LENGTHS[:900] <= 512):
        assert sum(number + 1 in row for row in rows) == 1


@pytest.mark.parametrize("mode", ["concatenate", "best_fit"])
def test_states_are_small_and_a_resume_replays_one_window_at_most(mode, calls):
    dataset = Dataset.range(6000).map(calls).map(document).pack(50_000, mode=mode, window=200)
    loader = Loader(dataset, 0)
    assert len(list(islice(loader, 20))) == 20
    state, latest = loader.state_dict(), np.searchsorted(np.cumsum(LENGTHS), 20 * 50_000)
    calls.path.write_text("")
    loader.load_state_dict(state)
    next(iter(loader))
    assert len(json.dumps(state)) < 600 and min(calls.values) > 0.6 * latest - 200


def test_separators_and_padding_values_by_field():
    rows = [BatchEncoding({"input_ids": [5, 6], "labels": [7, 8], "attention_mask": [1, 1]})]
    (row,) = Dataset.from_source(rows).pack(4, separator=2, padding_values={"labels": -100})
    expected = {
        "input_ids": [5, 6, 2, 0],
        "labels": [7, 8, 2, -100],
        "attention_mask": [1, 1, 1, 0],
    }
    assert {key: row[key].tolist() for key in expected} == expected
    for options, words in [
        ({"padding_values": {"label": 1}}, "names 'label'"),
        ({"separator": 0.5}, "does not fit"),
    ]:
        with pytest.raises(Error, match=words):
            list(Dataset.from_source(rows).pack(4, **options))


@pytest.mark.parametrize(
    "group",
    [
        lambda d: d.batch(1),
        lambda d: d.padded_batch(2),
        lambda d: d.ragged_batch(2),
        lambda d: d.pack(4),
        lambda d: d.batch_by_size(lambda row: len(row["ids"]), 6),
        lambda d: d.bucket_by_sequence_length(lambda row: len(row["ids"]), [2], [2, 2]),
    ],
)
def test_any_mapping_counts_as_a_dict(group):
    dicts = Dataset.range(5).map(lambda n: {"ids": [1] * (int(n) % 3 + 1)})
    assert exact(list(group(dicts.map(BatchEncoding)))) == exact(list(group(dicts)))
    assert group(dicts.map(BatchEncoding)).element_spec == group(dicts).element_spec


def test_masks_stay_aligned_and_an_empty_array_keeps_the_dtype():
    rows = Dataset.from_source([{"input_ids": [5], "attention_mask": [1], "loss_mask": [0]}])
    for separator, last in [(9, 0), ({"input_ids": 9}, 0), ({"input_ids": 9, "loss_mask": 1}, 1)]:
        (row,) = rows.pack(3, separator=separator)
        assert plain([row["attention_mask"], row["loss_mask"]]) == [[1, 1, 0], [0, last, 0]]
    arrays = Dataset.from_source([np.array(ids) for ids in ([], [1, 2], [], [])])
    assert {row["tokens"].dtype.kind for row in arrays.pack(2, separator=9)} == {"i"}


def test_a_batched_function_may_return_any_mapping():
    tokenize = lambda texts: BatchEncoding({"ids": [[1] * len(text) for text in texts]})
    rows = Dataset.from_source(["a", "bb"]).map(tokenize, batched=True)
    assert plain(list(rows)) == [{"ids": [1]}, {"ids": [1, 1]}]


def test_sizes_may_be_floats_and_the_order_changes_with_the_epoch():
    seconds = Dataset.range(1, 300).map(lambda n: n / 10)
    with Loader(seconds.batch_by_size(float, 60.0, window=100, collate=list), 0) as loader:
        first, second = plain(list(loader)), plain(list(loader))
    assert first != second and sorted(first) == sorted(second)
    assert all(len(batch) * max(batch) <= 60 for batch in first)
    buckets = seconds.take(4).bucket_by_sequence_length(float, [0.15], [9, 2], collate=tuple)
    assert list(buckets) == [(0.2, 0.3), (0.1,), (0.4,)]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_element_above_the_budget_is_named(workers):
    dataset = Dataset.from_source([[1], [2] * 9, [3]]).batch_by_size(len, 4)
    with pytest.raises(Error, match="its size is 9") as caught:
        read(dataset, workers)
    assert "source element 1" in str(caught.value) + str(getattr(caught.value, "__notes__", ""))
    assert plain(read(dataset.ignore_errors(), workers)) == [[[1], [3]]]


def test_a_bug_in_cutting_is_no_failure_of_an_element(monkeypatch):
    monkeypatch.setattr(pieces, "cut", lambda *_: {}["a bug"])
    with pytest.raises(KeyError, match="a bug"):
        list(Dataset.from_source([[1, 2], [3]]).pack(4).ignore_errors())


def test_bytes_are_refused_with_a_remedy():
    texts = Dataset.from_source([b"ab", b"c"])
    with pytest.raises(Error, match=r"give list\(data\)"):
        list(texts.pack(3))
    assert len(list(texts.map(list).pack(3))) == 1
