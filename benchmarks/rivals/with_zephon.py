"""Zephon, which reads the JSONL files where they are."""

from functools import partial
from itertools import count

from zephon import Dataset, Pipeline, StaticMixtureWorkSource
from zephon.build_index import build_index

from benchmarks.jobs.job import WORKERS
from benchmarks.jobs.tokens import BATCH, LANES, LENGTH, is_clean
from benchmarks.rivals import PAD, Stream, prepared

CHUNK = 1024
"""Documents. The default is so large that most lanes would get none of this corpus."""


def prepare(files, folder):
    """Without an index, every start counts the lines of all files."""
    for file in files:
        (folder / file.name).symlink_to(file)
    build_index("jsonl", folder, progress=False)


def tokens_if_clean(tokenize, row):
    return {"input_ids": tokenize(row)} if is_clean(row) else None


def pipeline_of(files, tokenize, shuffled, epoch, workers, options):
    source = StaticMixtureWorkSource(
        [Dataset.from_path("corpus", str(prepared("with_zephon", files)), fmt="jsonl")],
        {"corpus": 1.0},
        chunk_size=CHUNK,
        seed=epoch,
        shuffle_shards=shuffled,
        shuffle_within_shard=shuffled,
        exhausted_policy="redistribute",  # Each document once, with a short last chunk.
    )
    return (
        Pipeline(source)
        # Each fetch reads its file from the first line, so fetches should be few and large.
        .fetch(parallelism=1, max_batch=CHUNK)
        .map_transform(partial(tokens_if_clean, tokenize), parallelism=workers)
        # A limit that never binds. With none, "wrap" drops a row that is not full.
        .pack_flat(LENGTH, algorithm="wrap", max_sequences_per_bin=LENGTH, pad_token_id=PAD)
        .batch(BATCH, drop_last=False)
        .options(**{"canonical_replicas": LANES} | options)
    )


def as_tensors(batch):
    return batch.to_training(tokens_field="input_ids", exclude_fields=("ids", "texts"))


def build(files, tokenize, shuffled, workers=WORKERS, **options):
    """A pipeline makes one pass, so each epoch has its own."""
    epochs = count()
    pipeline = pipeline_of(files, tokenize, shuffled, 0, workers, options)

    def start_epoch():
        nonlocal pipeline
        if epoch := next(epochs):
            pipeline = pipeline_of(files, tokenize, shuffled, epoch, workers, options)
        return map(as_tensors, pipeline)

    return Stream(start_epoch, lambda: pipeline.checkpoint(), pipeline.restore)
