"""Run by test_trainers.py under torchrun: resumes Accelerate and the Trainer from every step."""

import os
import random
import sys
from pathlib import Path

import accelerate
import datasets
import pytest
import torch
import transformers
from torch.distributed import checkpoint as dcp
from torch.utils import data

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

import mploader.hf
from mploader import CheckpointError, Dataset, Error, Loader
from mploader.torch import DataLoader
from support import language_models
from support.scenarios import check

ROWS, RANK, SIZE = 11, int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
READS = Path(f"reads-{RANK}")


def row_of(number):
    with open(READS, "a") as file:
        file.write(".")
    return {"input_ids": [int(number)] * (int(number) % 3 + 1), "labels": int(number)}


def collate(rows):
    """Each row's number, a random draw, and whether one of mploader's workers has made it."""
    stack, frame = [], sys._getframe()
    while frame := frame.f_back:
        stack.append(frame.f_code.co_filename)
    is_ours = any("mploader_workers" in name for name in stack)
    ids = [[row["input_ids"][0], random.randrange(999), is_ours] for row in rows]
    return {"input_ids": torch.tensor(ids), "labels": torch.tensor([row["labels"] for row in rows])}


class Rows(data.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        if index >= ROWS:
            raise IndexError
        return row_of(index)


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        numbers = list(range(worker.id, ROWS, worker.num_workers))
        return map(row_of, random.sample(numbers, len(numbers)))


def numbers():
    return datasets.Dataset.from_dict({"labels": range(ROWS)})


def streaming():
    return numbers().to_iterable_dataset(2).map(lambda row: row_of(row["labels"]))


def pipeline():
    return Dataset.range(ROWS).shuffle().map(row_of)


def in_lanes():
    rows = pipeline().filter(lambda _: True).batch(2, collate=list)
    return rows.map(collate, seed_globals=True).lanes(2)


def counting_reads(fn, *arguments):
    READS.write_text("")
    return fn(*arguments), len(READS.read_text())


def check_resumes(name, whole, reads, resume, steps, may_skip):
    """`whole` has the batches of each optimizer step."""
    assert all(row[2] for step in whole for batch in step for row in batch), name
    for step in range(1, steps + 1):
        rest, reads_again = counting_reads(resume, step)
        assert rest == whole[step:], f"{name}, from step {step}:\n{rest}\n{whole[step:]}"
        assert may_skip or step != 2 or reads_again < reads, name


PREPARED = {
    "drop-in": lambda: DataLoader(Rows(), 2, shuffle=True, num_workers=1, collate_fn=collate),
    "streaming": lambda: DataLoader(streaming(), 2, num_workers=1, collate_fn=collate),
    "iterable": lambda: DataLoader(Stream(), 2, num_workers=2, collate_fn=collate),
    "lanes": lambda: Loader(in_lanes(), 1, start_method="fork"),
}


def accelerated(name, step=None):
    torch.manual_seed(RANK + 10 * (step or 0))
    accelerator, seen = accelerate.Accelerator(cpu=True), []
    loader = mploader.hf.prepare(accelerator, PREPARED[name]())
    if step is not None:
        accelerator.load_state(f"{name}/{step}")
    for _ in range(loader.epoch, 2):
        labels, ends = [], []
        for batch in loader:
            seen.append([batch["input_ids"].tolist()])
            labels += accelerator.gather_for_metrics(batch["labels"]).tolist()
            ends.append(accelerator.gradient_state.end_of_dataloader)
            if step is None:
                accelerator.save_state(f"{name}/{len(seen)}")
        assert step or (sorted(labels) == list(range(ROWS)) and ends.index(True) == len(ends) - 1)
        torch.rand(1)
    accelerator.wait_for_everyone()
    return seen


def through_torch_checkpoints(name):
    """Into a loader that has not run, from the first and the last step of an epoch."""
    torch.manual_seed(RANK)
    accelerator, seen, saved_at = accelerate.Accelerator(cpu=True), [], []
    loader = mploader.hf.prepare(accelerator, PREPARED[name]())
    for epoch in range(2):
        for batch in loader:
            seen.append(batch["input_ids"].tolist())
            if epoch == 0 and (len(seen) == 1 or loader.end_of_dataloader):
                saved_at.append(len(seen))
                dcp.save({"loader": loader}, checkpoint_id=f"dcp/{name}/{len(saved_at)}")
    for number, step in enumerate(saved_at, 1):
        torch.manual_seed(RANK + 10)
        loader = mploader.hf.prepare(accelerator, PREPARED[name]())
        dcp.load({"loader": loader}, checkpoint_id=f"dcp/{name}/{number}")
        rest = [batch["input_ids"].tolist() for _ in range(loader.epoch, 2) for batch in loader]
        assert rest == seen[step:], (name, step)


def with_a_rank_at_its_end():
    """Rank 1 has had its last batch, and rank 0 has one to come."""
    made = lambda: Loader(Dataset.range(3).batch(1), 0, remainder="keep")
    accelerator = accelerate.Accelerator(cpu=True)
    loader, resumed = (mploader.hf.prepare(accelerator, made()) for _ in range(2))
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert list(map(int, resumed)) == list(map(int, batches)) == [[2], []][RANK]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, input_ids, labels):
        if self.training:
            self.seen.append(input_ids.tolist())
        return {
            "loss": (self.weight * labels).mean(),
            "logits": input_ids[:, 0] + torch.rand(1) * 0,
        }


class Steps(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, *_, model, **__):
        self.seen.append(model.seen.copy())
        model.seen.clear()


GROUPED = {"train_sampling_strategy": "group_by_length", "eval_strategy": "epoch"}
TRAINED = {
    "map-style": (lambda: numbers().map(lambda row: row_of(row["labels"])), {}),
    "torch, grouped": (Rows, GROUPED | {"gradient_accumulation_steps": 2}),
    "streaming": (streaming, {"max_steps": 7}),
    "streaming, shuffled": (lambda: streaming().shuffle(1, buffer_size=3), {"max_steps": 7}),
    "pipeline": (pipeline, {}),
    "pipeline, grouped": (pipeline, GROUPED),
    "lanes": (in_lanes, {"max_steps": 5, "gradient_accumulation_steps": 2}),
}


def trainer_for(name, kind=mploader.hf.Trainer, **more):
    make, options = TRAINED[name]
    arguments = {
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 2,
        "dataloader_num_workers": 1,
        "dataloader_pin_memory": False,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments(f"trained {name}", **arguments | options | more)
    batched = {"batched": True} if name == "lanes" else {}
    trainer = kind(Model(), arguments, collate, make(), make(), callbacks=[Steps()], **batched)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trained(trainer, step=None):
    trainer.train(step and f"{trainer.args.output_dir}/checkpoint-{step}")
    trainer.accelerator.wait_for_everyone()
    return trainer.pop_callback(Steps).seen


def check_trainer(name):
    trainer = trainer_for(name, save_strategy="steps", save_steps=1)
    whole, reads = counting_reads(trained, trainer)
    output = trainer.predict(TRAINED[name][0]())
    assert (
        sorted(output.label_ids) == list(range(ROWS))
        and (output.predictions == output.label_ids).all()
    )
    if name in ("pipeline", "lanes"):  # Elsewhere, rows that pad a batch are in its mean.
        mean = output.metrics["test_loss"] / trainer.model.weight.item()
        assert mean == pytest.approx((ROWS - 1) / 2)
    if name == "pipeline":
        with pytest.raises(CheckpointError, match="gradient_accumulation_steps"):
            trained(trainer_for(name, gradient_accumulation_steps=2), 1)
    if name == "map-style":
        numbers_in = lambda steps: [row[0] for step in steps for batch in step for row in batch]
        assert numbers_in(trained(trainer_for(name, transformers.Trainer))) == numbers_in(whole)
    may_skip = name in (
        "map-style",
        "torch, grouped",
        "streaming, shuffled",
        "pipeline, grouped",
        "lanes",
    )
    resume = lambda step: trained(trainer_for(name), step)
    check_resumes(f"Trainer: {name}", whole, reads, resume, len(whole) - 1, may_skip)


def check_accelerate(name):
    whole, reads = counting_reads(accelerated, name)
    resume = lambda step: accelerated(name, step)
    may_skip = name in ("iterable", "lanes")
    check_resumes(f"Accelerate: {name}", whole, reads, resume, len(whole), may_skip)


def check_a_loader_without_a_rank():
    with pytest.raises(Error, match=r"mploader\.hf\.prepare"):
        iter(Loader(Dataset.range(4), 0))
    accelerator = accelerate.Accelerator(cpu=True)
    for remainder, count in [(None, 3), ("drop", 2)]:
        loader = Loader(Dataset.range(5), 0, remainder=remainder)
        assert len(list(mploader.hf.prepare(accelerator, loader))) == count


def check_packed_rows():
    """One rank gets a filler in the evaluation, which must not count."""
    model, dataset = language_models.model_of(), language_models.batches(4, varlen=True)
    count, wanted = len(list(dataset)), language_models.mean_loss(model).item()
    assert count % SIZE
    trainer = language_models.trainer_of(model, dataset)
    assert trainer.evaluate(dataset)["eval_loss"] == pytest.approx(wanted, rel=1e-5)
    twice = language_models.trainer_of(
        model, dataset.repeat(SIZE), gradient_accumulation_steps=count
    )
    assert twice.train().training_loss == pytest.approx(wanted, rel=1e-5)


if __name__ == "__main__":
    datasets.disable_progress_bars()
    accelerate.PartialState(cpu=True)
    with check("a loader without a rank"):
        check_a_loader_without_a_rank()
    for name in PREPARED:
        with check(f"Accelerate, {name}"):
            check_accelerate(name)
    with check("Accelerate, through torch.distributed.checkpoint"):
        for name in PREPARED:
            through_torch_checkpoints(name)
    with check("Accelerate, with a rank at its end"):
        with_a_rank_at_its_end()
    for name in TRAINED:
        with check(f"Trainer, {name}"):
            check_trainer(name)
    with check("Trainer, packed rows"):
        check_packed_rows()
