"""What an element is made of, in one word: a hash of its source records, and how many they are.

The hash is in the high half and the count in the low one, so the words of a batch's elements add up.
Keys cannot serve, since a batch has only that of its first element.
"""

import numpy as np

from mploader.data.columns.types import Indices
from mploader.graph.chunk import COUNT_BITS, HASH_BITS, Chunk
from mploader.order import hashing
from mploader.order.hashing import Keys

_FAILED, _ODD = np.uint64(1 << 63), 0xD6E8FEB86659FD93


def words_of(chunk: Chunk) -> Keys:
    """A failed element has another word than it would have had, since ops treat it differently."""
    words = chunk.all_members()
    if failures := chunk.failures():
        words = words.copy()
        words[list(failures)] ^= _FAILED
    return words


def hash_in(word: np.uint64 | int) -> int:
    return int(word) >> 32


def records_in(words: Keys) -> int:
    return int((words & COUNT_BITS).sum())


def records_of(chunk: Chunk) -> int:
    return len(chunk) if chunk.members is None else records_in(chunk.members)


def varied(words: Keys, by: Keys | Indices | int) -> Keys:
    """With the same counts, and hashes that depend on `by` as well."""
    spread = np.asarray(by).astype(np.uint64, copy=False).reshape(-1) * np.uint64(_ODD)
    result: Keys = hashing.mix(words + spread) & HASH_BITS | words & COUNT_BITS
    return result


def combined(words: Keys, counts: Indices) -> Keys:
    """Those of elements that are each made of so many of these, in order."""
    firsts = np.cumsum(counts) - counts
    return np.add.reduceat(varied(words, np.arange(len(words)) - np.repeat(firsts, counts)), firsts)


def of_groups(chunk: Chunk, groups: list[Indices]) -> Keys:
    """Those of elements that are each made of some rows of a chunk."""
    return combined(words_of(chunk)[np.concatenate(groups)], np.array(list(map(len, groups))))


def of_all(chunk: Chunk) -> Keys:
    """That of the one element that is made of a whole chunk."""
    return combined(words_of(chunk), np.array([len(chunk)]))
