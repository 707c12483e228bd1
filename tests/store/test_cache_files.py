"""`cache(filename)`. The battery has its resumes."""

import os
from itertools import islice

import numpy as np
import pytest

from mploader import Dataset, Error, Loader
from support import exact, python, read, script, through_json


def noisy(calls, count=900):
    source = Dataset.range(count).filter(lambda n: n % 7).shuffle(9).map(calls)
    return source.random_map(lambda n, rng: {"n": n, "x": rng.random(200)})


def after(dataset):
    return dataset.random_map(lambda row, rng: (row, rng.random()))


def trace(dataset, workers=0):
    with Loader(after(dataset), workers, seed=3) as loader:
        return [
            (exact(element), through_json(loader.state_dict()) if step % 97 == 0 else None)
            for _ in range(2)
            for step, element in enumerate(loader)
        ]


def test_it_has_the_elements_and_states_of_the_cache_in_memory_and_outlives_a_run(tmp_path, calls):
    expected = trace(noisy(int).cache())
    assert trace(noisy(lambda n: calls(int(n))).cache(tmp_path / "c"), 2) == expected
    assert len(calls.values) == len(expected) // 2
    assert trace(noisy(lambda n: calls(int(n))).cache(tmp_path / "c")) == expected
    assert len(calls.values) == len(expected) // 2


def test_it_is_kept_apart_for_each_pipeline_seed_lane_and_file(tmp_path):
    folder, text = tmp_path / "c", tmp_path / "a.txt"
    for _ in range(2):
        for count, seed, lanes in [(40, 0, 0), (41, 0, 0), (40, 1, 0), (40, 0, 1), (40, 0, 3)]:
            kept, plain = (noisy(int, count).cache(name) for name in (folder, None))
            kept, plain = (each.lanes(lanes) if lanes else each for each in (kept, plain))
            assert exact(read(kept, 0, seed=seed)) == exact(read(plain, 0, seed=seed))
    assert len(os.listdir(folder)) == 7
    for word in ("one", "two"):
        text.write_text(word)
        assert list(Dataset.from_text(text).cache(folder)) == [word]


def test_an_unfinished_cache_is_used_as_far_as_it_goes(tmp_path, calls):
    dataset = noisy(lambda n: calls(int(n)), 3000).cache(tmp_path / "c")
    assert len(list(dataset.take(600))) == 600
    calls.path.write_text("")
    assert exact(list(dataset)) == exact(list(noisy(int, 3000).cache()))
    assert len(calls.values) < 2300


def test_ranks_write_it_once(tmp_path, calls):
    dataset = noisy(lambda n: calls(int(n))).cache(tmp_path / "c")
    ranks = [Loader(dataset, 0, rank=rank, world_size=3, remainder="drop") for rank in range(3)]
    steps = list(zip(*ranks, strict=True))
    (folder,) = (tmp_path / "c").iterdir()
    written = {path: path.stat().st_mtime_ns for path in folder.glob("[!.]*")}
    calls.path.write_text("")
    assert exact(list(zip(*ranks, strict=True))) == exact(steps) and not calls.values
    assert folder / "manifest.json" in written
    assert written == {path: path.stat().st_mtime_ns for path in folder.glob("[!.]*")}


@pytest.mark.parametrize("harm", ["flip", "cut", "delete", "manifest"])
def test_a_damaged_cache_is_made_again(harm, tmp_path, calls):
    dataset = noisy(lambda n: calls(int(n))).cache(tmp_path / "c")
    expected = exact(list(dataset))
    (path,) = tmp_path.glob("c/*/manifest.json" if harm == "manifest" else "c/*/part-000001.arrow")
    data = path.read_bytes()
    path.write_bytes(data[:300_000] + b"wrong" + data[300_005:] if harm == "flip" else data[:99])
    if harm == "delete":
        path.unlink()
    with pytest.warns(UserWarning, match="is damaged"):
        assert exact(list(dataset)) == expected
    assert exact(list(dataset)) == expected
    calls.path.write_text("")
    assert exact(list(dataset)) == expected and not calls.values


def test_a_full_disk_is_only_a_warning(tmp_path):
    source = """
        import resource
        from mploader import Dataset
        resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))
        print(sum(map(len, Dataset.range(900).map(lambda n: bytes(99)).cache("c"))))
    """
    result = python(script(tmp_path, source), cwd=tmp_path)
    assert result.stdout == f"{900 * 99}\n" and "cannot be written" in result.stderr


def test_a_failure_is_not_kept_and_later_errors_name_the_line(tmp_path):
    (tmp_path / "a.txt").write_text("1\n0\n2\n")
    divisors = {"1": 1, "2": 2}
    dataset = Dataset.from_text(tmp_path / "a.txt").map(divisors.__getitem__).cache(tmp_path / "c")
    assert list(dataset.ignore_errors()) == [1, 2]
    divisors["0"] = 0
    assert list(dataset) == [1, 0, 2]
    with pytest.raises(ZeroDivisionError) as caught:
        list(dataset.map(lambda n: 1 // n))
    assert "a.txt, line 2" in "".join(getattr(caught.value, "__notes__", [str(caught.value)]))


@pytest.mark.parametrize("workers", [0, 1])
def test_what_a_store_cannot_hold_is_refused(workers, tmp_path):
    dataset = Dataset.range(3).map(lambda n: {"x": {np.int8(n)}}).cache(tmp_path).lanes(2)
    with pytest.raises(Error, match=r"cannot store element.*\['x'\], a set"):
        list(islice(Loader(dataset, workers), 9))


def test_data_in_memory_and_padding_values_are_told_apart(tmp_path):
    for value in (1, 2, 1):
        sources = [
            Dataset.from_source([[7], [value]]),
            Dataset.from_tensor_slices({"x": np.full((2, 1), value)}),
            Dataset.range(2).batch(1),
        ]
        for source in sources:
            packed = source.pack(3, padding_values=value * (source is sources[2]))
            assert exact(list(packed.cache(tmp_path))) == exact(list(packed))
    assert len(os.listdir(tmp_path)) == 6
