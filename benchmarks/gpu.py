"""Real models on a GPU: how fast they train beside each loader, and on batches that are already there."""

import argparse
import sys
import time
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torchvision
from torch import nn
from torch.utils import data
from torchvision.transforms import v2

from benchmarks.jobs import images, tokens
from benchmarks.loaders import plain
from benchmarks.report import markdown
from benchmarks.workloads import make_photos
from mploader import Dataset, Loader, vision

IMAGES = 128
WARM_STEPS, STEPS, RUNS = 24, 96, 3


def on_gpu(dataset, workers):
    return Loader(dataset, workers, output="torch", device="cuda")


def our_images(workers):
    crop = vision.RandomResizedCrop(images.SIDE, flip=True)
    rows = Dataset.from_image_folder(images.root("imagenet"), decode=False).shuffle().repeat()
    cropped = rows.random_map(lambda row, rng: (crop(row["image"], rng), row["label"]))
    return on_gpu(cropped.batch(IMAGES), workers)


def torch_images(workers, **options):
    """One long epoch of bytes, which the GPU turns into floats."""
    folder = torchvision.datasets.ImageFolder(images.root("imagenet"), **options)
    sampler = data.RandomSampler(folder, num_samples=100 * len(folder))
    loader = data.DataLoader(folder, IMAGES, sampler=sampler, num_workers=workers, pin_memory=True)
    return ([part.cuda(non_blocking=True) for part in batch] for batch in loader)


def with_torchvision(workers):
    crop = v2.Compose([v2.RandomResizedCrop(images.SIDE), v2.RandomHorizontalFlip()])
    decode = partial(torchvision.io.decode_image, mode="RGB")
    return torch_images(workers, loader=decode, transform=lambda x: crop(x).permute(1, 2, 0))


def with_our_decoder(workers):
    crop, rng = vision.RandomResizedCrop(images.SIDE, flip=True), np.random.default_rng(0)
    return torch_images(workers, loader=lambda path: crop(Path(path).read_bytes(), rng))


def our_tokens(workers):
    source = Dataset.from_jsonl(tokens.corpus(1)).repeat()
    return on_gpu(tokens.batches(source).lanes(tokens.LANES), workers)


def torch_tokens(workers):
    class Own(data.IterableDataset):
        def __iter__(self):
            own = tokens.corpus(1)[data.get_worker_info().id :: workers]
            return map(np.stack, plain.batches(tokens.by_hand(cycle(own)), 16))

    loader = data.DataLoader(Own(), None, num_workers=workers, pin_memory=True)
    groups = (group.cuda(non_blocking=True) for group in loader)
    return ({"tokens": batch} for batch in chain.from_iterable(groups))


def resnet(make):
    model = make().cuda().to(memory_format=torch.channels_last)

    def loss_of(batch):
        return nn.functional.cross_entropy(model(batch[0].permute(0, 3, 1, 2) / 255), batch[1])

    return model, loss_of


def gpt():
    """The size of GPT-2: 124 million weights."""
    layer = nn.TransformerEncoderLayer(768, 12, 3072, 0, "gelu", batch_first=True, norm_first=True)
    body = nn.TransformerEncoder(layer, 12, nn.LayerNorm(768), enable_nested_tensor=False)
    table = nn.Embedding(50_304, 768)
    nn.init.normal_(table.weight, std=0.02)
    mask = nn.Transformer.generate_square_subsequent_mask(tokens.LENGTH, "cuda")

    def loss_of(batch):
        ids = batch["tokens"].long()
        logits = body(table(ids), mask, is_causal=True) @ table.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())

    return nn.ModuleList([body, table]).cuda(), loss_of


FOR_IMAGES = {
    "mploader": our_images,
    "torch, with torchvision": with_torchvision,
    "torch, with mploader's decoder": with_our_decoder,
}
FOR_TOKENS = {"mploader": our_tokens, "torch, sending 16 batches at once": torch_tokens}
CASES = [
    ("ResNet-50", partial(resnet, torchvision.models.resnet50), IMAGES, FOR_IMAGES, 1),
    ("ResNet-18", partial(resnet, torchvision.models.resnet18), IMAGES, FOR_IMAGES, 1),
    ("GPT", gpt, tokens.BATCH * tokens.LENGTH, FOR_TOKENS, 1 / 3),
]
"""With the elements in a batch, the loaders, and the share of the workers that they get."""


def steps_a_second(batches, loss_of, optimizer):
    """Each run has a new loader, so that none starts with batches in hand."""
    for step, batch in enumerate(islice(batches, WARM_STEPS + STEPS)):
        if step == WARM_STEPS:
            torch.cuda.synchronize()
            began = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.cuda.synchronize()
    return STEPS / (time.perf_counter() - began)


def rows_of(name, make_model, count, loaders, workers):
    model, loss_of = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    ready = list(islice(loaders["mploader"](workers), 8))
    loaders = {"None: batches on the GPU": lambda _: cycle(ready)} | loaders
    rates = {loader: [] for loader in loaders}
    for loader in [*loaders] * RUNS:
        rates[loader].append(count * steps_a_second(loaders[loader](workers), loss_of, optimizer))
        print(f"{name}, {loader}: {rates[loader][-1]:,.0f}", file=sys.stderr)
    limit = median(next(iter(rates.values())))
    for loader, runs in rates.items():
        figures = f"{median(runs):,.0f}", f"{min(runs):,.0f} to {max(runs):,.0f}"
        yield [name, loader, str(workers), *figures, f"{median(runs) / limit:.1%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=6, help="for images; a third for tokens")
    workers = parser.parse_args().workers
    make_photos()
    torch.backends.cudnn.benchmark = True
    rows = [row for *case, share in CASES for row in rows_of(*case, max(1, round(workers * share)))]
    headers = ["Model", "Loader", "Workers", "Images or tokens a second", "Range", "Of the limit"]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(markdown(headers, rows, 2))


if __name__ == "__main__":
    main()
