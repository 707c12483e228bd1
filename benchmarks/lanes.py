"""What one rank's lanes hold, and what it costs to keep that within `memory`.

Run it as `scripts/bench --tables lanes`.
"""

import gzip
import io
import json
import sys
import tarfile
import warnings
from itertools import islice

import numpy as np

from benchmarks.jobs.job import folder_of
from benchmarks.measure import PeakMemory, cpu_seconds, finish
from benchmarks.report import markdown
from benchmarks.runs import run_module

FILES, DOCUMENTS, ROUNDS = 2048, 4000, 3
CASES = {
    "arrays": ("Batches of 4 MiB", 256),
    "a.jsonl": ("JSONL", 256),
    "a.parquet": ("Parquet, row groups of 4 MB", 32),
    "a.tar": ("tar, members of 1 MiB", 64),
    "a.jsonl.gz": ("JSONL in gzip", 64),
    "a.jsonl.zst": ("JSONL in zstd", 64),
}


def write(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    texts = [rng.bytes(1000).hex() for _ in range(DOCUMENTS)]
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    (folder / "a.jsonl").write_bytes(lines)
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines))
    with pa.output_stream(folder / "a.jsonl.zst") as file:
        file.write(lines)
    table = pa.table({"text": texts})
    pq.write_table(table, folder / "a.parquet", row_group_size=2000, compression="zstd")
    with tarfile.open(folder / "a.tar", "w") as archive:
        for number in range(16):
            member = tarfile.TarInfo(f"{number}.text")
            member.size = 1 << 20
            archive.addfile(member, io.BytesIO(rng.bytes(member.size)))


def batches(case):
    from mploader import Dataset

    if case == "arrays":
        numbers = Dataset.range(10**9).filter(lambda _: True)
        return numbers.map(lambda _: np.ones(1 << 19, np.uint8)).batch(8)
    source = getattr(Dataset, f"from_{case.split('.')[1]}")
    rows = source([folder_of("lanes", write) / case] * FILES).shuffle_blocks().repeat()
    return rows.map(lambda row: len(row["text"])).batch(1 if case == "a.tar" else 64)


def measure(case, budget):
    from mploader import Loader

    lanes, memory = CASES[case][1], PeakMemory()
    loader = Loader(batches(case).lanes(lanes), 2, memory=None if budget == "default" else budget)
    assert len(loader.worker_pids) == 2
    memory.sample()
    before, cpu = memory.peak, cpu_seconds()
    with warnings.catch_warnings(record=True) as said:
        for _ in islice(loader, ROUNDS * lanes):
            memory.sample()
    figures = [str(each.message).partition("will hold about ")[2] for each in said]
    warning = "".join(figure.partition(", ")[0] for figure in figures)
    finish({"cpu": cpu_seconds() - cpu, "pss": memory.peak - before, "warning": warning})


def main():
    folder_of("lanes", write)
    rows = []
    for case, (title, lanes) in CASES.items():
        for budget in ("64MiB", "default"):
            run = run_module("benchmarks.lanes", case, budget)
            figures = f"{run['pss'] / 2**20:,.0f}", run["warning"], f"{run['cpu']:.1f}"
            rows.append([title, budget, str(lanes), *figures])
    print(markdown(["Data", "`memory`", "Lanes", "PSS, MiB", "Warning", "CPU, s"], rows, 2))


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
