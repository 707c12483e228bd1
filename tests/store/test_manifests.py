"""A manifest with a right checksum is not trusted for that."""

import os
import shutil

import pytest

from mploader import Dataset, SourceError
from mploader.store.format.folder import MOST_SEALED_BYTES, sealed, unsealed
from support.server import Server


@pytest.fixture
def store(tmp_path):
    Dataset.range(600).save(tmp_path / "store", workers=0)
    return tmp_path / "store"


def forge(store, *edits, **fields):
    """Each edit is for the entry of one part."""
    manifest = unsealed((store / "manifest.json").read_bytes())
    del manifest["checksum"]
    for entry, edit in zip(manifest["files"], edits, strict=False):
        entry |= edit
    (store / "manifest.json").write_bytes(sealed(manifest | fields))


def test_it_cannot_name_a_file_outside_its_store(store):
    other = shutil.copytree(store, store.with_name("other")) / "part-000000.arrow"
    with Server(store.parent) as server:
        asked = []
        server.fault = lambda handler: asked.append(handler.path)
        for name in [f"../other/{other.name}", f"%2e%2e/other/{other.name}", str(other), 0]:
            forge(store, {"name": name})
            for path in (store, f"{server.url}/store"):
                with pytest.raises(SourceError, match="names another file"):
                    Dataset.load(path)
    assert set(asked) == {"/bucket/store/manifest.json"}


@pytest.mark.parametrize(
    ("edit", "fields"),
    [
        *(({"elements": count}, {}) for count in (255, 257, -3, 10**30, 256.0, "256", None)),
        ({"elements": 0}, {"elements": 344}),
        ({"elements": 255}, {"elements": 599}),
        *(({"bytes": size}, {}) for size in (-1, 10**30, "1")),
        ({"id": []}, {}),
        *(({}, {name: value}) for name in ("files", "classes") for value in (None, [1])),
        ({}, {"files": []}),
        ({}, {"classes": ["nonsense"]}),
    ],
)
def test_wrong_counts_and_types_do_not_load(store, edit, fields):
    forge(store, edit, **fields)
    with pytest.raises(SourceError, match="damaged"):
        Dataset.load(store)


def test_counts_that_add_up_are_compared_with_each_part(store):
    forge(store, {"elements": 255}, {"elements": 257})
    for index in (0, 300):
        with pytest.raises(SourceError, match="has 256 elements, and not the 25"):
            Dataset.load(store)[index]


def test_one_that_is_too_large_or_deep_is_refused(store):
    (store / "manifest.json").write_text("[" * 100_000)
    with pytest.raises(SourceError, match="not the JSON"):
        Dataset.load(store)
    os.truncate(store / "manifest.json", 1 << 40)
    with Server(store.parent) as stating, Server(store.parent, 0, False, False) as silent:
        for path in (store, f"{stating.url}/store", f"{silent.url}/store"):
            with pytest.raises(SourceError, match=f"limit of {MOST_SEALED_BYTES >> 20} MiB"):
                Dataset.load(path)
        assert stating.take_log() == (0, 0)
