"""Small files of every format that hold given numbers, and the sources that give those back."""

import gzip
import io
import struct
import tarfile

import google_crc32c
import numpy as np

from mploader import Dataset


def _masked(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _tfrecord(texts):
    heads = [struct.pack("<Q", len(text)) for text in texts]
    return b"".join(h + _masked(h) + text + _masked(text) for h, text in zip(heads, texts))


def _tar(texts):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for index, text in enumerate(texts):
            member = tarfile.TarInfo(f"{index}.n")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text))
    return file.getvalue()


def _npy(texts):
    np.save(file := io.BytesIO(), np.array(texts))
    return file.getvalue()


def _parquet(texts):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"n": texts})
    pq.write_table(table, file := io.BytesIO(), compression=None, write_statistics=False)
    return file.getvalue()


def _arrow(texts):
    import pyarrow as pa

    table = pa.table({"n": texts})
    with pa.ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 1000)
    return file.getvalue()


def _lines(texts):
    return b"".join(text + b"\n" for text in texts)


FORMATS = {
    "txt": (_lines, Dataset.from_text),
    "txt.gz": (lambda texts: gzip.compress(_lines(texts), 0, mtime=0), Dataset.from_text),
    "jsonl": (lambda texts: _lines(b'"%b"' % text for text in texts), Dataset.from_jsonl),
    "csv": (lambda texts: _lines([b"n", *texts]), Dataset.from_csv),
    "tfrecord": (_tfrecord, Dataset.from_tfrecord),
    "tar": (_tar, Dataset.from_tar),
    "npy": (_npy, Dataset.from_npy),
    "parquet": (_parquet, Dataset.from_parquet),
    "arrow": (_arrow, Dataset.from_arrow),
}
INDEXED = {"npy", "arrow"}
"""Those that are never streams."""


def write_shard(path, numbers, width=8):
    """Files of as many numbers have the same size."""
    encode, _ = FORMATS[path.name.partition(".")[2]]
    path.write_bytes(encode([b"%0*d" % (width, number) for number in numbers]))
    return path


def write_shards(folder, suffix, count, rows=10, width=8):
    return [
        write_shard(folder / f"{index:04}.{suffix}", range(index * rows, (index + 1) * rows), width)
        for index in range(count)
    ]


def source(suffix):
    return FORMATS[suffix][1]


def number(element):
    return int((element["n"] if isinstance(element, dict) else element)[-18:])
