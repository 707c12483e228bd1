"""SPDL with one task a batch: on threads, on a pool of processes, or in a subprocess with shared memory."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial

from spdl import pipeline

from benchmarks.loaders import plain


class Tasks:
    def __init__(self, work):
        self.work = work

    def __iter__(self):
        return plain.forever(partial(plain.tasks, self.work))


def build(work, variant):
    # In order, SPDL looks only as far ahead as its concurrency, while threads limit the work.
    ahead = work.workers * {"look-ahead": work.look_ahead, "processes": 2}.get(variant, 1)
    executor = ProcessPoolExecutor(work.workers) if variant == "processes" else None
    builder = pipeline.PipelineBuilder().add_source(Tasks(work))
    task = partial(plain.run_task, work)
    builder = builder.pipe(task, concurrency=ahead, output_order="input", executor=executor)
    builder = builder.add_sink(2 * work.workers)
    if variant != "subprocess":
        return plain.in_epochs(builder.build(num_threads=work.workers).get_iterator(), work)
    pool = pipeline.SharedMemorySegmentPool(segment_size=40 << 20, count=6)
    batches = pipeline.run_pipeline_in_subprocess(builder, num_threads=work.workers, arena=pool)
    return plain.in_epochs(iter(batches), work)
