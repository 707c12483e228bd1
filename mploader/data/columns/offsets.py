"""The offsets of runs that lie end to end: run i covers `offsets[i]` to `offsets[i + 1]`."""

from collections.abc import Sequence

import numpy as np

from mploader.data.columns.deferred import Indices

_MANY_RUNS = 1024


def offsets_of(lengths: Sequence[int] | Indices) -> Indices:
    """Zero, then the running total."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def joined_offsets(several: Sequence[Indices]) -> Indices:
    parts, end = [np.zeros(1, np.int64)], 0
    for offsets in several:
        shift = end - int(offsets[0])
        parts.append(offsets[1:] + shift)
        end = int(offsets[-1]) + shift
    return np.concatenate(parts)


def rows_in_runs(starts: Indices, offsets: Indices) -> Indices:
    """All the rows of runs that begin at `starts`, and are as long as `offsets` say."""
    shifts = starts - offsets[:-1]
    if len(starts) < _MANY_RUNS:
        return np.repeat(shifts, np.diff(offsets)) + np.arange(offsets[-1])
    # A sum of steps has no branch for each run, which `repeat` mispredicts.
    steps = np.ones(offsets[-1] + 1, np.int64)
    np.add.at(steps, offsets[:-1], np.diff(shifts, prepend=1))
    return np.cumsum(steps, out=steps)[:-1]
