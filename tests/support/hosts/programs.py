"""The soak's programs of one process. `programs.py NAME ARGUMENT...` runs one on a host."""

import json
import os
import socket
import sys
import time
from pathlib import Path

import corpus
import fsspec
import tenacity

from mploader import Dataset, Loader, SourceError

STORE = "s3://corpus/stores/[v1]"
LISTED = 1100
"""S3 lists 1,000 objects to a page."""


def upload(folder):
    s3 = fsspec.filesystem("s3")

    @tenacity.retry(wait=tenacity.wait_fixed(1), stop=tenacity.stop_after_delay(300), reraise=True)
    def wait_for_the_server():
        s3.makedirs("corpus", exist_ok=True)
        s3.pipe("corpus/ready", b"yes" * 1000)

    wait_for_the_server()
    paths = [*Path(folder).glob("jsonl.gz/*"), *Path(folder).glob("parquet/*")]
    s3.pipe({f"corpus/{path.relative_to(folder)}": path.read_bytes() for path in paths})


def _refused(read, *words):
    try:
        read()
    except SourceError as error:
        assert all(word in str(error) for word in words), error
    else:
        raise AssertionError(f"there was no error that says {words}")


def untrusting():
    """Runs without the variables that name the soak's certificate authority."""
    _refused(lambda: Dataset.from_jsonl(f"{corpus.WEB}/jsonl/*"), "certificate", "SSL_CERT_FILE")
    _refused(lambda: Dataset.from_jsonl("s3://corpus/jsonl.gz/*"), "certificate", "AWS_CA_BUNDLE")


def objects(served):
    s3 = fsspec.filesystem("s3")
    lines = [f"{number:04}" for number in range(LISTED)]
    s3.pipe({f"corpus/many/{line}.txt": f"{line}\n".encode() for line in lines}, batch_size=16)
    s3.pipe({"corpus/many/empty.txt": b"", "corpus/many/below/other.txt": b"other\n"})
    listed = [path.rpartition("/")[2] for path in Dataset.list_files("s3://corpus/many/*.txt")]
    assert listed == [f"{name}.txt" for name in [*lines, "empty"]]
    assert list(iter(Dataset.from_text("s3://corpus/many/[1e]?[0p]*.txt"))) == lines[1000:1010]

    # The ETag of an object that was uploaded in parts is no checksum, and ranges span the parts.
    lines = [f"{number:0999}" for number in range(12_000)]
    s3.pipe_file("corpus/parts/0.txt", "\n".join(lines).encode(), chunksize=5 << 20)
    shuffled = Dataset.from_text("s3://corpus/parts/*.txt").shuffle_blocks()
    assert sorted(iter(shuffled)) == lines

    s3.pipe("corpus/replaced.txt", b"old\n")
    (page := Path(served, "replaced.txt")).write_text("old\n")
    os.utime(page, (0, 1e9))  # nginx makes its ETag of the size, and the time in whole seconds.
    datasets = [Dataset.from_text(f"{root}/replaced.txt") for root in corpus.REMOTE]
    s3.pipe("corpus/replaced.txt", b"new\n")
    page.write_text("new\n")
    for dataset in datasets:
        _refused(lambda dataset=dataset: list(iter(dataset)), "has changed")
    wrong = {"secret": "wrong", "key": "dummy"}
    _refused(lambda: Dataset.from_text("s3://corpus/many/*", storage_options=wrong), "403")


def _noted(row):
    """A line for each row shows how far `save` is."""
    print(row["id"], flush=True)
    return row


def save():
    corpus.rows(*corpus.REMOTE).sleep(1000).map(_noted).save(STORE, workers=0)


def load(notes):
    stored = Dataset.load(STORE)
    with Loader(stored, workers=1) as loader:
        in_order = list(map(corpus.summary, loader))
    with Loader(stored.shuffle_blocks(), workers=1, cache_dir="cache") as loader:
        assert sorted(map(corpus.summary, loader)) == sorted(in_order)
    names = [path.rpartition("/")[2] for path in fsspec.filesystem("s3").ls(STORE)]
    assert all(name.startswith(("part-", "manifest", ".content-key")) for name in names), names
    Path(notes).write_text(json.dumps(in_order))


def _with_host(batch):
    time.sleep(0.03)
    return {"records": corpus.summaries(batch), "host": socket.gethostname(), "batch": batch}


def on_ray(notes, address):
    import ray

    ray.init(address=f"{address}:6379", _node_ip_address=address)
    rows = corpus.rows(*corpus.REMOTE, endless=True)
    dataset = rows.shuffle(20).batch(8).map(_with_host).lanes(corpus.LANES)
    loader = Loader(dataset, workers=2, backend="ray", memory=4 << 20, cache_dir="cache")
    with loader, open(Path(notes, "0.jsonl"), "a", buffering=1) as lines:
        for position, each in enumerate(loader):
            assert corpus.summaries(each["batch"]) == each["records"]
            note = {"position": position, "records": each["records"], "host": each["host"]}
            print(json.dumps(note), file=lines)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
