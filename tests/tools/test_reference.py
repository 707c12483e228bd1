"""The reference is complete. pytest runs its examples as doctests, and scripts/lint builds it."""

from importlib import import_module

import pytest

import mploader.hf
import mploader.torch
from mploader.hf.prepared import PreparedLoader
from mploader.tools.sharing.shared_loader import SharedIterator
from support.docstrings import faults_of, members_of, public_names

# test_torchtitan.py checks mploader.torchtitan.
MODULES = ["audio", "hf", "text", "torch", "video", "vision"]
RETURNED = [PreparedLoader, SharedIterator]
"""Users call the methods of these, and never their names."""


def test_every_public_name_is_explained_with_an_example():
    modules = [mploader, *(import_module(f"mploader.{name}") for name in MODULES)]
    names = dict(pair for module in modules for pair in public_names(module))
    for cls in RETURNED:
        names.update(members_of(f"{cls.__module__}.{cls.__name__}", cls))
    assert {"mploader.Dataset.element_spec", "mploader.Loader.epoch"} <= names.keys()
    assert [f"{path}: {text}" for path in names for text in faults_of(path, names[path])] == []


SOUND = """Takes some.

Args:
    count: How many.

Examples:
    >>> Dataset.range(3).take(1)
"""


@pytest.mark.parametrize(
    ("path", "text", "fault"),
    [
        ("mploader.take", SOUND, "no page of docs/reference"),
        ("mploader.Dataset.take", SOUND.replace("count:", "number:"), "must explain ['count']"),
        ("mploader.Dataset.take", SOUND.replace(".take(1)", ""), "no example"),
        ("mploader.Dataset.take", SOUND.replace("(1)", "(1)  # doctest: +SKIP"), "no example"),
        ("mploader.Dataset.take", SOUND.replace("(1)", "(np.int8(1))"), "does not import ['np']"),
    ],
)
def test_each_kind_of_gap_is_found(path, text, fault):
    def take(count):
        pass

    take.__doc__ = text
    (found,) = faults_of(path, take)
    assert fault in found
