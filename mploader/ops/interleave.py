"""`interleave`."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.checkpoint.position_shapes import COUNT, anything, optional
from mploader.checkpoint.replay.checks import Check, first_refusal
from mploader.checkpoint.replay.members import hash_in, records_in, words_of
from mploader.checkpoint.replay.record import CYCLE, Loss, Replay, replay_in
from mploader.data.columns.types import Indices
from mploader.functions.expansion import Expansion
from mploader.graph import Chunk, Chunks, Context, Position, Reader, positions
from mploader.graph.chunk import EMPTY, merge
from mploader.graph.cursor import Pause, Reading, only
from mploader.graph.kernel import Delegating
from mploader.graph.node import LaneSharder, Node, with_inputs
from mploader.graph.positions import LazyPosition, Positions
from mploader.ops.mix.inputs import Inputs, Journal

# On a resume, reading past this many elements is taken to cost as much as opening a stream again.
_NEAR = 1024


class InterleaveCalls(Expansion):
    kind = "interleave"


class Interleave(Delegating):
    """Its position is `[input position, elements read, branch, offset in block, branches]`.

    A branch is the expansion of one element. Each open one is
    `[input position before its element, that element's number, inner position]`.

    Each branch checks its own element. The op checks the latest one, which it may find by counting.
    """

    kind = "interleave order"
    split_is = "one for each element, several at once"
    shown = ("cycle_length", "block_length")
    gives_batches = False
    replays = True

    cycle_length: int
    block_length: int

    def in_lanes(self, lanes: LaneSharder) -> Node:
        return with_inputs(self, [lanes.share(self.input, expanded_by=self.kernel)])

    def position_shape(self, position: Position) -> Any:
        branch = optional([self.input, COUNT, optional([range(2), anything])])
        cycle = self.cycle_length
        return [self.input, COUNT, range(cycle), range(self.block_length), [branch] * cycle]

    def stream(self, context: Context, position: Position) -> Chunks:
        cycle = _Cycle(self, context)
        try:
            if refused := (yield from cycle.restore(position)):
                yield refused
            else:
                yield from cycle.run()
        finally:
            cycle.close()


class _Branch(NamedTuple):
    number: int
    origin: Positions
    """The positions of the one input element that it expands."""
    word: int


_Opened = tuple[_Branch, Reader]
_Branches = Callable[[], list[_Branch | None]]


class _Cycle:
    def __init__(self, node: Interleave, context: Context) -> None:
        self._node, self._context = node, context
        self._no_reader = Reader(only(EMPTY))
        self._no_reader.drained = True
        self._inputs = Inputs([self._no_reader] * node.cycle_length, context)
        self._branches = Journal[_Branch | None]([None] * node.cycle_length)
        self._is_open = np.zeros(node.cycle_length, bool)
        self._ahead: deque[_Opened] = deque()
        self._input = Reader(only(EMPTY))
        self._read = 0
        self._used, self._mark = 0, positions.lazy(None)
        self._current = self._offset = 0
        self._latest: int | None = None
        """The hash of the last element that a branch was opened for."""

    def close(self) -> None:
        for reader in [*self._inputs.readers, *(reader for _, reader in self._ahead), self._input]:
            reader.close()

    def _place(self, index: int, opened: _Opened | None) -> None:
        branch, reader = opened or (None, self._no_reader)
        self._inputs.replace(index, reader)
        self._branches.update({index: branch})
        self._is_open[index] = branch is not None

    def restore(self, position: Position) -> Reading[Chunk]:
        """Returns the refusal, if its input is not the one that a state was saved with."""
        check, replay = Check(self._node.kernel.label, position), replay_in(position)
        after, self._used, self._current, self._offset, saved = check.own or (None, 0, 0, 0, [])
        self._mark, self._read = positions.lazy(after), -2 * _NEAR
        self._latest, read = None if replay is None else replay.check, {}
        for number, index in sorted(
            (branch[1], index) for index, branch in enumerate(saved) if branch
        ):
            before, _, inner = saved[index]
            yield from self._seek(number, before)
            read[number] = yield from self._input.read(1)
            self._place(index, self._open(read[number], inner))
        if self._read < self._used and self._is_near(self._used):
            yield from self._seek(self._used - 1, None)
            read[self._read] = yield from self._input.read(1)
            self._read += 1
        yield from self._seek(self._used, after)
        if check.expected is None:
            return EMPTY
        for number, element in read.items():
            if element.fatal_row() is not None:
                return element
            if not element or (number + 1 == self._used and _hash(element) != check.expected):
                return check.refused()
        readers = self._inputs.readers
        branches = [(readers[index], each[2]) for index, each in enumerate(saved) if each]
        return (yield from first_refusal(branches))

    def _is_near(self, number: int) -> bool:
        return number - self._read <= (0 if self._node.input.indexed else _NEAR)

    def _seek(self, number: int, position: Position) -> Reading[None]:
        if self._is_near(number):
            yield from self._input.discard(number - self._read)
        else:
            self._input.close()
            self._input = self._context.read(self._node.input, position)
        self._read = number

    def _open(self, element: Chunk, position: Position = None) -> _Opened:
        done, inner = position or (False, None)
        done = done and element.fatal_row() is None
        reader = Reader(only(EMPTY), position)
        if not done:
            reader = self._node.delegate(
                element, self._context.side_by_side(self._node.cycle_length), inner
            )
        self._read += 1
        return _Branch(self._read - 1, element.positions, sum(words_of(element).tolist())), reader

    def _next_branch(self) -> Reading[_Opened | None]:
        source = self._input
        if not self._ahead and (element := (yield from source.read(1))):
            self._ahead.append(self._open(element))
        # Start on the elements after it too, so that workers are not limited by the cycle.
        while len(self._ahead) <= self._context.execution.capacity and not source.ended:
            if source.available:
                self._ahead.append(self._open(source.take(1)))
            elif source.poll() is not None:
                break
        if not self._ahead:
            return None
        branch, reader = self._ahead.popleft()
        self._used, self._mark = branch.number + 1, partial(branch.origin, 0, True)
        self._latest = hash_in(branch.word)
        return branch, reader

    def run(self) -> Chunks:
        length = self._node.cycle_length
        while True:
            if not self._is_open[self._current]:
                if opened := (yield from self._next_branch()):
                    self._place(self._current, opened)
                elif len(others := np.flatnonzero(self._is_open)):
                    self._current = int(others[others.searchsorted(self._current) % len(others)])
                    self._offset = 0
                else:
                    return
            reader = self._inputs.readers[self._current]
            if (yield from reader.fill()):
                picks = self._rounds(self._inputs.likely + 1)
                _, count = yield from self._inputs.ready(picks[:-1], passes_over_ended=False)
                yield self._take(picks[: count + 1])
                continue
            # As in tf.data, an input is found empty only when it is due, and the cycle then moves on.
            reader.close()
            self._place(self._current, None)
            yield Pause.BUSY
            self._current, self._offset = (self._current + 1) % length, 0

    def _rounds(self, count: int) -> Indices:
        """The branches that so many elements are due from, if none of them ends."""
        turns = np.arange(self._offset, self._offset + count) // self._node.block_length
        if self._input.ended and not self._ahead:
            order = np.flatnonzero(self._is_open)
            return order[(turns + order.searchsorted(self._current)) % len(order)]
        return (turns + self._current) % self._node.cycle_length

    def _take(self, picks: Indices) -> Chunk:
        """An element for each pick but the last, which is then due."""
        block, branches = self._node.block_length, self._branches.remembered()
        parts, inners = self._inputs.take(picks[:-1])
        state: Callable[[int], Position]
        state = partial(
            _position, self._mark, self._used, picks, self._offset, block, branches, inners
        )
        if self._node.kernel.replays:
            state = partial(_checked, state, self._latest, branches)
        self._current, self._offset = int(picks[-1]), (self._offset + len(picks) - 1) % block
        return merge(parts, picks[:-1]).at(positions.stepped(state))


def _hash(element: Chunk) -> int:
    return hash_in(words_of(element)[0])


def _checked(
    state: Callable[[int], Position], latest: int | None, branches: _Branches, rows: int
) -> Replay:
    words = [branch.word for branch in branches() if branch]
    own, loss = state(rows), Loss(records_in(np.array(words, np.uint64)), len(words))
    reached = positions.lazy([own[0], 0, 0, 0, [None] * len(own[-1])])
    return Replay(CYCLE, own, latest, loss, reached)


def _position(
    mark: LazyPosition,
    used: int,
    picks: Indices,
    offset: int,
    block: int,
    branches: _Branches,
    inners: Callable[[int], list[Position]],
    rows: int,
) -> Position:
    saved = [
        branch and [branch.origin(0, False), branch.number, inner]
        for branch, inner in zip(branches(), inners(rows), strict=True)
    ]
    return [mark(), used, int(picks[rows]), (offset + rows) % block, saved]
