"""csv, parquet, blocks, mixed, clicks and tfrecord: rows of 16 floats, as each format holds them."""

from functools import partial

import numpy as np

from benchmarks.jobs.job import WORKERS, Job, epochs_of, folder_of

NAMES = [f"f{number}" for number in range(16)]
FILES, GROUP, BATCH, BUFFER, CLICK_BATCH = 4, 100_000, 1024, 100_000, 4096
ROWS = {"csv": 500_000, "parquet": 2_000_000, "clicks": 1_000_000, "tfrecord": 100_000}
"""In each file."""


def floats(rng, count):
    return {name: rng.random(count, np.float32) for name in NAMES}


def write_csv(path, rng):
    import pyarrow as pa
    from pyarrow import csv

    csv.write_csv(pa.table(floats(rng, ROWS["csv"])), path, csv.WriteOptions(quoting_header="none"))


def write_parquet(path, rng, columns=None):
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(
        pa.table(columns or floats(rng, ROWS["parquet"])), path, row_group_size=GROUP
    )


def write_clicks(path, rng):
    import pyarrow as pa

    count = ROWS["clicks"]
    offsets = np.append(0, np.cumsum(rng.integers(0, 9, count))).astype(np.int32)
    more = {
        "age": pa.array(rng.random(count, np.float32), mask=rng.random(count) < 0.1),
        "site": pa.array([f"site-{number}.example" for number in rng.integers(0, 5000, count)]),
        "items": pa.ListArray.from_arrays(offsets, rng.integers(0, 100_000, offsets[-1])),
    }
    write_parquet(path, rng, floats(rng, count) | more)


def write_tfrecord(path, rng):
    import tensorflow as tf

    example = tf.train.Example()
    lists = [example.features.feature[name].float_list.value for name in NAMES]
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in rng.random((ROWS["tfrecord"], len(NAMES)), np.float32).tolist():
            for values, value in zip(lists, row, strict=True):
                values[:] = [value]
            writer.write(example.SerializeToString())


def files(kind):
    def write(folder):
        for number in range(FILES):
            globals()[f"write_{kind}"](folder / f"{number}.{kind}", np.random.default_rng(number))

    return sorted(map(str, folder_of(kind, write).iterdir()))


def our_csv():
    from mploader import Dataset

    return epochs_of(Dataset.from_csv(files("csv"), dict.fromkeys(NAMES, np.float32)).batch(BATCH))


def our_parquet(buffer=None):
    from mploader import Dataset

    rows = Dataset.from_parquet(files("parquet"))
    return epochs_of((rows.shuffle(buffer) if buffer else rows).batch(BATCH))


def our_blocks():
    from mploader import Dataset

    return epochs_of(Dataset.from_parquet(files("parquet")).shuffle_blocks().batch(BATCH))


def our_clicks():
    from mploader import Dataset

    rows = Dataset.from_parquet(files("clicks"), filters=[("f0", ">", 0.1)], fill_nulls={"age": 0})
    return epochs_of(rows.shuffle_blocks().ragged_batch(CLICK_BATCH).lanes(WORKERS))


def our_tfrecord():
    from mploader import Dataset, Feature, parse_example

    parse = partial(parse_example, schema=dict.fromkeys(NAMES, Feature(np.float32)))
    return epochs_of(Dataset.from_tfrecord(files("tfrecord")).map(parse, batched=True).batch(BATCH))


def as_arrays(batch):
    return {
        name: array.to_numpy()
        for name, array in zip(batch.schema.names, batch.columns, strict=True)
    }


def cut(columns, size):
    for start in range(0, len(columns["f0"]), size):
        yield {name: column[start : start + size] for name, column in columns.items()}


def csv_loop(whole_files):
    """`open_csv` parses on one thread. `read_csv` uses all cores, but holds a whole file."""
    import pyarrow as pa
    from pyarrow import csv

    options = csv.ConvertOptions(column_types=dict.fromkeys(NAMES, pa.float32()))
    for path in files("csv"):
        source = (csv.read_csv if whole_files else csv.open_csv)(path, convert_options=options)
        for block in source.to_batches() if whole_files else source:
            yield from cut(as_arrays(block), BATCH)


def record_batches(kind, size):
    from pyarrow import parquet

    return (batch for path in files(kind) for batch in parquet.ParquetFile(path).iter_batches(size))


def scanned_batches(kind, size):
    """Decodes ahead on all cores. Its default, to read much further ahead, is slower."""
    from pyarrow import dataset

    return dataset.dataset(files(kind)).to_batches(
        batch_size=size, batch_readahead=2, fragment_readahead=1
    )


def parquet_loop(read, at_once):
    for block in read("parquet", at_once):
        yield from cut(as_arrays(block), BATCH)


def permuting_loop(read):
    """`take` with "wrap" is twice as fast as indexing, or as Arrow's own `take`."""
    rng = np.random.default_rng(0)
    for block in read("parquet", BUFFER):
        order, columns = rng.permutation(len(block)), as_arrays(block).items()
        yield from cut({name: column.take(order, mode="wrap") for name, column in columns}, BATCH)


def clicks_loop(read):
    from pyarrow import compute

    rng = np.random.default_rng(0)
    for block in read("clicks", BUFFER):
        kept = np.flatnonzero(compute.greater(block["f0"], 0.1).to_numpy(zero_copy_only=False))
        block = block.take(rng.permutation(kept))
        columns = as_arrays(block.select(NAMES))
        columns["age"] = block["age"].fill_null(0).to_numpy()
        columns["site"] = block["site"].to_numpy(zero_copy_only=False)
        values, offsets = block["items"].values.to_numpy(), block["items"].offsets.to_numpy()
        for number, batch in enumerate(cut(columns, CLICK_BATCH)):
            own = offsets[number * CLICK_BATCH : (number + 1) * CLICK_BATCH + 1].astype(np.int64)
            yield batch | {"items": (values[own[0] : own[-1]], own - own[0])}


def with_tfdata():
    """Each file is batched and parsed on its own, so only whole batches pass between threads."""
    import tensorflow as tf

    schema = dict.fromkeys(NAMES, tf.io.FixedLenFeature([], tf.float32))

    def read(path):
        records = tf.data.TFRecordDataset(path, buffer_size=1 << 20).batch(BATCH)
        return records.map(lambda batch: tf.io.parse_example(batch, schema))

    paths = tf.data.Dataset.from_tensor_slices(files("tfrecord"))
    parsed = paths.interleave(read, WORKERS, num_parallel_calls=WORKERS)
    options = tf.data.Options()
    options.autotune.enabled = False
    return parsed.prefetch(2 * WORKERS).with_options(options).as_numpy_iterator


def tally(batch):
    total = int(batch["f15"].view(np.uint32).sum(dtype=np.uint64))
    if "items" in batch:
        total += (
            int(batch["items"][0].sum())
            + sum(map(len, batch["site"]))
            + int((batch["age"] == 0).sum())
        )
    return len(batch["f0"]), total


def job(name, kind, ours, peers):
    peers = {peer: partial(partial, loop) for peer, loop in peers.items()}
    return Job(name, partial(files, kind), {"mploader": ours} | peers, tally, loops=tuple(peers))


def with_each_reader(loop):
    return {
        "pyarrow": partial(loop, record_batches),
        "pyarrow, scanner": partial(loop, scanned_batches),
    }


CSV_LOOPS = {"pyarrow": partial(csv_loop, False), "pyarrow, whole files": partial(csv_loop, True)}
PARQUET_LOOPS = {
    "pyarrow": partial(parquet_loop, record_batches, BATCH),
    "pyarrow, 64 batches at once": partial(parquet_loop, record_batches, 64 * BATCH),
    "pyarrow, scanner": partial(parquet_loop, scanned_batches, GROUP),
}
JOBS = [
    job("csv", "csv", our_csv, CSV_LOOPS),
    job("parquet", "parquet", our_parquet, PARQUET_LOOPS),
    job("blocks", "parquet", our_blocks, with_each_reader(permuting_loop)),
    job("mixed", "parquet", partial(our_parquet, BUFFER), with_each_reader(permuting_loop)),
    job("clicks", "clicks", our_clicks, with_each_reader(clicks_loop)),
    Job(
        "tfrecord",
        partial(files, "tfrecord"),
        {"mploader": our_tfrecord, "tf.data": with_tfdata},
        tally,
    ),
]
