"""SPDL with threads and one task a batch; or that in a subprocess, with its shared-memory pool."""

from functools import partial

from spdl import pipeline

from benchmarks import workloads as w
from benchmarks.loaders import plain


class Jobs:
    def __init__(self, work):
        self.work = work

    def __iter__(self):
        work = self.work
        if work.shape == "table":
            return plain.forever(lambda: plain.table_batches(work))
        return plain.forever(lambda: plain.batches(range(work.count), work.batch or 1))


def text_epoch(work):
    builder = pipeline.PipelineBuilder().add_source(w.source_files(work))
    builder = builder.pipe(plain.text_rows, concurrency=work.workers, output_order="input")
    builder = builder.disaggregate().aggregate(work.batch).pipe(w.pad).add_sink(2 * work.workers)
    return builder.build(num_threads=work.workers).get_iterator()


def build(work, variant):
    if work.shape == "text":
        return partial(text_epoch, work)
    # In order, SPDL looks only as far ahead as its concurrency, while threads limit the work.
    ahead = work.workers * (work.look_ahead if variant == "look-ahead" else 1)
    task = partial(plain.take if work.shape == "table" else plain.make_batch, work)
    builder = pipeline.PipelineBuilder().add_source(Jobs(work))
    builder = builder.pipe(task, concurrency=ahead, output_order="input").add_sink(2 * work.workers)
    if variant != "subprocess":
        return plain.in_epochs(builder.build(num_threads=work.workers).get_iterator(), work)
    pool = pipeline.SharedMemorySegmentPool(segment_size=40 << 20, count=6)
    batches = pipeline.run_pipeline_in_subprocess(builder, num_threads=work.workers, arena=pool)
    return plain.in_epochs(iter(batches), work)
