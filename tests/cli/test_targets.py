"""The data that a command's TARGET may name."""

import json
from pathlib import Path

import click
import datasets
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from PIL import Image

from compatibility.inputs import mds_files
from mploader import Dataset, SourceError
from mploader.cli import data_target, main, target
from support import python
from support.hub import card, jsonl
from support.server import Server
from support.values import plain

SIGNATURE = "?X-Amz-Credential=hunter2.tar&X-Amz-Signature=a/hunter2.csv"
FIRST_SAMPLE = {"n": 20_000, "text": "b" * 8}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def write_mds(folder):
    write({f"{folder}/{name}": data for name, data in mds_files(is_packed=False).items()})


def first(name):
    return plain(target._find(name).take(1).get_single_element())


def refusal(name):
    with pytest.raises(click.UsageError) as caught:
        target._find(name)
    return caught.value.format_message()


def test_arrow_files_saved_datasets_and_mds(tmp_path):
    write_mds("mds/train")
    write_mds("mds/val")
    Path("tables").mkdir()
    pyarrow.feather.write_feather(pa.table({"n": [4]}), "tables/a.feather")
    splits = {"train": {"n": [5]}, "test": {"n": [6]}}
    splits = {name: datasets.Dataset.from_dict(columns) for name, columns in splits.items()}
    datasets.DatasetDict(splits).save_to_disk("saved")
    for name in ("mds/train", "mds/*/index.json", (tmp_path / "mds/train").as_uri()):
        assert first(name) == FIRST_SAMPLE
    for name, n in [("tables/a.feather", 4), ("tables", 4), ("saved/train", 5), ("saved/test/", 6)]:
        assert first(name) == {"n": n}
    assert refusal("mds").endswith("Name one of the datasets train, val, as in mds/train")
    assert refusal("saved").endswith("Name one of the datasets test, train, as in saved/test")
    assert "name the folder of its index.json" in refusal("mds/train/medium-0.mds")
    Path("mds/val/index.json").unlink()
    assert "3 .mds. Its MDS shards need their index.json" in refusal("mds/val")


@pytest.mark.parametrize("name", ["a.h5", "a.zarr", "store"])
def test_an_array_is_the_only_one_or_is_named(name):
    def add(**arrays):
        if name != "a.h5":
            group = pytest.importorskip("zarr", minversion="3").open_group(name, mode="a")
            return [group.create_array(f"in/{key}", data=data) for key, data in arrays.items()]
        with h5py.File(name, "a") as file:
            return [file.create_dataset(f"in/{key}", data=data) for key, data in arrays.items()]

    add(x=np.arange(6).reshape(3, 2))
    assert first(name) == [0, 1]
    add(y=np.arange(7, 10))
    assert f"it has in/x (3, 2), in/y (3,). Name one, as in {name}:in/x " in refusal(name)
    assert f"{name} has no 'z'; it has in/x" in refusal(f"{name}:z")
    assert first(f"{name}:in/y") == first(f"{name}:/in/y") == 7
    assert first(f"{name}:in") == {"x": [0, 1], "y": 7}
    assert first(f"{name}:in/y,in/x") == {"in/y": 7, "in/x": [0, 1]}
    if name != "a.h5":
        assert first(f"{name}/in/y") == 7
        assert "is one array" in refusal(f"{name}/in/y:z")


def test_a_hub_dataset_is_named_by_its_url(hub):
    splits = lambda n: {"train.jsonl": jsonl([{"n": n}]), "test.jsonl": jsonl([{"n": -n}])}
    configs = card(configs=[{"config_name": "c++", "data_files": "test.jsonl"}])
    hub.commit("cli/c4.v2", splits(1))
    hub.commit("cli/c4.v2", splits(2), "refs/pr/3")
    hub.commit("cli/c4.v2", splits(3) | {"README.md": configs}, "a/b")
    for rest, n in {
        "": 1,
        "/?split=test": -1,
        "@refs/pr/3": 2,
        "@a%2Fb?config=c++": -3,
        "/test.jsonl": -1,
    }.items():
        assert first(f"hf://datasets/cli/c4.v2{rest}") == {"n": n}
    assert data_target._HUB.fullmatch("https://huggingface.co/datasets/a/b/")["repo"] == "a/b"
    assert "A token goes into HF_TOKEN" in refusal("hf://datasets/org/c4?token=hunter2")


def test_a_signed_url_is_read_and_its_secrets_are_not_shown(tmp_path, capsys):
    write({"a.jsonl": b'{"n": 1}\n', "a.xyz": b""})
    write_mds("mds")
    pq.write_table(pa.table({"n": [2]}), "a.parquet")
    with h5py.File("a.h5", "w") as file:
        file["x"], file["y"] = [3], [4]
    is_signed = lambda request: request.path.endswith(SIGNATURE)
    with Server(tmp_path, fault=lambda request: None if is_signed(request) else 403) as server:
        url = lambda name: f"{server.url}/{name}{SIGNATURE}"
        values = {"a.jsonl": {"n": 1}, "a.parquet": {"n": 2}, "a.h5:y": 4, "mds/": FIRST_SAMPLE}
        assert {name: first(url(name)) for name in values} == values
        for command in ("show --html page", "trace --html page", "trace --json", "explain"):
            main.cli.main([*command.split(), url("a.jsonl")], standalone_mode=False)
            assert "hunter2" not in "".join(capsys.readouterr()) + Path("page").read_text()
        for name, text in [("a.h5", "a.h5:x?X-Amz"), ("gone.csv", "no file matches")]:
            result = python("-m", "mploader", "show", url(name), check=False)
            assert result.returncode in (1, 2)
            assert text in result.stderr and "hunter2" not in result.stderr


def test_a_folder_that_cannot_be_placed_is_described():
    write({"web/a/1.jsonl.gz": b"", "web/b/2.jsonl.gz": b"", "web/README": b"", "web/x.pt": b""})
    write({"tf/train.tfrecord-0-of-2": b"", "tf/train.tfrecord-1-of-2": b"", "sets/a.h5": b""})
    write({"flat/a.png": b"", "odd/a.bin": b"", "pets/index.json": json.dumps([]).encode()})
    Path("empty").mkdir()
    assert refusal("web") == (
        "cannot tell what web is; it has 4 file(s): 2 .jsonl.gz, 1 without an extension, 1 .pt. "
        "Name the files to read, as in 'web/**/*.jsonl.gz'"
    )
    for name, text in [
        ("tf", "as in 'tf/*.tfrecord-*'"),
        ("sets", "1 .h5. Name one file, as in sets/a.h5"),
        ("flat", "1 .png. As images: "),
        ("odd", "1 .bin. Check the path"),
        ("empty", "it has no files"),
    ]:
        assert text in refusal(name)
    assert list(target._find("tf/*.tfrecord-*")) == []
    Path("pets/cat").mkdir()
    Image.new("RGB", (1, 1)).save("pets/cat/tom", "PNG")
    assert first("pets") == {"image": [[[0, 0, 0]]], "label": 0}


def test_a_near_miss_is_told_the_right_spelling(hub):
    datasets.Dataset.from_dict({"n": [1]}).save_to_disk("saved")
    write({"d.h5": b""})
    write_mds("mds")
    hub.commit("near/miss", {"README.md": card(configs=[{"config_name": n} for n in "ab"])})
    assert "name the folder" in refusal("saved/state.json")
    assert refusal("d.h5/train/x").endswith("d.h5:train/x")
    assert refusal("hf://datasets/near/miss").endswith("?config=NAME")
    for source, folder, advice in [
        ("from_parquet", "saved", "from_arrow"),
        ("load", "mds", "mds$"),
    ]:
        with pytest.raises(SourceError, match=advice):
            getattr(Dataset, source)(folder)
