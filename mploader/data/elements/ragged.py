"""A batch of sequences of different lengths."""

from itertools import pairwise
from typing import Any, NamedTuple


class Ragged(NamedTuple):
    """Row i is `values[offsets[i]:offsets[i + 1]]`. `offsets` is int64, and one longer than the batch.

    For lists of lists, `values` may itself be a `Ragged`, with a row for each inner list.

    >>> import numpy as np
    >>> Ragged(np.array([7, 8, 9]), np.array([0, 2, 2, 3])).rows()
    [array([7, 8]), array([], dtype=int64), array([9])]
    """

    values: Any
    offsets: Any

    def rows(self) -> list[Any]:
        """Views of `values`, one for each row. If that is a `Ragged`, each row is a list of views."""
        values = self.values.rows() if type(self.values) is Ragged else self.values
        return [values[start:stop] for start, stop in pairwise(self.offsets.tolist())]
