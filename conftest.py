"""Which tests a run takes, how far they go, and what examples in docstrings need not import."""

import ast
import re
import sys
import tempfile

import pytest
from hypothesis import settings

FRAMEWORKS = {"accelerate", "torch", "jax", "tensorflow", "torchtitan", "transformers"}
THOROUGH = 10
"""How many times as many seeds, and as long a soak, `--thorough` takes."""


def pytest_addoption(parser):
    parser.addoption(
        "--frameworks",
        choices=["with", "without"],
        help="only the files that import a framework, or only the others",
    )
    parser.addoption("--thorough", action="store_true", help="more seeds and longer soaks")
    parser.addoption(
        "--no-skips", action="store_true", help="fail what would skip, unless it lacks its hardware"
    )


def effort_of(config):
    return THOROUGH if config.getoption("thorough") else 1


def pytest_configure(config):
    from support import hub

    hub.reserve()  # Before Hugging Face's libraries are imported, so that no test can reach the Hub.
    config.addinivalue_line("markers", "seeds(count): run with so many values of `seed`")
    config.addinivalue_line("markers", "hardware(is_there, reason): skip on other machines")
    examples = 100 * effort_of(config)
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=examples
    )
    settings.load_profile("seeded")


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("seeds"):
        metafunc.parametrize("seed", range(mark.args[0] * effort_of(metafunc.config)))


@pytest.fixture
def effort(pytestconfig):
    """What a soak multiplies its length by."""
    return effort_of(pytestconfig)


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
    for item in items:
        if reason := lacking_hardware(item):
            item.add_marker(pytest.mark.skip(reason=reason))


def lacking_hardware(item):
    marks = item.iter_markers("hardware")
    return next((mark.kwargs["reason"] for mark in marks if not mark.args[0]), None)


def excuse_old_python(report, path):
    """These need Python 3.11. A test may import them in a script, or through a docs example."""
    if report.failed and sys.version_info < (3, 11):
        pattern = (
            r"(?:No module named '|pip install )(accelerate|deltalake|torchtitan|transformers)\b"
        )
        if lacking := re.search(pattern, report.longreprtext):
            report.outcome = "skipped"
            report.longrepr = str(path), 0, f"Skipped: {lacking[1]} needs Python 3.11"


def refuse_skip(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("no_skips"):
        report.outcome, report.longrepr = "failed", f"--no-skips was given. {report.longrepr[-1]}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    excuse_old_python(report, item.path)
    if not lacking_hardware(item):
        refuse_skip(report, item.config)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    excuse_old_python(report, collector.path)
    refuse_skip(report, collector.config)
    return report


@pytest.fixture(autouse=True, scope="session")
def own_sockets():
    """Keeps the tests from seeing, or resizing, the user's real jobs."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MPLOADER_RUNTIME_DIR", folder)
        yield


@pytest.fixture(autouse=True, scope="session")
def names_for_doctests(doctest_namespace):
    from support.docstrings import GIVEN_NAMES

    doctest_namespace.update(GIVEN_NAMES)


@pytest.fixture
def hub():
    """The server that HF_ENDPOINT names. Its repositories stay, so give yours a name of its own."""
    from support.hub import the_hub

    the_hub().reset()
    return the_hub()


@pytest.fixture(autouse=True)
def folder_for_doctests(request):
    """Their examples write files where they run, and those of video read one there."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(folder := request.getfixturevalue("tmp_path"))
        if request.node.name.endswith(".from_hub"):
            request.getfixturevalue("hub")
        if request.node.name.startswith("mploader.video."):
            from support.media import make_video

            (folder / "clip.mp4").write_bytes(make_video(60))
        if request.node.name.startswith("mploader.hf."):
            from support.accelerators import forget_settings

            request.addfinalizer(forget_settings)
