"""Making one run in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

OFFLINE = Path(__file__).parent.parent / "scripts" / "offline"


def run_module(*arguments):
    command = [sys.executable, "-m", *arguments]
    result = subprocess.run(
        [OFFLINE, *command]
        if any(argument.endswith(("_ray", "ray_data")) for argument in arguments)
        else command,
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHON": sys.executable},
    )
    if result.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])
