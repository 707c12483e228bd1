"""Which tests a run takes, and what the examples in docstrings may use without importing it."""

import ast

import pytest

FRAMEWORKS = {"accelerate", "torch", "jax", "tensorflow", "transformers"}


def pytest_addoption(parser):
    parser.addoption(
        "--frameworks",
        choices=["with", "without"],
        help="only the files that import a framework, or only the others",
    )
    parser.addoption("--thorough", action="store_true", help="more seeds and longer soaks")


def imports_a_framework(path):
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    names = [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return any(FRAMEWORKS & set(name.split(".")) for name in names)


def pytest_ignore_collect(collection_path, config):
    wanted = config.getoption("frameworks")
    if wanted and collection_path.suffix == ".py":
        return imports_a_framework(collection_path) != (wanted == "with") or None
    return None


def pytest_collection_modifyitems(items):
    # Those with a timeout of their own are the longest, and must not be left for the end.
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


@pytest.fixture(autouse=True, scope="session")
def names_for_doctests(doctest_namespace):
    from mploader import Dataset

    doctest_namespace["Dataset"] = Dataset
