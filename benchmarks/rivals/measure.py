"""One shuffled pass of one loader, or the rest of one from a state. Prints its figures as JSON."""

import pickle
import sys
import time
import zlib
from pathlib import Path

import torch  # noqa: F401  A trainer has imported it before it makes a loader, so it is not timed.

from benchmarks.jobs import tokens
from benchmarks.measure import Clocks, PeakMemory, finish
from benchmarks.rivals import OURS, RIVALS
from benchmarks.rivals.marks import marks_in, tokenize_and_mark


def record(batch):
    """A batch's checksum, its number of tokens, and the documents that begin in it."""
    ids = tokens.unpadded(batch).numpy()
    return zlib.crc32(ids.tobytes()), len(ids), marks_in(ids)


def unbroken(stream, began, state_file, middle):
    first, batches, documents, memory, cut = None, [], 0, PeakMemory(), None
    for batch in stream.start_epoch():
        first = first or time.perf_counter() - began
        batches.append(record(batch))
        documents += len(batches[-1][2])
        # As a job of as many ranks as lanes would, it saves after a whole round of them.
        if cut is None and documents >= middle and len(batches) % tokens.LANES == 0:
            cut = len(batches)
            state_file.write_bytes(pickle.dumps(stream.state()))
        memory.sample()
    timed = Clocks().read(sum(1 for _ in stream.start_epoch()))
    return timed | {"first_batch": first, "pss": memory.peak, "batches": batches, "cut": cut}


def resumed(stream, began, state_file):
    stream.restore(pickle.loads(state_file.read_bytes()))
    first, batches = None, []
    for batch in stream.start_epoch():
        first = first or time.perf_counter() - began
        batches.append(record(batch))
    return {"first_batch": first, "batches": batches}


def main(name, file_count, state_file, middle=None):
    """With `middle`, saves a state after so many documents. Without it, resumes from that state."""
    files, began = tokens.corpus(1, int(file_count)), time.perf_counter()
    form = OURS if name == "mploader" else RIVALS[name]
    arguments = form.build(files, tokenize_and_mark, shuffled=True), began, Path(state_file)
    finish(unbroken(*arguments, int(middle)) if middle else resumed(*arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
