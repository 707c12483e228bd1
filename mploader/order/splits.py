"""The rules by which `split` lines samples up, and cuts that line into parts.

A sample's place in the line does not depend on the others, so adding some moves only those near a cut.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mploader.data.columns.types import Array, Indices
from mploader.order.hashing import Keys, digest, mix

_MOST_PATH_CHARACTERS = 1024
_U = np.uint64


def hashes_of(texts: Iterable[str]) -> Keys:
    blake, data = hashlib.blake2b, bytearray()
    for text in texts:
        data += blake(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return np.frombuffer(data, "<u8").astype(_U)


class Texts(NamedTuple):
    """The identities of some samples. Of a text that cannot be a path, only a hash is kept."""

    hashes: Keys
    """0 for a path, and for a sample without text."""
    paths: Array
    """None for any other."""

    @classmethod
    def of(cls, texts: Sequence[str | None]) -> Texts:
        paths = [t if t and "/" in t and len(t) <= _MOST_PATH_CHARACTERS else None for t in texts]
        rows = [row for row, path in enumerate(paths) if path is None and texts[row] is not None]
        hashes = np.zeros(len(texts), _U)
        hashes[rows] = hashes_of(texts[row] or "" for row in rows)
        return cls(hashes, np.array(paths, object))

    @classmethod
    def joined(cls, parts: Sequence[Texts]) -> Texts:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def distinct(self) -> int:
        changes = np.count_nonzero(np.diff(np.sort(self.hashes), prepend=_U(0)))
        return int(changes) + len(set(self.paths.tolist()) - {None})

    def keys(self) -> Keys:
        """A sample without text is known by its index."""
        keys, rows = self.hashes.copy(), np.flatnonzero(self.paths)
        keys[rows] = hashes_of(_endings(self.paths[rows].tolist()))
        rows = np.flatnonzero(keys == 0)
        keys[rows] = mix(rows.view(_U))
        return keys


def _endings(paths: list[str]) -> list[str]:
    """Each path's file name, with as many of its folders as it takes to tell it from the others.

    The folder that all are in would not do as a root: it changes when files arrive in a sibling.
    """
    endings = [path[path.rfind("/") + 1 :] for path in paths]
    if len(set(endings)) == len(endings):
        return endings
    found, left = dict(zip(paths, endings, strict=True)), list(dict.fromkeys(paths))
    while left:
        counts = Counter(map(found.__getitem__, left))
        left = [path for path in left if counts[found[path]] > 1]
        for path in left:
            found[path] = path[path.rfind("/", 0, max(0, len(path) - len(found[path]) - 1)) + 1 :]
    return list(map(found.__getitem__, paths))


def members_by_key(keys: Keys, counts: Sequence[int], seed: int) -> list[Indices]:
    """The indices in each part. Equal keys stay together, and the counts come as near as that allows."""
    places = digest(seed % (1 << 64), 6, keys)
    order = np.argsort(places, kind="stable")
    places = places[order]
    sizes = np.diff(np.flatnonzero(np.r_[True, places[1:] != places[:-1], True]))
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
