"""The ops that we have from tf.data, beside TensorFlow's own."""

import itertools
import re

import numpy as np
import pytest

from mploader import Dataset, Error
from support import ROOT, exact, plain


@pytest.fixture(scope="module")
def theirs():
    import tensorflow

    return tensorflow.data.Dataset


def pipelines(kind):
    numbers, batch = kind.range(11), lambda window: window.batch(99)
    for size, shift, stride, drop in itertools.product([1, 3], [None, 1, 5], [1, 2], [False, True]):
        yield numbers.window(size, shift, stride, drop).flat_map(batch)
    pairs = kind.zip((numbers, {"square": numbers.map(lambda x: x * x)}))
    yield pairs.window(3, 2).flat_map(lambda a, b: kind.zip((a, b["square"])).batch(3))
    yield numbers.group_by_window(lambda x: -x % 3, lambda key, group: group.batch(9), 3)
    yield numbers.group_by_window(
        lambda x: x % 4,
        lambda key, group: group.map(lambda x: x + 100 * key),
        window_size_func=lambda key: key + 1,
    )
    for sizes, drop in itertools.product([3, [2, 1, 4], [5, 9]], [False, True]):
        yield numbers.batch(4).rebatch(sizes, drop)
    yield numbers.map(lambda x: x * x % 7).unique()


def test_elements_are_tensorflows(theirs):
    for ours, expected in zip(pipelines(Dataset), pipelines(theirs), strict=True):
        assert plain(list(ours.as_numpy_iterator())) == plain(list(expected.as_numpy_iterator())), (
            ours
        )
        assert ours.cardinality() in (-2, len(list(ours)))


def test_single_results_are_tensorflows(theirs):
    ours, expected = (
        [
            int(kind.range(5).reduce(np.int64(1), lambda state, x: state * 2 + x)),
            int(
                kind.zip(kind.range(3), kind.range(3)).reduce(
                    np.int64(0), lambda s, x: s + x[0] * x[1]
                )
            ),
            np.asarray(kind.range(3).batch(3).get_single_element()).tolist(),
        ]
        for kind in (Dataset, theirs)
    )
    assert ours == expected
    for count, words in [(0, "none"), (2, "more than one")]:
        with pytest.raises(ValueError, match=words):
            Dataset.range(count).get_single_element()
    with pytest.raises(ValueError, match="endless"):
        Dataset.range(1).repeat().reduce(0, max)
    with pytest.raises(Error, match="an integer or a string"):
        list(Dataset.range(4).batch(2).unique())


def test_ragged_batches_are_rebatched_and_unique_takes_a_key():
    rows = Dataset.range(7).map(lambda n: [1] * int(n))
    assert exact(list(rows.ragged_batch(2).rebatch(4))) == exact(list(rows.ragged_batch(4)))
    assert list(rows.unique(key=lambda row: len(row) % 2)) == [[], [1]]


def test_any_other_method_names_our_way_and_is_in_the_docs(theirs):
    lacking = [name for name in dir(theirs) if name[0] != "_" and not hasattr(Dataset, name)]
    assert lacking
    for name in lacking:
        for owner in (Dataset, Dataset.range(1)):
            with pytest.raises(AttributeError, match=rf"has no {name}; \w"):
                getattr(owner, name)
        assert re.search(rf"`{name}\b", (ROOT / "docs" / "tfdata.md").read_text()), name
