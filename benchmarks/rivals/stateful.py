"""torchdata's `StatefulDataLoader`, which gives worker processes to a dataset that has none."""

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.rivals import Stream

SNAPSHOT_EVERY = 256
"""Batches. By default workers send their state with each one. A resume replays up to so many."""


def as_tensors(batch):
    return {key: torch.from_numpy(array) for key, array in batch.items()}


def stacked_loader(dataset, workers, stack_of):
    """Sends many batches in each message: `stack_of` makes one tensor of them from an element.

    A state is the loader's from before a message, and how many of that message's batches are taken.
    """
    loader = StatefulDataLoader(
        dataset,
        batch_size=None,
        num_workers=workers,
        collate_fn=stack_of,
        prefetch_factor=4,
        persistent_workers=True,
    )
    position = {"taken": 0}

    def start_epoch():
        stacks = iter(loader)  # At once, so that the workers of several loaders start together.
        position["loader"] = loader.state_dict()
        return batches_of(stacks)

    def batches_of(stacks):
        for stack in stacks:
            for batch in stack[position["taken"] :]:
                position["taken"] += 1
                yield {"input_ids": batch}
            position.update(loader=loader.state_dict(), taken=0)

    def restore(state):
        position.update(state)
        loader.load_state_dict(state["loader"])

    return Stream(start_epoch, position.copy, restore)
