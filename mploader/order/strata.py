"""The rule by which a weighted mixture chooses its inputs."""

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
        self._inputs, self._used = inputs, np.flatnonzero(weights)
        ratios = [weight.as_integer_ratio() for weight in weights if weight]
        scale = max(denominator for _, denominator in ratios)
        whole = [numerator * (scale // denominator) for numerator, denominator in ratios]
        self._fractions = [weight * _ONE // sum(whole[i:]) for i, weight in enumerate(whole)]
        """Each weight as a fixed-point fraction of itself and those after it."""

    def counts_before(self, draw: int, entropy: int, pass_key: int) -> Indices:
        seed, within = hashing.digest(entropy, pass_key, 2), draw % STRATUM
        counts, left = np.zeros(self._inputs, np.int64), draw - within
        for index, fraction in enumerate(self._fractions):
            count = (left * fraction + hashing.digest(seed, index)) // _ONE
            counts[self._used[index]], left = count, left - count
        if within:
            drawn = self.choices(np.arange(draw - within, draw), entropy, pass_key)
            counts += np.bincount(drawn, minlength=self._inputs)
        return counts

    def choices(self, draws: Indices, entropy: int, pass_key: int) -> Indices:
        values = np.empty(len(draws), np.int64)
        strata, offsets = np.divmod(draws, STRATUM)
        for stratum in np.unique(strata).tolist():
            quota = self.counts_before((stratum + 1) * STRATUM, entropy, pass_key)
            quota -= self.counts_before(stratum * STRATUM, entropy, pass_key)
            here = strata == stratum
            seed = hashing.digest(entropy, pass_key, 3, stratum)
            drawn = hashing.permute(offsets[here], STRATUM, seed)
            values[here] = np.searchsorted(np.cumsum(quota), drawn, side="right")
        return values
