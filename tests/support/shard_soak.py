"""Reads many shards of each format, and checks that no process's memory grows with their number."""

import argparse
import gc
import sys
import tempfile
from pathlib import Path

import psutil

from mploader import Dataset, Loader
from support.shards import FORMATS, number, source, write_shard

ROWS, WIDTH = 40, 5000
MOST_GROWTH = 20e6


def memory_at_a_fifth_and_at_the_end(dataset, workers, shards):
    readings = []
    with Loader(dataset.map(number), workers, memory="64MiB") as loader:
        processes = [psutil.Process(), *map(psutil.Process, loader.worker_pids)]
        for count, _ in enumerate(loader, 1):
            if count in (shards * ROWS // 5, shards * ROWS):
                gc.collect()
                readings.append(sum(process.memory_full_info().pss for process in processes))
    return readings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=5000)
    parser.add_argument("--formats", type=lambda text: text.split(","), default=list(FORMATS))
    options, flat = parser.parse_args(), True
    for suffix in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            first = write_shard(Path(folder, f"one.{suffix}"), range(ROWS), WIDTH)
            for index in range(options.shards):
                Path(folder, f"s{index:05}.{suffix}").symlink_to(first)
            pattern = f"{folder}/s*"
            forms = {
                "in order": source(suffix)(pattern),
                "interleaved": Dataset.list_files(pattern).interleave(source(suffix), 4),
            }
            for (form, dataset), workers in zip([*forms.items()] * 2, [0, 0, 2, 2]):
                early, late = memory_at_a_fifth_and_at_the_end(dataset, workers, options.shards)
                flat &= late - early < MOST_GROWTH
                print(
                    f"{suffix:9}{form:13}workers={workers}  {early / 1e6:4.0f} MB -> {late / 1e6:4.0f} MB",
                    flush=True,
                )
    print("Memory stayed flat." if flat else "Memory grew.")
    sys.exit(not flat)


if __name__ == "__main__":
    main()
