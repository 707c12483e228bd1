"""What it costs to trace a step 1,000 steps after a checkpoint, beside loading those steps once.

The pipeline is that of the job llm, with longer rows. Each figure is of a whole process, with its start
and its workers.
"""

import json
import subprocess
import sys
import tempfile
import time
import warnings
from itertools import islice
from pathlib import Path
from statistics import median

from benchmarks.jobs import tokens
from benchmarks.report import markdown
from mploader import Dataset, Loader, merge_states

RANKS, SAVED_AT, STEPS, WORKERS, LENGTH = 2, 10, 1000, 2, 4096
LANES = [16, 2, 0]


def pipeline(lanes):
    source = Dataset.from_jsonl(tokens.corpus(1)).shuffle_blocks().repeat()
    batches = tokens.batches(source, LENGTH)
    return batches.lanes(lanes) if lanes else batches


def __getattr__(name):
    """The command's targets, such as `lanes_16`."""
    if not name.startswith("lanes_"):
        raise AttributeError(name)
    return Loader(pipeline(int(name.removeprefix("lanes_"))), WORKERS)


def save(lanes, path):
    warnings.filterwarnings("ignore", "every rank runs")
    ranks = [Loader(pipeline(lanes), 0, rank=rank, world_size=RANKS) for rank in range(RANKS)]
    for loader in ranks:
        list(islice(loader, SAVED_AT))
    path.write_text(json.dumps(merge_states(loader.state_dict() for loader in ranks)))


def load(lanes, path):
    """One loader gives the batches of all ranks, which is the least work that loads them."""
    with Loader(pipeline(lanes), WORKERS) as loader:
        loader.load_state_dict(json.loads(Path(path).read_text()))
        for _ in islice(loader, RANKS * (STEPS + 1)):
            pass


def seconds(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, stdout=subprocess.PIPE)
    return time.perf_counter() - began


def table(repeats):
    rows = []
    for lanes in LANES:
        with tempfile.TemporaryDirectory() as folder:
            save(lanes, state := Path(folder, "state.json"))
            target = f"benchmarks.trace:lanes_{lanes}"
            commands = [
                ["benchmarks.trace", lanes, state],
                ["mploader", "trace", target, "--state", state, "--skip", STEPS],
            ]
            runs = [[seconds(*command) for command in commands] for _ in range(repeats)]
        loading, tracing = map(median, zip(*runs, strict=True))
        figures = f"{loading:.2f}", f"{tracing:.2f}", f"{tracing / loading:.2f}"
        rows.append([str(lanes or "None"), *figures])
    return markdown(["Lanes", "Loading, s", "Tracing, s", "Ratio"], rows, 1)


if __name__ == "__main__":
    load(int(sys.argv[1]), sys.argv[2])
