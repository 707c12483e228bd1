"""The last round, in which some ranks have no element: what may be dropped, and how it is filled."""

from enum import Enum
from functools import partial
from typing import NamedTuple

import numpy as np

from mploader.checkpoint.replay.checks import is_refusal
from mploader.data.columns.types import Rows
from mploader.data.elements.copying import own_rows
from mploader.errors import Error
from mploader.graph import Chunk, Chunks, Context, Failure, Position, positions
from mploader.graph.chunk import EMPTY
from mploader.graph.cursor import Reading
from mploader.graph.failure import Severity
from mploader.graph.node import Stream, Traits
from mploader.graph.origins import FILLER
from mploader.graph.positions import LazyPosition, Positions

CHOICES = (
    'Pass remainder="pad" for every element and equal steps, where loader.padding marks the repeats; '
    'remainder="keep" for every element once; or remainder="drop" to leave these out.'
)


class MayDrop(Enum):
    ANYTHING = 'the user has passed remainder="drop", or nothing is dropped'
    LAST_ROUND = "the order is new in each epoch, so a later one makes up for it"
    NOTHING = "the same elements would be lost in every epoch"

    def refuses(self, is_first_round: bool) -> bool:
        """For a round in which some rank has no element."""
        return self is MayDrop.NOTHING or (self is MayDrop.LAST_ROUND and is_first_round)


def short_round(count: int, world_size: int, is_first_round: bool) -> Error:
    found = f"only {count:,} element(s) or batch(es) for {world_size:,} ranks"
    if is_first_round:
        return Error(f"the epoch has {found}, so equal steps would leave it empty. {CHOICES}")
    return Error(
        f"the epoch's last round has {found}. The order is the same in each epoch, so equal steps "
        f"would leave those out for good. {CHOICES}"
    )


class FillerPosition(NamedTuple):
    """The position of a rank that may have to repeat its latest element."""

    position: Position
    earlier: tuple[Position, ...]
    """The position before that element, if it has had one."""


class _Gap(Exception):
    """Travels as a failure, so that the ops on its way leave it alone."""


def gap(located: Positions) -> Chunk:
    """Stands for a step that other ranks take, and for which this one has no element."""
    return Chunk.of_failure(Failure(_Gap(), Severity.UNSKIPPABLE), None).at(located)


def _first_gap(chunk: Chunk) -> int:
    rows = (row for row, failure in chunk.failures().items() if isinstance(failure.error, _Gap))
    return next(rows, len(chunk))


class Fillers(Stream):
    """`remainder="pad"`: a rank that has no element for a step gets an earlier one again.

    It fills the gaps at the end of its first input, a rank's share. The second is the whole dataset.
    The consumer may change what it is given, so each element waits until the next has come, and is
    copied if that is a gap. Its `FillerPosition` lets a resume make that element again.
    """

    kind = "pad"
    traits = Traits(keeps_elements=True, keeps_length=True)
    one_gap: bool
    """Without lanes, no gap follows another. So all ranks can save the same state after it, as they must
    for `torch.distributed.checkpoint`, which takes each key from any of them.
    """

    def stream(self, context: Context, position: Position) -> Chunks:
        start, earlier = position or FillerPosition(None, ())
        held, latest = EMPTY, EMPTY
        before_latest = [positions.lazy(each) for each in earlier]
        with context.read(self.input, start) as reader:
            while chunk := (yield from reader.read()):
                if count := _first_gap(chunk):
                    yield _with_positions(held)
                    yield _with_positions(chunk.slice(0, count - 1))
                    held = chunk.slice(count - 1, count)
                    before_latest = [partial(held.positions, 0, False)]
                for row in range(count, len(chunk)):
                    latest = latest or _copy(
                        held or (yield from self._again(before_latest, context))
                    )
                    yield _with_positions(held)
                    held, filler = EMPTY, _copy(latest)
                    if not context.execution.has_lineage:
                        filler.origins = np.array([FILLER])
                    at_gap = positions.shifted(chunk.positions, row)
                    yield filler.at(partial(_gap_position, at_gap, before_latest, self.one_gap))
        yield _with_positions(held)

    def _again(self, before_latest: list[LazyPosition], context: Context) -> Reading[Chunk]:
        """The element that a rank had last before it resumed, or else the epoch's first."""
        for node, start in [
            *((self.input, mark()) for mark in before_latest),
            (self.inputs[1], None),
        ]:
            with context.read(node, start) as reader:
                if _first_gap(chunk := (yield from reader.read(1))) and not is_refusal(chunk):
                    return chunk
        return Chunk.of_misfit("the state is past the start of an epoch that has no elements")


def _copy(chunk: Chunk) -> Chunk:
    return chunk.holding(Rows(own_rows(chunk.column.rows())), chunk.failed)


def _with_positions(chunk: Chunk) -> Chunk:
    return chunk.at(partial(_position, chunk.positions))


def _position(own: Positions, row: int, after: bool) -> FillerPosition:
    return FillerPosition(own(row, after), (own(row, False),))


def _gap_position(
    own: Positions, before_latest: list[LazyPosition], is_last: bool, row: int, after: bool
) -> FillerPosition:
    if after and is_last:
        return _position(own, row, after)
    return FillerPosition(own(row, after), tuple(mark() for mark in before_latest))
