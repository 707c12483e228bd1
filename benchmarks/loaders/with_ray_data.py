"""Ray Data, in order, with a block for each batch."""

import ray

from benchmarks.loaders import ours_on_ray, plain


def build(work, variant):
    ours_on_ray.start_ray(work.workers)
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    indices = ray.data.range(work.count, override_num_blocks=work.count // work.batch)
    rows = indices.map_batches(
        lambda ids: {"x": plain.make_batch(work, ids["id"])}, batch_size=None
    )
    return lambda: (batch["x"] for batch in rows.iter_batches(batch_size=None))
