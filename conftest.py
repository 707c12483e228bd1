"""What the examples in docstrings may use without importing it."""

import pytest


@pytest.fixture(autouse=True, scope="session")
def names_for_doctests(doctest_namespace):
    from mploader import Dataset

    doctest_namespace["Dataset"] = Dataset
