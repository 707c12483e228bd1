"""`sample_from_datasets(size_func=...)`.

An element is *due* at the size that its input will have given halfway through it, over that input's
weight. Elements come in the order in which they are due, and then in that of their inputs. No input's
times depend on another's, so a run is merged by one sort.
"""

from __future__ import annotations

import dataclasses
import heapq
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from mploader.checkpoint.position_shapes import fits
from mploader.checkpoint.replay.checks import first_refusal
from mploader.data.columns.types import Array, Indices, Record
from mploader.data.elements.spec import Spec, common
from mploader.errors import ElementError
from mploader.functions.calls import failure_at
from mploader.graph import Chunk, Chunks, Context, Position, Reader, positions
from mploader.graph.chunk import merge
from mploader.graph.cursor import Cursor, Pause, Reading
from mploader.graph.measuring.chunk_sizing import STEP_SECONDS, seconds_for_inputs
from mploader.graph.node import LaneSharder, Node, SpecOf, with_inputs
from mploader.ops.mix.given import GIVEN_SHAPE, Given, running_sums
from mploader.ops.mix.inputs import Inputs, step_clock
from mploader.ops.mix.mixture import StreamMix
from mploader.ops.mix.weights import Weights
from mploader.ops.sequences.sizes_and_groups import Labelling, unlabelled
from mploader.order.staggering import delays

_MOST_WITHOUT_SIZE = 10_000
"""In a row. Such elements bring no other input's turn nearer, so endless ones would shut those out."""
_NOTHING = np.zeros(0)


class SizeShares(Weights):
    """Stands where other mixtures have their choices, and is never read."""

    kind = "shares of size"
    shown = ("weights",)

    per_lane: bool = True


class Measure(Labelling):
    kind = "size_func"

    def spec(self, of: SpecOf) -> Any:
        return None if (own := of(self.input)) is None else (Spec((), np.dtype(float)), own)

    def label_of(self, *element: Any) -> float:
        size = self.size_of(element)
        if not 0 <= size < math.inf:
            raise ElementError(f"its size is {size}, and must be finite and not negative")
        return float(size)


class SizedMix(StreamMix):
    """Its inputs are `SizeShares`, and datasets of `(size, element)`.

    Its position is what it has `Given`, and then those datasets' positions.
    """

    kind = "mix by size"

    is_packed: bool = False
    """Whether each lane packs its elements."""

    @classmethod
    def of(
        cls, datasets: Sequence[Node], shares: SizeShares, fn: Any, stop_on_empty: bool, name: str
    ) -> SizedMix:
        inputs = shares, *(Measure(inputs=(node,), fn=fn) for node in datasets)
        late = len(datasets) - len(shares.weights)
        return cls(inputs=inputs, stop_on_empty=stop_on_empty, late=late, name=name)

    def spec(self, of: SpecOf) -> Any:
        return common([(of(node) or (None, None))[1] for node in self.datasets])

    def title_of_input(self, number: int) -> str:
        return f"dataset {number - 1}" if number else "weights"

    def counts_needed(self, most: int | None) -> None:
        return None

    def rebuilt(self, inputs: tuple[Node, ...]) -> Node:
        return with_inputs(self, inputs)

    def in_lanes(self, lanes: LaneSharder) -> Node:
        inputs = self.input, *map(lanes.share, self.datasets)
        return dataclasses.replace(self, inputs=inputs, is_packed=lanes.packs(self))

    def position_shape(self, position: Position) -> Any:
        return [
            lambda own: own is None or fits(own, GIVEN_SHAPE),
            *super().position_shape(position)[1:],
        ]

    def size_reached(self, position: Position) -> int:
        """The least size from which other weights would have left all so far as it was."""
        given = Given.of(position[0], 0)
        return math.floor(given.size) + 1 if given.without_size else math.ceil(given.size)

    def stream(self, context: Context, position: Position) -> Chunks:
        saved = [*(position or ()), *[None] * len(self.inputs)]
        own, starts = saved[0], saved[1:]
        given, each = Given.of(own, len(self.datasets)), context.side_by_side(len(self.datasets))
        with ExitStack() as stack:
            queues, readers = [], []
            for index, (node, size) in enumerate(zip(self.datasets, given.sizes, strict=True)):
                queues.append(_Queue(each.on_branch(index).open(node, starts[index]), size))
                readers.append(stack.enter_context(Reader(queues[-1], starts[index])))
            if refused := (yield from first_refusal(zip(readers, starts, strict=False))):
                yield refused
                return
            yield from _Merge(self, queues, readers, given, context).run()


class _Queue:
    """A cursor over one input's elements. It keeps the sizes of those that wait, and when each is due."""

    def __init__(self, measured: Cursor, size: float) -> None:
        self._measured, self._size = measured, size
        self.sizes: Array = _NOTHING
        self.times: Array = _NOTHING
        self._middles: Array = _NOTHING
        self._base, self._weight, self.row_bytes = 0.0, 1.0, 0
        self.latest = -math.inf
        """No element that is still to be read is due before this."""
        self.is_broken = False
        """Whether its last element is a fatal failure. That comes straight after the one before it."""

    def __iter__(self) -> Cursor:
        return self

    def __next__(self) -> Chunk | Pause:
        item = next(self._measured)
        if isinstance(item, Pause) or not item:
            return item
        if (fatal := item.fatal_row()) is not None:
            item, self.is_broken = item.slice(0, fatal + 1), True
        chunk, sizes = _apart(item)
        sums = running_sums(self._size, sizes)
        self._middles = np.concatenate([self._middles, sums[:-1] + sizes / 2])
        if self.is_broken:
            self._middles[-1] = self._middles[-2] if len(self._middles) > 1 else -math.inf
        self.sizes, self._size = np.concatenate([self.sizes, sizes]), sums[-1]
        self.row_bytes = chunk.nbytes // len(chunk)
        self.time_by(self._base, self._weight)
        return chunk

    def close(self) -> None:
        self._measured.close()

    def time_by(self, base: float, weight: float) -> None:
        self._base, self._weight, self.times = base, weight, (self._middles - base) / weight
        self.latest = float(self.times[-1]) if len(self.times) else -math.inf

    @property
    def first(self) -> float:
        return float(self.times[0]) if len(self.times) else math.nan

    @property
    def end(self) -> float:
        """When another element would be due, if it had no size."""
        return (self._size - self._base) / self._weight

    def drop(self, count: int) -> None:
        self.sizes, self.times = self.sizes[count:], self.times[count:]
        self._middles = self._middles[count:]


def _apart(chunk: Chunk) -> tuple[Chunk, Array]:
    """The elements, and their sizes. A failure has none."""
    if isinstance(chunk.column, Record):  # Elements that are objects can stay so.
        sizes, elements = chunk.column.fields
        return chunk.holding(elements), np.array(sizes.rows(), float)
    chunk, listed = unlabelled(chunk, 0)
    return chunk, np.array(listed, float)


class _Merge(Inputs):
    """Reads the input that has been read the least far, and gives all that is due before its end."""

    def __init__(
        self,
        node: SizedMix,
        queues: list[_Queue],
        readers: list[Reader],
        given: Given,
        context: Context,
    ) -> None:
        super().__init__(readers, context)
        assert isinstance(node.input, Weights)
        self._node, self._shares, self._queues = node, node.input, queues
        self._given = self._delivered = given
        """They differ once a phase has begun, and until its first element. A resume may still change it."""
        self._firsts = np.full(len(queues), math.nan)
        """When the first waiting element of each input is due."""
        self._open: list[tuple[float, int]] = []
        """A heap of the inputs that may have more, by their `latest`."""

    def run(self) -> Chunks:
        lane = self._context.lane
        ends = [*self._shares.firsts_in(lane), math.inf]
        while self._given.size < math.inf:
            phase = int(self._shares.phase_of(self._given.size, lane))
            if broken := (yield from self._begin(phase)):
                yield broken
                return
            wanted = 0  # A phase may be too short to use up what the one before has left.
            while self._given.size < ends[phase]:
                yield from self._read(wanted)
                wanted = self.wanted
                choices, sizes, nbytes = self._due(ends[phase])
                if len(choices):
                    if not (yield from self._give(choices, sizes, nbytes)):
                        return
                elif self._open:  # An input has failed, or has ended and so ends the mixture.
                    return
                else:
                    self._given = self._given._replace(size=ends[phase])

    def _weights(self, phase: int) -> Array:
        weights, own = np.zeros(len(self._queues)), self._shares.phases[phase].weights
        weights[: len(own)] = own if phase >= 0 else 0
        return weights

    def _begin(self, phase: int) -> Reading[Chunk | None]:
        """Sets the inputs' times. Returns the failure of one that cannot be read."""
        old, new = self._weights(self._given.phase), self._weights(phase)
        watched = np.flatnonzero(old + new).tolist()
        for reader in map(self.readers.__getitem__, watched):  # So that workers start on them all.
            if not (reader.available or reader.drained):
                reader.poll()
                yield Pause.BUSY
        for index in watched:
            if (yield from self.readers[index].fill()) == 1 and self._queues[index].is_broken:
                return self._chunk(np.array([index]), np.zeros(1))
        if phase != self._given.phase:
            self._given = self._given._replace(phase=phase, bases=self._bases(old, new))
        self._firsts[:], self._open = math.nan, []
        for index in np.flatnonzero(new).tolist():
            self._queues[index].time_by(self._given.bases[index], new[index])
            self._firsts[index] = self._queues[index].first
            heapq.heappush(self._open, (self._queues[index].latest, index))
        return None

    def _bases(self, old: Array, new: Array) -> Array:
        """An input stays as far ahead or behind as it was, so that short phases add up exactly too."""
        bases, sizes = self._given.bases.copy(), self._given.sizes
        heads = np.array([queue.sizes[0] if len(queue.sizes) else -1.0 for queue in self._queues])
        if (going := (old > 0) & (heads >= 0)).any():
            bases += old * (math.fsum((sizes - bases)[going]) / math.fsum(old[going]))
        else:
            bases[old > 0] = sizes[old > 0]
        weights, lane = new * (heads >= 0), self._context.lane.number
        fresh = (new > 0) & np.isnan(bases)
        bases[fresh] = -delays(lane, weights, heads, self._node.is_packed)[fresh]
        return bases

    def _read(self, wanted: int) -> Reading[None]:
        """Until so many more have come. It waits only while nothing is known to be next."""
        room, heap = self._context.chunk_bytes, self._open
        deadline = step_clock() + max(STEP_SECONDS, seconds_for_inputs(len(self.readers)))
        while heap:
            latest, index = heap[0]
            reader, queue = self.readers[index], self._queues[index]
            waiting = reader.available
            if queue.is_broken:
                return
            if reader.drained:
                if not self._node.stop_on_empty:
                    heapq.heappop(heap)
                elif latest == queue.end:
                    return
                else:
                    heapq.heapreplace(heap, (queue.end, index))
            elif waiting and (wanted <= 0 or room <= 0 or step_clock() > deadline):
                return
            elif (pause := reader.poll()) is not None:
                if waiting and pause is Pause.WAITING:
                    return
                yield pause
            elif count := reader.available - waiting:
                wanted, room = wanted - count, room - count * queue.row_bytes
                self._firsts[index] = queue.first
                heapq.heapreplace(heap, (queue.latest, index))

    def _due(self, end: float) -> tuple[Indices, Array, int]:
        """The inputs and sizes of the elements that are known to be next, and about their bytes.

        They start before the mixture has given the size `end`.
        """
        latest, last = self._open[0] if self._open else (math.inf, len(self._queues))
        indices = np.flatnonzero(self._firsts <= latest).tolist()
        times, sizes = [_NOTHING], [_NOTHING]
        for index in indices:
            queue = self._queues[index]
            count = queue.times.searchsorted(latest, "right" if index <= last else "left")
            times.append(queue.times[:count])
            sizes.append(queue.sizes[:count])
        order = np.concatenate(times).argsort(kind="stable")
        ordered = np.concatenate(sizes)[order]
        stop = running_sums(self._given.size, ordered)[:-1].searchsorted(end)
        choices = np.repeat(np.array([0, *indices]), list(map(len, times)))[order[:stop]]
        nbytes, counts = 0, np.bincount(choices, minlength=len(self._queues))[indices]
        for index, count in zip(indices, counts.tolist(), strict=True):
            queue = self._queues[index]
            queue.drop(count)
            self._firsts[index], nbytes = queue.first, nbytes + count * queue.row_bytes
        return choices, ordered[:stop], nbytes

    def _give(self, choices: Indices, sizes: Array, nbytes: int) -> Reading[bool]:
        """In chunks of bounded size. Returns whether the mixture can go on."""
        fitting = max(1, len(choices) * self._context.chunk_bytes // max(1, nbytes))
        while len(choices):
            count = min(fitting, self._context.execution.limits.elements(2 * self.wanted))
            left = _MOST_WITHOUT_SIZE - self._given.without_size
            if left <= 0 and not sizes[0]:
                yield self._stuck(choices[:1])
                return False
            if not sizes[:count].all():
                count = min(count, max(1, left))
            yield self._chunk(choices[:count], sizes[:count])
            choices, sizes = choices[count:], sizes[count:]
        return True

    def _chunk(self, choices: Indices, sizes: Array) -> Chunk:
        parts, inputs = self.take(choices)
        located = partial(_position, self._delivered, self._given, choices, sizes, inputs)
        self._given = self._delivered = self._given.after(choices, sizes)
        self._followed += len(choices)
        return merge(parts, choices).at(positions.stepped(located))

    def _stuck(self, choice: Indices) -> Chunk:
        name = next(name for name, number in self._shares.titles if number == choice[0])
        error = ElementError(
            f"{_MOST_WITHOUT_SIZE:,} elements in a row have had size 0 or failed, the latest from "
            f"{name}, and no other dataset gets a turn meanwhile. Check size_func, or remove such "
            "elements before the mixture, with filter or ignore_errors"
        )
        chunk = self._chunk(choice, np.zeros(1))
        failure = failure_at(self._node, self._context, error, chunk.labels.origin(0), fatal=True)
        return chunk.failing({0: failure})


def _position(
    before: Given,
    given: Given,
    choices: Indices,
    sizes: Array,
    inputs: Callable[[int], list[Position]],
    rows: int,
) -> Position:
    own = given.after(choices[:rows], sizes[:rows]) if rows else before
    return [own.saved(), *inputs(rows)]
