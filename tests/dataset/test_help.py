"""Each method's file follows from how it is called, and its errors name its parameters."""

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
def test_the_file_follows_from_how_it_is_called_and_what_it_returns(name):
    method = getattr(Dataset, name)
    returns_datasets = "Self" in method.__annotations__["return"]
    on_a_dataset = "transformations" if returns_datasets else "dataset"
    home = "constructors" if inspect.ismethod(method) else on_a_dataset
    assert method.__module__ == f"mploader.dataset.{home}"


FUNCTIONS = [
    (name, parameter.name)
    for name in METHODS
    for parameter in inspect.signature(getattr(Dataset, name)).parameters.values()
    if re.match(r"(collections\.abc\.)?Callable|Function", str(parameter.annotation))
]
LISTS = {
    "datasets": [Dataset.range(4)],
    "sizes": [2, 2],
    "bucket_boundaries": [2],
    "bucket_batch_sizes": [2, 2],
}


@pytest.mark.parametrize(("name", "wrong"), FUNCTIONS)
def test_an_argument_that_is_no_function_is_called_by_its_name(name, wrong):
    method = getattr(Dataset.range(4), name)
    given = {
        each.name: len if (name, each.name) in FUNCTIONS else LISTS.get(each.name, 2)
        for each in inspect.signature(method).parameters.values()
        if each.default is each.empty
    }
    given |= {"window_size": 2} if name == "group_by_window" and "size" not in wrong else {}
    with pytest.raises(TypeError, match=f"^{wrong} must be callable"):
        method(**given | {wrong: "patient"})
