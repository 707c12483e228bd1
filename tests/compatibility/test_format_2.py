"""States of format 2 that users have stored: of every source and op, in lanes and on ranks.

Running this file as a script, with the last release of that format on `PYTHONPATH`, records the
cases that have no entry yet, and changes no other.
"""

import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from compatibility.one_state import CASES, check_goes_on, check_resumes, record_all
from compatibility.recording import output_folder, recorded

FILE = "format2.json"


@pytest.mark.parametrize("name", recorded(FILE))
def test_a_recorded_state_resumes_with_the_recorded_rest(name, folder):
    check_goes_on(CASES[name], recorded(FILE)[name], folder)
    check_resumes(CASES[name], recorded(FILE)[name], folder, workers=2)


if __name__ == "__main__":
    record_all(output_folder(__doc__) / FILE, format=2)
