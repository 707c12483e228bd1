"""What tests in several folders need. No test file imports another: shared code goes here."""

from pathlib import Path

from support.calls import Calls
from support.processes import eventually, is_running, python, script, start_python
from support.states import by_old_rules, edited_state, fields_of
from support.values import exact, plain, read, through_json

__all__ = [
    "ROOT",
    "Calls",
    "by_old_rules",
    "edited_state",
    "eventually",
    "exact",
    "fields_of",
    "is_running",
    "plain",
    "python",
    "read",
    "script",
    "start_python",
    "through_json",
]

ROOT = Path(__file__).parents[2]
