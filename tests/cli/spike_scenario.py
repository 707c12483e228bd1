"""Run by test_trace.py on two ranks: trains on `web/`, saves once, and notes each step's loss."""

import json
import os
from itertools import islice
from pathlib import Path

import numpy as np

from mploader import Dataset, Loader

SAVED_AT, STEPS = 10, 60


def tokenize(row):
    return np.frombuffer(row["text"].encode(), np.uint8).astype(np.int64)


def loader(device="cuda", blocked=None, **options):
    documents = Dataset.from_jsonl("web/*.jsonl").shuffle_blocks().repeat()
    if blocked is not None:
        documents = documents.filter(lambda row: row["id"] != blocked)
    batches = documents.map(tokenize).shuffle(8).pack(96).batch(2).lanes(4)
    options = options if "world_size" in options else {"distributed": True}
    return Loader(batches, 0, seed=7, output="torch", device=device, **options)


if __name__ == "__main__":
    import torch
    import torch.distributed as dist
    from torch.distributed import checkpoint

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, data, losses = torch.nn.Embedding(128, 128), loader("cpu"), []
    for step, batch in enumerate(islice(data, STEPS), 1):
        tokens = batch["tokens"]
        logits, labels = model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
        loss = torch.nn.functional.cross_entropy(logits, labels)
        (gradient,) = torch.autograd.grad(loss, model.weight)
        dist.all_reduce(gradient)
        model.weight.data -= 25 * gradient
        losses.append([loss.item(), tokens.tolist()])
        if step == SAVED_AT:
            state = {"model": model, "train": {"step": step, "data": data.state_dict()}}
            checkpoint.save(state, checkpoint_id="checkpoint")
    Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(losses))
    dist.destroy_process_group()
