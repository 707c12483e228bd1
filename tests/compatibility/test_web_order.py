"""States of format 2 over the files of a web server, whose names sort otherwise when they are escaped.

Running this file as a script, with the last release of that format on `PYTHONPATH`, records them.
"""

import json
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from mploader import Dataset, Loader
from support.server import Server

RECORD = Path(__file__).with_name("web.json")
NAMES = ["apple", "pear", "éclair"]


def images(url):
    rows = Dataset.from_image_folder(url, decode=False)
    return rows.map(lambda row: [row["image"].decode(), int(row["label"])])


CASES = {
    "text": lambda url: Dataset.from_text([f"{url}/pear.txt", f"{url}/*.txt", f"{url}/*.txt"]),
    "named": lambda url: Dataset.from_text(
        [f"{url}/pear.txt", f"{url}/%C3%A9clair.txt" if "://" in str(url) else url / "éclair.txt"]
    ),
    "shuffled": lambda url: Dataset.from_text(f"{url}/*.txt").shuffle(),
    "lanes": lambda url: Dataset.from_text(f"{url}/*.txt").shuffle_blocks().lanes(2),
    "csv": lambda url: Dataset.from_csv(f"{url}/*.csv").map(lambda row: list(row.values())),
    "npy": lambda url: Dataset.from_npy(f"{url}/*.npy").map(int),
    "tokens": lambda url: Dataset.from_tokens(f"{url}/*.npy", 1).map(lambda row: int(row[0])),
    "parquet": lambda url: Dataset.from_parquet(f"{url}/t/").map(lambda row: row["k"]),
    "list_files": lambda url: Dataset.list_files(f"{url}/*.txt").flat_map(Dataset.from_text),
    "images": lambda url: images(f"{url}/images/*"),
}


def write_files(folder):
    for count, name in enumerate(NAMES, 2):
        numbers = range(10 * count, 11 * count)
        (folder / f"{name}.txt").write_text("".join(f"{n}\n" for n in numbers))
        header = "b,a" if name.isascii() else "a,b"
        (folder / f"{name}.csv").write_text(header + "".join(f"\n{n},-{n}" for n in numbers))
        np.save(folder / f"{name}.npy", np.array(numbers, np.int64))
        (folder / f"t/k={name}").mkdir(parents=True)
        pq.write_table(pa.table({"n": numbers}), folder / f"t/k={name}/0.parquet")
        for kind in NAMES:
            (folder / "images" / name / kind).mkdir(parents=True)
            for file in NAMES[1:]:
                path = folder / "images" / name / kind / f"{file}.png"
                path.write_text(f"{count} {kind} {file}", "utf-8")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("served"))
    with Server(folder) as server:
        yield server


@pytest.mark.parametrize("name", CASES)
def test_a_new_run_has_the_local_order_and_an_old_one_its_own(name, server):
    local = list(iter(Loader(CASES[name](server.folder), 0)))
    assert list(iter(Loader(CASES[name](server.url), 0))) == local
    state, rest = json.loads(RECORD.read_text())[name]
    with Loader(CASES[name](server.url), 0) as loader:
        loader.load_state_dict(state)
        assert list(iter(loader)) == rest


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as served, Server(served) as web:
        write_files(web.folder)
        records = json.loads(RECORD.read_text()) if RECORD.exists() else {}
        for case in [case for case in CASES if case not in records]:
            with Loader(CASES[case](web.url), 0) as recording:
                list(islice(elements := iter(recording), 2))
                records[case] = [recording.state_dict(), list(elements)]
        RECORD.write_text(json.dumps(records) + "\n")
