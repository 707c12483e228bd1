"""Writes the files of `fixtures/` that are missing: `python tests/compatibility/make_fixtures.py`.

Other versions of these libraries write other bytes, so a file that exists is never written again.
"""

import bz2
import gzip
import io
import json
import lzma
import sys
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from compatibility import inputs


def zstd(data):
    if sys.version_info >= (3, 14):
        from compression.zstd import compress
    else:
        from backports.zstd import compress
    return compress(data)


def zipped(data):
    with zipfile.ZipFile(result := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("rows.csv"), data, zipfile.ZIP_DEFLATED)
    return result.getvalue()


def parquet(numbers, group_rows):
    rows = [{"n": n, "text": inputs.filler(n, 8), "ids": [n % 9] * (n % 3)} for n in numbers]
    pq.write_table(
        pa.Table.from_pylist(rows),
        result := io.BytesIO(),
        row_group_size=group_rows,
        compression="gzip",
        store_schema=False,
        write_statistics=False,
    )
    return result.getvalue()


def scores():
    """Statistics say that some row groups hold nothing but 1, though each has a NaN too."""
    numbers = range(40_000, 40_200)
    score = [float("nan") if n % 5 == 0 else float(n // 20 % 3) for n in numbers]
    table = pa.table({"n": numbers, "score": score})
    pq.write_table(table, result := io.BytesIO(), row_group_size=20, store_schema=False)
    return result.getvalue()


def arrow(numbers, new_writer, **options):
    table = pa.Table.from_pylist([{"n": n, "text": inputs.filler(n, 1)} for n in numbers])
    options = pa.ipc.IpcWriteOptions(**options)
    with new_writer(result := io.BytesIO(), table.schema, options=options) as writer:
        writer.write_table(table, 50)
    return result.getvalue()


def png(number):
    Image.new("RGB", (3, 2), (number, 2 * number, 7)).save(result := io.BytesIO(), "png")
    return result.getvalue()


def fixtures():
    for stem, shape in inputs.MEDIUM.items():
        for suffix, writer in inputs.WRITERS.items():
            yield f"{stem}.{suffix}.gz", gzip.compress(writer(*shape), mtime=0)
        yield f"{stem}.jsonl.zst", zstd(inputs.jsonl(*shape))
        yield f"{stem}.txt.bz2", bz2.compress(inputs.text(*shape))
        yield f"{stem}.tar.xz", lzma.compress(inputs.tar(*shape))
        yield f"{stem}.csv.zip", zipped(inputs.csv(*shape))
        yield f"{stem}.parquet", parquet(shape[0], 100)
    for stem, (numbers, _) in inputs.SMALL.items():
        yield f"{stem}.parquet", parquet(numbers, 70)
    yield "large-0.parquet", parquet(range(30_000, 32_000), 1200)
    yield "scores.parquet", scores()
    names = [f"data-0000{number}-of-00002.arrow" for number in range(2)]
    for name, numbers in zip(names, [range(130), range(500, 610)]):
        yield f"saved-arrow/{name}", arrow(numbers, pa.ipc.new_stream)
    state = {"_data_files": [{"filename": name} for name in names]}
    yield "saved-arrow/state.json", json.dumps(state).encode()
    yield "saved-arrow/dataset_info.json", b"{}"
    yield "packed.feather", arrow(range(120), pa.ipc.new_file, compression="zstd")
    for number in range(8):
        yield f"few-images/{['Zebra', 'ant', 'bee'][number % 3]}/{number}.png", png(number)


if __name__ == "__main__":
    for name, data in fixtures():
        path = inputs.FIXTURES / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
