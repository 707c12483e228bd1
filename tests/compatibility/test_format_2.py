"""States of format 2 that users have stored: of every source and op, in lanes and on ranks.

Running this file as a script, with the last release of that format on `PYTHONPATH`, records the
cases that have no entry yet, and changes no other.
"""

import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from compatibility.one_state import CASES, check_goes_on, check_resumes, loader_of, record_all
from compatibility.recording import output_folder, recorded
from mploader import Dataset

FILE = "format2.json"
NOT_OPS = {
    *("as_numpy_iterator", "cardinality", "element_spec", "explain"),
    *("get_single_element", "reduce", "save"),
}
"""The public members of `Dataset` that return no dataset."""


@pytest.mark.parametrize("name", recorded(FILE))
def test_a_recorded_state_resumes_with_the_recorded_rest(name, folder):
    check_goes_on(CASES[name], recorded(FILE)[name], folder)
    check_resumes(CASES[name], recorded(FILE)[name], folder, workers=2)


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
    record_all(output_folder(__doc__) / FILE, format=2)
