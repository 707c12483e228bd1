"""Recording and checking one state of each case, which the tests of formats 2 and 3 share.

An entry has a state from inside an epoch, and summaries of that epoch and of its rest. Some of
format 2 have one of the next epoch too.
"""

import logging
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

from compatibility import cases, changed_defaults, inputs
from compatibility.pipelines import with_draw
from compatibility.recording import EPOCH, SEED, record_missing, summary
from mploader import Loader
from support import through_json

CASES = cases.CASES | changed_defaults.CASES


def loader_of(case, folder, workers=0):
    dataset = case.build(folder).random_map(with_draw)
    return Loader(dataset, workers, seed=SEED, start_method="fork", **case.options)


def rows_of(case, loader):
    for row in loader:
        # A tuple reaches `with_draw` as several arguments.
        element = row["element"][0] if len(row["element"]) == 1 else row["element"]
        yield {"element": [case.kept(element), loader.padding], "draw": row["draw"]}


def run_epoch(case, loader, step=None):
    """The rows of one epoch, and the state after so many of them."""
    rows, state = [], None
    loader.set_epoch(EPOCH)
    for row in rows_of(case, loader):
        rows.append(row)
        if len(rows) == step:
            state = through_json(loader.state_dict())
    return rows, state


def record(format, folder, name):
    case = CASES[name]
    with loader_of(case, folder) as loader:
        count = len(run_epoch(case, loader)[0])
    step = count * 3 // 5 | 1  # Odd, so as to fall inside batches and blocks.
    with loader_of(case, folder) as loader:
        rows, state = run_epoch(case, loader, step)
        # Old rules must outlast an epoch. Today's have no other way to go.
        following = {"next epoch": summary(rows_of(case, loader))} if format < 3 else {}
    assert 0 < step < count and state["format"] == format, name
    summaries = {"epoch": summary(rows), "rest": summary(rows[step:])} | following
    return summaries | {"step": step, "state": state}


def record_all(path, format):
    logging.getLogger("mploader").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        inputs.write_all(Path(scratch))
        record_missing(path, CASES, partial(record, format, Path(scratch)))


def check_resumes(case, entry, folder, workers):
    with loader_of(case, folder, workers) as loader:
        loader.load_state_dict(through_json(entry["state"]))
        assert summary(rows_of(case, loader)) == entry["rest"], f"{workers} workers"


def check_goes_on(case, entry, folder):
    """Through a save at once, one after a step and one after the epoch; a skip; and a whole epoch."""
    state, rows = entry["state"], []
    with loader_of(case, folder) as loader:
        for steps in (0, 1, None):
            loader.load_state_dict(through_json(state))
            rows += islice(rows_of(case, loader), steps)
            state = loader.state_dict()
        assert summary(rows) == entry["rest"]
        loader.load_state_dict(through_json(entry["state"]))
        loader.skip(steps := (len(rows) + 1) // 2)
        assert summary(rows_of(case, loader)) == summary(rows[steps:])
    with loader_of(case, folder) as loader:
        loader.load_state_dict(through_json(state))
        if "next epoch" in entry:
            assert summary(rows_of(case, loader)) == entry["next epoch"]
        check_epoch(case, entry, loader)


def check_epoch(case, entry, loader):
    rows, state = run_epoch(case, loader, entry["step"])
    assert summary(rows) == entry["epoch"]
    assert state.keys() == entry["state"].keys()
    assert state["fingerprint"] == entry["state"]["fingerprint"]
