"""What comes back from a store is what went in."""

import collections
import enum

import numpy as np
import pyarrow as pa
import pytest
import torch
from transformers import BatchEncoding

from mploader import Dataset, Error, SourceError
from support import exact, python, read, script
from support.stored import KINDS, everything


def saved(folder, items, **options):
    Dataset.from_source(items).save(folder, workers=0, **options)
    return Dataset.load(folder)


@pytest.mark.parametrize("name", KINDS)
def test_elements_keep_their_types(name, tmp_path):
    items = list(map(KINDS[name], range(300)))
    store = saved(tmp_path, items)
    assert exact(list(store)) == exact(items)
    assert exact([store[n] for n in (7, 299, 0)]) == exact([items[n] for n in (7, 299, 0)])
    assert exact(list(store.shuffle())) == exact(list(Dataset.from_source(items).shuffle()))


@pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
def test_all_kinds_at_once_in_several_batches_on_workers(compression, tmp_path):
    source = Dataset.range(700).map(lambda n: everything(int(n)) | {"big": bytes(3000)})
    source.save(tmp_path, workers=2, compression=compression)
    assert exact(read(Dataset.load(tmp_path).shuffle(), 2)) == exact(list(source.shuffle()))
    tables = [pa.ipc.open_file(path).read_all() for path in sorted(tmp_path.glob("*.arrow"))]
    assert [n for table in tables for n in table["int"].to_pylist()] == list(range(700))


def test_rows_of_one_size_are_gathered_from_any_batches_and_files(tmp_path):
    rng, count = np.random.default_rng(0), 1500
    table = {
        "odd": rng.integers(0, 255, (count, 7, 191), np.uint8),
        "inner": (rng.random(count).astype(">f4"), np.arange(count).astype("M8[s]")),
        "one": rng.random((count, 1)) * 1j,
    }
    source = Dataset.from_tensor_slices(table)
    source.save(tmp_path, workers=0)
    assert len(list(tmp_path.glob("*.arrow"))) > 2
    store = Dataset.load(tmp_path)
    for pick in (lambda rows: rows.shuffle().repeat(2), lambda rows: rows.take(300).shuffle()):
        assert exact(list(pick(store).batch(333))) == exact(list(pick(source).batch(333)))
    assert store[count - 1]["odd"].flags.writeable and store[3]["one"].flags.aligned


def test_tensors_and_added_dtypes(tmp_path):
    from ml_dtypes import bfloat16

    items = [
        (torch.full((2, n % 3), n, dtype=torch.bfloat16), torch.tensor(n), np.full(2, n, bfloat16))
        for n in range(20)
    ]
    assert exact(list(saved(tmp_path, items))) == exact(items)


@pytest.mark.parametrize("step", [1, 50])
def test_elements_are_their_holders_own(step, tmp_path):
    store = saved(
        tmp_path, [{"x": np.zeros(900), "y": [[0]], "z": np.zeros(n % 3)} for n in range(99)]
    )
    for element in store.shard(step, 0).repeat(2):
        assert not element["x"].any() and element["y"] == [[0]] and not element["z"].any()
        element["x"] += 1
        element["z"] += 1
        element["y"][0].append(1)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (object(), "a object"),
        ({1, 2}, "a set"),
        (bytearray(2), "a bytearray"),
        (enum.IntEnum("Colour", "RED").RED, "a Colour"),
        (collections.Counter("ab"), r"map\(dict\)"),
        (BatchEncoding({"input_ids": [1]}), r"BatchEncoding.*map\(dict\)"),
        (torch.ones(1, requires_grad=True), "detach"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_arrow_cannot_hold_is_refused_by_name(value, words, tmp_path):
    with pytest.raises(Error, match=rf"cannot store element\['odd'\]\[\.\.\.\], .*{words}"):
        saved(tmp_path, [{"odd": [1]}, {"odd": [value]}])
    with pytest.raises(Error, match="no store"):
        Dataset.load(tmp_path)


def test_nesting_has_a_limit(tmp_path):
    value = 1
    for _ in range(60):
        value = [value]
    with pytest.raises(Error, match="48 levels"):
        saved(tmp_path, [value])


def test_a_class_that_is_not_defined_is_refused_or_stood_in_for_and_is_not_imported(tmp_path):
    script(
        tmp_path,
        "import collections; print('imported'); P = collections.namedtuple('P', 'x')",
        "m.py",
    )
    save = "import m, mploader; mploader.Dataset.from_source([m.P(1)]).save('s', workers=0)"
    python("-c", save, cwd=tmp_path)
    with pytest.raises(SourceError, match=r"m\.P\(x\), which is not defined.*stand_ins=True"):
        Dataset.load(tmp_path / "s")
    Dataset.load(tmp_path / "s", stand_ins=True).save(tmp_path / "again", workers=1)
    assert repr(list(Dataset.load(tmp_path / "again", stand_ins=True))) == "[P(x=1)]"
    with pytest.raises(SourceError, match=r"m\.P\(x\)"):
        Dataset.load(tmp_path / "again")
    assert "imported" not in python("-m", "mploader", "show", "s", cwd=tmp_path).stdout
