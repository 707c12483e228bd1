import gc

import psutil
import pytest
from hypothesis import settings

from support import Calls, eventually

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_process_is_left(monkeypatch):
    monkeypatch.delenv("MPLOADER_WORKERS", raising=False)

    def templates():
        children = psutil.Process().children()
        return [child for child in children if "mploader_workers" in " ".join(child.cmdline())]

    before = templates()
    yield
    if templates() != before:
        gc.collect()
        eventually(lambda: set(templates()) <= set(before), 5)


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path / "calls")
