"""The rules by which shuffles and samples pick elements."""

import numpy as np

from mploader.data.columns.types import Array, Indices
from mploader.order.constants import SWEEP_EVERY
from mploader.order.hashing import Keys, digest, permute

_FRACTION_BITS = 53


def random_order(count: int, seed: int) -> Indices:
    return permute(np.arange(count), count, seed)


def buffer_slots(start: int, stop: int, size: int, seed: int) -> Indices:
    """The slot of a full shuffle buffer whose element goes out at each step from `start` to `stop`.

    It is a hash of the step, except that every fourth step sweeps through all slots in a random
    order. So nothing stays for more than four times the buffer's size.
    """
    slots: Indices = _modulo(digest(seed, np.arange(start, stop)), np.uint64(size)).view(np.int64)
    if len(sweeps := np.arange(start // SWEEP_EVERY, stop // SWEEP_EVERY)):
        swept = permute(_modulo(sweeps, size), size, digest(seed, -1))
        slots[-(start + 1) % SWEEP_EVERY :: SWEEP_EVERY] = swept
    return slots


def _modulo(values: Array, divisor: int | np.uint64) -> Array:
    """In place. NumPy divides by one number several times as fast as it takes remainders."""
    values -= values // divisor * divisor
    return values


def drain_order(count: int, seed: int) -> Indices:
    """The order in which a shuffle buffer's slots are emptied once its input has ended."""
    return random_order(count, digest(seed, -2))


def shuffled_runs(indices: Indices, count: int, rows: int, window: int, seed: int) -> Indices:
    """`shuffle_blocks` over `count` indexed elements, where a block is a run of so many `rows`."""
    span, whole_blocks = min(rows * window, count), count // rows
    windows, offsets = np.divmod(indices, span)
    last = windows == count // span
    for part, length in [(~last, span), (last, count % span)]:
        if part.any():
            offsets[part] = permute(offsets[part], length, digest(seed, windows[part]))
    blocks, offsets = np.divmod(windows * span + offsets, rows)
    if (whole := blocks < whole_blocks).any():
        blocks[whole] = permute(blocks[whole], whole_blocks, seed)
    # The short block always comes last, so let it be made of other rows each time.
    shuffled: Indices = (blocks * rows + offsets + digest(seed, -1) % count) % count
    return shuffled


def weighted_indices(totals: Array, draws: Keys) -> Indices:
    """The element that each random word picks. `totals` are running sums of weights, up to 1."""
    fractions = (draws >> np.uint64(64 - _FRACTION_BITS)) / (1 << _FRACTION_BITS)
    return np.searchsorted(totals, fractions, side="right")
