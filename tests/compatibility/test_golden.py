"""Orders and states that users have stored. Entries may be added to golden.json, never changed.

Running this file as a script records the pipelines that have no entry yet.
"""

import json
import sys
from itertools import islice
from pathlib import Path

import pytest

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from compatibility.recording import output_folder
from mploader import Dataset, Loader
from support import plain
from support.battery import OPS, FixedDraws

PATH = Path(__file__).with_name("golden.json")
SEED, EPOCH, STEP, LENGTH = 7, 3, 4, 24


def pipelines():
    for name, build in OPS.items():
        # Fixed parameters, since the battery's own draws may change with the Python version.
        for kind, source in [
            ("indexed", Dataset.range(300)),
            ("stream", Dataset.range(300).filter(bool)),
        ]:
            yield (
                f"{name}/{kind}",
                build(FixedDraws())[0](source.shuffle(9) if kind == "stream" else source.shuffle()),
            )
    raw = lambda *element: int(element[-1].bit_generator.random_raw() % 1000)
    yield "small shuffle, repeated", Dataset.range(7).shuffle().repeat()
    yield "huge shuffle", Dataset.range(10**15).shuffle(seed=-2)
    yield (
        "keys of children",
        Dataset.range(9).batch(2).unbatch().flat_map(lambda x: "ab").random_map(raw),
    )
    yield (
        "keys of inner datasets",
        Dataset.range(9).interleave(lambda x: Dataset.range(3).random_map(raw), 2),
    )
    yield "keys of passes", Dataset.range(3).filter(bool).repeat(3).cache().repeat().random_map(raw)
    endless = [Dataset.range(start, start + 5).shuffle().repeat() for start in (0, 10, 20)]
    yield "endless mix", Dataset.sample_from_datasets(endless, [0.5, 0.2, 0.3]).skip(10**10)


PIPELINES = dict(pipelines())


def record(dataset):
    with Loader(dataset, 0, seed=SEED) as loader:
        loader.set_epoch(EPOCH)
        elements = iter(loader)
        first = list(islice(elements, STEP))
        state = loader.state_dict()
        return {"elements": plain(first + list(islice(elements, LENGTH - STEP))), "state": state}


@pytest.mark.parametrize("name", PIPELINES)
def test_orders_and_states_are_as_recorded(name):
    golden = json.loads(PATH.read_text())[name]
    with Loader(PIPELINES[name], 0, seed=SEED) as loader:
        loader.load_state_dict(golden["state"])
        traced = loader.trace(2)
        loader.load_state_dict(loader.state_dict())
        assert plain(list(islice(loader, LENGTH - STEP))) == golden["elements"][STEP:]
        # The whole order is pinned by the state's rules, which last into other epochs.
        loader.set_epoch(0)
        loader.set_epoch(EPOCH)
        elements = iter(loader)
        assert traced == loader.trace(STEP + 2)[STEP:]
        assert plain(list(islice(elements, LENGTH))) == golden["elements"]


if __name__ == "__main__":
    path = output_folder(__doc__) / PATH.name
    known = json.loads(path.read_text()) if path.exists() else {}
    entries = {name: known.get(name) or record(dataset) for name, dataset in PIPELINES.items()}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
