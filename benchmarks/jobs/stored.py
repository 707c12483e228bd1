"""store and tokens: rows of 1,024 tokens that were made earlier, fully shuffled, in batches of 32."""

from functools import partial

import numpy as np

from benchmarks.jobs.job import WORKERS, Job, epochs_of, folder_of

ROWS, LENGTH, BATCH = 204_800, 1024, 32


def files():
    def write(folder):
        import datasets
        import pyarrow as pa

        from mploader import Dataset

        rows = np.random.default_rng(0).integers(0, 50_257, (ROWS, LENGTH), np.uint16)
        rows.tofile(folder / "tokens.bin")
        Dataset.from_tensor_slices({"input_ids": rows}).save(folder / "store", workers=0)
        table = pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(rows.ravel(), LENGTH)})
        datasets.Dataset(table).save_to_disk(folder / "datasets")

    return folder_of("stored", write)


def our_store():
    from mploader import Dataset

    return epochs_of(Dataset.load(files() / "store").shuffle().batch(BATCH))


def with_datasets(as_arrow, at_once=1, workers=WORKERS):
    """Each worker call reads `at_once` whole batches. The fastest way leaves its formatters out."""
    import datasets
    from torch.utils import data

    rows = datasets.load_from_disk(files() / "datasets").with_format(
        "arrow" if as_arrow else "numpy"
    )

    def collate(batch):
        if not as_arrow:
            return batch
        values = batch["input_ids"].combine_chunks().flatten().to_numpy()
        return {"input_ids": values.reshape(-1, LENGTH)}

    sampler = data.BatchSampler(data.RandomSampler(rows), at_once * BATCH, drop_last=False)
    loader = data.DataLoader(
        rows,
        None,
        sampler=sampler,
        num_workers=workers,
        persistent_workers=workers > 0,
        collate_fn=collate,
    )
    if at_once == 1:
        return lambda: loader
    return lambda: (
        {"input_ids": batch}
        for block in loader
        for batch in block["input_ids"].reshape(-1, BATCH, LENGTH)
    )


def our_tokens():
    from mploader import Dataset

    rows = Dataset.from_tokens(files() / "tokens.bin", LENGTH, dtype="uint16")
    return epochs_of(rows.shuffle().batch(BATCH))


def with_memmap(at_once):
    """As it is usually written, with a slice for each row; or with one `take` for a batch."""
    tokens, rng = np.memmap(files() / "tokens.bin", np.uint16, "r"), np.random.default_rng(0)
    table = np.asarray(tokens).reshape(ROWS, LENGTH)

    def epoch():
        for rows in rng.permutation(ROWS).reshape(-1, BATCH):
            if at_once:
                yield table.take(rows, axis=0)
            else:
                yield np.stack([tokens[start : start + LENGTH] for start in rows * LENGTH])

    return epoch


def tally(batch):
    rows = batch["input_ids"] if isinstance(batch, dict) else batch
    assert rows.shape == (BATCH, LENGTH)
    return len(rows), int(rows[:, -1].sum())


JOBS = [
    Job(
        "store",
        files,
        {
            "mploader": our_store,
            "datasets": partial(with_datasets, False),
            "datasets, as Arrow": partial(with_datasets, True),
            "datasets, as Arrow, 8 batches at once": partial(with_datasets, True, 8),
            "datasets, as Arrow, no workers": partial(with_datasets, True, 8, 0),
        },
        tally,
        loops=("datasets, as Arrow, no workers",),
    ),
    Job(
        "tokens",
        files,
        {
            "mploader": our_tokens,
            "np.memmap": partial(with_memmap, False),
            "np.memmap, one take": partial(with_memmap, True),
        },
        tally,
        loops=("np.memmap", "np.memmap, one take"),
    ),
]
