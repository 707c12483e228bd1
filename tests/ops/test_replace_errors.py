"""`ignore_errors(replace=True)`."""

import pytest

from mploader import Dataset, Loader


def fussy(x):
    return int(x) + 0 * (1 // int(x % 5))


@pytest.mark.parametrize("workers", [0, 2])
def test_failed_elements_give_way_and_the_dataset_stays_indexed(workers):
    dataset = Dataset.range(200).map(fussy).ignore_errors(replace=True)
    with Loader(dataset, workers) as loader:
        got = list(loader)
        assert loader.stats().skipped == 40
        assert len(loader) == len(got) == 200
    assert got == [dataset[index] for index in range(200)]
    assert all(x % 5 and (x == index or not index % 5) for index, x in enumerate(got))
    assert len(set(got[::5])) > 25
    assert len(set(dataset.random_map(lambda x, rng: rng.random()))) == 200
    assert sorted(dataset.shuffle()) == sorted(got)


def test_it_indexes_a_file_of_records(tmp_path):
    (tmp_path / "a").write_text("1\n{\n1\n")
    assert list(Dataset.from_jsonl(tmp_path / "a").ignore_errors(replace=True)) == [1, 1, 1]


def test_it_gives_up_after_100_tries_and_never_hides_a_shortage(calls):
    with pytest.raises(ZeroDivisionError) as caught:
        Dataset.range(0, 50, 5).map(calls).map(fussy).ignore_errors(replace=True)[0]
    assert "so did 100" in caught.value.__notes__[0] and len(calls.values) == 101
    with pytest.raises(MemoryError):
        list(Dataset.range(9).map(lambda x: x or bytearray(1 << 62)).ignore_errors(replace=True))


@pytest.mark.parametrize(
    ("dataset", "limit", "said"),
    [
        (Dataset.range(9), 3, "no limit"),
        (Dataset.range(9).repeat(), None, "finite"),
        (Dataset.range(9).filter(bool), None, r"filter\(bool\) makes"),
    ],
)
def test_what_it_cannot_do_is_refused(dataset, limit, said):
    with pytest.raises(ValueError, match=said):
        dataset.ignore_errors(limit, replace=True)
