"""Trains a small classifier from class folders: split, balanced, augmented, and exactly evaluated.

    python examples/train_images.py --write pictures
    torchrun --nproc-per-node 2 examples/train_images.py pictures

The first command draws made-up pictures, few of one class, and corrupts some. Needs torch and `.[images]`.
The ranks train on the CPU. On GPUs, each must first call `torch.cuda.set_device`; see docs/gpus.md.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

from mploader import Dataset, Loader, SourceError, vision

CROP, CENTER = (
    vision.RandomResizedCrop(24, scale=(0.4, 1), flip=True),
    vision.CenterCrop(24, resize=28),
)


def write_pictures(folder):
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:48, :64]
    for name, count, wave in [("rows", 300, y), ("columns", 150, x), ("plain", 31, 0 * x)]:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pattern = np.sin(wave / rng.uniform(1.5, 3))[..., None] * 60 + rng.uniform(70, 180, 3)
            path = folder / name / f"{number}.jpg"
            Image.fromarray(pattern.astype(np.uint8)).save(path)
            if number % 40 == 7:
                path.write_bytes(path.read_bytes()[:200])


def for_training(path, label, rng):
    return CROP(Path(path).read_bytes(), rng), label


def for_testing(path, label):
    """A corrupt file counts for nothing. To put another in its place would count that one twice."""
    try:
        return CENTER(Path(path).read_bytes()), label
    except SourceError:
        return np.zeros((24, 24, 3), np.uint8), -1


def main(folder):
    dist.init_process_group("gloo")
    paths, labels, classes = vision.find_images(folder)
    train, test = Dataset.from_tensor_slices((paths, labels)).split([0.8, 0.2])
    train_labels = np.array([label for _, label in train])
    balanced = train.weighted_sample(1 / np.bincount(train_labels)[train_labels])
    batches = balanced.random_map(for_training).ignore_errors(replace=True).batch(16)

    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Sequential(
        nn.Conv2d(3, 16, 5),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, len(classes)),
    )
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    def inputs(images):
        values = images.permute(0, 3, 1, 2) / 64
        return values - values.mean((2, 3), keepdim=True)

    with Loader(batches, output="torch", distributed=True) as loader:
        for _ in range(5):
            for images, targets in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs(images)), targets).backward()
                optimizer.step()

    totals = torch.zeros(3, dtype=torch.int64)
    batches = test.map(for_testing).batch(20)
    with (
        Loader(batches, output="torch", distributed=True, remainder="pad") as loader,
        torch.no_grad(),
    ):
        for images, targets in loader:
            right = model(inputs(images)).argmax(1) == targets
            if not loader.padding:
                totals += torch.stack([right.sum(), (targets >= 0).sum(), (targets < 0).sum()])
    dist.all_reduce(totals)
    if dist.get_rank() == 0:
        print("{} right of {}, and {} corrupt".format(*totals.tolist()))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true", help="Only draw the pictures.")
    options = parser.parse_args()
    (write_pictures if options.write else main)(options.folder)
