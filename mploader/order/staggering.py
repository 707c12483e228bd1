"""The rule by which the lanes of a mixture by size are kept out of step with one another."""

import math

import numpy as np

from mploader.data.columns.types import Array

_STEPS = np.array(
    [(math.sqrt(5) - 1) / 2, math.sqrt(2) - 1, math.sqrt(3) - 1, (math.sqrt(13) - 3) / 2]
)
"""The multiples of each fill the unit interval evenly, however few in a row are taken."""
_MOST_OF_THE_TIME = 1 - 2**-20


def delays(lane: int, weights: Array, sizes: Array, is_packed: bool) -> Array:
    """By what size each input is held back in one lane, or ahead if that is negative.

    Lanes that start alike would all come to a long element at once. So each input's turns are spread
    over the time between two of them, as judged by the `sizes` of the inputs' next elements. Lanes are
    read at equal rates, so that time is in elements, or in size if the elements are packed.
    """
    rates = np.divide(weights, sizes, out=np.zeros_like(weights), where=sizes > 0)
    if not rates.any():
        return rates
    parts = weights if is_packed else rates
    own_time = np.minimum(parts / math.fsum(parts), _MOST_OF_THE_TIME)
    fractions = (0.5 + lane * _STEPS[np.arange(len(sizes)) % len(_STEPS)]) % 1 - 0.5
    fractions[rates.argmax()] = 0  # The others move against the most frequent one.
    result: Array = np.where(rates > 0, fractions * sizes / (1 - own_time), 0)
    return result
