"""How much padding `pack` and `batch_by_size` leave. Run as `scripts/bench --tables padding`."""

import numpy as np

from mploader import Dataset, Loader

DOCUMENTS, ROW_TOKENS, BATCH_TOKENS = 100_000, 2048, 32_768


def main() -> None:
    lengths = np.random.default_rng(0).lognormal(5.5, 1.0, DOCUMENTS).astype(int) + 1
    sizes = Dataset.from_tensor_slices(lengths)
    print("| Op | Padding |")
    for mode in ("next_fit", "best_fit", "concatenate"):
        rows = sizes.map(lambda size: np.ones(size, np.int8)).pack(ROW_TOKENS, mode=mode)
        with Loader(rows, workers=0) as loader:
            room = sum(ROW_TOKENS for _ in loader)
            print(f"| `pack(mode={mode!r})` | {1 - lengths.sum() / room:.3%} |")
    for options in ({}, {"window": 4096}):
        batches = sizes.batch_by_size(int, BATCH_TOKENS, collate=np.array, **options)
        with Loader(batches, workers=0) as loader:
            room = sum(len(batch) * batch.max() for batch in loader)
        window = options.get("window", "default")
        print(f"| `batch_by_size`, window {window} | {1 - lengths.sum() / room:.3%} |")


if __name__ == "__main__":
    main()
