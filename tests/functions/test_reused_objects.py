"""A function may fill one buffer again and again, and a generator cannot be used twice."""

import dataclasses
import threading

import numpy as np
import pytest

import mploader
from mploader import Dataset, Loader
from mploader.data.elements.sharing import is_held, is_new_view
from support import read

COUNT = 300
buffer, raw, reused_list, reused_dict = np.zeros(4), bytearray(32), [0.0], {}


@dataclasses.dataclass
class Sample:
    x: np.ndarray


def filled(n):
    buffer[:] = n
    return buffer


def from_raw(n):
    np.frombuffer(raw)[:] = n
    return np.frombuffer(raw)


def in_list(n):
    reused_list[0] = n
    return reused_list


def in_dict(n):
    reused_dict["x"] = float(n)
    return reused_dict


RESULTS = {
    "array": (filled, lambda x: x[0]),
    "view": (lambda n: filled(n)[1:], lambda x: x[0]),
    "field": (lambda n: {"n": n, "more": [(filled(n), 1)]}, lambda x: x["more"][0][0][0]),
    "dataclass": (lambda n: Sample(filled(n)), lambda x: x.x[0]),
    "bytearray": (from_raw, lambda x: x[0]),
    "list": (in_list, lambda x: x[0]),
    "dict": (in_dict, lambda x: x["x"]),
    "rarely": (lambda n: filled(n) if 200 <= n < 210 else np.full(4, n), lambda x: x[0]),
}


class Source:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.make(index)


numbers = Dataset.range(COUNT)
OPS = {
    "map": lambda f: numbers.map(f),
    "stream": lambda f: numbers.filter(lambda _: True).map(f),
    "random_map": lambda f: numbers.random_map(lambda n, _: f(n)),
    "collate": lambda f: numbers.batch(1, collate=lambda rows: f(rows[0])),
    "threads": lambda f: numbers.map(f, threads=1),
    "from_source": lambda f: Dataset.from_source(Source(f)),
    "flat_map": lambda f: numbers.flat_map(lambda n: [f(n)]),
    "into the input": lambda f: (
        numbers.map(lambda n: {"n": n})
        .map(lambda row: row.update(x=f(row["n"])) or row)
        .map(lambda row: row["x"])
    ),
}


@pytest.mark.parametrize("op", OPS)
def test_each_element_keeps_its_own_values(op, erratic_sizes):
    for kind, (make, value_of) in RESULTS.items():
        assert [value_of(x) for x in OPS[op](make)] == list(range(COUNT)), kind
    assert [x[0] for x in read(OPS[op](filled), 2)] == list(range(COUNT))


def test_calls_on_many_rows_may_reuse_a_buffer_too():
    rows = np.zeros((1 << 14, 2))

    def many(indices):
        rows[: len(indices)] = np.array(indices)[:, None]
        return list(rows[: len(indices)])

    source = type("Many", (Source,), {"__getitems__": staticmethod(many)})(None)
    for dataset in (Dataset.from_source(source), numbers.map(many, batched=True)):
        assert [x[0] for x in dataset.shuffle(COUNT).batch(COUNT).unbatch()] == list(
            numbers.shuffle(COUNT)
        )


def test_a_buffer_of_each_thread():
    local = threading.local()

    def fill(n):
        local.buffer = getattr(local, "buffer", np.zeros(1))
        local.buffer[:] = n
        return local.buffer

    assert [x[0] for x in numbers.map(fill, threads=4)] == list(range(COUNT))


def test_a_later_op_cannot_change_what_a_source_holds():
    kept = [{"x": np.zeros(2)} for _ in range(COUNT)]

    def add_one(row):
        row["x"] += 1
        return row

    dataset = Dataset.from_source(Source(kept.__getitem__)).map(add_one).repeat(2)
    assert {float(row["x"][0]) for row in dataset} == {1.0}


def test_what_is_new_or_only_passed_on_is_not_copied():
    frozen, shape = np.zeros(4), (2, 2)
    frozen.flags.writeable = False

    def shifted():
        tokens = np.arange(9)
        return {"inputs": tokens[:-1], "labels": tokens[1:]}

    for make in (shifted, lambda: (frozen[1:], shape), lambda: np.frombuffer(bytes(8))):
        assert not is_held([make(), make()], [])
    rows = [{"x": np.zeros(4), "y": [1, 2]}, {"x": np.zeros(4), "y": [3]}]
    assert not is_held([{**row, "z": row["x"][1:]} for row in rows], [rows])
    assert not is_held(list(rows), [rows])


def test_only_a_new_view_of_an_argument_is_spared_the_search():
    for image in np.zeros((4, 4)), np.zeros((2, 4, 4))[1]:
        assert is_new_view([image[::-1]], (7, image))
        kept = image[1:]
        assert not is_new_view([kept], (image,))
        assert not is_new_view([buffer[1:]], (image,))
        assert not is_new_view([np.frombuffer(raw)], (image,))
    objects = np.array([reused_list, None], object)
    assert not is_new_view([objects[:1]], (objects,))


@pytest.mark.parametrize(
    "factory_of",
    [lambda items: lambda: items, lambda items: lambda: (x for x in items)],
    ids=["itself", "wrapped"],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_spent_generator_raises(factory_of, workers):
    with Loader(Dataset.from_generator(factory_of(iter(range(5)))), workers) as loader:
        assert list(loader) == [0, 1, 2, 3, 4]
        with pytest.raises(mploader.FunctionError, match="spent"):
            list(loader)


def test_a_partly_spent_generator_raises():
    items = (n for n in range(100_000))
    dataset = Dataset.from_generator(lambda: items)
    assert list(dataset.take(2)) == [0, 1]
    with pytest.raises(mploader.FunctionError, match="same iterator"):
        list(dataset)


def test_an_iterator_that_starts_afresh_is_not_spent():
    class Counter:
        def __iter__(self):
            self.count = 0
            return self

        def __next__(self):
            self.count += 1
            if self.count > 10_000:
                raise StopIteration
            return self.count

    counter = Counter()
    assert list(Dataset.from_generator(lambda: counter).repeat(2)) == [*range(1, 10_001)] * 2
