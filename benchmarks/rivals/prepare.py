"""Makes one loader's index or conversion, in this process. Prints the time that it took as JSON."""

import sys
import time
from pathlib import Path

from benchmarks.measure import finish
from benchmarks.rivals import Form


def main(module, folder, *files):
    prepare, began = Form(module).load().prepare, time.perf_counter()
    prepare(list(map(Path, files)), Path(folder))
    finish({"seconds": time.perf_counter() - began})


if __name__ == "__main__":
    main(*sys.argv[1:])
