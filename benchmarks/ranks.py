"""What 50 steps cost one rank of 8, of 64 and of 1,024, with 1,024 lanes; and what one rank of all holds.

Run it as `scripts/bench --tables ranks`.
"""

import resource
import sys
from itertools import islice
from statistics import median

from benchmarks.jobs import tokens
from benchmarks.measure import PeakMemory, cpu_seconds, finish, over_family
from benchmarks.report import markdown
from benchmarks.runs import run_module

LANES, LENGTH, RUNS = 1024, 4096, 3
CASES = [(8, 50), (64, 50), (1024, 50), (1, 2 * LANES)]


def files():
    """The same files many times over, for over 1,024 x 8 blocks."""
    return tokens.corpus(8) * 22


def bytes_read():
    return over_family(lambda process: process.io_counters().read_chars)


def measure(world_size, steps, shuffled):
    from mploader import Dataset, Loader

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    source = Dataset.from_jsonl(files())
    dataset = tokens.batches(
        (source.shuffle_blocks() if shuffled else source).repeat(), LENGTH
    ).lanes(LANES)
    warm_up = lambda _: tokens.tokenize({"text": "so that loading the tokenizer is not counted"})  # noqa: E731
    loader, memory = Loader(dataset, 2, world_size=world_size, worker_init=warm_up), PeakMemory()
    assert len(loader.worker_pids) == 2
    cpu, read = cpu_seconds(), bytes_read()
    for _ in islice(loader, steps):
        pass
    result = {"cpu": cpu_seconds() - cpu, "read": bytes_read() - read}
    result |= {"all cpu": cpu_seconds(), "all read": bytes_read()}
    memory.sample()
    finish(result | {"pss": memory.peak})


def main():
    files()
    rows = []
    for shuffled in (0, 1):
        for size, steps in CASES:
            arguments = map(str, (size, steps, shuffled))
            command = ["benchmarks.ranks", *arguments]
            runs = [run_module(*command) for _ in range(RUNS if size > 1 else 1)]
            middle = {key: median(run[key] for run in runs) for key in runs[0]}
            figures = (
                f"{size:,}",
                f"{steps:,}",
                f"{middle['cpu']:.2f} ({middle['all cpu']:.2f})",
                f"{middle['read'] / 1e6:.1f} ({middle['all read'] / 1e6:.0f})",
                f"{middle['pss'] / 1e6:.0f}",
            )
            rows.append(["`shuffle_blocks()`" if shuffled else "In order", *figures])
    print(markdown(["Source", "Ranks", "Steps", "CPU, s", "Read, MB", "PSS, MB"], rows, 1))


if __name__ == "__main__":
    measure(*map(int, sys.argv[1:])) if sys.argv[1:] else main()
