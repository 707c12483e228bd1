"""One row per op: how to apply it to a dataset of integers, and what that does to a list.

Each takes a `random.Random` for its parameters, and ends with integers again, so that rows can be
chained. A model of None means that the op draws numbers which only mploader can tell.
"""

import tempfile
import zlib

import numpy as np

from mploader import Dataset, sleep
from support import model, plain

_FOLDER = tempfile.TemporaryDirectory()
OPS = {}
SOURCES = {
    "indexed": (Dataset.range(3, 33), list(range(3, 33))),
    "stream": (Dataset.range(3, 40).filter(lambda x: x % 7), [x for x in range(3, 40) if x % 7]),
}


def random_pipeline(rng):
    (dataset, items), names = rng.choice(list(SOURCES.values())), []
    for name in rng.choices(list(OPS), k=rng.randint(2, 6)):
        apply, expect = OPS[name](rng)
        dataset, items = apply(dataset), expect(items) if expect and items is not None else None
        names.append(name)
    return dataset.take(400), items if items is None else items[:400], names


def op(build):
    OPS[build.__name__.rstrip("_")] = build
    return build


class FixedDraws:
    """Stands in for `random.Random` where a row's parameters must never change."""

    def random(self):
        return 0.45

    def randint(self, low, high):
        return high

    def randrange(self, *bounds):
        return bounds[-1] - 1

    def choice(self, options):
        return options[1]


def fold(*element):
    """Any element as one integer that depends on all of it."""
    return zlib.crc32(repr(plain(element)).encode()) % 1000


def folded(items):
    return [fold(*item) if isinstance(item, tuple) else fold(item) for item in items]


def run_of(x):
    return [int(x) + step for step in range(x % 5)]


def array_of(x):
    return np.array(run_of(x), np.int64)


def other(rng):
    """A second input, indexed or not, and its elements."""
    count = rng.randrange(25)
    dataset, items = Dataset.range(500, 500 + count), list(range(500, 500 + count))
    if rng.random() < 0.5:
        return dataset, items
    return dataset.filter(lambda x: x % 4), [x for x in items if x % 4]


def inner(rng):
    """A function that gives the elements of `run_of` in one of the ways that users can."""
    return rng.choice(
        [
            run_of,
            lambda x: iter(run_of(x)),
            lambda x: Dataset.range(x, x + x % 5),
            lambda x: Dataset.range(1).flat_map(lambda _: Dataset.from_source(run_of(x))),
            lambda x: Dataset.from_source(run_of(x)).filter(lambda _: True).batch(2).unbatch(),
            lambda x: Dataset.from_source(run_of(x)).interleave(lambda y: [y], 2),
        ]
    )


@op
def map_(rng):
    return lambda d: d.map(lambda x: x * 3 % 997), lambda xs: [x * 3 % 997 for x in xs]


@op
def random_map(rng):
    return lambda d: d.random_map(lambda x, generator: int(x + generator.integers(99))), None


@op
def seed_globals(rng):
    return lambda d: d.map(lambda x: x + np.random.randint(99), seed_globals=True), None


@op
def filter_(rng):
    k = rng.randint(2, 5)
    return lambda d: d.filter(lambda x: x % k), lambda xs: [x for x in xs if x % k]


@op
def batched_map(rng):
    return lambda d: d.map(lambda x: x * 3 % 997, batched=True), lambda xs: [
        x * 3 % 997 for x in xs
    ]


@op
def batched_filter(rng):
    k = rng.randint(2, 5)
    return lambda d: d.filter(lambda x: x % k > 0, batched=True), lambda xs: [
        x for x in xs if x % k
    ]


@op
def ragged_batch(rng):
    size = rng.randint(1, 4)
    return (
        lambda d: d.map(array_of).ragged_batch(size).map(lambda batch: fold(batch.rows())),
        lambda xs: folded(model.batch(list(map(run_of, xs)), size)),
    )


@op
def threaded_map(rng):
    return lambda d: d.map(lambda x: x * 3 % 997, threads=3), lambda xs: [x * 3 % 997 for x in xs]


@op
def flat_map(rng):
    fn = inner(rng)
    return lambda d: d.flat_map(fn), lambda xs: [y for x in xs for y in run_of(x)]


@op
def interleave(rng):
    fn, cycle, block = inner(rng), rng.randint(1, 5), rng.randint(1, 3)
    return (
        lambda d: d.interleave(fn, cycle, block),
        lambda xs: model.interleave(map(run_of, xs), cycle, block),
    )


@op
def from_generator(rng):
    return lambda d: Dataset.from_generator(lambda: iter(d)), None


@op
def unbatch(rng):
    return lambda d: d.map(array_of).unbatch(), lambda xs: [y for x in xs for y in run_of(x)]


@op
def sleep_(rng):
    return lambda d: d.apply(sleep(1)).prefetch(2), list


@op
def ignore_errors(rng):
    def fussy(x):
        return x + 0 * (1 // int(x % 3))

    return lambda d: d.map(fussy).ignore_errors(whole_batches=True), lambda xs: [
        x for x in xs if x % 3
    ]


@op
def replace_errors(rng):
    def apply(d):
        try:
            return (
                d.map(lambda x: x + 0 * (1 // int(x % 3)))
                .ignore_errors(replace=True, whole_batches=True)
                .ignore_errors(whole_batches=True)
            )
        except ValueError:
            return d

    return apply, None


@op
def batch(rng):
    size, drop = rng.randint(1, 4), rng.random() < 0.3
    return lambda d: d.batch(size, drop).map(fold), lambda xs: folded(model.batch(xs, size, drop))


@op
def collate(rng):
    size = rng.randint(1, 4)
    return lambda d: d.batch(size, collate=fold), lambda xs: folded(model.batch(xs, size))


@op
def padded_batch(rng):
    size = rng.randint(1, 4)
    return (
        lambda d: d.map(array_of).padded_batch(size, padding_values=-1).map(fold),
        lambda xs: folded(model.pad(g, -1) for g in model.batch(list(map(run_of, xs)), size)),
    )


@op
def bucket_by_sequence_length(rng):
    sizes, drop = [rng.randint(1, 3) for _ in range(3)], rng.random() < 0.3
    return (
        lambda d: (
            d.map(array_of)
            .bucket_by_sequence_length(len, [1, 3], sizes, drop_remainder=drop)
            .map(fold)
        ),
        lambda xs: folded(model.bucket(map(run_of, xs), [1, 3], sizes, drop)),
    )


@op
def pack(rng):
    length = rng.randint(2, 7)
    return (
        lambda d: d.map(run_of).pack(length).map(fold),
        lambda xs: folded(model.pack(map(run_of, xs), length)),
    )


@op
def pack_end_to_end(rng):
    length = rng.randint(2, 7)
    return (
        lambda d: d.map(run_of).pack(length, mode="concatenate", separator=-1).map(fold),
        lambda xs: folded(model.concatenated([[*run_of(x), -1] for x in xs], length)),
    )


@op
def pack_by_best_fit(rng):
    length, window = rng.randint(2, 7), rng.randint(1, 9)
    return (
        lambda d: d.map(array_of).pack(length, mode="best_fit", window=window).map(fold),
        lambda xs: folded(model.best_fit(map(run_of, xs), length, window)),
    )


@op
def pack_with_truncation(rng):
    length = rng.randint(2, 3)
    return (
        lambda d: d.map(array_of).pack(length, separator=-1, overflow="truncate").map(fold),
        lambda xs: folded(model.pack([[*run_of(x), -1][:length] for x in xs], length)),
    )


@op
def pack_dropping_the_long(rng):
    length = rng.randint(2, 3)
    return (
        lambda d: d.map(run_of).pack(length, mode="concatenate", overflow="drop").map(fold),
        lambda xs: folded(
            model.concatenated([run for run in map(run_of, xs) if len(run) <= length], length)
        ),
    )


@op
def pack_refusing_the_long(rng):
    length, window = rng.randint(4, 7), rng.randint(1, 9)
    options = {"mode": "best_fit", "window": window, "overflow": "error"}
    return (
        lambda d: d.map(array_of).pack(length, **options).map(fold),
        lambda xs: folded(model.best_fit(map(run_of, xs), length, window)),
    )


@op
def pack_splitting_examples(rng):
    length = rng.randint(2, 3)
    example = lambda x: {"input_ids": run_of(x), "labels": [-100] * len(run_of(x))}
    fold_ids = lambda row: fold(row["input_ids"])
    return (
        lambda d: d.map(example).pack(length, overflow="split").map(fold_ids),
        lambda xs: folded(row["tokens"] for row in model.pack(map(run_of, xs), length)),
    )


@op
def batch_by_size(rng):
    most, window = rng.randint(4, 9), rng.randint(1, 9)
    return lambda d: d.map(array_of).batch_by_size(len, most, window=window).map(fold), None


@op
def batch_by_size_balanced(rng):
    most, window, balance = rng.randint(4, 9), rng.randint(1, 6), rng.randint(1, 3)
    options = {"padded": rng.random() < 0.4, "max_count": rng.choice([None, 3]), "balance": balance}
    return (
        lambda d: d.map(array_of).batch_by_size(len, most, window=window, **options).map(fold),
        None,
    )


@op
def pack_few_segments(rng):
    length, most = rng.randint(3, 7), rng.randint(1, 2)
    mode, by_model = rng.choice([("next_fit", model.pack), ("concatenate", model.concatenated)])
    return (
        lambda d: d.map(array_of).pack(length, mode=mode, max_segments=most).map(fold),
        lambda xs: folded(by_model(map(run_of, xs), length, most)),
    )


@op
def window(rng):
    shape = rng.randint(1, 3), rng.randint(1, 3), rng.randint(1, 2), rng.random() < 0.3
    return (
        lambda d: d.window(*shape).map(lambda each: fold(list(each))),
        lambda xs: folded(model.window(xs, *shape)),
    )


@op
def group_by_window(rng):
    keys = rng.randint(1, 5)
    key_of, size_of = (lambda x: int(x) % keys), (lambda key: key + 1)
    reduce = lambda key, group: [fold(key, list(group))]
    return (
        lambda d: d.group_by_window(key_of, reduce, window_size_func=size_of),
        lambda xs: folded(model.group_by_window(xs, key_of, size_of)),
    )


@op
def rebatch(rng):
    sizes = [rng.randint(1, 3), 2]
    return lambda d: d.batch(4).rebatch(sizes).map(fold), lambda xs: folded(
        model.rebatch(xs, sizes)
    )


@op
def unique(rng):
    return (
        lambda d: d.map(lambda x: x * x % 61).unique(),
        lambda xs: list(dict.fromkeys(x * x % 61 for x in xs)),
    )


@op
def shuffle(rng):
    size, seed = rng.choice([None, 1, 2, 7, 1000]), rng.randrange(9)

    def apply(d):
        try:
            return d.shuffle(size, seed, reshuffle_each_iteration=False)
        except ValueError:
            return d

    # The order does not depend on the values, so the model can borrow it from a range.
    return apply, size and (lambda xs: [xs[i] for i in apply(Dataset.range(len(xs)))])


@op
def split(rng):
    seed = rng.randrange(9)

    def apply(d):
        try:
            return d.split([0.25, 0.75], seed, key=int if seed % 2 else None)[1]
        except ValueError:
            return d

    return apply, None


@op
def weighted_sample(rng):
    def apply(d):
        try:
            return d.weighted_sample(np.arange(max(0, d.cardinality())) % 3, 25)
        except ValueError:
            return d

    return apply, None


@op
def reshuffle(rng):
    size = rng.choice([2, 5, 100])
    return lambda d: d.shuffle(size), None


@op
def repeat(rng):
    count = rng.randint(0, 9) // 4 + 1
    return lambda d: d.repeat(count), lambda xs: xs * count


@op
def repeat_forever(rng):
    return lambda d: d.repeat().take(45), lambda xs: (xs * 45)[:45]


@op
def take(rng):
    count = rng.randrange(5, 50)
    return lambda d: d.take(count), lambda xs: xs[:count]


@op
def skip(rng):
    count = rng.randrange(8)
    return lambda d: d.skip(count, allow_reshuffled=True), lambda xs: xs[count:]


@op
def shard(rng):
    count = rng.randint(1, 3)
    index = rng.randrange(count)
    return lambda d: d.shard(count, index), lambda xs: xs[index::count]


@op
def take_while(rng):
    k = rng.randrange(23)
    predicate = lambda x: x % 29 != k + 6
    return lambda d: d.take_while(predicate), lambda xs: model.take_while(xs, predicate)


@op
def enumerate_(rng):
    return lambda d: d.enumerate(3).map(fold), lambda xs: folded(enumerate(xs, 3))


@op
def scan(rng):
    # A set cannot be saved in a state, which makes a resume replay from the start.
    box = rng.choice([list, set, np.array])
    step = lambda state, x: (box([(sum(state) * 7 + int(x)) % 991]), int(sum(state)))
    return lambda d: d.scan(box([1]), step), lambda xs: model.scan(xs, box([1]), step)


@op
def cache(rng):
    return lambda d: d.cache(), list


@op
def cache_in_files(rng):
    # A folder of its own each time, since a cache does not know the functions before it.
    return lambda d: d.cache(tempfile.mkdtemp(dir=_FOLDER.name)), list


@op
def zip_(rng):
    dataset, items = other(rng)
    return (
        lambda d: Dataset.zip(d, {"k": dataset.repeat(3)}).map(fold),
        lambda xs: folded((x, {"k": y}) for x, y in zip(xs, items * 3)),
    )


@op
def concatenate(rng):
    dataset, items = other(rng)
    return lambda d: dataset.concatenate(d).concatenate(dataset), lambda xs: items + xs + items


@op
def choose_from_datasets(rng):
    (dataset, items), stop = other(rng), rng.random() < 0.4
    choices = [0, 1, *(rng.randrange(2) for _ in range(5))]
    chooser = Dataset.from_tensor_slices(choices).repeat()
    chooser = chooser.filter(lambda _: True) if rng.random() < 0.3 else chooser
    return (
        lambda d: Dataset.choose_from_datasets([d, dataset], chooser, stop),
        lambda xs: model.choose([xs, items], choices * (len(xs) + 30), stop),
    )


@op
def sample_from_datasets(rng):
    (dataset, _), stop, seed = other(rng), rng.random() < 0.3, rng.randrange(9)
    mix = lambda pair: Dataset.sample_from_datasets(pair, [3, 1], seed, stop)
    return lambda d: mix([d, dataset]), None


@op
def mix_by_size(rng):
    (dataset, _), stop = other(rng), rng.random() < 0.3
    schedule, size = {0: [3, 1], rng.randint(5, 20): [1, 2]}, lambda x: 1 + int(x) // 500 * 2
    mix = lambda pair: Dataset.sample_from_datasets(pair, schedule, None, stop, size_func=size)
    return lambda d: mix([d, dataset]), None


@op
def weight_schedule(rng):
    (dataset, _), late, seed = other(rng), Dataset.range(900, 909).shuffle(), rng.randrange(9)
    schedule = {0: [3, 0, 1], rng.randint(1, 6): [1, 1, 0], 14: [1, 2, 3]}
    return lambda d: Dataset.sample_from_datasets([d, late, dataset], schedule, seed), None
