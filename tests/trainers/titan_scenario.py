"""Run by test_torchtitan.py under torchrun: saves as torchtitan does, after `STEPS` steps."""

import sys
from itertools import islice
from pathlib import Path

import numpy as np
import torch.distributed as dist
from torch.distributed import checkpoint as dcp

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from mploader import Dataset
from support.titan import DataLoader

STEPS, LANES = 6, [None, 4]


def rows(tokenizer, length, **limit):
    """Document n is n, n + 1000 and so on, so each token tells the next."""
    documents = Dataset.range(1, 200).shuffle().map(lambda n: n + 1000 * np.arange(2 + n % 9))
    return documents.pack(length, **limit)


def build(rank=0, size=1, tokens=32, tokenizer=None, **fields):
    return DataLoader.Config(**{"dataset": rows, "workers": 0} | fields).build(
        dp_world_size=size,
        dp_rank=rank,
        tokenizer=tokenizer,
        max_context_length=16,
        num_tokens_per_microbatch=tokens,
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for lanes in LANES:
        loader = build(dist.get_rank(), dist.get_world_size(), lanes=lanes, workers=1)
        list(islice(loader, STEPS))
        dcp.save({"dataloader": loader}, checkpoint_id=f"lanes-{lanes}")
        loader.close()
    dist.destroy_process_group()
