"""INT96 timestamps, which have more range and more digits together than 64 bits hold.

pyarrow lets nanoseconds overflow, and cuts the digits off microseconds, without a word about either.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mploader.data.columns.arrow import numbers_of
from mploader.io.damage import Refusal
from mploader.sources.formats.parquet.survey import column_chunks


def check_microseconds(
    footer: Any, group: int, names: list[str], read: Callable[[str, str], Iterator[Any]]
) -> None:
    """Raises if they would change a value. `read` gives the batches of a leaf, in a unit."""
    if any(key.startswith(b"org.apache.spark.") for key in footer.metadata or ()):
        return  # Spark has nothing finer.
    for name, _, chunk in column_chunks(footer, group, names):
        if chunk.physical_type != "INT96":
            continue
        leaf = chunk.path_in_schema
        for coarse, fine in zip(read(leaf, "us"), read(leaf, "ns"), strict=True):
            # Where nanoseconds overflow, this product does so alike.
            if (_counts(coarse.column(0)) * 1000 != _counts(fine.column(0))).any():
                raise Refusal(
                    f"column {name!r} has INT96 timestamps that microseconds do not hold. Pass "
                    'int96_unit="ns" if all are in the years 1678 to 2261, or else int96_unit="us" '
                    "to drop their last three digits"
                )


def _counts(array: Any) -> Any:
    """Of a column that has one leaf."""
    from pyarrow import types

    while not types.is_timestamp(array.type):
        if types.is_struct(array.type):
            array = array.flatten()[0]
        else:
            array = array.storage if hasattr(array, "storage") else array.values
    return numbers_of(array.drop_null(), np.dtype(np.int64))
