import gzip
import io
import json
import random
import struct
import tarfile

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mploader.io.remote import retries
from remote.bucket import Bucket
from support.server import Server


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    """Forked workers inherit these."""
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(retries, "_LONGEST_WAIT_SECONDS", 0.02)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    # Even with no credentials, gcsfs would look for Google's metadata server, and use gRPC.
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "true")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    monkeypatch.delenv("MPLOADER_CACHE_DIR", raising=False)


def framed(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """Four files of each format, most with two blocks of 2 MiB."""
    folder, rng = tmp_path_factory.mktemp("shards"), random.Random(0)
    for shard in range(4):
        texts = [rng.randbytes(2000).hex() for _ in range(800)]
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
        (folder / f"{shard}.jsonl").write_bytes(lines)
        (folder / f"{shard}.gz").write_bytes(gzip.compress(lines, 1))
        (folder / f"{shard}.csv").write_text(
            "n,text\n" + "".join(f"{shard},{text}\n" for text in texts)
        )
        records = (framed(struct.pack("<Q", len(text))) + framed(text.encode()) for text in texts)
        (folder / f"{shard}.tfrecord").write_bytes(b"".join(records))
        table = pa.table({"n": range(800), "text": texts, "other": texts})
        pq.write_table(
            table, folder / f"{shard}.parquet", row_group_size=200, write_statistics=False
        )
        np.save(
            folder / f"{shard}.npy",
            np.frombuffer(rng.randbytes(40 * 40_000), np.uint8).reshape(40, -1),
        )
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for key, text in enumerate(texts):
                member = tarfile.TarInfo(f"{shard}-{key}.txt")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        (folder / "images" / str(shard)).mkdir(parents=True)
        for number in range(5):
            Image.frombytes("L", (99, 99), rng.randbytes(9801)).save(
                folder / "images" / str(shard) / f"{number}.png"
            )
    return folder


@pytest.fixture
def server(shards):
    with Server(shards) as server:
        yield server


@pytest.fixture
def bucket():
    with Bucket() as bucket:
        yield bucket


@pytest.fixture
def scratch(tmp_path):
    """A server of an empty folder."""
    (tmp_path / "served").mkdir()
    with Server(tmp_path / "served") as server:
        yield server
