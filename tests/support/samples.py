"""Small files in each format, written by that format's own tool, and what they should read as."""

import csv
import json
import subprocess
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from mploader import Dataset, parse_example
from support import python

COUNT = 300
TEXTS = [f"line {i} é\u2028" + "x" * (i % 50) for i in range(COUNT)]

WRITE_WITH_TENSORFLOW = """
import sys
import tensorflow as tf
Feature, count = tf.train.Feature, int(sys.argv[2])
for suffix, options in [("", ""), (".gz", "GZIP")]:
    with tf.io.TFRecordWriter(sys.argv[1] + suffix, options) as writer:
        for i in range(count):
            features = {
                "ids": Feature(int64_list=tf.train.Int64List(value=[i, -i, 2**63 - 1][: i % 4])),
                "score": Feature(float_list=tf.train.FloatList(value=[i / 2])),
                "name": Feature(bytes_list=tf.train.BytesList(value=[b"%d\\0" % i, b""])),
            }
            example = tf.train.Example(features=tf.train.Features(feature=features))
            writer.write(example.SerializeToString())
"""

WRITE_WITH_WEBDATASET = """
import sys
import webdataset
with open(sys.argv[1], "wb") as file, webdataset.TarWriter(file) as writer:
    for i in range(int(sys.argv[2])):
        writer.write({"__key__": f"s{i:03}", "cls": i, "txt": "x" * i})
"""


class Sample(NamedTuple):
    name: str
    source: object
    expected: list


def _tfrecord(paths, **options):
    return Dataset.from_tfrecord(paths, **options).map(parse_example)


def _long_key(i):
    return f"{'deep/' * 30}v1.0/é{i:03}"


ROWS = [{"n": i, "text": f'say "{i}",\r\nagain' if i % 3 else ""} for i in range(COUNT)]
GNU_TAR = [{"__key__": _long_key(i), "a.json": b"%d" % i, "png": bytes(i)} for i in range(COUNT)]

SAMPLES = [
    Sample("a.txt", Dataset.from_text, TEXTS),
    Sample("a.jsonl", Dataset.from_jsonl, [{f"k{i % 2}": [i, None]} for i in range(COUNT)]),
    Sample("a.csv", lambda p, **o: Dataset.from_csv(p, {"n": int, "text": str}, **o), ROWS),
    Sample("a.parquet", Dataset.from_parquet, ROWS),
    Sample(
        "a.tfrecord",
        _tfrecord,
        [
            {"ids": [i, -i, 2**63 - 1][: i % 4], "score": [i / 2], "name": [b"%d\0" % i, b""]}
            for i in range(COUNT)
        ],
    ),
    Sample(
        "a.tar",
        Dataset.from_tar,
        [{"__key__": f"s{i:03}", "cls": b"%d" % i, "txt": b"x" * i} for i in range(COUNT)],
    ),
    Sample("gnu.tar", Dataset.from_tar, GNU_TAR),
    Sample("pax.tar", Dataset.from_tar, GNU_TAR),
    Sample("a.npy", Dataset.from_npy, np.arange(COUNT * 6).reshape(COUNT, 2, 3).tolist()),
    Sample(
        "images",
        Dataset.from_image_folder,
        [{"image": [[[i, i, i]] * 3] * 2, "label": i // 10} for i in range(30)],
    ),
]
BY_NAME = {sample.name: sample for sample in SAMPLES}


def write_all(folder):
    (folder / "a.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    (folder / "a.jsonl").write_text("\n\n".join(map(json.dumps, BY_NAME["a.jsonl"].expected)))
    with open(folder / "a.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["n", "text"])
        writer.writeheader()
        writer.writerows(ROWS)
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "a.parquet", row_group_size=70)
    python("-c", WRITE_WITH_TENSORFLOW, folder / "a.tfrecord", COUNT)
    python("-c", WRITE_WITH_WEBDATASET, folder / "a.tar", COUNT)
    for sample in GNU_TAR:
        for extension, stored in [("a.json", "a.json"), ("png", "PNG")]:
            path = folder / "members" / f"{sample['__key__']}.{stored}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(sample[extension])
    for kind in ("gnu", "pax"):
        command = ["tar", f"--format={kind}", "--sort=name", "-cf", f"../{kind}.tar", "deep"]
        subprocess.run(command, cwd=folder / "members", check=True)
    np.save(folder / "a.npy", np.array(BY_NAME["a.npy"].expected, np.int32))
    for i in range(30):
        path = (
            folder
            / "images"
            / ["Zebra", "ant", "bee"][i // 10]
            / f"{i:02}.{['png', 'PNG', 'bmp'][i % 3]}"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (3, 2), i).save(path)
    (folder / "images" / ".cache").mkdir()
    for junk in [".cache/0.png", "ant/._10.png", "ant/notes.txt"]:
        (folder / "images" / junk).write_text("junk")
    for name in ["a.txt", "a.jsonl", "a.csv", "a.tar", "a.npy"]:
        subprocess.run(["gzip", "--keep", folder / name], check=True)
