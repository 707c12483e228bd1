"""What the elements of each row of the battery are made of, by plain lists.

Over `VALUES`, any number in an element shows which source element it came of. So by default an
element's origins must be just those whose numbers it holds. `MODELS` has the rows that hide them.
Each model takes the `random.Random` that its row gets, and the values of its input.
"""

from support import model, plain
from support.battery import run_of

VALUES = [1001 + 10 * index + index % 4 for index in range(30)]
"""None has an empty `run_of`, which would leave no number in a batch."""
_SECOND_INPUTS = 500
"""From here on are their values. Smaller numbers are padding, positions and keys."""


def held_by(*element):
    """The source values that it holds, in order and each once."""
    held = []
    for part in plain(element):
        if isinstance(part, int):
            found = [VALUES[(part - 1000) // 10] if part >= 1000 else part]
        else:
            found = held_by(*(part.values() if isinstance(part, dict) else part))
        held += [x for x in found if x >= _SECOND_INPUTS]
    return list(dict.fromkeys(held))


def one_to_one(rng, items):
    return [[x] for x in items]


def with_separators(items):
    """Each token is its sequence's source value, also the separator."""
    return [[x] * (len(run_of(x)) + 1) for x in items]


def pack_end_to_end(rng, items):
    return list(map(held_by, model.concatenated(with_separators(items), rng.randint(2, 7))))


def pack_with_truncation(rng, items):
    length = rng.randint(2, 3)
    return list(map(held_by, model.pack([run[:length] for run in with_separators(items)], length)))


def unique(rng, items):
    keys = [x * x % 61 for x in items]
    return [[x] for index, x in enumerate(items) if keys.index(keys[index]) == index]


MODELS = {
    **dict.fromkeys(
        ["map", "random_map", "seed_globals", "batched_map", "threaded_map", "scan"], one_to_one
    ),
    "pack_end_to_end": pack_end_to_end,
    "pack_with_truncation": pack_with_truncation,
    "unique": unique,
}
