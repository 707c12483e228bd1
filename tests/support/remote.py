"""Sources over the files of the `shards` fixture, wherever those are."""

import hashlib

from mploader import Dataset, Loader
from support.values import exact

SOURCES = {
    "jsonl": Dataset.from_jsonl,
    "gz": Dataset.from_jsonl,
    "csv": Dataset.from_csv,
    "tfrecord": Dataset.from_tfrecord,
    "tar": Dataset.from_tar,
    "parquet": Dataset.from_parquet,
    "npy": Dataset.from_npy,
    "images": Dataset.from_image_folder,
}


def source(kind, server, scheme):
    name = kind if kind == "images" else f"*.{kind}"
    if scheme == "s3":
        return SOURCES[kind](f"s3://bucket/{name}", storage_options=server.s3_options)
    return SOURCES[kind](f"{server.url if scheme == 'http' else server.folder}/{name}")


def size_of(kind, server):
    return sum(
        path.stat().st_size
        for path in server.folder.glob("images/*/*" if kind == "images" else f"*.{kind}")
    )


def digests(elements):
    return [hashlib.md5(repr(exact(element)).encode()).digest() for element in elements]


def epoch(dataset, workers=0, **options):
    with Loader(dataset, workers, start_method="fork", **options) as loader:
        return digests(loader)
