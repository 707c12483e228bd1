"""arrow: a tokenised dataset that `save_to_disk` wrote, fully shuffled, in batches of 32."""

from functools import partial

import numpy as np

from benchmarks.jobs.job import WORKERS, Job, epochs_of, folder_of

ROWS, LENGTH, BATCH, SHARDS = 204_800, 256, 32, 4


def files():
    def write(folder):
        import datasets
        import pyarrow as pa

        rng, offsets = np.random.default_rng(0), np.arange(ROWS + 1, dtype=np.int32) * LENGTH
        ids = rng.integers(0, 50_257, ROWS * LENGTH, np.int32)
        mask = np.arange(LENGTH) < rng.integers(1, LENGTH, (ROWS, 1))
        # The types that `datasets` gives to a tokenizer's output.
        table = {
            "input_ids": pa.ListArray.from_arrays(offsets, ids),
            "attention_mask": pa.ListArray.from_arrays(offsets, mask.astype(np.int8).ravel()),
            "label": rng.integers(0, 10, ROWS),
        }
        datasets.Dataset(pa.table(table)).save_to_disk(folder / "saved", num_shards=SHARDS)

    return folder_of("arrow", write) / "saved"


def ours():
    from mploader import Dataset

    return epochs_of(Dataset.from_arrow(files()).shuffle().batch(BATCH), output="torch")


def with_datasets():
    import datasets
    from torch.utils import data

    rows = datasets.load_from_disk(files()).with_format("torch")
    loader = data.DataLoader(rows, BATCH, True, num_workers=WORKERS, persistent_workers=WORKERS > 0)
    return lambda: loader


def as_arrays(table):
    def array(column):
        column = column.combine_chunks()
        is_list = hasattr(column, "values")
        return column.flatten().to_numpy().reshape(-1, LENGTH) if is_list else column.to_numpy()

    return dict(zip(table.column_names, map(array, table.columns), strict=True))


def with_datasets_as_arrow(at_once, workers):
    """Each call reads `at_once` whole batches, and leaves the formatters of `datasets` out."""
    import warnings

    import datasets
    import torch
    from torch.utils import data

    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    rows = datasets.load_from_disk(files()).with_format("arrow")
    loader = data.DataLoader(
        rows,
        None,
        sampler=data.BatchSampler(data.RandomSampler(rows), at_once * BATCH, drop_last=False),
        num_workers=workers,
        persistent_workers=workers > 0,
        collate_fn=as_arrays,
    )
    return lambda: (
        dict(zip(block, batch, strict=True))
        for block in loader
        for batch in zip(
            *(torch.from_numpy(array).split(BATCH) for array in block.values()), strict=True
        )
    )


def tally(batch):
    ids, mask, labels = (batch[name].numpy() for name in ("input_ids", "attention_mask", "label"))
    assert ids.shape == mask.shape == (BATCH, LENGTH)
    return len(ids), int(ids[:, -1] @ labels + mask[:, LENGTH // 2].sum())


JOBS = [
    Job(
        "arrow",
        files,
        {
            "mploader": ours,
            "datasets": with_datasets,
            "datasets, as Arrow, 32 batches at once": partial(with_datasets_as_arrow, 32, WORKERS),
            "datasets, as Arrow, no workers": partial(with_datasets_as_arrow, 8, 0),
        },
        tally,
        loops=("datasets, as Arrow, no workers",),
    )
]
