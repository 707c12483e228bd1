"""`explain` shows every argument readably, and keeps no secret or large value."""

import gc
import pickle
import re
import weakref
from functools import partial

import numpy as np
import pytest

from compatibility import variants
from mploader import Dataset, Loader


@pytest.mark.filterwarnings("ignore:.*cannot be divided")
@pytest.mark.parametrize("name", variants.OPS)
def test_no_op_shows_a_raw_object(name):
    dataset = variants.OPS[name](Dataset.range(variants.COUNT))
    for text in dataset.explain(), dataset._repr_html_():
        assert not re.search(r" at 0x|Padding\(|Form\(|array\(\[|mploader\.", text)


class Touchy:
    def __repr__(self):
        raise AssertionError("explain ran the user's code")

    def scale(self, x):
        return x


def test_each_op_is_the_call_that_added_it():
    dataset = (
        Dataset.from_tensor_slices({"x": np.zeros((9000, 2), np.float32)})
        .weighted_sample([1.0] * 9000, seed=3)
        .map(partial(Touchy().scale, by=Touchy()), threads=4, name="scale")
        .apply(lambda d: d.shuffle().prefetch())
        .padded_batch(8, None, {"x": -1})
        .batch(2, collate=list)
    )
    for each in dataset, pickle.loads(pickle.dumps(Dataset.range(3).batch(2, collate=list))):
        assert "collate: batch(2, collate=list)" in each.explain()
    assert [line[13:] for line in dataset.explain().splitlines()[1:-1]] == [
        "from_tensor_slices({'x': <float32 array of shape (9000, 2)>})",
        f"weighted_sample([{'1.0, ' * 13}and 8,987 more], seed=3)",
        "scale: map(partial(Touchy.scale, by=<Touchy>), threads=4)",
        "shuffle()",
        "padded_batch(8, padded_shapes=None, padding_values={'x': -1})",
        "group: a part of batch",
        "collate: batch(2, collate=list)",
    ]


def test_a_source_keeps_its_arguments_once_it_is_indexed(tmp_path):
    (tmp_path / "rows.csv").write_text("a;b\n1;2\n")
    rows = Dataset.from_csv(tmp_path / "rows.csv", {"a": int}, delimiter=";")
    for dataset in rows, rows.shuffle(), rows.shuffle_blocks().lanes(2):
        assert "rows.csv', columns={'a': int}, delimiter=';'), 1 file" in dataset.explain()


def test_credentials_are_hidden(tmp_path):
    url = f"https://me:hunter2@127.0.0.1/{'deep/' * 40}x?X-Amz-Signature=hunter2"
    dataset = Dataset.from_source([url]).cache(tmp_path, storage_options={"anything": "hunter2"})
    for text in dataset.explain(), dataset._repr_html_():
        assert "hunter" not in text and "127.0.0.1" in text and "anything" in text


def test_text_that_goes_to_the_users_code_is_hidden():
    def fetch(*args, **named):
        return [0]

    login = {"headers": {"Authorization": np.str_("hunter2")}, "keys": [b"hunter2"]}
    dataset = (
        Dataset.from_generator(fetch, args=("hunter2", 7))
        .map(partial(fetch, "hunter2", token="hunter2", tries=3))
        .flat_map(partial(fetch, **login))
        .scan({"session": "hunter2"}, fetch)
        .batch(2, collate=partial(fetch, storage_options={"key": "hunter2"}))
    )
    for text in dataset.explain(), dataset._repr_html_():
        assert "hunter" not in text and "Authorization" in text
        assert "args=(***, 7)" in text and "partial(fetch, ***, token=***, tries=3)" in text


def test_an_argument_is_not_kept_alive():
    weights = np.ones(9, np.float32)
    dataset, reference = Dataset.range(9).weighted_sample(weights), weakref.ref(weights)
    del weights
    gc.collect()
    assert reference() is None and "float32 array" in dataset.explain()


def test_a_method_still_reaches_workers_and_warns_at_its_caller():
    with Loader(Dataset.range(3).flat_map(Dataset.range), 1) as loader:
        assert list(loader) == [0, 0, 1]
    with pytest.warns(UserWarning, match="cannot be divided") as caught:
        Dataset.from_generator(list).lanes(2)
    assert caught[0].filename == __file__
