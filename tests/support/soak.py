"""Runs a pipeline under a random mix of faults, and checks every epoch against a known digest."""

import argparse
import collections
import json
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil

from mploader import Dataset, Loader
from mploader.cli.run import Digest

MOST_STRIKES_IN_A_ROW = 8


def decode(x, rng):
    if x % 211 == 0:
        raise ValueError("a corrupt element")
    return {"id": x, "pixels": rng.integers(0, 255, 40_000, np.uint8)}


def pipeline():
    shards = Dataset.range(12).shuffle().interleave(lambda n: Dataset.range(n * 99, n * 99 + 99), 4)
    rows = shards.filter(lambda x: x % 5).shuffle(50).sleep(300).random_map(decode).ignore_errors()
    return rows.batch(8).map(lambda batch: batch | {"sum": batch["pixels"].sum(axis=1)})


def in_lanes(root):
    lines = Dataset.from_text(f"{root}/{{0..11}}.txt").shuffle_blocks(2)
    rows = lines.map(lambda line: int(line.split()[0])).filter(lambda x: x % 5).shuffle(20)
    return rows.sleep(300).random_map(decode).ignore_errors().batch(8).lanes(4)


def remote_pipelines(stack, seed):
    """The same pipeline over local files, and over a server that refuses and drops requests."""
    from server import Server  # Its neighbour, since this file runs as a script.

    folder, rng = Path(stack.enter_context(tempfile.TemporaryDirectory())), random.Random(seed)
    for shard in range(12):
        lines = (f"{shard * 99 + row} {'x' * 3000}\n" for row in range(99))
        (folder / f"{shard}.txt").write_text("".join(lines))
    server = stack.enter_context(Server(folder))
    remote = in_lanes(server.url)
    server.fault = lambda _: rng.choices([503, 429, "drop", "short", None], [8, 2, 6, 4, 80])[0]
    return in_lanes(folder), remote


def digest(batches):
    result = Digest()
    for batch in batches:
        result.add(batch)
    return result.hexdigest()


class Saboteur(threading.Thread):
    """Signals the processes that this one has started, at random moments."""

    def __init__(self, seed, progress, pause=0.06):
        super().__init__(daemon=True)
        self.rng, self.pause, self._progress = random.Random(seed), pause, progress
        self.done = threading.Event()
        self.faults = collections.Counter()
        self.killed = 0
        self._bystanders = set(psutil.Process().children())

    def run(self):
        # A loader rightly gives up on an element whose every try is killed, as on a very busy machine.
        seen, strikes = None, 0
        while not self.done.wait(self.rng.uniform(0, 2 * self.pause)):
            now = self._progress()
            seen, strikes = now, strikes + 1 if now == seen else 0
            if strikes < MOST_STRIKES_IN_A_ROW:
                with suppress(psutil.Error):
                    self.strike()

    def strike(self):
        templates = list(set(psutil.Process().children()) - self._bystanders)
        workers = [worker for template in templates for worker in template.children()]
        fault = self.rng.choices(["one", "newest", "all", "template", "pause"], [12, 4, 2, 0.5, 1])[
            0
        ]
        if fault == "template":
            victims = templates
        elif fault == "newest":
            victims = sorted(workers, key=lambda worker: worker.pid)[-1:]
        else:
            victims = workers if fault == "all" else self.rng.sample(workers, min(1, len(workers)))
        for victim in victims:
            victim.send_signal(signal.SIGSTOP if fault == "pause" else signal.SIGKILL)
            self.killed += fault != "pause"
            if fault == "pause":
                time.sleep(0.05)
                victim.send_signal(signal.SIGCONT)
        self.faults[fault] += bool(victims)


def disturbed_epoch(loader, rng, faults):
    """One epoch's batches, with resizes and resumes at random steps."""
    batches, elements = [], iter(loader)
    while (batch := next(elements, None)) is not None:
        batches.append(batch)
        if rng.random() < 0.02:
            faults["resize"] += 1
            loader.resize(rng.choice([0, 1, 2, 3, 4, 4]))
        if rng.random() < 0.02:
            faults["resume"] += 1
            loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
            elements = iter(loader)
    return batches


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--remote", action="store_true", help="lanes, over a faulty local server")
    options = parser.parse_args()
    logging.getLogger("mploader").setLevel(logging.ERROR)
    with ExitStack() as stack:
        pair = remote_pipelines(stack, options.seed) if options.remote else (pipeline(), pipeline())
        soak(*pair, options)


def soak(calm, disturbed, options):
    with Loader(calm, 0) as serial:
        known = [digest(serial) for _ in range(3)]
    # A new worker must live long enough to connect and to wait out a refusal, or the loader gives up.
    pause = 0.7 if options.remote else 0.06
    saboteur = Saboteur(options.seed, lambda: loader.stats().elements, pause)
    rng, epochs = random.Random(options.seed), 0
    deadline = time.monotonic() + options.seconds
    with Loader(disturbed, 3, memory="8MiB") as loader:
        saboteur.start()
        while time.monotonic() < deadline or not epochs:
            loader.set_epoch(epochs % 3)
            if digest(disturbed_epoch(loader, rng, saboteur.faults)) != known[epochs % 3]:
                sys.exit(f"epoch {epochs} has the wrong digest, after {dict(saboteur.faults)}")
            epochs += 1
        saboteur.done.set()
        restarts = loader.stats().restarts
    me = psutil.Process(os.getpid())
    print(f"{epochs} epochs with the right digest; {restarts} restarts; {dict(saboteur.faults)}")
    print(f"left: {len(me.children())} processes and {me.num_fds()} descriptors")


if __name__ == "__main__":
    main()
