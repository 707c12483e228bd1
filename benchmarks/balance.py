"""How full and how even the steps of `batch_by_size` are. Run as `scripts/bench --tables balance`."""

import argparse
from itertools import islice, product

import numpy as np

from mploader import Dataset, Loader

RANKS = 8


def steps_of(batches: Dataset, count: int) -> list[list[np.ndarray]]:
    with Loader(batches, workers=0) as loader:
        found = list(islice(loader, count * RANKS))
    return [found[start : start + RANKS] for start in range(0, len(found), RANKS)]


def busy(steps: list[list[np.ndarray]], power: int) -> str:
    """The time that ranks work, over the time that their steps take."""
    costs = np.array([[(batch**power).sum() for batch in step] for step in steps])
    return f"{costs.mean(axis=1).sum() / costs.max(axis=1).sum():.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2048)
    parser.add_argument("--max-total", type=int, default=16384)
    parser.add_argument("--window", type=int, default=1024)
    options = parser.parse_args()
    lengths = np.random.default_rng(0).lognormal(5.5, 1.0, 1_000_000).astype(int) + 1
    sizes = Dataset.from_tensor_slices(np.minimum(lengths, 8192)).shuffle().repeat()
    print("| `padded` | `balance` | Lanes | Filled | Busy, by sizes | Busy, by squared sizes |")
    for padded, (balance, lanes) in product((True, False), [(1, 0), (RANKS, 0), (RANKS, RANKS)]):
        batches = sizes.batch_by_size(
            int,
            options.max_total,
            padded=padded,
            balance=balance,
            window=options.window,
            collate=np.array,
        )
        steps = steps_of(batches.lanes(lanes) if lanes else batches, options.steps)
        filled = np.mean([batch.sum() for step in steps for batch in step]) / options.max_total
        early, late = steps[: len(steps) // 4], steps[-len(steps) // 4 :]
        cells = [f"{busy(early, power)}, {busy(late, power)}" for power in (1, 2)]
        print("", padded, balance, lanes or "None", f"{filled:.1%}", *cells, "", sep=" | ")


if __name__ == "__main__":
    main()
