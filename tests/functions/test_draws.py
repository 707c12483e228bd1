"""Whatever a function draws from, each element has a stream of its own, the same in every run."""

import asyncio
import queue
import random
import threading

import numpy as np
import pytest

import mploader
from mploader import Dataset, Loader
from mploader.functions import generators
from support import read

COUNT = 60
held_numpy, held_python = np.random.default_rng(), random.Random()
held_legacy = np.random.RandomState()


class Augmenter:
    __slots__ = ("stages",)

    def __init__(self):
        self.stages = [{"rng": np.random.Generator(np.random.Philox())}]

    def __call__(self):
        return self.stages[0]["rng"].random()


class Lazy:
    rng = None

    def __call__(self):
        self.rng = self.rng or random.Random()
        return self.rng.random()


class ThroughAMethod:
    def __call__(self):
        return self.noise()

    @staticmethod
    def noise():
        return held_python.random()


DRAWS = {
    "random": lambda: lambda: random.random(),
    "bound": lambda: random.random,
    "gauss": lambda: lambda: random.gauss(0, 1),
    "numpy": lambda: lambda: np.random.rand(),
    "normal": lambda: lambda: np.random.randn(),
    "generator": lambda: lambda: held_numpy.random(),
    "legacy": lambda: held_legacy.randn,
    "python": lambda: held_python.random,
    "nested": Augmenter,
    "lazy": Lazy,
    "method": ThroughAMethod,
}


class Source:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.draw()


class BatchSource(Source):
    def __getitems__(self, indices):
        return [self.draw() for _ in indices]


class OnlyBatches(BatchSource):
    def __getitem__(self, index):
        raise NotImplementedError


def noting(draw, verdict):
    """A function that leaves its draw in the element."""

    def note(row):
        row["draw"] = draw()
        return verdict(row)

    return note


def rows():
    return Dataset.range(COUNT).map(lambda n: {"n": int(n)})


def drawn(dataset):
    return dataset.map(lambda row: row["draw"])


def listed(dataset):
    return dataset.flat_map(lambda group: [row["draw"] for row in group])


def csv_file(folder):
    (folder / "t.csv").write_text("a\n" + "1\n" * COUNT)
    return str(folder / "t.csv")


numbers = Dataset.range(COUNT)
OPS = {
    "map": lambda d: numbers.map(lambda _: d()),
    "map on a stream": lambda d: numbers.filter(lambda _: True).map(lambda _: d()),
    "map under a batch": lambda d: numbers.map(lambda _: d()).batch(16).unbatch(),
    "seed_globals": lambda d: numbers.map(lambda _: d(), seed_globals=True),
    "random_map": lambda d: numbers.random_map(lambda _, rng: d() + rng.random()),
    "filter": lambda d: drawn(rows().filter(noting(d, bool))),
    "take_while": lambda d: drawn(rows().take_while(noting(d, bool))),
    "unique": lambda d: drawn(rows().unique(key=noting(d, lambda row: row["n"]))),
    "flat_map": lambda d: numbers.take(20).flat_map(lambda _: [d(), d(), d()]),
    "lazy flat_map": lambda d: numbers.take(3).flat_map(lambda _: (d() for _ in range(20))),
    "interleave": lambda d: numbers.take(3).interleave(lambda _: (d() for _ in range(20)), 2),
    "inner map": lambda d: numbers.take(3).flat_map(lambda _: numbers.take(20).map(lambda _: d())),
    "collate": lambda d: numbers.batch(2, collate=lambda _: np.array([d(), d()])).unbatch(),
    "scan": lambda d: numbers.scan(0.0, lambda total, _: (total + d(),) * 2),
    "batch_by_size": lambda d: listed(
        rows().batch_by_size(noting(d, lambda _: 1), 7, collate=list)
    ),
    "group_by_window": lambda d: drawn(
        rows().group_by_window(noting(d, lambda row: row["n"] % 2), lambda _, group: group, 4)
    ),
    "from_source": lambda d: Dataset.from_source(Source(d)),
    "__getitems__": lambda d: Dataset.from_source(BatchSource(d)),
    "only __getitems__": lambda d: Dataset.from_source(OnlyBatches(d)),
    "from_generator": lambda d: Dataset.from_generator(lambda: (d() for _ in range(COUNT))),
}


def global_states():
    state = np.random.get_state()
    return random.getstate(), state[1].tolist(), state[2:], held_numpy.bit_generator.state


@pytest.mark.parametrize("op", OPS)
def test_every_op_seeds_every_kind_of_generator(op, erratic_sizes):
    for kind, make in DRAWS.items():
        if (op, kind) == ("from_generator", "lazy"):
            continue  # What a generator makes for itself is its own to seed.
        random.gauss(0, 1), np.random.randn()  # These leave a spare draw, which moves no twister.
        before = global_states()
        values = list(OPS[op](make()))
        assert global_states() == before, kind
        assert len(set(values)) == len(values) == COUNT, kind
        assert list(OPS[op](make())) == values, kind


@pytest.mark.parametrize("op", OPS)
def test_workers_epochs_and_resumes_agree(op):
    dataset = OPS[op](lambda: random.random() + np.random.rand() + held_numpy.random())
    with Loader(dataset, 0) as loader:
        first, second = list(loader), list(loader)
    assert not set(first) & set(second)
    with Loader(dataset, 2) as loader:
        steps = iter(loader)
        head = [next(steps) for _ in range(25)]
        state = loader.state_dict()
        assert [*head, *steps] == first
        assert list(loader) == second
    with Loader(dataset, 0) as loader:
        loader.load_state_dict(state)
        assert list(loader) == first[25:]


def test_no_two_ops_or_generators_share_a_stream():
    twins = np.random.default_rng(0), np.random.default_rng(0)

    def add(values):
        return [*values, random.random(), twins[0].random(), twins[1].random()]

    dataset = numbers.map(lambda _: []).map(add).map(add).map(add, seed_globals=True).map(add)
    values = [value for row in dataset for value in row]
    assert len(set(values)) == len(values) == 12 * COUNT


class Box:
    def __init__(self, values):
        self.values = values


INPUTS = {
    "array": (lambda n: np.full(3, float(n)), lambda x: x),
    "large array": (lambda n: np.full(20_000, float(n)), lambda x: x),
    "dict": (lambda n: {"x": [float(n)]}, lambda x: x["x"]),
    "object": (lambda n: Box([float(n)]), lambda x: x.values),
}


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("shape", ["indexed", "stream", "flat_map", "scan"])
def test_a_rare_draw_is_as_if_always_seeded_though_the_input_is_changed(kind, shape):
    make, values_of = INPUTS[kind]

    def run(draws_for):
        def change(element):
            values = values_of(element)
            n = values[0]
            values[0] += 1000 + (random.random() if draws_for(n) else 0)
            return float(values[0])

        inputs = Dataset.range(300).map(make)
        if shape == "indexed":
            return list(inputs.map(change))
        inputs = inputs.filter(lambda _: True)
        if shape == "scan":
            return list(inputs.scan([0], lambda seen, x: ([*seen, 0], change(x) + len(seen))))
        return list(
            inputs.map(change) if shape == "stream" else inputs.flat_map(lambda x: [change(x)])
        )

    always, never = run(lambda n: True), run(lambda n: False)
    rare = run(lambda n: n in (170, 250))
    assert rare == [always[n] if n in (170, 250) else never[n] for n in range(300)]
    assert never[299] < 1700


def test_a_function_that_draws_nothing_is_called_once_and_seeded_only_at_first():
    calls = []
    random.seed(5)
    dataset = Dataset.range(500).map(lambda n: calls.append(n) or random.getstate()[1][1])
    assert set(list(dataset)[1:]) == {random.getstate()[1][1]}
    assert calls == list(range(500))


def test_a_source_that_draws_and_changes_its_own_rows_is_read_once():
    data = np.zeros((COUNT, 2))

    class InPlace(Source):
        def __getitem__(self, index):
            data[index] += 1, random.random()
            return data[index]

    assert [row[0] for row in Dataset.from_source(InPlace(None))] == [1] * COUNT


def test_ranks_and_lanes_do_not_change_the_draws():
    dataset = numbers.repeat().filter(lambda _: True).map(lambda _: random.random()).batch(3)
    for pipeline in (dataset, dataset.lanes(4)):
        whole = np.array(read(pipeline, 0, 40))
        assert len(np.unique(whole)) == whole.size
        for rank in range(2):
            assert np.array_equal(read(pipeline, 0, 20, rank=rank, world_size=2), whole[rank::2])


def test_a_generator_that_shuffles_itself_gives_each_sample_once_over_ranks():
    def shuffled():
        order = list(range(5000))
        random.shuffle(order)
        yield from order

    dataset = Dataset.from_generator(shuffled)
    shares = [read(dataset, 1, rank=rank, world_size=2) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(5000))


def test_a_generator_that_drains_a_queue_loses_nothing_to_a_producer_that_draws():
    items = queue.Queue(2)

    def produce():
        for n in Dataset.range(200).map(lambda n: n + random.random()):
            items.put(int(n))
        items.put(None)

    threading.Thread(target=produce, daemon=True).start()
    assert list(Dataset.from_generator(lambda: iter(items.get, None))) == list(range(200))


async def drawing_coroutine(n):
    await asyncio.sleep(0)
    return n + 0 * random.random()


UNSEEDABLE = {
    "threads": lambda **k: numbers.map(lambda n: n + 0 * np.random.rand(), threads=4, **k),
    "held": lambda **k: numbers.map(lambda n: n + 0 * held_numpy.random(), threads=4, **k),
    "async": lambda **k: numbers.map(drawing_coroutine, **k),
    "random_map": lambda **k: numbers.random_map(
        lambda n, _: n + 0 * random.random(), threads=2, **k
    ),
    "batched": lambda **k: numbers.map(lambda n: n + 0 * np.random.rand(), batched=True, **k),
    "filter": lambda **k: numbers.filter(lambda n: n > -1 - random.random(), batched=True, **k),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", UNSEEDABLE)
def test_a_draw_that_cannot_be_seeded_is_an_error(kind, workers):
    with pytest.raises(mploader.FunctionError, match=r"drew from .* random_map.*ignore_draws=True"):
        read(UNSEEDABLE[kind]().ignore_errors(), workers)
    assert read(UNSEEDABLE[kind](ignore_draws=True), workers) == list(range(COUNT))


@pytest.mark.parametrize("options", [{"threads": 4}, {"batched": True}])
def test_draws_of_the_training_loop_or_of_a_first_call_are_no_error(options):
    loaded = []

    def with_a_model(n):
        if not loaded:
            loaded.append(random.random())
        return n + 1

    seen = [n + 0 * random.random() for n in Dataset.range(500).map(with_a_model, **options)]
    assert seen == list(range(1, 501))


def test_a_csv_converter_that_draws_is_an_error(tmp_path):
    rows = Dataset.from_csv(csv_file(tmp_path), columns={"a": lambda text: random.random()})
    with pytest.raises(mploader.FunctionError, match=r"drew from random.*random_map"):
        list(rows.ignore_errors())


BITS = [np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64]


@pytest.mark.parametrize(
    "value",
    [
        random.Random(),
        *(kind(bits()) for bits in BITS for kind in (np.random.Generator, np.random.RandomState)),
    ],
)
def test_every_draw_changes_the_mark(value):
    """The mark is read from the object's memory, whose layout no library promises."""
    generator = generators.kept(value).generator
    normal = getattr(value, "standard_normal", lambda: value.gauss(0, 1))
    marks = [generator.mark()]
    for draw in [value.random, normal, normal] * 700:
        draw()
        marks.append(generator.mark())
    assert len(set(marks)) == len(marks)
    assert generator.mark() == marks[-1]


def test_the_hash_of_text_is_the_same_in_every_loader(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    dataset = Dataset.from_source(["cat", "dog"]).map(hash)
    assert read(dataset, 1) == read(dataset, 2)
