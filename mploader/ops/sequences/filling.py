"""Choosing which elements share a batch, from their sizes alone, and the order of balanced steps."""

import math
from bisect import bisect_right
from heapq import heappop, heapreplace
from itertools import count
from typing import NamedTuple

import numpy as np

from mploader.data.columns.types import Array, Indices
from mploader.order import hashing

Batches = list[list[int]]
"""The rows of each."""

_GUESSES = 5
_MOST_SLACK, _SLACK_A_STEP = 0.15, 0.005
"""How much of its last step a window may leave empty: in any case, and for each step that it has."""
_SPARE_DIGITS = 6


class Filling(NamedTuple):
    """Fills `width` batches at a time, which are then alike, and are called a step here."""

    most: float
    max_count: int | None
    padded: bool = False
    width: int = 1

    def batches(self, sizes: Array) -> Batches:
        """The cheapest batch of a step takes the largest element that fits it, until all are full."""
        most, max_count, padded, width = self
        order = np.argsort(sizes, kind="stable")
        rows, left, batches = order.tolist(), sizes[order].tolist(), Batches()
        total = math.fsum(left)
        while left:
            # Each has its cost, count and number, and its room or else the size that it is padded to.
            heap = [(0.0, 0, len(batches) + n, most) for n in range(min(width, len(left)))]
            batches += [[] for _ in heap]
            while heap and left:
                cost, held, number, room = heap[0]
                is_full = (held + 1) * room > most if padded else left[0] > room
                if is_full or held == max_count:
                    heappop(heap)
                    continue
                limit = room
                if max_count and held and not padded and total * max_count < most * len(left):
                    # Batches are running out of places before room, so leave some for small elements.
                    places = min(max_count - held, len(left)) - 1
                    limit -= places * left[min(places * width, len(left)) // 2]
                index = bisect_right(left, limit, 1) - 1
                size = left.pop(index)
                total -= size
                batches[number].append(rows.pop(index))
                room = (room if held else size) if padded else room - size
                heapreplace(heap, (cost + size * size, held + 1, number, room))
        return batches

    def steps_in(self, batches: Batches, sizes: Array) -> float:
        """The last counts by how full it is."""
        whole = (len(batches) - 1) // self.width
        last = np.concatenate([sizes[rows] for rows in batches[whole * self.width :]])
        by_size = (last.max() * len(last) if self.padded else last.sum()) / self.most
        by_count = len(last) / (self.max_count or math.inf)
        return whole + min(1.0, max(float(by_size), by_count) / self.width)

    def of_first(self, sizes: Array, steps: int, steps_in_all: float) -> Batches:
        """Those of as many of the first elements as fill so many steps. All would be too many."""
        weights = np.cumsum(sizes / self.most + 1 / (self.max_count or 1 << 32))
        slack = min(_MOST_SLACK, _SLACK_A_STEP * steps)
        fitting, too_many, best = steps * self.width, len(sizes), None
        tried, found = too_many, steps_in_all
        for attempt in count():
            if too_many - fitting <= 1 or steps - slack < found <= steps:
                break
            if attempt < _GUESSES and found:
                wanted = weights[tried - 1] * (steps - slack / 3) / found
                tried = int(np.searchsorted(weights, wanted, "right"))
                tried = min(max(tried, fitting + 1), too_many - 1)
            else:
                tried = (fitting + too_many) // 2
            batches = self.batches(sizes[:tried])
            found = self.steps_in(batches, sizes)
            if len(batches) <= steps * self.width:
                fitting, best = tried, batches
            else:
                too_many, found = tried, max(found, steps + slack / 3)
        return best or self.batches(sizes[:fitting])


def in_whole_steps(batches: Batches, width: int) -> Batches:
    """With the last ones halved, until they are a multiple of `width` or have one element each."""
    batches, singles = batches.copy(), Batches()
    while batches and (len(batches) + len(singles)) % width:
        if len(rows := batches.pop()) > 1:
            batches += [rows[::2], rows[1::2]]
        else:
            singles.append(rows)
    return batches + singles


def balanced_order(costs: Array, width: int, first_step: int, seed: int) -> Indices:
    """Batches of like cost side by side. If the last step is short, it has the cheapest."""
    steps, short = divmod(len(costs), width)
    by_cost = np.argsort(costs, kind="stable")
    ranks = np.argsort(np.argsort(_quantiles(first_step, steps, seed), kind="stable"))
    whole = by_cost[short:].reshape(steps, width)[ranks]
    return np.concatenate([whole.ravel(), by_cost[:short]])


def _quantiles(first: int, steps: int, seed: int) -> Indices:
    """For each step, how costly it is to be among those around it. Only its number decides that.

    They are random but evenly spread: the 2**k steps from any multiple of 2**k differ in their k
    highest digits. So lanes agree on each step, even where their windows begin or end apart.
    """
    numbers, found = np.arange(steps) + first, np.zeros(steps, np.int64)
    for digit in range(steps.bit_length() + _SPARE_DIGITS):
        flips = hashing.digest(seed, digit, numbers >> (digit + 1), found).view(np.int64)
        found = 2 * found + (((numbers >> digit) ^ flips) & 1)
    return found
