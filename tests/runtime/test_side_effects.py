"""What a loader does to its process, and what it says when it falls back."""

import csv
import os
import sys
import threading
import warnings

import numpy as np
import pytest

from mploader import Dataset, Loader
from mploader_workers.serialization.installed import is_installed
from support import read


@pytest.mark.parametrize("control", ["0", "1"])
def test_the_control_socket_can_be_turned_off(control, monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    monkeypatch.setenv("MPLOADER_RUNTIME_DIR", str(folder))
    monkeypatch.setenv("MPLOADER_CONTROL", control)
    before = set(threading.enumerate())
    with Loader(Dataset.range(3), 0) as loader:
        assert list(loader) == [0, 1, 2]
        threads = set(threading.enumerate()) - before
        assert len(threads) == len(os.listdir(folder)) == int(control)


def test_a_long_field_leaves_the_csv_module_alone(tmp_path):
    limit = csv.field_size_limit()
    (tmp_path / "a.csv").write_text(f'a,b\n"{"x" * 2 * limit}",1\n')
    assert [len(row["a"]) for row in Dataset.from_csv(tmp_path / "a.csv")] == [2 * limit]
    assert csv.field_size_limit() == limit


class Batched:
    def __init__(self, many, bad=None):
        self.many, self.bad = many, bad

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if index == self.bad:
            raise KeyError(index)
        return index

    def __getitems__(self, indices):
        return self.many(self, indices)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("many", "said"),
    [
        (lambda *_: 1 / 0, "raised ZeroDivisionError"),
        (lambda *_: {}, "returned {}, and not a list"),
    ],
)
def test_a_broken_getitems_is_reported_once(many, said, workers):
    with pytest.warns(UserWarning, match=f"__getitems__ of from_source.Batched. {said}") as caught:
        assert read(Dataset.from_source(Batched(many)), workers) == list(range(200))
    assert len(caught) == 1


def test_a_bad_element_is_not_held_against_getitems():
    source = Batched(lambda self, indices: [self[index] for index in indices], bad=7)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(read(Dataset.from_source(source).ignore_errors(), 0)) == 199


def test_installed_code_is_told_by_where_it_is_and_not_by_its_name(tmp_path, monkeypatch):
    (tmp_path / "libs" / "thing-1.0.dist-info").mkdir(parents=True)
    (tmp_path / "my-packages").mkdir()
    monkeypatch.setattr(
        sys, "path", [*sys.path, str(tmp_path / "libs"), str(tmp_path / "my-packages")]
    )
    assert is_installed(np.__file__) and is_installed(csv.__file__)
    assert is_installed(str(tmp_path / "libs" / "thing.py"))
    assert not is_installed(str(tmp_path / "my-packages" / "train.py"))
