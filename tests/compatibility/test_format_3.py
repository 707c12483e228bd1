"""States of format 3, and the orders of runs that start without a state.

Running this file as a script records the cases that have no entry yet, and changes no other.
"""

import inspect
import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from compatibility.one_state import CASES, check_epoch, loader_of, record_all, rows_of
from compatibility.recording import output_folder, recorded, summary
from mploader import Dataset
from support import through_json

FILE = "format3.json"
NOT_OPS = {
    *("as_numpy_iterator", "cardinality", "element_spec", "explain"),
    *("get_single_element", "reduce", "save"),
}
"""The public members of `Dataset` that return no dataset."""


@pytest.mark.parametrize("name", CASES)
def test_the_order_is_as_recorded_and_a_recorded_state_resumes(name, folder):
    case, entry = CASES[name], recorded(FILE)[name]
    with loader_of(case, folder) as loader:
        check_epoch(case, entry, loader)
        loader.load_state_dict(through_json(entry["state"]))
        assert summary(rows_of(case, loader)) == entry["rest"]


def test_no_entry_has_lost_its_case():
    assert recorded(FILE).keys() == CASES.keys()


def test_every_source_and_op_has_a_recorded_state(folder):
    # tf.data's other methods are listed too, but only give advice when they are looked up.
    public = {name for name in dir(Dataset) if name[0] != "_" and hasattr(Dataset, name)} - NOT_OPS
    methods = {inspect.unwrap(getattr(Dataset, name)).__code__: name for name in public}
    called = set()

    def note(frame, event, _):
        if frame.f_code not in methods:
            return
        caller = frame.f_back
        while caller.f_globals["__name__"] == "mploader.plan.written_calls":
            caller = caller.f_back
        # An op that only another op calls has not been recorded with arguments of a user's.
        if not caller.f_globals["__name__"].startswith("mploader"):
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
    record_all(output_folder(__doc__) / FILE, format=3)
