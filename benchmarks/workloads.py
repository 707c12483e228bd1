"""The work. Every loader is given the same functions from here."""

import functools
import io
import random
import sysconfig
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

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
    look_ahead: int = 8
    """Batches a worker, for the peers' tuned runs."""
    on_gpu: bool = False
    share: float = 1.0

    def part(self, share):
        unit = self.batch or 1
        count = self.count if share == 1 else int(self.count * share) // unit * unit
        return replace(self, count=count, share=share)


_PIXELS = np.random.default_rng(0).random((4, 3, 224, 224), np.float32)
_PIXELS.flags.writeable = False  # Or mploader would copy what the function goes on holding.
IMAGES = list(_PIXELS)
ROWS = np.random.default_rng(1).random((1024, 32), np.float32)


def big(index):
    return IMAGES[index % 4]


def small(index):
    return {"x": ROWS[index % 1024] * 2, "y": index}


def make_photos():
    """Cuts 500x375 JPEG files from the two photographs that come with scikit-learn."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    DATA.mkdir(parents=True, exist_ok=True)
    rng, originals = random.Random(0), load_sample_images().images
    for number in range(PHOTOS):
        top, left = rng.randrange(427 - 375), rng.randrange(640 - 500)
        pixels = originals[number % 2][top : top + 375, left : left + 500]
        Image.fromarray(pixels).save(DATA / f"{number}.jpg", quality=90)


def jpeg(index):
    from PIL import Image

    image = Image.open(io.BytesIO((DATA / f"{index % PHOTOS}.jpg").read_bytes())).convert("RGB")
    left = int(index) * 7 % 125
    image = image.crop((left, 0, left + 375, 375)).resize((224, 224), Image.Resampling.BILINEAR)
    return np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C") / 255


@functools.cache
def source_files(work):
    root = Path(sysconfig.get_path("stdlib"))
    tops = [top for top in root.iterdir() if top.name != "site-packages"]
    paths = [*root.glob("*.py"), *(path for top in tops for path in top.rglob("*.py"))]
    return sorted(map(str, paths))[:: round(1 / work.share)]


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
def table(work):
    rng = np.random.default_rng(2)
    return rng.random((work.count, 64), np.float32), rng.integers(0, 10, work.count)


SKEW = np.where(np.random.default_rng(3).random(32_000) < 0.01, 0.2, 0.002)


def skew(index):
    time.sleep(SKEW[index])
    return int(index)


def wide(index):
    time.sleep(0.005)
    return int(index)


def is_kept(row):
    return row["y"] % 10 != 0


def scale(batch):
    return batch | {"x": batch["x"] - 1}


SHARD, BUFFER = 1000, 10_000


def read_shard(number):
    for row in range(SHARD):
        yield np.full((224, 224, 3), (number * 7 + row) % 256, np.uint8)


def flip(image):
    return image[::-1]


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("big", "map", 64 * 200, 64, big),
        Workload("small", "map", 256 * 2000, 256, small),
        Workload("single", "map", 500_000, None, small),
        Workload("jpeg", "map", 64 * 20, 64, jpeg),
        Workload("text", "text", 0, 256),
        Workload("table", "table", 1_000_000, 1024),
        Workload(
            "skew", "map", len(SKEW), 8, skew, workers=16, ideal=16 / SKEW.mean(), look_ahead=32
        ),
        Workload("wide", "map", 8 * 64 * 120, 8, wide, workers=64, ideal=64 / 0.005),
        Workload("regroup", "regroup", 256 * 2000, 256, small),
        Workload("shuffled", "shuffled", 16 * SHARD, 64, flip),
        Workload("step", "map", 256 * 150, 256, small, step_seconds=0.01),
        Workload("cuda", "map", 64 * 200, 64, big, on_gpu=True),
    ]
}
