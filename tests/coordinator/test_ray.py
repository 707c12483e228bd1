import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT


@pytest.mark.timeout(330)
def test_on_a_cluster_of_two_nodes():
    offline, environment = ROOT / "scripts" / "offline", os.environ | {"PYTHON": sys.executable}
    if subprocess.run([offline, "true"], capture_output=True, env=environment).returncode:
        pytest.skip("this user may not make a network namespace")
    command = [offline, sys.executable, Path(__file__).with_name("ray_scenario.py")]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert result.stdout.count("passed ") == 7, result.stdout + result.stderr[-5000:]
