"""Making one run in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

OFFLINE = Path(__file__).parent.parent / "scripts" / "offline"


ALLOCATOR = ":".join(
    [
        f"glibc.malloc.mmap_threshold={32 << 20}",
        f"glibc.malloc.trim_threshold={256 << 20}",
        "glibc.cpu.x86_non_temporal_threshold=0x80000",
    ]
)
"""The settings that mploader's workers give themselves."""


def run_module(*arguments, allocator=False):
    tunables = {"GLIBC_TUNABLES": ALLOCATOR} if allocator else {}
    command = [sys.executable, "-m", *arguments]
    result = subprocess.run(
        [OFFLINE, *command]
        if any(argument.endswith(("_ray", "ray_data")) for argument in arguments)
        else command,
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHON": sys.executable} | tunables,
    )
    if result.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])
