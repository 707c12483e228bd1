"""The rules of the tree that the import linter cannot check."""

import re
from collections import Counter

from support import ROOT

SOURCE = [*ROOT.glob("mploader/**/*.py"), *ROOT.glob("workers/**/*.py")]


def test_every_folder_is_a_package_and_so_is_installed():
    assert [path for path in SOURCE if not path.with_name("__init__.py").exists()] == []


def test_no_folder_but_that_of_ops_is_crowded():
    counts = Counter(path.parent for path in SOURCE if path.parent.name != "ops")
    assert max(counts.values()) <= 16, counts.most_common(1)


def test_no_test_file_imports_another():
    for path in ROOT.glob("tests/**/*.py"):
        assert not re.search(r"(?m)^\s*(from|import) [\w.]*\btest_\w+", path.read_text()), path


def test_private_names_of_torch_are_in_one_file():
    private = re.compile(r"torch[\w.]*\._[a-z]|\._index_sampler")
    users = [
        path.name for path in SOURCE if private.search(path.read_text().replace("self._torch", ""))
    ]
    assert users == ["internals.py"]
