"""Every op of the battery gives its elements the origins that plain lists say."""

import random
from itertools import islice

import pytest

from mploader import Dataset, Loader
from support import battery, plain, through_json
from support.origins import MODELS, VALUES, held_by

SOURCES = {
    "indexed": (Dataset.from_source(VALUES), VALUES),
    "stream": (Dataset.from_source(VALUES).filter(lambda x: x % 7), [x for x in VALUES if x % 7]),
}


def values_in(traced):
    return [[int(origin.value) for origin in step] for step in traced]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", battery.OPS)
def test_op_gives_the_origins_of_the_model(name, source, erratic_sizes, monkeypatch):
    monkeypatch.setattr(battery, "fold", held_by)
    dataset, items = SOURCES[source]
    apply, expect = battery.OPS[name](random.Random(source))
    dataset = apply(dataset)
    if name in MODELS:
        expected = MODELS[name](random.Random(source), items)
    else:
        expected = list(map(held_by, expect(items) if expect else plain(list(dataset))))
    with Loader(dataset, 0) as loader, Loader(dataset, 0) as resumed:
        traced = loader.trace(len(expected) + 1)
        assert list(map(held_by, values_in(traced))) == expected
        assert all(expected)
        for origin in (each for step in traced for each in step if "from_source" in each.source):
            assert origin == ("from_source(list)", None, VALUES.index(origin.value), origin.value)
        elements = iter(loader)
        for step in range(0, len(expected), 5):
            resumed.load_state_dict(through_json(loader.state_dict()))
            assert loader.trace(2) == resumed.trace(2) == traced[step : step + 2], step
            list(islice(elements, 5))
