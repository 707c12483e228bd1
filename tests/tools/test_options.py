"""The options that the root's conftest.py gives pytest."""

import shutil

from support import ROOT, python, script

TESTS = """
    import pytest

    @pytest.mark.seeds(2)
    def test_property(seed): pass

    @pytest.mark.hardware(True, reason="")
    def test_with_its_device(): pass

    @pytest.mark.hardware(False, reason="needs a device")
    def test_without_its_device(): pass

    @pytest.mark.skipif(True, reason="needs a right")
    def test_marked(): pass

    def test_skips_itself():
        pytest.skip("needs a tool")
"""


def test_thorough_adds_seeds_and_no_skips_excuses_only_hardware(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    shutil.copy(ROOT / "conftest.py", tmp_path)
    script(tmp_path, TESTS, "test_some.py")
    script(tmp_path, "import pytest\npytest.importorskip('a_lacking_library')", "test_whole.py")

    def totals(*options):
        command = ["-m", "pytest", "-q", "--continue-on-collection-errors", *options]
        command += ["-o", f"pythonpath={ROOT / 'tests'}"]
        return python(*command, cwd=tmp_path, check=False).stdout.splitlines()[-1].split(" in ")[0]

    assert totals() == "3 passed, 4 skipped"
    assert totals("--thorough", "--no-skips") == "1 failed, 21 passed, 1 skipped, 2 errors"
