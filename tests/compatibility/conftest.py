import tempfile
from pathlib import Path

import pytest

from compatibility import inputs


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The files of inputs.py."""
    # Removed at once, since pytest would keep these 100 MB for three runs.
    with tempfile.TemporaryDirectory(dir=tmp_path_factory.getbasetemp()) as name:
        inputs.write_all(Path(name))
        yield Path(name)
