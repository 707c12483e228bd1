"""What a position says of the input that a resume must read again.

An op that holds part of its input wraps its position in a `Replay`. That has a check of the input, and
the position at which the op would go on if it let go of what it holds. A position that is not wrapped
has nothing to replay, or is from a format before 3, and is not checked.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mploader.graph.positions import LazyPosition, Position, lazy

# Around the position of a stream.
BUFFER, WINDOW, CARRY, CYCLE, PAIRS = "@buffer", "@window", "@carry", "@cycle", "@pairs"
# Around the inner position of a kernel: in pieces of an element, in its expansion, or in a generator.
PIECES, EXPANSION, GENERATOR = "@pieces", "@expansion", "@generator"

INNER_KINDS = (PIECES, EXPANSION, GENERATOR)
_KINDS = (BUFFER, WINDOW, CARRY, CYCLE, PAIRS, *INNER_KINDS)
_WORTH_KEEPING = (CARRY, CYCLE, PAIRS, EXPANSION)
"""To let go of these costs more than a buffer's elements: the rest of a shard, or a scan's state."""
MOST_KEPT = 2
"""How many of those, counted from the source, can be kept. Each one doubles the size of a position."""


class Loss(NamedTuple):
    """What is given up by going on without a replay."""

    records: int = 0
    expansions: int = 0
    carries: int = 0
    pairings: int = 0


def total(losses: Iterable[Loss]) -> Loss:
    return Loss(*map(sum, zip(*losses, strict=True)))


@dataclass
class Replay:
    """Implements `Deferred`. It is saved as `[kind, own, check, loss, reached]`."""

    kind: str
    own: Position
    check: Any
    loss: Loss
    reached: LazyPosition
    """The op's position with nothing held, after all that it has read. In a kernel, that of its input."""
    is_loaded: bool = False
    """Within a run the functions are the same, so only a position out of a state is checked."""

    def resolve(self) -> Any:
        losses = [self.loss]
        reached, loss = emptied(self.reached(), losses), list(total(losses))
        while loss and not loss[-1]:
            loss.pop()
        return [self.kind, self.own, self.check, loss, reached]


def replay_in(position: Position) -> Replay | None:
    if type(position) is Replay:
        return position
    if type(position) is not list or len(position) != 5 or position[0] not in _KINDS:
        return None
    kind, own, check, loss, reached = position
    is_sound = type(loss) is list and len(loss) <= 4 and all(type(count) is int for count in loss)
    return Replay(kind, own, check, Loss(*loss), lazy(reached), True) if is_sound else None


def unwrapped(position: Position) -> Position:
    return position if (replay := replay_in(position)) is None else replay.own


def replays_in(position: Position) -> Iterator[Replay]:
    """At any depth."""
    if (replay := replay_in(position)) is not None:
        yield replay
        yield from replays_in(replay.own)
    elif type(position) is list:
        for part in position:
            yield from replays_in(part)


def _topmost(position: Position) -> Replay | None:
    """That of the op whose position this is, and not of one below it."""
    if type(position) is list and len(position) == 2:
        inner = replay_in(position[1])
        return inner if inner is not None and inner.kind in INNER_KINDS else None
    return replay_in(position)


def _is_within(position: Position, kept: int) -> bool:
    """Whether no more than so many of the ops that are worth keeping stand on one another in it."""
    if (replay := _topmost(position)) is None:
        return type(position) is not list or all(_is_within(part, kept) for part in position)
    kept -= replay.kind in _WORTH_KEEPING
    if replay.kind in INNER_KINDS:
        return kept >= 0 and _is_within(position[0], kept)
    # What it has reached shows all that it stands on, where its own position may be the start.
    return kept >= 0 and _is_within(replay.reached(), kept)


def let_go(position: Position, losses: list[Loss]) -> Position:
    """The position once its topmost op holds nothing."""
    if (replay := _topmost(position)) is None:
        return position
    losses.append(replay.loss)
    return [replay.reached(), None] if replay.kind in INNER_KINDS else replay.reached()


def emptied(position: Position, losses: list[Loss], kept: int = MOST_KEPT) -> Position:
    """The position after the last record that each source has given, with nothing held.

    Up to `kept` ops that are worth keeping stay as they are, with all that is below them. A generator
    is a source, and keeps its check.
    """
    if (replay := _topmost(position)) is None:
        is_list = type(position) is list
        return [emptied(part, losses, kept) for part in position] if is_list else position
    is_kept = replay.kind in _WORTH_KEEPING and _is_within(position, kept)
    if not (is_kept or replay.kind == GENERATOR):
        return emptied(let_go(position, losses), losses, kept)
    if replay.kind in INNER_KINDS:
        return [position[0], replace(replay, own=emptied(replay.own, losses, kept))]
    if replay.kind == CYCLE:
        *cycle, branches = replay.own
        branches = [each and [*each[:2], emptied(each[2], losses, kept)] for each in branches]
        return replace(replay, own=[*cycle, branches])
    return position
