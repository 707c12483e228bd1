"""The folders of a web server give what they give on a disk."""

import http.server
import shutil
import threading
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mploader import Dataset, SourceError, vision

NAMES = ["a b", "a+b", "a[1]", "apple", "pear", "x2", "éclair"]


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def url(tmp_path):
    handler = partial(Quiet, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_names_are_unescaped_for_classes_globs_and_splits(scratch):
    folder, web = scratch.folder / "im", f"{scratch.url}/im"
    for name in NAMES:
        (folder / name).mkdir(parents=True)
        for file in ("z", "é"):
            (folder / name / f"{file}.jpg").write_text(name + file, "utf-8")

    def both(build):
        local, remote = (list(iter(build(root))) for root in (folder, web))
        assert local == remote
        return local

    assert vision.find_images(f"{web}/").classes == NAMES
    images = partial(Dataset.from_image_folder, decode=False)
    assert len(both(partial(images, classes=["éclair", "a b"], only_classes=True))) == 4
    both(lambda root: images(root).split([0.5, 0.5])[0])
    both(
        lambda root: Dataset.list_files(f"{root}/*/*").split([7, 7])[0].flat_map(Dataset.from_text)
    )
    for pattern in ("*2*/*", "é*/é*", "a *b/*", "[!a-z]*/z*", "a[1]/*"):
        both(lambda root, pattern=pattern: Dataset.from_text(f"{root}/{pattern}"))
    assert list(iter(Dataset.from_text(f"{web}/*%5B1%5D/%C3%A9*"))) == ["a[1]é"]
    (folder / "loose.jpg").write_text("x")
    with pytest.raises(SourceError, match="in no class folder"):
        images(f"{web}/")


def test_a_folder_without_its_final_slash(tmp_path, url):
    pq.write_to_dataset(pa.table({"n": [1, 2], "_k": ["é", "z"]}), tmp_path / "t", ["_k"])
    assert list(Dataset.from_parquet(f"{url}/t")) == list(Dataset.from_parquet(tmp_path / "t"))
    for source in (Dataset.from_text, Dataset.from_tar, Dataset.list_files):
        with pytest.raises(SourceError, match=r"it is a folder, so try .*/t/\*$"):
            source(f"{url}/t")
    (tmp_path / "index.html").write_text('<a href="t">t</a>')
    with pytest.raises(SourceError, match=r"lists the folder .*/t as a file"):
        Dataset.from_parquet(f"{url}/")


@pytest.mark.parametrize("read_before", [0, 1])
def test_a_store_that_is_replaced_by_one_of_the_same_size_is_not_skipped(
    read_before, scratch, tmp_path
):
    for number, folder in enumerate([scratch.folder / "s", tmp_path / "new"]):
        rows = np.full((64, 1 << 16), number, np.uint8)
        Dataset.from_tensor_slices(rows).save(folder, workers=0)
    rows = iter(Dataset.load(f"{scratch.url}/s").ignore_errors())
    for _ in range(read_before):
        next(rows)
    shutil.copytree(tmp_path / "new", scratch.folder / "s", dirs_exist_ok=True)
    with pytest.raises(SourceError, match="has been replaced, load it again"):
        list(rows)
