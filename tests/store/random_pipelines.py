"""Cached pipelines that are made from settings, each of which changes the elements."""

import functools
import random
from dataclasses import dataclass

import numpy as np

from mploader import Dataset, Loader
from support import exact

OFFSET = 0
COUNT = 24


@dataclass
class Rows:
    first: int

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.first + index


class Scale:
    factor = 1

    def __call__(self, n):
        return n * self.factor


def shifted(n):
    return n + OFFSET


def with_global(dataset, v):
    global OFFSET
    OFFSET = v
    return dataset.map(lambda n: shifted(n))


def with_class_attribute(dataset, v):
    Scale.factor = v + 1
    return dataset.map(Scale())


def with_set(dataset, v):
    words = {f"word {i}" for i in range(v + 5)} | {frozenset("abc"), (1, "x")}
    return dataset.map(lambda n: n + len(words))


def with_array(dataset, v):
    table = np.zeros(300_000)
    table[123_457] = v
    return dataset.map(lambda n: n + int(table[123_457]))


def with_inner_dataset(dataset, v):
    inner = Dataset.range(v, v + 2)
    return dataset.flat_map(lambda n: inner.map(lambda m: n + m))


def written(path, text):
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return path


def from_text(folder, v):
    lines = [9 + v * (n == 11) for n in range(COUNT)]
    return Dataset.from_text(written(folder / "a.txt", "".join(f"{n:03}\n" for n in lines))).map(
        int
    )


def from_csv(folder, v):
    text = "c0,c1,c2\n" + "".join(f"{n},{n + 1},{n + 2}\n" for n in range(COUNT))
    rows = Dataset.from_csv(written(folder / "a.csv", text), {f"c{v}": int})
    return rows.map(lambda row: sum(row.values()))


def from_paths(folder, v):
    paths = [str(written(folder / f"{n}.txt", str(n + v * (n == 5)))) for n in range(COUNT)]
    return Dataset.from_source(paths).flat_map(Dataset.from_text).map(int)


SOURCES = [
    lambda folder, v: Dataset.range(v, v + COUNT),
    lambda folder, v: Dataset.from_source([n + v * (n == 7) for n in range(COUNT)]),
    lambda folder, v: Dataset.from_source(Rows(v)),
    lambda folder, v: Dataset.from_tensor_slices(np.arange(COUNT) * (v + 1)),
    lambda folder, v: Dataset.from_generator(lambda a: iter(range(a, a + COUNT)), args=(v,)),
    from_text,
    from_csv,
    from_paths,
]
OPS = [
    lambda d, v: d.map(lambda n: n + v),
    lambda d, v: d.map(lambda n, *, by=v: n - by),
    lambda d, v: d.map([lambda n: n + 1, lambda n: n + 2, lambda n: n - 1][v]),
    lambda d, v: d.map(functools.partial(np.add, v)),
    lambda d, v: d.map(Rows(v).__getitem__),
    lambda d, v: d.filter(lambda n: n % 5 != v),
    lambda d, v: d.random_map(lambda n, rng: n + rng.integers(99), seed=v),
    lambda d, v: d.shuffle(5, seed=v),
    lambda d, v: d.scan(v, lambda total, n: (total + n, total + n)),
    lambda d, v: d.batch(v + 1).map(np.sum),
    lambda d, v: d.batch(2).padded_batch(2, [3], v).map(np.sum),
    lambda d, v: d.interleave(lambda n: [n, n + v], 2),
    lambda d, v: d.concatenate(Dataset.from_tensors(v)),
    lambda d, v: d.map(lambda n: n + v + random.randrange(9)),
    lambda d, v: d.map(lambda n, rng=np.random.default_rng(): n + v + rng.integers(9)),  # noqa: B008
    with_global,
    with_class_attribute,
    with_set,
    with_array,
    with_inner_dataset,
]


def random_recipe(rng):
    """A source and ops, and a setting for each of them and for the loader's seed."""
    steps = [rng.choice(SOURCES), *rng.sample(OPS, rng.randint(1, 4))]
    return steps, [rng.randrange(3) for _ in range(len(steps) + 1)]


def build(folder, steps, settings):
    return functools.reduce(lambda d, each: each[0](d, each[1]), zip(steps, settings), folder)


def elements(dataset, settings, **options):
    with Loader(dataset, 0, seed=settings[-1], **options) as loader:
        return exact(list(iter(loader)))
