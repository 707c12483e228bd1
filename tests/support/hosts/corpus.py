"""The soak's files, the pipelines over them, and a reading of them that does not use mploader."""

import gzip
import io
import json
import random
import tarfile
import zlib

from servers import WEB

from mploader import Dataset

LANES, FILES = 6, 36
REMOTE = "s3://corpus", WEB


def write(folder, seed):
    """The names have characters that a URL or a signature must escape."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = random.Random(seed)
    for kind in ("jsonl.gz", "parquet", "jsonl", "tar"):
        (folder / kind).mkdir(parents=True)
        for number in range(FILES):
            path = folder / kind / f"é +{number:03}.{kind}"
            rows = [
                {"id": f"{kind}-{number}-{row}", "text": rng.randbytes(rng.randrange(4000)).hex()}
                for row in range(rng.randrange(30, 70))
            ]
            if kind == "parquet":
                pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=25)
            elif kind == "tar":
                _write_tar(path, rows)
            else:
                lines = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
                path.write_bytes(gzip.compress(lines, 1) if kind == "jsonl.gz" else lines)


def _write_tar(path, rows):
    with tarfile.open(path, "w") as archive:
        for row in rows:
            member, data = tarfile.TarInfo(f"{row['id']}.json"), json.dumps(row).encode()
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def read_plainly(folder):
    import pyarrow.parquet as pq

    for path in folder.glob("*/*"):
        if path.suffix == ".parquet":
            yield from pq.read_table(path).to_pylist()
        elif path.suffix == ".tar":
            with tarfile.open(path) as archive:
                yield from (json.load(archive.extractfile(member)) for member in archive)
        else:
            with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
                yield from map(json.loads, lines)


def summary(row):
    return f"{row['id']} {zlib.crc32(row['text'].encode()):08x}"


def sources(s3, web):
    return [
        Dataset.from_jsonl(f"{s3}/jsonl.gz/*.gz").shuffle_blocks(2),
        Dataset.from_parquet(f"{s3}/parquet/").shuffle_blocks(2),
        Dataset.from_jsonl(f"{web}/jsonl/*.jsonl").shuffle_blocks(2),
        Dataset.from_tar(f"{web}/tar/*.tar").shuffle_blocks(2).map(_from_member),
    ]


def _from_member(sample):
    return json.loads(sample["json"])


def rows(s3, web, endless=False):
    return Dataset.sample_from_datasets(
        [each.repeat() if endless else each for each in sources(s3, web)]
    )


def batches(s3, web, endless):
    return rows(s3, web, endless).shuffle(20).batch(8).lanes(LANES)


def summaries(batch):
    pairs = zip(batch["id"], batch["text"], strict=True)
    return [summary({"id": name, "text": text}) for name, text in pairs]
