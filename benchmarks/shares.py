"""How evenly lanes go through compressed shards of unequal size, and what that costs in reads.

Run it as `scripts/bench --tables shares`. It times nothing.
"""

import argparse
import gzip
import json
import random
import sysconfig
import tempfile
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np

from mploader import Dataset, Loader
from mploader.graph.lane import Lane

CASES = {10: (64, 256), 100: (64, 256), 300: (64, 256), 2000: (64,)}
SHARD_SIGMA, LENGTH_SIGMA, MEDIAN_WORDS = 0.5, 0.8, 24
ROW, BATCH, PASSES = 128, 4, 10


def write_shards(folder, shards, documents):
    """Documents are runs of words from the standard library's source. Returns each one's length."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = " ".join(path.read_text(errors="replace") for path in sources).split()
    rng, pick = np.random.default_rng(shards), random.Random(shards).randrange
    lengths = np.ceil(rng.lognormal(np.log(MEDIAN_WORDS), LENGTH_SIGMA, documents)).astype(int)
    ends = np.cumsum([0, *rng.lognormal(0, SHARD_SIGMA, shards)])
    for shard, (first, last) in enumerate(pairwise((ends / ends[-1] * documents).astype(int))):
        lines = []
        for number, length in enumerate(lengths[first:last].tolist(), int(first)):
            start = pick(len(words) - length)
            lines.append(
                json.dumps({"id": number, "text": " ".join(words[start : start + length])})
            )
        Path(folder, f"{shard:04}.jsonl.gz").write_bytes(
            gzip.compress("\n".join(lines).encode(), 1)
        )
    return lengths


def tokenize(row):
    """A token for each word, which says what document it is from."""
    return np.full(row["text"].count(" ") + 1, row["id"] + 1, np.int32)


def times_seen(source, lanes, lengths, passes):
    """How often each document has begun to come, after so many datasets' worth of tokens."""
    batches = source.shuffle_blocks().repeat().map(tokenize).pack(ROW).batch(BATCH).lanes(lanes)
    tokens, left = np.zeros(len(lengths) + 1, int), passes * lengths.sum()
    with Loader(batches, workers=0) as loader:
        for batch in loader:
            ids = batch["tokens"][batch["tokens"] > 0][:left]
            np.add.at(tokens, ids, 1)
            if not (left := left - len(ids)):
                return -(-tokens[1:] // lengths)


def times_read(source, lanes):
    """The bytes of the files that the lanes open, over those of all files. It is the mean of 20 passes."""
    node, seeds = source._node, range(20)
    sizes = [file.size for file in node.file_list]
    shares = (node.share_of(Lane(lane, lanes), seed) for lane in range(lanes) for seed in seeds)
    read = sum(sizes[part.file] for share in shares for part in share.parts(0, len(sizes)))
    return read / len(seeds) / sum(sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=400_000, help="a tenth, for ten passes")
    documents = parser.parse_args().documents
    warnings.filterwarnings("ignore", ".* lanes read the files")
    print(
        "| Shards | Lanes | Unseen after one pass | Times seen after ten | Reads |\n"
        + "|---" * 5
        + "|"
    )
    for shards, counts in CASES.items():
        with tempfile.TemporaryDirectory() as large, tempfile.TemporaryDirectory() as small:
            many = write_shards(large, shards, documents)
            few = write_shards(small, shards, documents // PASSES)
            for lanes in counts:
                source = Dataset.from_jsonl(f"{large}/*")
                unseen = np.mean(times_seen(source, lanes, many, 1) == 0)
                ten = times_seen(Dataset.from_jsonl(f"{small}/*"), lanes, few, PASSES)
                figures = (
                    f"{unseen:.2%} | {ten.min()} to {ten.max()} | {times_read(source, lanes):.2f}"
                )
                print(f"| {shards:,} | {lanes} | {figures} x |", flush=True)


if __name__ == "__main__":
    main()
