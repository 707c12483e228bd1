"""Origins as a run holds them: numbers, by which errors name an element's first source record.

Most are indices. That of a record in a file has a *location*: a hash in its high bits, which a table
of recent locations turns back into a name. Locations travel between processes beside their chunks.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from mploader.data.columns.types import Array, Indices

_IN_FILE = 1 << 58
_NUMBER_BITS = 28
_MOST_LOCATIONS = 8192

FILLER = -2
"""The origin of an element that a rank gets again, so as to keep in step with the others."""


class Traced(int):
    """An origin with its lineage; see `graph/lineage.py`. Only an array of objects keeps that."""


class Location(NamedTuple):
    """A file, and what is counted in it, from `base` on. `exact` turns a byte into a line or record."""

    file: str
    unit: str
    exact: Callable[[int], str] | None = None
    base: int = 0


Locations = dict[int, Location]
_recent: Locations = {}


def remember_locations(locations: Locations) -> None:
    for key, location in locations.items():
        _recent.pop(key, None)
        _recent[key] = location
    while len(_recent) > _MOST_LOCATIONS:
        with suppress(RuntimeError, KeyError):  # Another thread has changed it.
            del _recent[next(iter(_recent))]


def origins_in(location: Location, numbers: Indices) -> tuple[Indices, Locations]:
    """The origins of these lines, records or bytes of a file, and the locations that they refer to."""
    origins, locations = np.empty_like(numbers), {}
    highs = numbers >> _NUMBER_BITS
    for high in set(highs.tolist()) if len(highs) and highs.any() else [0]:
        name = f"{location.file}\0{location.unit}\0{high}".encode(errors="surrogatepass")
        key = (_IN_FILE | (zlib.crc32(name) << _NUMBER_BITS) % _IN_FILE) >> _NUMBER_BITS
        locations[key] = location._replace(base=high << _NUMBER_BITS)
        np.add(numbers, (key - high) << _NUMBER_BITS, out=origins, where=highs == high)
    remember_locations(locations)
    return origins, locations


def has_location(origins: Indices) -> Array:
    return origins >= _IN_FILE


def locations_of(origins: Indices) -> Locations:
    keys = set((origins[has_location(origins)] >> _NUMBER_BITS).tolist())
    return {key: location for key in keys if (location := _recent.get(key))}


def _look_up(origin: int) -> tuple[Location | None, int]:
    key, number = divmod(int(origin), 1 << _NUMBER_BITS)
    location = _recent.get(key)
    return location, location.base + number if location else origin


def name_origin(origin: int) -> str:
    location, number = _look_up(origin)
    if location is None:
        return f"source element {number}"
    return f"{location.file}, {location.unit} {number}"


def sharpener(origin: int) -> Callable[[str], str] | None:
    """What rewrites a text that names `origin` by its byte. That takes a pass over the file."""
    location, number = _look_up(origin)
    if location is None or location.exact is None:
        return None
    return partial(_sharpened, f"{location.unit} {number}", partial(location.exact, number))


def _sharpened(rough: str, exact: Callable[[], str], text: str) -> str:
    return text.replace(f", {rough}", f", {exact()}", 1)


def locate(op: str, origin: int) -> str:
    return f"in {op}, at {name_origin(origin)}"
