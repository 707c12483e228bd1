"""The work. Every loader is given the same functions from here."""

import functools
import io
import random
import sysconfig
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

DATA = Path(__file__).parent.parent / "build" / "benchmark-data"
PHOTOS = 256


@dataclass(frozen=True)
class Workload:
    """`shape` says how a loader should arrange the functions; most are "map" and then batch."""

    name: str
    shape: str
    count: int
    batch: int | None
    fn: Callable | None = None
    workers: int = 2
    step_seconds: float = 0.0
    """How long the consumer holds the GIL after each batch."""
    ideal: float | None = None
    """Elements a second, if no time were lost."""


IMAGES = list(np.random.default_rng(0).random((4, 3, 224, 224), np.float32))
ROWS = np.random.default_rng(1).random((1024, 32), np.float32)


def big(index):
    return IMAGES[index % 4]


def small(index):
    return {"x": ROWS[index % 1024] * 2, "y": index}


def make_photos():
    """Cuts 500x375 JPEG files from the two photographs that come with scikit-learn."""
    from sklearn.datasets import load_sample_images

    DATA.mkdir(parents=True, exist_ok=True)
    rng, originals = random.Random(0), load_sample_images().images
    for number in range(PHOTOS):
        top, left = rng.randrange(427 - 375), rng.randrange(640 - 500)
        pixels = originals[number % 2][top : top + 375, left : left + 500]
        Image.fromarray(pixels).save(DATA / f"{number}.jpg", quality=90)


def jpeg(index):
    image = Image.open(io.BytesIO((DATA / f"{index % PHOTOS}.jpg").read_bytes())).convert("RGB")
    left = int(index) * 7 % 125
    image = image.crop((left, 0, left + 375, 375)).resize((224, 224), Image.Resampling.BILINEAR)
    return np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C") / 255


@functools.cache
def source_files():
    root = Path(sysconfig.get_path("stdlib"))
    paths = [path for path in root.rglob("*.py") if "site-packages" not in path.parts]
    return sorted(map(str, paths))


def lines(path):
    return Path(path).read_text(encoding="utf-8", errors="replace").splitlines()


def not_blank(line):
    return bool(line.strip())


def words(line):
    return np.array(
        [zlib.crc32(word.encode()) % 50_000 + 1 for word in line.split()[:32]], np.int32
    )


def pad(rows):
    batch = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for out, row in zip(batch, rows, strict=True):
        out[: len(row)] = row
    return batch


@functools.cache
def table():
    rng = np.random.default_rng(2)
    return rng.random((1_000_000, 64), np.float32), rng.integers(0, 10, 1_000_000)


SKEW = np.where(np.random.default_rng(3).random(32_000) < 0.01, 0.2, 0.002)


def skew(index):
    time.sleep(SKEW[index])
    return int(index)


def wide(index):
    time.sleep(0.005)
    return int(index)


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("big", "map", 64 * 300, 64, big),
        Workload("small", "map", 256 * 2000, 256, small),
        Workload("single", "map", 500_000, None, small),
        Workload("jpeg", "map", 64 * 40, 64, jpeg),
        Workload("text", "text", 0, 256),
        Workload("table", "table", 1_000_000, 1024),
        Workload("skew", "map", len(SKEW), 8, skew, workers=16, ideal=16 / SKEW.mean()),
        Workload("wide", "map", 64_000, 8, wide, workers=64, ideal=64 / 0.005),
    ]
}
