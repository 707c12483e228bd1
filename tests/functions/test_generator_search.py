"""How far the search for a function's generators goes."""

import random

from mploader import Dataset
from mploader.functions.captured_generators import captured_generators


def test_it_stays_out_of_mploader_however_that_is_installed(monkeypatch):
    monkeypatch.setattr(Dataset, "planted", random.Random(0), raising=False)
    own = random.Random(1)
    found = captured_generators({"fn": lambda: Dataset.range(own.randrange(9))})
    assert [each.generator for each in found] == [own]
