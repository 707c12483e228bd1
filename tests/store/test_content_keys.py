"""A cache on disk never gives a stale element, and serves an unchanged pipeline anywhere."""

import os
import random
import threading
from argparse import Namespace
from itertools import islice

import numpy as np
import pytest

from mploader import Dataset, Loader, PicklingError
from store.random_pipelines import build, elements, random_recipe
from support import python, read, script

TESTS = os.path.dirname(os.path.dirname(__file__))


def with_path(folder, **variables):
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"} | variables


@pytest.mark.parametrize("seed", range(24))
def test_no_one_change_gives_a_stale_element(seed, tmp_path):
    rng = random.Random(seed)
    steps, first = random_recipe(rng)
    for place in [None, *range(len(first))]:
        settings = [(v + rng.randint(1, 2) * (i == place)) % 3 for i, v in enumerate(first)]
        dataset = build(tmp_path, steps, settings)
        expected = elements(dataset.cache(), settings)
        for _ in range(2):
            assert elements(dataset.cache(tmp_path / "kept"), settings) == expected
    assert len(os.listdir(tmp_path / "kept")) <= 1 + len(first)


RANK = """
    import random, sys
    from pathlib import Path
    from store.random_pipelines import build, elements, random_recipe

    for seed in range(40):
        (folder := Path(str(seed))).mkdir(exist_ok=True)
        steps, settings = random_recipe(random.Random(seed))
        rank, size = map(int, sys.argv[1:])
        dataset = build(folder, steps, settings).cache("kept")
        elements(dataset, settings, rank=rank, world_size=size, remainder="keep")
"""


def test_an_unchanged_pipeline_hits_in_a_new_process_and_on_another_rank(tmp_path):
    job, found = script(tmp_path, RANK), []
    for rank, size in [(0, 1), (1, 2)]:
        python(job, rank, size, cwd=tmp_path, env=with_path(TESTS, PYTHONHASHSEED=str(size)))
        found.append({path: path.stat().st_mtime_ns for path in tmp_path.glob("kept/*/[!.]*")})
    assert found[0] == found[1] and len(list(tmp_path.glob("kept/*/manifest.json"))) >= 39


HELPERS = """
    import enum, functools
    SIZE, UNUSED = 1, 0

    class Mode(enum.Enum):
        ADD = 10

    class Base:
        @property
        def extra(self):
            return 100

    @functools.cache
    def grow(n):
        return n * SIZE + Mode.ADD.value
"""
JOB = """
    import sys
    import helpers
    from mploader import Dataset, Loader

    class Step(helpers.Base):
        def __call__(self, n):
            from late import more
            return helpers.grow(int(n)) + self.extra + more()

    print(*Loader(Dataset.range(1, 3).map(Step()).cache("kept"), int(sys.argv[1])))
"""


def test_the_users_modules_are_followed_and_lines_may_move(tmp_path):
    def run(helpers=HELPERS, job=JOB, late="more = lambda: 0", workers=0):
        script(tmp_path, helpers, "helpers.py"), script(tmp_path, late, "late.py")
        output = python(script(tmp_path, job), workers, cwd=tmp_path, env=with_path(tmp_path))
        return output.stdout.strip(), len(os.listdir(tmp_path / "kept"))

    assert run() == ("111 112", 1)
    assert run("\n\n" + HELPERS.replace("1, 0", "1, 7"), "\n" + JOB, workers=1) == ("111 112", 1)
    assert run(HELPERS.replace("1, 0", "2, 0")) == ("112 114", 2)
    assert run(HELPERS.replace("= 10", "= 20")) == ("121 122", 3)
    assert run(HELPERS.replace("100", "200")) == ("211 212", 4)
    assert run(late="more = lambda: 5") == ("116 117", 5)
    setting = JOB.replace("import helpers", "import helpers; helpers.SIZE = 3")
    assert run(job=setting, workers=1) == ("113 116", 6)


def test_a_library_goes_by_its_version(tmp_path):
    job = "import m, mploader; print(*mploader.Dataset.range(1).map(m.f).cache('kept'))"
    (info := tmp_path / "site" / "m-0.dist-info").mkdir(parents=True)
    outputs = []
    for version, result in [(1, 1), (1, 2), (2, 3)]:
        (info / "METADATA").write_text(f"Name: m\nVersion: {version}\n")
        script(info.parent, f"def f(n): return {result}", "m.py")
        outputs += python("-c", job, cwd=tmp_path, env=with_path(info.parent)).stdout.split()
    assert outputs == ["1", "1", "3"]


OBJECTS = """
    import pickle, re, sys
    import numpy as np, pandas, torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from mploader import Dataset

    backend = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="?")
    if sys.argv[1] == "used":
        tokenizer("a b a", truncation=True, padding=True, max_length=2)
    torch.manual_seed(0)
    held = [
        tokenizer, torch.nn.Linear(2, 2), pandas.DataFrame({"a": ["x", "y"]}), re.compile("a"),
        np.random.default_rng(), np.vectorize(lambda n: n), torch.no_grad()(lambda n: n),
        np.load("large.npy", mmap_mode="r"),
    ]
    sources = [Dataset.range(1).map(lambda n, each=each: n) for each in held]
    sources.append(Dataset.from_parquet("t.parquet", filters=[("a", "in", set("abcdef"))]))
    for source in sources:
        list(source.cache("kept"))
"""


def test_the_objects_of_libraries_hit_in_a_new_process(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"a": ["a", "z"]}), tmp_path / "t.parquet")
    np.save(tmp_path / "large.npy", np.zeros(1 << 18))
    for seed, state in enumerate(["new", "used"]):
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        python(script(tmp_path, OBJECTS), state, cwd=tmp_path, env=environment)
        assert len(os.listdir(tmp_path / "kept")) == 9


def test_values_that_only_look_alike_are_told_apart(tmp_path):
    cycle, deep = [], []
    cycle.append(cycle)
    for _ in range(3000):
        deep = [deep]
    values = [
        *(1, 1.0, True, "1", b"1", [1], (1,), {1}, frozenset([1]), {1: 1}, 0.0, -0.0, [[]]),
        *(np.int32(1), np.int64(1), np.ones(1, "i8"), np.ones((1, 1), "i8"), np.ones(1, "u8")),
        *(np.array([1], object), np.eye(2)[::-1], np.eye(2), {"a": 1, "b": 2}, {"b": 2, "a": 1}),
        *([np.int8(0)] * 300, [np.uint8(0)] * 300, cycle, deep, [deep], np.sin, np.cos, min, max),
    ]
    for value in values:
        list(Dataset.range(1).map(lambda n, value=value: n).cache(tmp_path))
    assert len(os.listdir(tmp_path)) == len(values)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_environment_variable_that_a_function_names_counts(workers, tmp_path, monkeypatch):
    dataset = Dataset.range(1).map(lambda _: os.environ.get("ROW_LENGTH")).cache(tmp_path)
    for value in ("8", "16", "8"):
        monkeypatch.setenv("ROW_LENGTH", value)
        monkeypatch.setenv("NOT_READ", str(random.random()))
        assert read(dataset, workers) == [value]
    assert len(os.listdir(tmp_path)) == 2


def test_names_sharing_and_unread_attributes_do_not_count(tmp_path):
    row, lock = {"text": "x" * 9}, threading.Lock()

    def run(rank, rows):
        options = Namespace(rank=rank, size=2, unhashable=(n for n in ()))
        dataset = Dataset.from_source(rows)
        dataset = dataset.map(lambda row: lock and row["text"][: options.size], name=str(rank))
        return list(dataset.cache(tmp_path))

    assert run(0, [row, row]) == run(1, [dict(row), {"text": "".join(["x"] * 9)}]) == ["xx"] * 2
    assert len(os.listdir(tmp_path)) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_key_stands_in_for_functions_and_not_for_data(workers, tmp_path):
    def first(start, value, key):
        with open(__file__) as file:
            dataset = Dataset.range(start, 9).map(lambda n: file and n + value)
            dataset = dataset.cache(tmp_path, key=key).map(int).cache(tmp_path)
            return read(dataset, workers, start_method="fork")[0]

    with pytest.raises(PicklingError, match=r"map\(<lambda>\) uses a _io.TextIOWrapper.*key="):
        first(0, 0, None)
    assert [first(*each) for each in [(0, 0, "a"), (0, 5, "a"), (0, 5, "b"), (1, 5, "b")]] == [
        0,
        0,
        5,
        6,
    ]
    with pytest.raises(ValueError, match="give cache a folder"):
        Dataset.range(1).cache(key="a")


@pytest.mark.parametrize(("workers", "lanes"), [(0, 0), (1, 0), (1, 2)])
def test_the_key_is_taken_for_each_epoch(workers, lanes, tmp_path):
    settings, large = {"add": 0}, np.zeros(1 << 18, int)
    dataset = Dataset.range(2).map(lambda n: settings["add"] + large[7]).cache().cache(tmp_path)
    method = "fork" if lanes else "forkserver"
    with Loader(dataset.lanes(lanes) if lanes else dataset, workers, start_method=method) as loader:
        for add, item in [(1, 0), (2, 0), (2, 10), (1, 0)]:
            settings["add"], large[7] = add, item
            assert list(iter(loader)) == [add + item] * 2
    assert len(os.listdir(tmp_path)) == 3 * (lanes or 1)


def test_a_function_that_draws_is_kept_apart_for_each_place_in_a_pipeline(tmp_path):
    noise = Dataset.range(9).map(lambda n: random.random())
    for before in (Dataset.range(9), Dataset.range(9).map(int)):
        kept, plain = (list(Dataset.zip(before, noise.cache(name))) for name in (tmp_path, None))
        assert kept == plain


def test_a_change_within_an_epoch_is_not_kept_under_the_old_key(tmp_path):
    settings = {"add": 0}
    dataset = Dataset.range(50_000).map(lambda n: settings["add"]).cache(tmp_path)
    iterator = iter(dataset)
    assert set(islice(iterator, 300)) == {0}
    settings["add"] = 1
    with pytest.warns(UserWarning, match="has changed meanwhile"):
        assert 1 in set(iterator)
    settings["add"] = 0
    assert set(dataset) == {0}


def test_a_function_that_keeps_notes_of_its_own_is_still_run_once(tmp_path):
    seen = []
    dataset = Dataset.range(600).map(lambda n: seen.append(int(n)) or n).cache(tmp_path)
    for _ in range(3):
        assert list(dataset) == seen == list(range(600))


def test_a_store_shows_when_it_was_last_used(tmp_path):
    for count in (1, 2):
        list(Dataset.range(count).cache(tmp_path))
    for folder in tmp_path.iterdir():
        os.utime(folder, (0, 0))
    list(Dataset.range(2).cache(tmp_path))
    assert sorted(folder.stat().st_mtime > 0 for folder in tmp_path.iterdir()) == [False, True]
