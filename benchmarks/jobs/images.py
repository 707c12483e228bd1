"""imagenet and photos: JPEG files in class folders, cropped at random to 224, flipped and batched."""

import os
from functools import partial

import numpy as np

from benchmarks import workloads
from benchmarks.jobs.job import WORKERS, Job, epochs_of, folder_of

SIDE, BATCH, CLASSES = 224, 64, 8
COUNTS = {"imagenet": 6144, "photos": 256}


def large_photo(number, path):
    """12 megapixels: enlarged photographs side by side, with a sensor's noise."""
    from PIL import Image

    rng, photo = np.random.default_rng(number), Image.new("RGB", (4000, 3000))
    for place in range(16):
        tile = Image.open(workloads.DATA / f"{rng.integers(workloads.PHOTOS)}.jpg").resize(
            (1000, 750)
        )
        photo.paste(tile, (place % 4 * 1000, place // 4 * 750))
    noisy = np.asarray(photo) + rng.integers(-3, 4, (3000, 4000, 1), np.int16)
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(path, quality=90)


def root(name):
    def write(folder):
        originals = [workloads.DATA / f"{number}.jpg" for number in range(workloads.PHOTOS)]
        if name == "photos":
            originals = [workloads.DATA / f"large-{number}.jpg" for number in range(8)]
            for number, path in enumerate(originals):
                large_photo(number, path)
        for number in range(COUNTS[name]):
            (folder / str(number % CLASSES)).mkdir(exist_ok=True)
            os.link(
                originals[number % len(originals)], folder / str(number % CLASSES) / f"{number}.jpg"
            )

    return folder_of(name, write)


def ours(name):
    from mploader import Dataset, vision

    crop = vision.RandomResizedCrop(SIDE, flip=True)
    rows = Dataset.from_image_folder(root(name), decode=False).shuffle()
    return epochs_of(
        rows.random_map(lambda row, rng: (crop(row["image"], rng), row["label"])).batch(BATCH)
    )


def with_tfdata(name):
    """With its fastest settings. Its resize has no filter against aliasing. AUTOTUNE leaves a core idle."""
    import tensorflow as tf

    def load(path, label):
        data = tf.io.read_file(path)
        begin, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(data),
            tf.zeros([0, 0, 4]),
            min_object_covered=0,
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        window = tf.concat([begin[:2], size[:2]], 0)
        image = tf.io.decode_and_crop_jpeg(
            data, window, 3, fancy_upscaling=False, dct_method="INTEGER_FAST"
        )
        image = tf.cast(tf.image.resize(image, (SIDE, SIDE)), tf.uint8)
        return tf.image.random_flip_left_right(image), label

    paths = sorted(root(name).glob("*/*.jpg"))
    rows = tf.data.Dataset.from_tensor_slices(
        (list(map(str, paths)), [int(path.parent.name) for path in paths])
    )
    batches = rows.shuffle(len(paths)).map(load, 2 * WORKERS).batch(BATCH)
    return batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator


def tally(batch):
    images, labels = batch
    assert images.dtype == np.uint8 and images.shape[1:] == (SIDE, SIDE, 3)
    return len(images), int(labels.sum())


JOBS = [
    Job(
        name,
        partial(root, name),
        {"mploader": partial(ours, name), "tf.data": partial(with_tfdata, name)},
        tally,
    )
    for name in COUNTS
]
