"""The rules by which `split` lines samples up, and cuts that line into parts.

A sample's place in the line does not depend on the others, so adding some moves only those near a cut.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from mploader.data.columns.types import Array, Indices
from mploader.order.hashing import Keys, digest, mix

FILE_NAME = re.compile(r"\.[A-Za-z]\w{1,7}\Z")
_NUMBERED = re.compile(r"[^.]*\d|.*\d.*\.")
_MOST_PATH_CHARACTERS = 1024
_FEW_PATHS, _FEW_OF_ALL = 8, 1 / 32
_U = np.uint64


def hashes_of(texts: Iterable[str]) -> Keys:
    blake, data = hashlib.blake2b, bytearray()
    for text in texts:
        data += blake(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return np.frombuffer(data, "<u8").astype(_U)


class Identities(NamedTuple):
    """Samples of equal `keys` stand side by side in the line, and are one if their `ties` are equal."""

    keys: Keys
    ties: Keys

    @classmethod
    def of(cls, keys: Keys) -> Identities:
        return cls(keys, np.zeros_like(keys))


class Texts(NamedTuple):
    """The identities of some samples. Of a text that cannot be a path, only a hash is kept."""

    hashes: Keys
    """0 for a path, and for a sample without text."""
    paths: Array
    """None for any other."""
    starts: Indices
    """Where the part of each path begins that counts, and stays when the data is moved."""

    @classmethod
    def of(cls, texts: Sequence[str | None], roots: Sequence[str] = ()) -> Texts:
        """With `roots`, all are known to be paths."""
        paths = [t if t and "/" in t and (roots or _is_path(t)) else None for t in texts]
        rows = [row for row, path in enumerate(paths) if path is None and texts[row] is not None]
        hashes = np.zeros(len(texts), _U)
        hashes[rows] = hashes_of(texts[row] or "" for row in rows)
        return cls(hashes, np.array(paths, object), _starts(paths, roots))

    @classmethod
    def joined(cls, parts: Sequence[Texts]) -> Texts:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def distinct(self) -> int:
        changes = np.count_nonzero(np.diff(np.sort(self.hashes), prepend=_U(0)))
        return int(changes) + len(set(self.paths.tolist()) - {None})

    def identities(self) -> Identities:
        """A sample without text is known by its index."""
        (keys, ties), rows = Identities.of(self.hashes.copy()), np.flatnonzero(self.paths)
        keys[rows], ties[rows] = _of_paths(self.paths[rows].tolist(), self.starts[rows].tolist())
        rows = np.flatnonzero(keys == 0)
        keys[rows] = mix(rows.view(_U))
        return Identities(keys, ties)


def _is_path(text: str) -> bool:
    """Prose and markup have slashes too, and all of their text must count."""
    if len(text) > _MOST_PATH_CHARACTERS or "\n" in text or "</" in text:
        return False
    return " " not in text or text[0] in "/~" or bool(FILE_NAME.search(text))


def _starts(paths: Sequence[str | None], roots: Sequence[str]) -> Indices:
    """After the first of the `roots` that a path is in, or else at the folder that holds its file.

    The folder that all are in would not do as a root: it changes when files arrive in a sibling.
    """
    numbers = {root: number for number, root in enumerate(dict.fromkeys(roots))}

    @cache
    def start_in(folder: str) -> int:
        ends = [0, *(slash.end() for slash in re.finditer("/", folder))] if roots else []
        known = [(numbers[folder[:end]], end) for end in ends if folder[:end] in numbers]
        return min(known)[1] if known else folder.rfind("/", 0, -1) + 1

    starts = (start_in(path[: path.rfind("/") + 1]) if path else 0 for path in paths)
    return np.fromiter(starts, np.int64, len(paths))


def _of_paths(paths: list[str], starts: list[int]) -> Identities:
    """Each is placed by its ending from its start on, so that other paths have no say in that.

    Where different paths end alike, longer endings only break the tie if the name is a serial number,
    as in `fri/train/shard-007`. Any other, as in `scene/rgb/left.png`, may say what kind of sample it
    is. A tie would put all of that kind into one part, so there the longer endings give the places.
    """
    endings = [path[start:] for path, start in zip(paths, starts, strict=True)]
    if len(set(endings)) == len(endings):
        return Identities.of(hashes_of(endings))
    longer = _told_apart(dict(zip(paths, endings, strict=True)))
    names = Counter(path.rpartition("/")[2] for path in longer)
    few = max(_FEW_PATHS, len(longer) * _FEW_OF_ALL)
    serial = {name for name, count in names.items() if count <= few and _NUMBERED.match(name)}
    placed = (
        ending if path.rpartition("/")[2] in serial else longer[path]
        for path, ending in zip(paths, endings, strict=True)
    )
    return Identities(hashes_of(placed), hashes_of(map(longer.__getitem__, paths)))


def _told_apart(endings: dict[str, str]) -> dict[str, str]:
    """Gives each path's ending as many more folders as it takes to tell it from the others."""
    left = list(endings)
    while left:
        counts = Counter(map(endings.__getitem__, left))
        left = [path for path in left if counts[endings[path]] > 1]
        for path in left:
            stop = max(0, len(path) - len(endings[path]) - 1)
            endings[path] = path[path.rfind("/", 0, stop) + 1 :]
    return endings


def members_by_identity(identities: Identities, counts: Sequence[int], seed: int) -> list[Indices]:
    """The indices in each part. Equal ones stay together, and the counts come as near as that allows."""
    places, ties = digest(seed % (1 << 64), 6, identities.keys), identities.ties
    order = np.lexsort((ties, places)) if ties.any() else np.argsort(places, kind="stable")
    places, ties = places[order], ties[order]
    is_new = (places[1:] != places[:-1]) | (ties[1:] != ties[:-1])
    sizes = np.diff(np.flatnonzero(np.r_[True, is_new, True]))
    # The first part is mostly the largest, so it takes what the others have no room for.
    first, *others = [part for part, count in enumerate(counts) if count]
    owners = np.full(len(sizes), first)
    for part in reversed(others):
        owners[_groups_for(counts[part], sizes, np.flatnonzero(owners == first))] = part
    owners = np.repeat(owners, sizes)
    return [order[owners == part] for part in range(len(counts))]


def _groups_for(count: int, sizes: Indices, free: Indices) -> Indices:
    """The first of the `free` groups that fit into `count`; and one more, if that comes nearer to it."""
    taken, room, fitting = [free[:0]], count, free
    while len(fitting := fitting[sizes[fitting] <= room]):
        ends = np.cumsum(sizes[fitting])
        stop = int(np.searchsorted(ends, room, side="right"))
        taken.append(fitting[:stop])
        room, fitting = room - int(ends[stop - 1]), fitting[stop:]
    groups = np.concatenate(taken)
    if room and len(left := np.setdiff1d(free, groups, assume_unique=True)):
        smallest = left[np.argmin(sizes[left])]
        if sizes[smallest] < 2 * room or room == count:
            return np.append(groups, smallest)
    return groups


def members_by_index(places: Indices, count: int, seed: int) -> Indices:
    """The index at each place of the line of `count` indices, in constant memory.

    Of each two neighbours, a hash sends one to the line's first half and one to its second, and so on
    within each half. So the sizes of the halves are known without counting, and an index that is
    appended leaves the others in their order.
    """
    salts = [_U(digest(seed % (1 << 64), 7, level)) for level in range((count - 1).bit_length())]
    places, one = places.astype(_U), _U(1)
    lengths, halves = np.full(len(places), count, _U), np.zeros(len(places), _U)
    for level, salt in enumerate(salts):
        pairs = lengths >> one
        first = pairs + (lengths & one & ~_coin(pairs, halves, level, salt))
        is_second = places >= first
        places -= first * is_second
        lengths = np.where(is_second, lengths - first, first)
        halves = (halves << one) | is_second
    indices = np.zeros(len(places), _U)
    for level, salt in reversed(list(enumerate(salts))):
        side, halves = halves & one, halves >> one
        indices = (indices << one) | (_coin(indices, halves, level, salt) ^ side)
    return indices.view(np.int64)


def _coin(pairs: Keys, halves: Keys, level: int, salt: np.uint64) -> Keys:
    """Which of a pair goes to the first half. `halves` has a bit for each choice that led there."""
    word: Keys = ((pairs << _U(level)) | halves) ^ salt
    word *= _U(0xBF58476D1CE4E5B9)
    word ^= word >> _U(32)
    word *= _U(0x94D049BB133111EB)
    word >>= _U(63)
    return word
