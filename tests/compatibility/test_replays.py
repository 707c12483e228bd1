"""States whose positions hold the checks of replays. A change to one of those hashes would refuse them.

Running this file as a script records the cases that have no entry yet, and changes no other.
"""

import sys
from itertools import islice
from pathlib import Path

import pytest

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from compatibility.recording import output_folder, record_missing, recorded
from mploader import Dataset, Loader
from support import plain, through_json
from support.edits import TOKEN_OPS, reports, tokens_of

FILE = "replays.json"


def loader_of(name, size=3, **options):
    records = Dataset.range(60).shuffle().filter(bool).map(tokens_of)
    return Loader(TOKEN_OPS[name](records, 4).shuffle(size), 0, **options)


def rests_after(name, state):
    """As the pipeline was, and with another buffer."""
    rests = []
    for loader in (loader_of(name), loader_of(name, 2, on_change="continue")):
        with reports() as counts, loader:
            loader.load_state_dict(state)
            rests.append([plain(list(islice(loader, 4))), counts])
    return rests


def record(name):
    with loader_of(name) as loader:
        list(islice(loader, 4))
        state = through_json(loader.state_dict())
    return {"state": state, "rests": rests_after(name, state)}


@pytest.mark.parametrize("name", TOKEN_OPS)
def test_a_recorded_state_passes_its_checks_and_can_continue(name):
    entry = recorded(FILE)[name]
    assert rests_after(name, entry["state"]) == entry["rests"]


if __name__ == "__main__":
    record_missing(output_folder(__doc__) / FILE, TOKEN_OPS, record)
