"""Values and pipelines that are deep, and keys that are equal without being the same."""

import sys
from collections import OrderedDict

import numpy as np
import pytest

from mploader import Dataset, Error, Loader
from support import exact, python, read, script


def nest(depth, wrap):
    value = np.arange(3)
    for _ in range(depth):
        value = wrap(value)
    return value


def depth_of(value):
    depth = 0
    while isinstance(value, (dict, list, tuple, Box)):
        value, depth = value["a" if isinstance(value, dict) else 0], depth + 1
    return depth


class Box:
    def __init__(self, item):
        self.item = item

    def __getitem__(self, _):
        return self.item


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [lambda v: {"a": v}, lambda v: [v], lambda v: (v, 1), Box])
def test_values_of_any_depth_travel(wrap, workers):
    made = Dataset.range(4).map(lambda i: {"a": nest(5000, wrap)})
    held = Dataset.from_source([{"a": nest(5000, wrap)}] * 4)
    for dataset in [made, held, made.shuffle(2).map(lambda x: x).cache()]:
        assert list(map(depth_of, read(dataset, workers))) == [5001] * 4


def test_deep_values_that_are_delivered_twice_are_copies():
    first, second = Dataset.from_source([nest(3000, lambda v: [v])] * 2)
    for _ in range(3000):
        first, second = first[0], second[0]
        assert first is not second


def test_json_and_batches_have_the_same_limit_at_any_count(tmp_path):
    limit = sys.getrecursionlimit()
    depths = [600, *range(limit - 40, limit + 5)]
    (tmp_path / "a").write_text("".join("[" * d + "1" + "]" * d + "\n" for d in depths))
    parsed = Dataset.from_jsonl(tmp_path / "a").ignore_errors().map(depth_of)
    rows = Dataset.range(200, 700, 12).map(lambda d: nest(d, lambda v: {"a": v}))
    for dataset in [
        parsed,
        rows.batch(1).ignore_errors().map(depth_of),
        rows.ignore_errors().batch(1).unbatch().ignore_errors().map(depth_of),
    ]:
        assert len(expected := read(dataset, 0)) > 10
        assert read(dataset, 2) == expected
    with pytest.raises(Error, match=r"nested too deeply.*setrecursionlimit"):
        read(Dataset.range(1).map(lambda _: nest(limit, lambda v: {"a": v})).batch(1), 1)


def test_a_thousand_ops_run_and_resume_and_more_are_refused(tmp_path):
    source = """
        import json
        from mploader import Dataset, Loader
        steps = {
            "filter": lambda d: d.filter(bool), "map": lambda d: d.map(int), "skip": lambda d: d.skip(0),
            "flat_map": lambda d: d.flat_map(lambda x: [x]), "errors": lambda d: d.ignore_errors(),
        }
        for names in [["map"], list(steps)]:
            dataset = Dataset.range(1, 5)
            for index in range(999):
                dataset = steps[names[index % len(names)]](dataset)
            assert list(dataset) == [1, 2, 3, 4] and dataset.explain()
            with Loader(dataset, 1) as pooled, Loader(dataset, 0) as inline:
                assert next(iter(pooled)) == 1
                inline.load_state_dict(json.loads(json.dumps(pooled.state_dict())))
                assert list(inline) == [2, 3, 4]
        try:
            dataset.skip(0)
        except ValueError as error:
            print(error)
    """
    assert "at most 1,000 ops deep" in python(script(tmp_path, source)).stdout


@pytest.mark.parametrize("kind", [dict, OrderedDict])
@pytest.mark.parametrize("keys", [(1, 1.0, True), ("a", np.str_("a")), (0.0, -0.0), ((1,), (1.0,))])
def test_equal_keys_of_neighbours_stay_apart(keys, kind):
    rows = Dataset.range(600).map(lambda i: kind({keys[i // 2 % len(keys)]: int(i)}))
    for dataset, size in [(rows, 1), (rows.batch(2), 2), (rows.cache().repeat(1), 1)]:
        for workers in (0, 2):
            with Loader(dataset, workers) as loader:
                found = [exact(next(iter(element))) for element in loader]
            assert found == [exact(keys[i // 2 % len(keys)]) for i in range(0, 600, size)]
