"""How far any million tokens of a mixture by size are from its weights, in points.

Run it as `scripts/bench --tables mixtures`.
"""

from functools import partial

import numpy as np

from mploader import Dataset

WEIGHTS, MILLION = [0.6, 0.3, 0.1], 1_000_000


def corpus(number: int, median: int, sigma: float) -> Dataset:
    lengths = np.rint(median * np.random.default_rng(number).lognormal(0, sigma, 9973)).astype(int)
    return Dataset.from_tensor_slices(lengths).repeat().map(partial(document, number))


def document(number: int, length: int) -> np.ndarray:
    return np.full(length, number, np.uint8)


def largest_error(longest: int, sigma: float, lanes: int, packs: bool) -> float:
    corpora = [corpus(n, longest // part, sigma) for n, part in enumerate([100, 1, 10])]
    dataset = Dataset.sample_from_datasets(corpora, WEIGHTS, size_func=len)
    if packs:
        dataset = dataset.pack(4096, mode="concatenate").map(lambda row: row["tokens"])
    given = bytearray()
    for tokens in dataset.lanes(lanes):
        given += tokens.tobytes()
        if len(given) > 2 * MILLION:
            break
    counts = [np.cumsum(np.frombuffer(given, np.uint8) == n) for n in range(len(WEIGHTS))]
    shares = [(each[MILLION:] - each[:-MILLION]) / MILLION for each in counts]
    return 100 * float(max(np.abs(s - w).max() for s, w in zip(shares, WEIGHTS, strict=True)))


def main() -> None:
    for longest, sigma in [(2000, 0.0), (2000, 0.5)]:
        cells = [
            " and ".join(
                f"{largest_error(longest, sigma, n, packs):.2f}" for packs in (False, True)
            )
            for n in (1, 64, 256)
        ]
        print(f"| {longest:,} | {sigma:g} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
