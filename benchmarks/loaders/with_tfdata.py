"""tf.data through `numpy_function`, and with its own ops for the table."""

import os

import numpy as np
import tensorflow as tf

from benchmarks import workloads as w


def mapped(dataset, fn, sample, work):
    """`sample` is one of the results, to take the types from."""
    keys = sorted(sample) if isinstance(sample, dict) else [None]
    parts = lambda value: [value if key is None else value[key] for key in keys]  # noqa: E731
    types = [tf.as_dtype(np.asarray(part).dtype) for part in parts(sample)]

    def call(element):
        results = tf.numpy_function(lambda value: parts(fn(value)), [element], types)
        results = results if isinstance(results, list) else [results]
        return results[0] if keys == [None] else dict(zip(keys, results, strict=True))

    return dataset.map(call, num_parallel_calls=work.workers)


def text(work):
    def lines(path):
        return np.array(
            [line.encode() for line in w.lines(path.decode()) if w.not_blank(line)], object
        )

    files = tf.data.Dataset.from_tensor_slices(w.source_files(work))
    rows = files.map(
        lambda path: tf.reshape(tf.numpy_function(lines, [path], tf.string), [-1])
    ).unbatch()
    rows = mapped(rows, lambda line: w.words(line.decode()), w.words("a"), work)
    return rows.map(lambda row: tf.reshape(row, [-1])).padded_batch(work.batch)


def build(work, variant):
    if work.shape == "text":
        dataset = text(work)
    elif work.shape == "table":
        dataset = (
            tf.data.Dataset.from_tensor_slices(w.table(work)).shuffle(work.count).batch(work.batch)
        )
    else:
        dataset = mapped(tf.data.Dataset.range(work.count), work.fn, work.fn(0), work)
        dataset = dataset.batch(work.batch) if work.batch else dataset
    options = tf.data.Options()
    # Its own pool has a thread a core, which would leave it fewer workers than the others have.
    options.threading.private_threadpool_size = max(work.workers, os.cpu_count())
    ahead = work.workers * (work.look_ahead if variant == "look-ahead" else 2)
    return dataset.prefetch(ahead).with_options(options).as_numpy_iterator
