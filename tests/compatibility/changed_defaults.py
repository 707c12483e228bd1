"""Pipelines whose states were recorded under other defaults than today's. See test_format_2.py.

Where such a pipeline is refused, its case has the argument that settles it. That argument is the only
edit that a case may get. Where a default changes values, `kept` picks those that show the order.
"""

import random
import tempfile
from operator import itemgetter

import numpy as np

from compatibility.cases import Case, indexed, stream
from compatibility.variants import COUNT, FILES, counting, fussy
from mploader import Dataset
from support.battery import run_of

_CACHES = tempfile.TemporaryDirectory()
INPUT_IDS = itemgetter("input_ids")


def chat(x):
    """Of 1 to 9 tokens, the first half of which are the prompt."""
    ids = np.arange(x % 9 + 1, dtype=np.int64) + 10 * x + 1
    labels = np.where(np.arange(len(ids)) < len(ids) // 2, -100, ids)
    return {"input_ids": ids, "labels": labels, "attention_mask": np.ones_like(ids)}


def translation(x):
    ids = chat(x)["input_ids"]
    return {"input_ids": ids, "targets": ids[: x % 4 + 1]}


def length(row):
    return len(row["input_ids"])


def padding_cases():
    chats, translations = stream().map(chat), stream().map(translation)
    builds = {
        "padded labels": lambda: chats.padded_batch(4),
        "padded labels, a pad id": lambda: chats.padded_batch(4, padding_values=50256),
        "padded labels, by key": lambda: chats.padded_batch(4, padding_values={"input_ids": 7}),
        "labels in buckets": lambda: chats.bucket_by_sequence_length(length, [4], [5, 3]),
        "labels by size": lambda: chats.batch_by_size(length, 20, window=25, padding_values=7),
        "packed labels": lambda: chats.pack(16),
        "packed labels, a separator": lambda: chats.pack(16, separator=50256, padding_values=7),
        "packed labels, end to end": lambda: chats.pack(
            6, mode="concatenate", separator=50256, overflow="split"
        ),
        "packed labels that overflow": lambda: chats.pack(6, overflow="split"),
        "packed labels that overflow, best fit": lambda: chats.pack(
            6, mode="best_fit", window=25, overflow="split"
        ),
        "packed labels that overflow, in lanes": lambda: chats.pack(
            6, separator=2, overflow="split"
        ).lanes(3),
        "packed fields of unequal length": lambda: translations.pack(16),
        "packed fields of unequal length that overflow": lambda: translations.pack(
            6, overflow="split"
        ),
    }
    for name, build in builds.items():
        yield name, Case(lambda _, build=build: build(), kept=INPUT_IDS)


def noisy(x):
    return int(x), random.random(), np.random.rand()


class NoisyRows:
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return noisy(index)


def drawing_cases():
    builds = {
        "a map that draws/indexed": lambda _: indexed().map(noisy).shuffle(),
        "a map that draws/stream": lambda _: stream().map(noisy).shuffle(9),
        "a map that draws/lanes": lambda _: stream().map(noisy).shuffle(9).lanes(3),
        "a flat_map that draws": lambda _: stream().flat_map(lambda x: list(map(noisy, run_of(x)))),
        "a collate that draws": lambda _: stream().batch(3, collate=lambda rows: noisy(sum(rows))),
        "a source that draws": lambda _: Dataset.from_source(NoisyRows()).shuffle(),
        "a generator that draws": lambda _: Dataset.from_generator(lambda: map(noisy, counting())),
    }
    for name, build in builds.items():
        yield name, Case(build, kept=itemgetter(0))


def cached(dataset):
    return dataset.cache(tempfile.mkdtemp(dir=_CACHES.name))


def other_cases():
    builds = {
        "skip after a reshuffle/indexed": lambda _: (
            indexed().shuffle().skip(40, allow_reshuffled=True)
        ),
        "skip after a reshuffle/stream": lambda _: (
            stream().shuffle(9).skip(40, allow_reshuffled=True)
        ),
        "skip after a reshuffle/lanes": lambda _: (
            indexed().shuffle().skip(40, allow_reshuffled=True).lanes(3)
        ),
        "skip after shuffle_blocks": lambda f: (
            FILES["from_text"](f).shuffle_blocks().skip(40, allow_reshuffled=True)
        ),
        "take after a reshuffle": lambda _: indexed().shuffle().take(40),
        "ignore_errors after batch/indexed": lambda _: (
            indexed().map(fussy).batch(3).ignore_errors(whole_batches=True)
        ),
        "ignore_errors after batch/stream": lambda _: (
            stream().map(fussy).batch(3).ignore_errors(whole_batches=True)
        ),
        "cache(filename)/indexed": lambda _: cached(indexed().map(np.negative)).shuffle(9),
        "cache(filename)/stream": lambda _: cached(stream().map(np.negative)).repeat(2),
        "cache(filename)/files": lambda f: cached(FILES["from_text"](f).map(str.upper)),
        "few repeated inputs in lanes": lambda _: (
            Dataset.range(20).shuffle().repeat(3).flat_map(run_of).lanes(3, allow_uneven=True)
        ),
        "split by fractions": lambda _: indexed().split([0.25, 0.75])[1],
        "split by counts, with a seed": lambda _: indexed().split([200, 40], 3)[0].shuffle(),
        "split of files": lambda f: FILES["from_text"](f).split([0.9, 0.1])[1],
        "split in lanes": lambda _: indexed().split([0.25, 0.75])[1].batch(4).lanes(3),
    }
    for name, build in builds.items():
        yield name, Case(build)
    by_glob = lambda f: Dataset.from_parquet(f / "hive/*/*.parquet")
    yield "hive files by a glob", Case(by_glob, kept=itemgetter("n"))
    tables = {
        "a Delta table that has dropped a file": lambda f: Dataset.from_parquet(
            f / "delta"
        ).shuffle_blocks(2),
        "filters that keep NaN": lambda f: Dataset.from_parquet(
            f / "scores.parquet", filters=[("score", "!=", 1.0)]
        ).shuffle(9),
        "a column that one file lacks": lambda f: Dataset.from_parquet(
            [f / "small-01.parquet", f / "scores.parquet"], ["n", "score"]
        ).ignore_errors(),
    }
    for name, build in tables.items():
        yield name, Case(build, kept=itemgetter("n"))


def record_cases():
    """Files that have other records today, or are refused."""
    sources = {
        "a stray CR": lambda f: Dataset.from_text(f / "stray-cr.text"),
        "an llm.c header": lambda f: Dataset.from_tokens(f / "llmc.bin", 8, dtype="uint16"),
        "sequences after the last document": lambda f: Dataset.from_tokens(f / "unclosed", None),
        "an appended array": lambda f: Dataset.from_npy(
            [f / "appended.array", f / "small-02.npy"], first_array=True
        ),
    }
    for name, build in sources.items():
        yield name, Case(build)
        yield f"{name}/shuffled", Case(lambda f, build=build: build(f).shuffle())
        yield f"{name}/lanes", Case(lambda f, build=build: build(f).shuffle_blocks().lanes(3))
    yield (
        "an appended array/compressed",
        Case(lambda f: Dataset.from_npy(f / "appended.array.gz", first_array=True)),
    )
    yield (
        "a CSV without a header",
        Case(lambda f: Dataset.from_csv(f / "no-header.table", check_header=False)),
    )
    short = lambda f: Dataset.from_tokens(
        [f / "short.bin", f / "tokens.npy"], 8, dtype="uint16", skip_short_files=True
    )
    yield "a short file of tokens", Case(short)


def media_cases():
    folders = lambda f: Dataset.from_tar(f / "odd-folders.tar")
    images = lambda f, **options: Dataset.from_image_folder(
        f / "odd-images", only_classes=True, **options
    )
    builds = {
        "tar with hidden folders": folders,
        "tar with hidden folders, shuffled": lambda f: folders(f).shuffle().batch(3),
        "tar with hidden folders, in lanes": lambda f: folders(f).shuffle_blocks().lanes(3),
        "tar with doubtful names": lambda f: Dataset.from_tar(
            f / "odd-names.tar",
            key_dot="first",
            extensionless="skip",
            allow_unsorted=True,
        ).shuffle(),
        "tar with a skipped video": lambda f: (
            Dataset.from_tar(f / "odd-video.tar")
            .map(itemgetter("__key__"))
            .ignore_errors(too_large=True)
        ),
        "images of other extensions": lambda f: images(f).shuffle(),
        "images of other extensions, split": lambda f: images(f).split([0.7, 0.3])[0].lanes(3),
        "images of some classes": lambda f: images(f, classes=["c", "a"]).shuffle_blocks(),
    }
    for name, build in builds.items():
        yield name, Case(build)


def remainder_cases():
    """These leave the remainder to the loader, and each has a last round to drop."""
    rank = {"rank": 1, "world_size": 4}
    drop = rank | {"remainder": "drop"}
    yield "remainder/a new order", Case(lambda _: indexed().shuffle().batch(7), rank)
    yield "remainder/one order, indexed", Case(lambda _: indexed().batch(7), drop)
    yield "remainder/one order, stream", Case(lambda _: stream().batch(7), drop)


CASES = dict(
    [
        *padding_cases(),
        *drawing_cases(),
        *other_cases(),
        *record_cases(),
        *media_cases(),
        *remainder_cases(),
    ]
)
