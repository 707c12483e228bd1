"""`help()` of each method says all about it, and its file follows from how it is called."""

import inspect
import re

import pytest

from mploader import Dataset

# hasattr leaves out those of tf.data's that only give advice.
METHODS = [
    name
    for name in dir(Dataset)
    if not name.startswith("_") and hasattr(Dataset, name) and callable(getattr(Dataset, name))
]


@pytest.mark.parametrize("name", METHODS)
def test_the_docstring_explains_each_parameter_and_no_other(name):
    method = getattr(Dataset, name)
    entries = re.findall(r"(?m)^    (\w[\w, ]*): \S", inspect.getdoc(method).partition("Args:")[2])
    explained = [each for entry in entries for each in entry.split(", ")]
    assert explained == [each for each in inspect.signature(method).parameters if each != "self"]


@pytest.mark.parametrize("name", [*METHODS, "element_spec"])
def test_the_docstring_has_an_example_that_uses_it(name):
    assert re.search(rf"(?m)^(>>>|\.\.\.) .*\.{name}\b", inspect.getdoc(getattr(Dataset, name)))


@pytest.mark.parametrize("name", METHODS)
def test_the_file_follows_from_how_it_is_called_and_what_it_returns(name):
    method = getattr(Dataset, name)
    returns_datasets = "Self" in method.__annotations__["return"]
    on_a_dataset = "transformations" if returns_datasets else "dataset"
    home = "constructors" if inspect.ismethod(method) else on_a_dataset
    assert method.__module__ == f"mploader.dataset.{home}"
