"""Elements come out of a loader as they went in, and are the user's own."""

import collections
import dataclasses
import fractions

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from mploader import Dataset, Loader
from mploader.data.columns.convert import concat, to_columns
from mploader.data.columns.types import Rows
from support import exact, read

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Sample:
    image: object
    label: object


def read_only(array):
    array.flags.writeable = False
    return array


def every_kind(i):
    i = int(i)
    grid = np.arange(60_000, dtype=np.float32).reshape(200, 300) + i
    return {
        "python": (i, i / 2, i > 2, complex(i), None, str(i), bytes(i), 2**70 + i),
        "scalars": (np.uint8(i), np.float16(i), np.bool_(i), np.datetime64(i, "s"), np.str_(i)),
        "arrays": (np.array(i), np.zeros((0, 3)), np.arange(i), np.array(["a" * i]), grid),
        "layouts": (
            np.asfortranarray(grid),
            grid[::2, ::3],
            grid.astype(">f4"),
            read_only(grid + 1),
        ),
        "dtypes": (
            np.full(2, i, "m8[ms]"),
            np.zeros(2, [("a", "i1"), ("b", "f8")]),
            np.array([i, None]),
        ),
        "structure": (
            Point(i, [i, [i]]),
            Sample(grid[0], i),
            collections.OrderedDict(b=i, a=()),
            {},
        ),
        "objects": (fractions.Fraction(i, 3), {i}, collections.Counter("a" * i), bytearray(i)),
        "mixed": i if i % 2 else str(i),
    }


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("through", ["map", "shuffle buffer", "cache"])
def test_every_kind_of_leaf_keeps_its_type_and_is_writable(workers, through):
    dataset = Dataset.range(12).map(every_kind)
    if through != "map":
        dataset = (dataset.cache() if through == "cache" else dataset.shuffle(1)).map(lambda x: x)
    got = read(dataset, workers)
    assert exact(got) == exact([every_kind(i) for i in range(12)])
    assert all(a.flags.writeable for element in got for a in element["arrays"] + element["layouts"])
    assert got[5]["layouts"][0].flags.f_contiguous


leaf = st.one_of(
    st.integers(),
    st.floats(),
    st.booleans(),
    st.text(max_size=2),
    st.none(),
    arrays.arrays(
        st.sampled_from(["i4", "f8"]), arrays.array_shapes(min_dims=0, min_side=0, max_side=2)
    ),
)
element = st.recursive(
    leaf, lambda x: st.tuples(x) | st.dictionaries(st.sampled_from("ab"), x), max_leaves=3
)


@given(
    st.lists(st.lists(element, min_size=1, max_size=3).map(lambda x: x * 2), min_size=1, max_size=3)
)
def test_packing_loses_nothing(groups):
    items = [item for group in groups for item in group]
    column = concat([to_columns(Rows(group)) for group in groups])
    assert exact(column.rows()) == exact(items)
    assert exact(column.slice(1, len(items)).rows()) == exact(items[1:])
    assert exact(column.take(np.array([1, 0, 1])).rows()) == exact([items[1], items[0], items[1]])


SHARED = {"array": np.zeros(3), "list": [[0]]}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "dataset",
    [
        Dataset.from_tensors(SHARED | {"list": [[""]]}).repeat(40),
        Dataset.from_tensor_slices([SHARED] * 40),
        Dataset.from_source([SHARED] * 40),
        Dataset.range(40).map(lambda _: SHARED),
        Dataset.range(4).flat_map(lambda _: [SHARED] * 10),
    ],
)
def test_changing_an_element_changes_no_other(dataset, workers):
    with Loader(dataset, workers) as loader:
        for _ in range(2):
            for element in loader:
                assert not element["array"].any()
                assert not element["list"][0][0]
                element["array"] += 1
                element["list"][0][0] = 1


def test_a_function_may_change_its_input():
    data = np.zeros((8, 3))
    dataset = Dataset.from_tensor_slices(data).map(lambda row: row.__iadd__(1)).repeat(2)
    assert np.array_equal(list(dataset), np.ones((16, 3)))
    assert not data.any()


def megabytes(count):
    return Dataset.range(count).map(lambda i: np.full(1 << 17, i, np.float64)).batch(4)


def shared_megabytes():
    maps = psutil.Process().memory_maps()
    return sum(part.rss for part in maps if "memfd:mploader" in part.path) >> 20


def test_keeping_every_batch_far_past_the_budget():
    with Loader(megabytes(600), 2, memory="32MiB") as loader:
        kept = []
        for batch in loader:
            kept.append((batch, int(batch[0, 0]), int(batch[-1, -1])))
        assert shared_megabytes() < 3 * 32
    for index, (batch, *_) in enumerate(kept):
        assert (batch == np.arange(4 * index, 4 * index + 4)[:, None]).all()


def test_keeping_only_slices_and_overwriting_the_rest():
    kept = []
    with Loader(megabytes(300), 2, memory="32MiB") as loader:
        for index, batch in enumerate(loader):
            assert (batch[:, ::512] == np.arange(4 * index, 4 * index + 4)[:, None]).all()
            if index % 3 == 0:
                kept.append(batch[0].reshape(2, -1)[1][:5])
            batch[1:] = -1
    assert [row.tolist() for row in kept] == [[12.0 * index] * 5 for index in range(25)]


def test_batches_are_views_of_shared_memory_whose_pages_are_reused():
    with Loader(megabytes(400), 2) as loader:
        addresses = [batch.ctypes.data for batch in loader if batch.min() >= 0]
        assert 0 < shared_megabytes() < 300
    assert all(address % 64 == 0 for address in addresses)
    assert len(set(addresses)) < 75


def test_read_ahead_stays_within_the_budget(calls):
    dataset = Dataset.range(200).map(calls).map(lambda i: np.full(1 << 20, i, np.uint8))
    with Loader(dataset, 4, memory="6MiB") as loader:
        for taken, _ in enumerate(loader, 1):
            assert len(calls.values) - taken <= 8
