"""tf.data through `numpy_function`, and with its own ops for the table."""

import os
from functools import partial

import numpy as np
import tensorflow as tf

from benchmarks import workloads as w
from benchmarks.loaders import plain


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
    """Python runs on one core whatever tf.data does, so one generator of whole batches is fastest."""
    spec = tf.TensorSpec([None, None], tf.int32)
    return tf.data.Dataset.from_generator(lambda: plain.share(work), output_signature=spec)


def table(work):
    columns = [tf.constant(column) for column in w.table(work)]
    orders = tf.data.Dataset.range(1).map(lambda _: tf.random.shuffle(tf.range(work.count)))
    return orders.rebatch(work.batch).map(
        lambda rows: tuple(tf.gather(column, rows) for column in columns), work.workers
    )


def build(work, variant):
    if work.shape != "map":
        dataset = {"text": text, "table": table}[work.shape](work)
    elif variant == "whole batches":
        make = partial(plain.make_batch, work)
        numbers = tf.data.Dataset.range(work.count).batch(work.batch)
        dataset = mapped(numbers, lambda indices: make(indices.tolist()), make([0]), work)
    else:
        dataset = mapped(tf.data.Dataset.range(work.count), work.fn, work.fn(0), work)
        dataset = dataset.batch(work.batch) if work.batch else dataset
    options = tf.data.Options()
    # Its own pool has a thread a core, which would leave it fewer workers than the others have.
    options.threading.private_threadpool_size = max(work.workers, os.cpu_count())
    ahead = work.workers * (work.look_ahead if variant == "look-ahead" else 2)
    return dataset.prefetch(ahead).with_options(options).as_numpy_iterator
