"""States of format 2 that users have stored: of every source and op, in lanes and on ranks.

Running this file as a script records the cases that have no entry yet, and changes no other.

An entry has a state from inside an epoch, and summaries of that epoch and of its rest.
"""

import logging
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from compatibility import cases, changed_defaults, inputs
from compatibility.pipelines import with_draw
from compatibility.recording import (
    EPOCH,
    SEED,
    output_folder,
    record_missing,
    recorded,
    summary,
)
from mploader import Dataset, Loader
from support import through_json

FILE = "format2.json"
CASES = cases.CASES | changed_defaults.CASES
NOT_OPS = {
    *("as_numpy_iterator", "cardinality", "element_spec", "explain"),
    *("get_single_element", "reduce", "save"),
}
"""The public members of `Dataset` that return no dataset."""


def loader_of(case, folder, workers=0):
    dataset = case.build(folder).random_map(with_draw)
    return Loader(dataset, workers, seed=SEED, start_method="fork", **case.options)


def rows_of(case, loader):
    for row in loader:
        # A tuple reaches `with_draw` as several arguments.
        element = row["element"][0] if len(row["element"]) == 1 else row["element"]
        yield {"element": [case.kept(element), loader.padding], "draw": row["draw"]}


def run_epoch(case, folder, step=None):
    """The rows of one epoch, and the state after so many of them."""
    rows, state = [], None
    with loader_of(case, folder) as loader:
        loader.set_epoch(EPOCH)
        for row in rows_of(case, loader):
            rows.append(row)
            if len(rows) == step:
                state = through_json(loader.state_dict())
    return rows, state


def record(folder, name):
    case = CASES[name]
    count = len(run_epoch(case, folder)[0])
    step = count * 3 // 5 | 1  # Odd, so as to fall inside batches and blocks.
    rows, state = run_epoch(case, folder, step)
    assert 0 < step < count and state["format"] == 2, name
    return {"epoch": summary(rows), "step": step, "rest": summary(rows[step:]), "state": state}


@pytest.mark.parametrize("name", CASES)
def test_a_recorded_state_resumes_with_the_recorded_rest(name, folder):
    case, entry = CASES[name], recorded(FILE)[name]
    for workers in (0, 2):
        with loader_of(case, folder, workers) as loader:
            loader.load_state_dict(through_json(entry["state"]))
            assert summary(rows_of(case, loader)) == entry["rest"], f"{workers} workers"
    rows, state = run_epoch(case, folder, entry["step"])
    assert summary(rows) == entry["epoch"]
    # Later releases may add to the position, and so change the format and the checksum.
    assert state.keys() == entry["state"].keys()
    assert state["fingerprint"] == entry["state"]["fingerprint"]


def test_no_entry_has_lost_its_case():
    assert recorded(FILE).keys() == CASES.keys()


def test_every_source_and_op_has_a_recorded_state(folder):
    # tf.data's other methods are listed too, but only give advice when they are looked up.
    public = {name for name in dir(Dataset) if name[0] != "_" and hasattr(Dataset, name)} - NOT_OPS
    methods = {getattr(Dataset, name).__code__: name for name in public}
    called = set()

    def note(frame, event, _):
        # An op that only another op calls has not been recorded with arguments of a user's.
        if frame.f_code in methods and not frame.f_back.f_globals["__name__"].startswith(
            "mploader"
        ):
            called.add(methods[frame.f_code])

    profiler = sys.getprofile()
    sys.setprofile(note)
    try:
        for name in recorded(FILE):
            loader_of(CASES[name], folder).close()
    finally:
        sys.setprofile(profiler)
    assert not public - called, "add these to variants.py, and run this file as a script"


if __name__ == "__main__":
    path = output_folder(__doc__) / FILE
    logging.getLogger("mploader").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        inputs.write_all(Path(scratch))
        record_missing(path, CASES, partial(record, Path(scratch)))
