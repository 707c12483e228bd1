"""One rank of a job under torchrun. It notes each step in a file, and resumes if it can."""

import argparse
import json
import os
import time
from datetime import timedelta
from pathlib import Path

import corpus
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from mploader import Loader

STEPS_A_CHECKPOINT = 25


def join(arguments):
    """On a busy machine, the ranks would take longer to start than a short timeout allows."""
    (arguments.notes / f"{os.environ['RANK']}.jsonl").touch()
    while len(list(arguments.notes.iterdir())) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.05)
    dist.init_process_group("gloo", timeout=timedelta(seconds=arguments.timeout))


def learner(model):
    parallel = torch.nn.parallel.DistributedDataParallel(model)

    def learn(batch):
        lengths = torch.tensor([[len(text) / 8000] for text in batch["text"]])
        (parallel(lengths) - lengths).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        model.zero_grad()

    return learn


def main(arguments):
    dataset = corpus.batches(*corpus.REMOTE, endless=arguments.endless)
    join(arguments)
    model, folder = torch.nn.Linear(1, 1), arguments.checkpoints
    learn = learner(model) if folder else None
    options = {} if arguments.endless else {"remainder": "pad", "cache_dir": "cache"}
    # With little memory it reads little ahead, so a fault in the middle meets requests.
    loader = Loader(dataset, workers=1, distributed=True, memory=2 << 20, **options)
    state = {"model": model, "loader": loader, "position": torch.tensor(0)}
    if folder and (saved := sorted(folder.glob("*/.metadata"))):
        dcp.load(state, checkpoint_id=saved[-1].parent)
    with loader, open(arguments.notes / f"{dist.get_rank()}.jsonl", "a", buffering=1) as notes:
        for step, batch in enumerate(loader, 1):
            note = {
                "position": int(state["position"]),
                "records": None if loader.padding else corpus.summaries(batch),
                "retries": loader.stats().remote.retries,
            }
            print(json.dumps(note), file=notes)
            time.sleep(0.02)
            state["position"] += dist.get_world_size()
            if folder:
                learn(batch)
                if step % STEPS_A_CHECKPOINT == 0:
                    dcp.save(state, checkpoint_id=folder / f"{int(state['position']):08}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("notes", type=Path)
    parser.add_argument("--checkpoints", type=Path, help="without it, the loop only reads")
    parser.add_argument("--endless", action="store_true")
    parser.add_argument("--timeout", type=float, default=300)
    main(parser.parse_args())
