"""States that were saved before there was a `trace` have all that it needs."""

import pytest

from compatibility.one_state import CASES, loader_of
from compatibility.recording import EPOCH, recorded
from support import exact, through_json

FILE = "format2.json"


@pytest.mark.parametrize("name", [n for n in recorded(FILE) if "blocks in" in n or "/keep" in n])
def test_a_state_of_format_2_is_traced_as_its_whole_epoch_is(name, folder):
    entry = recorded(FILE)[name]
    with loader_of(CASES[name], folder) as loader:
        loader.load_state_dict(through_json(entry["state"]))
        traced = loader.trace(20)
        loader.set_epoch(0)
        loader.set_epoch(EPOCH)
        assert traced and exact(traced) == exact(loader.trace(entry["step"] + 20)[entry["step"] :])
