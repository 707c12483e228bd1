"""Python's and pandas' timestamps, dates and durations, which a batch holds as NumPy's."""

from datetime import date, datetime, timedelta, timezone
from typing import Any

import numpy as np

TIMES = (date, timedelta, np.datetime64, np.timedelta64)
_EPOCH, _UTC_EPOCH = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=timezone.utc)
_MICROSECOND = timedelta(microseconds=1)


def time_dtype(kind: type) -> np.dtype[Any]:
    """The unit goes by the class, so that it is the same in every batch. pandas' count nanoseconds."""
    unit = "ns" if hasattr(kind, "to_numpy") else "us"
    if issubclass(kind, timedelta):
        return np.dtype(f"m8[{unit}]")
    return np.dtype(f"M8[{unit}]" if issubclass(kind, datetime) else "M8[D]")


def _count(time: Any) -> int:
    """Of its units since 1970, in UTC if it has a time zone."""
    if hasattr(time, "to_numpy"):
        return int(time.value)
    if isinstance(time, datetime):
        time -= _EPOCH if time.utcoffset() is None else _UTC_EPOCH
    count: int = (
        time // _MICROSECOND if isinstance(time, timedelta) else (time - _EPOCH.date()).days
    )
    return count


def as_times(items: list[Any]) -> Any:
    """An array with NaT for None; or None, unless the other items are all times or all durations."""
    kinds = set(map(type, items)) - {type(None)}
    if not kinds or not all(issubclass(kind, TIMES) for kind in kinds):
        return None
    if len({issubclass(kind, (timedelta, np.timedelta64)) for kind in kinds}) > 1:
        return None
    dtypes = {kind: time_dtype(kind) for kind in kinds if not issubclass(kind, np.generic)}
    present = [item for item in items if item is not None]
    if len(kinds) == len(dtypes) == 1:
        values = np.fromiter(map(_count, present), np.int64).view(dtypes[kinds.pop()])
    else:
        values = np.array(
            [np.int64(_count(t)).view(dtypes[type(t)]) if type(t) in dtypes else t for t in present]
        )
    times = np.full(len(items), "NaT", values.dtype)
    times[[item is not None for item in items]] = values
    return times
