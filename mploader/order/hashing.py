"""Hashes and permutations.

Checkpoints point into the orders that these functions produce, so their values must never change.
Each takes Python integers or uint64 arrays, with the same results.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mploader.data.columns.types import Indices

Keys = NDArray[np.uint64]

_MASK = (1 << 64) - 1
# The increment and the two multipliers of the SplitMix64 generator.
_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_U = np.uint64

_SORTED_UP_TO = 256
_ROUNDS = 6
_SMALL_TABLE = 1024
"""One of this length takes less time to make than the calls that it spares."""


def mix(value: Any) -> Any:
    """A bijection on 64-bit words in which every input bit affects every output bit."""
    if isinstance(value, int):
        value = (value + _GAMMA) & _MASK
        value = ((value ^ (value >> 30)) * _FIRST) & _MASK
        value = ((value ^ (value >> 27)) * _SECOND) & _MASK
        return value ^ (value >> 31)
    value = value + _U(_GAMMA)
    value ^= value >> _U(30)
    value *= _U(_FIRST)
    value ^= value >> _U(27)
    value *= _U(_SECOND)
    value ^= value >> _U(31)
    return value


def derive(parent: Any, child: Any) -> Any:
    """The key of a parent's child. Siblings differ only in low bits, so `digest` it before use."""
    mixed = mix(parent)
    if isinstance(mixed, int) and isinstance(child, int):
        return mixed ^ (child & _MASK)
    return _words(mixed) ^ _words(child)


def digest(first: Any, *rest: Any) -> Any:
    """A well-mixed hash of the parts, in order."""
    for part in rest:
        first = derive(first, part)
    return mix(first)


def _words(value: Any) -> Any:
    return _U(value & _MASK) if isinstance(value, int) else value.view(np.uint64)


def permute(indices: Indices, length: int, seeds: int | Keys) -> Indices:
    """Where a random permutation of `range(length)` sends each index, in constant memory.

    `seeds` chooses the permutation: one for all indices, or one for each.
    """
    if length <= _SORTED_UP_TO:
        # A Feistel network over so few values is measurably uneven.
        distinct, which = np.unique(np.asarray(seeds, np.uint64), return_inverse=True)
        orders = np.argsort(digest(distinct[:, None], np.arange(length)), axis=1, kind="stable")
        return np.asarray(orders[which, indices], np.int64)
    result = _feistel(indices.view(np.uint64), length, seeds)
    outside = np.flatnonzero(result >= _U(length))
    while len(outside):
        again = _feistel(
            result[outside], length, seeds if isinstance(seeds, int) else seeds[outside]
        )
        result[outside] = again
        outside = outside[again >= _U(length)]
    return result.view(np.int64)


def _feistel(values: Keys, length: int, seeds: int | Keys) -> Keys:
    """Permutes the cells of the smallest near-square grid that holds `length` values."""
    side = math.isqrt(length - 1) + 1
    left_size, right_size = _U(-(-length // side)), _U(side)
    left = values // right_size
    right = values - left * right_size
    tables = None
    if isinstance(seeds, int) and side <= _SMALL_TABLE + len(values) // 2:
        tables = _tables(int(left_size), side, seeds)
    for number in range(_ROUNDS):
        if tables is None:
            step = _scrambled(right, _words(digest(seeds, number)), left_size)
        else:
            step = tables[number].take(right.view(np.int64), mode="clip")
        step += left
        # Reduces modulo left_size: below it, the subtraction wraps around to a huge value.
        np.minimum(step, step - left_size, out=step)
        left, right, left_size, right_size = right, step, right_size, left_size
    return left * right_size + right


@lru_cache(maxsize=64)
def _tables(left_size: int, right_size: int, seed: int) -> list[Keys]:
    """Each round's hash of every value. All chunks of a pass use the same ones."""
    tables = []
    for number in range(_ROUNDS):
        values = np.arange(right_size, dtype=np.uint64)
        tables.append(_scrambled(values, _words(digest(seed, number)), _U(left_size)))
        left_size, right_size = right_size, left_size
    return tables


def _scrambled(values: Keys, key: Any, size: np.uint64) -> Keys:
    """A hash of each value, below `size`."""
    half = _U(32)
    step: Keys = values ^ key
    step *= _U(_FIRST)
    step ^= step >> half
    step *= _U(_SECOND)
    step >>= half
    step *= size
    step >>= half
    return step
