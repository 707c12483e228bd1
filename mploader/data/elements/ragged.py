"""A batch of sequences of different lengths."""

from itertools import pairwise
from typing import Any, NamedTuple


class Ragged(NamedTuple):
    """A batch of sequences of different lengths, without padding, as `ragged_batch` gives it.

    Row i is `values[offsets[i]:offsets[i + 1]]`.

    Attributes:
        values: All rows, joined along their first axis. For lists of lists, this may itself be a
            `Ragged`, with a row for each inner list.
        offsets: Where each row starts in `values`, followed by where the last one ends, as int64.

    Examples:
        >>> import numpy as np
        >>> from mploader import Ragged
        >>> batch = Ragged(values=np.array([7, 8, 9]), offsets=np.array([0, 2, 2, 3]))
        >>> np.diff(batch.offsets)  # The lengths of the rows.
        array([2, 0, 1])
    """

    values: Any
    offsets: Any

    def rows(self) -> list[Any]:
        """Returns the list of rows, as views of `values`.

        If `values` is itself a `Ragged`, each row is a list of views.

        Examples:
            >>> (batch,) = Dataset.from_source([[7, 8], [9]]).ragged_batch(2)
            >>> batch.rows()
            [array([7, 8]), array([9])]
        """
        values = self.values.rows() if type(self.values) is Ragged else self.values
        return [values[start:stop] for start, stop in pairwise(self.offsets.tolist())]
