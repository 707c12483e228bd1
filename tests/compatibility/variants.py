"""Each source and op, once for each argument that changes its state or order. See test_format_2.py.

Add rows, and never change one.
"""

import numpy as np

from compatibility.pipelines import FEW, INNERS, long_run, mixed_state, paths, running_total
from compatibility.recording import FOLDER
from mploader import Dataset
from support.battery import array_of, run_of
from support.hub import the_hub

COUNT = 240


def files(folder, suffix):
    return paths(folder, FEW, suffix)


def counting(start=0, stop=COUNT):
    yield from range(start, stop)


class Noisy:
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return index, int(np.random.randint(999))


def tokens(folder, name="tokens-*.bin", length=8, **options):
    return Dataset.from_tokens(folder / name, length, **options)


def on_hub(*arguments, **options):
    the_hub()
    return Dataset.from_hub("org/web", *arguments, **options)


IN_MEMORY = {
    "range": lambda _: Dataset.range(COUNT),
    "range(start, step)": lambda _: Dataset.range(900, 5, -4),
    "range(output_type)": lambda _: Dataset.range(COUNT, output_type=np.float32),
    "from_tensors": lambda _: Dataset.from_tensors({"x": [1, 2]}).repeat(COUNT),
    "from_tensor_slices": lambda _: Dataset.from_tensor_slices({"x": np.arange(COUNT, dtype="i4")}),
    "from_source": lambda _: Dataset.from_source([str(n) for n in range(COUNT)]),
    "from_source(seed_globals)": lambda _: Dataset.from_source(Noisy(), seed_globals=True),
    "from_generator": lambda _: Dataset.from_generator(counting),
    "from_generator(args)": lambda _: Dataset.from_generator(counting, args=(30, 200)),
    "list_files": lambda f: Dataset.list_files(f / "small-*.txt").flat_map(Dataset.from_text),
    "list_files(shuffle, seed)": lambda f: Dataset.list_files(
        f / "small-*.csv", shuffle=True, seed=4
    ).interleave(Dataset.from_csv, 3),
}
FILES = {
    "from_text": lambda f: Dataset.from_text(files(f, "txt")),
    "from_jsonl": lambda f: Dataset.from_jsonl(files(f, "jsonl")),
    "from_csv": lambda f: Dataset.from_csv(files(f, "csv")),
    "from_parquet": lambda f: Dataset.from_parquet(files(f, "parquet")),
    "from_arrow": lambda f: Dataset.from_arrow(f / "saved-arrow"),
    "from_tfrecord": lambda f: Dataset.from_tfrecord(files(f, "tfrecord")),
    "from_tar": lambda f: Dataset.from_tar(files(f, "tar")),
    "from_mds": lambda f: Dataset.from_mds(f / "mds"),
    "from_npy": lambda f: Dataset.from_npy(files(f, "npy")),
    "from_tokens": lambda f: tokens(f, dtype="uint16"),
    "from_tokens(megatron's documents)": lambda f: tokens(f, "megatron", None),
    "from_image_folder": lambda f: Dataset.from_image_folder(f / "few-images"),
    "from_hub": lambda _: on_hub("en"),
    "load": lambda _: Dataset.load(FOLDER / "stores" / "1-parts"),
}


def compressed(read, suffix):
    """Under a name that does not show it."""
    return lambda f: read(f / f"packed-{suffix}", compression="gzip")


FILE_ARGUMENTS = {
    "from_text(compression)": compressed(Dataset.from_text, "txt"),
    "from_jsonl(compression)": compressed(Dataset.from_jsonl, "jsonl"),
    "from_csv(compression)": compressed(Dataset.from_csv, "csv"),
    "from_tfrecord(compression)": compressed(Dataset.from_tfrecord, "tfrecord"),
    "from_tar(compression)": compressed(Dataset.from_tar, "tar"),
    "from_npy(compression)": compressed(Dataset.from_npy, "npy"),
    "from_text(encoding)": lambda f: Dataset.from_text(files(f, "utf16"), encoding="utf-16"),
    "from_jsonl(encoding)": lambda f: Dataset.from_jsonl(f / "jsonl.utf16", encoding="utf-16"),
    "from_csv(encoding)": lambda f: Dataset.from_csv(f / "csv.utf16", encoding="utf-16"),
    "from_csv(columns)": lambda f: Dataset.from_csv(files(f, "csv"), {"n": int}),
    "from_csv(skip_rows, column_names)": lambda f: Dataset.from_csv(
        files(f, "csv"), skip_rows=1, column_names=["number", "words"]
    ),
    "from_csv(delimiter, decimal, quoted)": lambda f: Dataset.from_csv(
        f / "european.csv", {"price": float, "size": str}, delimiter=";", decimal=",", quoted=False
    ),
    "from_parquet(columns)": lambda f: Dataset.from_parquet(files(f, "parquet"), ["text"]),
    "from_parquet(filters)": lambda f: Dataset.from_parquet(
        files(f, "parquet"), filters=[("n", ">", 20_250), ("n", "!=", 21_300)]
    ),
    "from_parquet(fill_nulls, arrays)": lambda f: Dataset.from_parquet(
        files(f, "parquet"), fill_nulls={"n": -1}, arrays=True
    ),
    "from_parquet(a hive folder)": lambda f: Dataset.from_parquet(f / "hive"),
    "from_parquet(partitioning, filters)": lambda f: Dataset.from_parquet(
        f / "hive/*/*.parquet", partitioning="hive", filters=[("part", "!=", "b")]
    ),
    "from_arrow(columns)": lambda f: Dataset.from_arrow(f / "saved-arrow/*.arrow", ["text"]),
    "from_arrow(compressed), in blocks": lambda f: Dataset.from_arrow(
        [f / "packed.feather"] * 9
    ).shuffle_blocks(2),
    "from_mds(columns)": lambda f: Dataset.from_mds(f / "mds", ["text"]),
    "from_mds(compressed)": lambda f: Dataset.from_mds(f / "mds-gz"),
    "from_mds(compressed), blocks in lanes": lambda f: (
        Dataset.from_mds(f / "mds-gz").shuffle_blocks(2).repeat(2).lanes(2)
    ),
    "from_hub(split, revision, columns)": lambda _: on_hub(
        "fr", split="train", revision="main", columns=["text"]
    ),
    "from_tar(decode)": lambda f: Dataset.from_tar(files(f, "tar"), decode=True),
    "from_tokens(stride)": lambda f: tokens(f, dtype="uint16", stride=5),
    "from_tokens(dtype)": lambda f: tokens(f, dtype="uint8", length=20),
    "from_tokens(npy)": lambda f: tokens(f, "tokens.npy"),
    "from_tokens(megatron)": lambda f: tokens(f, "megatron"),
    "from_image_folder(classes)": lambda f: Dataset.from_image_folder(
        f / "few-images", classes=["bee", "Zebra", "ant"]
    ),
    "from_image_folder(decode)": lambda f: Dataset.from_image_folder(
        f / "few-images", decode=False
    ),
    "from_image_folder(upright)": lambda f: Dataset.from_image_folder(
        f / "few-images", upright=True
    ),
    "shuffle_blocks(window, seed)": lambda f: FILES["from_jsonl"](f).shuffle_blocks(2, seed=9),
}


def other(count=90):
    return Dataset.range(500, 500 + count).shuffle()


def fussy(x):
    return x + 0 * (1 // int(x % 7))


def with_noise(x, rng):
    return int(x), int(rng.bit_generator.random_raw())


def total(rows):
    return int(sum(map(np.sum, rows)))


def arrays(d):
    return d.map(array_of)


def pairs(d):
    return d.map(lambda x: {"fixed": np.array([x, 1], np.int64), "ids": array_of(x)})


def fields(batch):
    return batch["fixed"], batch["ids"].rows()


def buckets(d, **options):
    return arrays(d).bucket_by_sequence_length(len, [2, 5], [3, 4, 2], **options)


def windows(d, *arguments, **options):
    return d.window(*arguments, **options).map(list)


def grouped(d, **options):
    return d.group_by_window(lambda x: int(x) % 3, lambda _, group: group.batch(9), **options)


def chosen(d, **options):
    choices = Dataset.from_tensor_slices([0, 1, 1, 0, 0]).repeat()
    return Dataset.choose_from_datasets([d, other()], choices, **options)


def mixed(d, *arguments, **options):
    return Dataset.sample_from_datasets([d, other()], *arguments, **options)


OPS = {
    "map": lambda d: d.map(np.negative),
    "map(seed_globals)": lambda d: d.map(lambda x: x + np.random.randint(99), seed_globals=True),
    "map(batched)": lambda d: d.map(np.negative, batched=True),
    "map(threads)": lambda d: d.map(np.negative, threads=2),
    "random_map(seed)": lambda d: d.random_map(with_noise, seed=11),
    "random_map(threads)": lambda d: d.random_map(with_noise, threads=2),
    "filter": lambda d: d.filter(lambda x: x % 3),
    "filter(batched)": lambda d: d.filter(lambda x: x % 3 > 0, batched=True),
    "flat_map": lambda d: d.flat_map(run_of),
    "interleave": lambda d: d.interleave(run_of),
    "interleave(cycle_length, block_length)": lambda d: d.interleave(run_of, 3, 2),
    "unbatch": lambda d: arrays(d).unbatch(),
    "sleep, prefetch and apply": lambda d: d.sleep(1).prefetch(2).apply(lambda d: d.map(int)),
    "ignore_errors": lambda d: d.map(fussy).ignore_errors(),
    "ignore_errors(limit)": lambda d: d.map(fussy).ignore_errors(99),
    "shuffle(buffer_size)": lambda d: d.shuffle(20),
    "shuffle(buffer_size, seed, reshuffle_each_iteration)": lambda d: d.shuffle(20, 5, False),
    "repeat": lambda d: d.repeat().take(500),
    "repeat(count)": lambda d: d.repeat(3),
    "take": lambda d: d.take(50),
    "skip": lambda d: d.skip(7),
    "shard": lambda d: d.shard(3, 1),
    "take_while": lambda d: d.take_while(lambda x: x < 200),
    "unique": lambda d: d.map(lambda x: x * x % 211).unique(),
    "unique(key)": lambda d: d.unique(key=lambda x: x * x % 211),
    "enumerate": lambda d: d.enumerate(),
    "enumerate(start)": lambda d: d.enumerate(5),
    "scan": running_total(np.array),
    "scan of a dict": lambda d: d.scan(
        {"total": 0.0, "recent": ("", ""), "last": np.int32(0)}, mixed_state
    ),
    "scan that replays": running_total(set),
    "cache": lambda d: d.cache().repeat(2),
    "zip": lambda d: Dataset.zip(d, other(200)),
    "zip(datasets)": lambda d: Dataset.zip(datasets={"a": d, "b": (other(200), other(220))}),
    "concatenate": lambda d: other().concatenate(d),
    "choose_from_datasets": chosen,
    "choose_from_datasets(stop_on_empty_dataset)": lambda d: chosen(d, stop_on_empty_dataset=False),
    "sample_from_datasets": mixed,
    "sample_from_datasets(weights, seed)": lambda d: mixed(d, [3, 1], 2),
    "sample_from_datasets(a schedule)": lambda d: mixed(d, {0: [1, 0], 9: [1, 1], 250: [1, 5]}),
    "sample_from_datasets(stop_on_empty_dataset)": lambda d: mixed(d, stop_on_empty_dataset=True),
    "sample_from_datasets(size_func)": lambda d: mixed(
        d, {0: [1, 0], 9: [1, 1], 250: [1, 5]}, size_func=lambda x: int(x) % 9
    ),
    "sample_from_datasets(size_func), packed": lambda d: arrays(
        mixed(d, [3, 1], size_func=lambda x: 1 + int(x) % 9)
    ).pack(16),
    "batch": lambda d: d.batch(7),
    "batch(drop_remainder)": lambda d: d.batch(7, True),
    "batch(collate)": lambda d: d.batch(7, collate=total),
    "ragged_batch": lambda d: arrays(d).ragged_batch(7).map(lambda batch: batch.rows()),
    "ragged_batch(drop_remainder, dense)": lambda d: (
        pairs(d).ragged_batch(7, True, dense=["fixed"]).map(fields)
    ),
    "padded_batch": lambda d: arrays(d).padded_batch(7),
    "padded_batch(padded_shapes, padding_values, drop_remainder)": lambda d: pairs(d).padded_batch(
        7, {"ids": [6]}, {"ids": -1}, True
    ),
    "bucket_by_sequence_length": buckets,
    "bucket_by_sequence_length(padded_shapes, padding_values, drop_remainder)": lambda d: buckets(
        d, padded_shapes=[6], padding_values=-1, drop_remainder=True
    ),
    "bucket_by_sequence_length(pad_to_bucket_boundary)": lambda d: buckets(
        d, pad_to_bucket_boundary=True
    ),
    "bucket_by_sequence_length(no_padding)": lambda d: d.bucket_by_sequence_length(
        lambda x: x % 5, [2], [3, 4], no_padding=True
    ),
    "bucket_by_sequence_length(collate)": lambda d: buckets(d, collate=total),
    "batch_by_size": lambda d: arrays(d).batch_by_size(len, 12),
    "batch_by_size(window, padding_values)": lambda d: arrays(d).batch_by_size(
        len, 12, window=25, padding_values=-1
    ),
    "batch_by_size(collate)": lambda d: arrays(d).batch_by_size(len, 12, window=25, collate=total),
    "batch_by_size(padded)": lambda d: arrays(d).batch_by_size(
        len, 12, padded=False, window=25, collate=total
    ),
    "batch_by_size(max_count, balance)": lambda d: arrays(d).batch_by_size(
        len, 12, max_count=4, balance=2, window=5
    ),
    "batch_by_size(padded, max_count, balance), repeated": lambda d: (
        arrays(d)
        .batch_by_size(len, 12, padded=False, max_count=5, balance=3, window=7, collate=total)
        .repeat(2)
    ),
    "pack": lambda d: arrays(d).pack(7),
    "pack that cuts": lambda d: arrays(d).pack(3),
    "pack(separator, padding_values)": lambda d: arrays(d).pack(7, separator=-1, padding_values=-2),
    "pack(mode=concatenate)": lambda d: arrays(d).pack(7, mode="concatenate"),
    "pack(mode=concatenate, separator)": lambda d: arrays(d).pack(
        7, mode="concatenate", separator=-1
    ),
    "pack(mode=best_fit)": lambda d: arrays(d).pack(7, mode="best_fit"),
    "pack(mode=best_fit, separator, window)": lambda d: arrays(d).pack(
        4, mode="best_fit", separator=-1, window=25
    ),
    "pack(max_segments)": lambda d: arrays(d).pack(7, max_segments=2),
    "pack(mode=concatenate, max_segments)": lambda d: arrays(d).pack(
        7, mode="concatenate", max_segments=3
    ),
    "pack(mode=best_fit, max_segments)": lambda d: arrays(d).pack(
        7, mode="best_fit", window=25, max_segments=3
    ),
    "rebatch": lambda d: d.batch(4).rebatch(7),
    "rebatch(several sizes, drop_remainder)": lambda d: d.batch(4).rebatch([2, 5], True),
    "window": lambda d: windows(d, 7),
    "window(shift, stride, drop_remainder)": lambda d: windows(d, 3, 2, 4, True),
    "group_by_window(window_size)": lambda d: grouped(d, window_size=4),
    "group_by_window(window_size_func)": lambda d: grouped(d, window_size_func=lambda key: key + 2),
    **{
        f"{op} of {name}": lambda d, op=op, inner=inner: getattr(d.filter(lambda x: x < 5), op)(
            inner
        )
        for op in ["flat_map", "interleave"]
        for name, inner in INNERS.items()
    },
    "a buffer whose anchor has moved": lambda d: (
        d.flat_map(lambda x: long_run(x % 3)).shuffle(9).batch(50)
    ),
}
INDEXED_IN_LANES = {"repeat", "take", "skip", "shard", "zip", "zip(datasets)"}
"""Lanes refuse these on a stream."""
NOT_IN_LANES = {"take_while", "unique", "unique(key)"}
INDEXED_OPS = {
    "shuffle": lambda d: d.shuffle(),
    "shuffle(seed, reshuffle_each_iteration)": lambda d: d.shuffle(None, 5, False),
    "weighted_sample": lambda d: d.weighted_sample(np.arange(COUNT) % 3),
    "weighted_sample(count, seed)": lambda d: d.weighted_sample(np.arange(COUNT) % 3, 90, 4),
    "ignore_errors(replace)": lambda d: d.map(fussy).ignore_errors(replace=True),
}
