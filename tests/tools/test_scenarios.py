"""The judge of scenario scripts must not pass what failed or never ran."""

import os
from functools import partial

import pytest

from support import ROOT, python, script
from support.scenarios import ENDING, Scenario

SOURCE = """
    import os, pytest
    from support.scenarios import check
    with open("runs", "a") as file:
        file.write(".")
    with check("wrong"):
        assert 1 == 2, "the wrong number"
    with check("no error"), pytest.raises(KeyError):
        pass
    with check("right"):
        pass
    with check("unlisted"):
        pass
    with check("crashes"):
        os._exit(0)
"""


def test_each_check_has_its_own_verdict_from_one_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    faults = {
        "wrong": r"(?s)Traceback.*the wrong number",
        "no error": "DID NOT RAISE",
        "crashes": "never ran to its end",
        "forgotten": "never ran to its end",
    }
    start = partial(python, script(tmp_path, SOURCE), check=False)
    scenario = Scenario("faulty", start, ["right", *faults])
    scenario.verify("right", tmp_path)
    for name, fault in (faults | {ENDING: "does not list 'unlisted'"}).items():
        with pytest.raises(pytest.fail.Exception, match=fault):
            scenario.verify(name, tmp_path)
    with pytest.raises(pytest.fail.Exception, match="never ran to its end"):
        scenario._replace(ranks=2).verify("right", tmp_path)
    assert (tmp_path / "scenario-faulty" / "work" / "runs").read_text() == "."
