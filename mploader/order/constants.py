"""The constants that orders and positions depend on. Changing one breaks stored states."""

BLOCK_BYTES = 1 << 21
"""Files of records are cut into blocks of this size, which positions count."""
FEW_FILES = 8
"""Where a worker must walk a file to find a block's first record, only so few files are cut."""

DEFAULT_CYCLE_LENGTH = 16
"""Of `interleave`. tf.data takes the number of cores, which would tie the order to the machine."""

LEAST_PIECE_BYTES, MOST_PIECE_ROWS = 1 << 12, 1 << 14
"""The bounds on the piece that `shuffle_blocks` takes from a block for one mix."""

SHUFFLED_COLUMNS = 1 << 12
"""Lanes get shuffled blocks by so many columns at most. See `order/shares.py`."""
CUT_TOLERANCE = 512
"""A cut between two lanes moves to the edge of its block if that is within one part in so many of a share."""
FINEST_FRACTION = 1 << 24
"""The largest denominator of a lane's fraction of a block's rows, so that products fit in 64 bits."""

SWEEP_EVERY = 4
"""A shuffle buffer sweeps through its slots at every so many steps. See `order/shuffles.py`."""
LEAST_ANCHOR_GAP = 1024
"""The fewest elements between two points from which a resume can refill a shuffle buffer."""

STRATUM = 4096
"""Each so many draws of a mixture match its weights, to within rounding."""

REPLACEMENT_TRIES = 100
"""How many elements `ignore_errors(replace=True)` tries instead of one that failed."""
