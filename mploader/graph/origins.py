"""Origins: the numbers by which errors trace an element to its source.

Most are indices. That of a record in a file has a *place*: a hash in its high bits, which a table
of recent places turns back into a name. Places travel between processes beside their chunks.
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
_MOST_PLACES = 8192

PADDING = -2
"""The origin of an element that a rank gets again, so as to keep in step with the others."""


class Place(NamedTuple):
    """A file, and what is counted in it, from `base` on. `exact` turns a byte into a line or record."""

    file: str
    unit: str
    exact: Callable[[int], str] | None = None
    base: int = 0


Places = dict[int, Place]
_recent: Places = {}


def remember_places(places: Places) -> None:
    for key, place in places.items():
        _recent.pop(key, None)
        _recent[key] = place
    while len(_recent) > _MOST_PLACES:
        with suppress(RuntimeError, KeyError):  # Another thread has changed it.
            del _recent[next(iter(_recent))]


def origins_in(place: Place, numbers: Indices) -> tuple[Indices, Places]:
    """The origins of these lines, records or bytes of a file, and the places that they refer to."""
    origins, places = np.empty_like(numbers), {}
    highs = numbers >> _NUMBER_BITS
    for high in set(highs.tolist()) if len(highs) and highs.any() else [0]:
        name = f"{place.file}\0{place.unit}\0{high}".encode(errors="surrogatepass")
        key = (_IN_FILE | (zlib.crc32(name) << _NUMBER_BITS) % _IN_FILE) >> _NUMBER_BITS
        places[key] = place._replace(base=high << _NUMBER_BITS)
        np.add(numbers, (key - high) << _NUMBER_BITS, out=origins, where=highs == high)
    remember_places(places)
    return origins, places


def has_place(origins: Indices) -> Array:
    return origins >= _IN_FILE


def places_of(origins: Indices) -> Places:
    keys = set((origins[has_place(origins)] >> _NUMBER_BITS).tolist())
    return {key: place for key in keys if (place := _recent.get(key))}


def _look_up(origin: int) -> tuple[Place | None, int]:
    key, number = divmod(int(origin), 1 << _NUMBER_BITS)
    place = _recent.get(key)
    return place, place.base + number if place else origin


def name_origin(origin: int) -> str:
    place, number = _look_up(origin)
    return f"source element {number}" if place is None else f"{place.file}, {place.unit} {number}"


def sharpener(origin: int) -> Callable[[str], str] | None:
    """What rewrites a text that names `origin` by its byte. That takes a pass over the file."""
    place, number = _look_up(origin)
    if place is None or place.exact is None:
        return None
    return partial(_sharpened, f"{place.unit} {number}", partial(place.exact, number))


def _sharpened(rough: str, exact: Callable[[], str], text: str) -> str:
    return text.replace(f", {rough}", f", {exact()}", 1)


def locate(op: str, origin: int) -> str:
    return f"in {op}, at {name_origin(origin)}"
