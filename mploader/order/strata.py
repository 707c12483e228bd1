"""The rule by which a weighted mixture chooses its inputs."""

from functools import lru_cache
from itertools import accumulate

import numpy as np

from mploader.data.columns.types import Indices
from mploader.order import hashing
from mploader.order.constants import STRATUM

_ONE = 1 << 64


class Strata:
    """Endless choices by one set of weights.

    Each stratum holds each input by its weight, to within rounding, in random order. So the counts
    before any stratum have a closed form, and a split can start anywhere without replaying the stream.
    """

    def __init__(self, weights: tuple[float, ...], inputs: int) -> None:
        self.inputs, self.used = inputs, np.flatnonzero(weights)
        ratios = [weight.as_integer_ratio() for weight in weights if weight]
        scale = max(denominator for _, denominator in ratios)
        whole = [numerator * (scale // denominator) for numerator, denominator in ratios]
        rests = list(accumulate(reversed(whole)))[::-1]
        self.fractions = [weight * _ONE // rest for weight, rest in zip(whole, rests, strict=True)]
        """Each weight as a fixed-point fraction of itself and those after it."""

    def counts_before(self, draw: int, entropy: int, pass_key: int) -> Indices:
        stratum, within = divmod(draw, STRATUM)
        counts = _counts_before(self, stratum, hashing.digest(entropy, pass_key, 2))
        if within:
            drawn = self.choices(np.arange(draw - within, draw), entropy, pass_key)
            counts = counts + np.bincount(drawn, minlength=self.inputs)
        return counts

    def choices(self, draws: Indices, entropy: int, pass_key: int) -> Indices:
        values = np.empty(len(draws), np.int64)
        strata, offsets = np.divmod(draws, STRATUM)
        for stratum in np.unique(strata).tolist():
            before = self.counts_before(stratum * STRATUM, entropy, pass_key)
            quota = self.counts_before((stratum + 1) * STRATUM, entropy, pass_key) - before
            here = strata == stratum
            seed = hashing.digest(entropy, pass_key, 3, stratum)
            drawn = hashing.permute(offsets[here], STRATUM, seed)
            values[here] = np.searchsorted(np.cumsum(quota), drawn, side="right")
        return values


@lru_cache(maxsize=16)
def _counts_before(strata: Strata, stratum: int, seed: int) -> Indices:
    """It takes a step for each input, so it is done once for all the draws of a stratum."""
    roundings, left, own = hashing.digest(seed, np.arange(len(strata.used))), stratum * STRATUM, []
    for fraction, rounding in zip(strata.fractions, roundings.tolist(), strict=True):
        own.append((left * fraction + rounding) >> 64)
        left -= own[-1]
    counts = np.zeros(strata.inputs, np.int64)
    counts[strata.used] = own
    counts.flags.writeable = False
    return counts
