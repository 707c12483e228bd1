"""`on_change="continue"` as a pipeline runs: going on from the first position whose replay is alike."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from mploader.checkpoint.envelope import as_json
from mploader.checkpoint.replay.checks import is_refusal
from mploader.checkpoint.replay.record import MOST_KEPT, Loss, emptied, replays_in, total
from mploader.errors import CheckpointError
from mploader.graph.cursor import Chunks, Pause, Reader, Reading
from mploader.graph.positions import Position

Option = tuple[Position, Loss]
Warn = Callable[[str, str], None]


@dataclass
class Attempts:
    """Stands for a position, until it is known which of them can be opened. Implements `Deferred`."""

    options: list[Option]
    """Each gives up more than the one before, and the last replays only its generators."""
    topic: str = field(default_factory=map("resume {}".format, count()).__next__)

    def resolve(self) -> Any:
        return self.options[0][0]


def options_from(position: Position) -> list[Option]:
    """The position itself, and then those that replay less and less."""
    options = [(position, Loss())]
    for kept in range(MOST_KEPT, -1, -1):
        if any(replays_in(position)):
            losses = [options[-1][1]]
            position = emptied(position, losses, kept)
            options.append((position, total(losses)))
    return options


def attempts_at(options: list[Option]) -> Position:
    """Their losses are counted from that of the first, which has been reported."""
    if len(options) == 1:
        return options[0][0]
    distinct: dict[str, Option] = {}
    for position, loss in options:
        further = Loss(*(max(0, a - b) for a, b in zip(loss, options[0][1], strict=True)))
        distinct.setdefault(as_json(position), (position, further))
    return options[0][0] if len(distinct) == 1 else Attempts(list(distinct.values()))


def passed_over(cause: str, loss: Loss, lanes: bool) -> str:
    """The warning."""
    whose = " in the lanes of this rank" * lanes
    rests = f", with the rest of {loss.expansions:,} element(s) of flat_map or interleave"
    return (
        f"{cause}, so each source goes on after the last record that it had read. {loss.records:,} "
        f"record(s) that were waiting in buffers{whose} are passed over{rests * bool(loss.expansions)}."
        + " A scan or unique starts afresh." * bool(loss.carries)
        + " The inputs of a zip go on each by itself, and may pair up differently."
        * bool(loss.pairings)
    )


_CAUSE = "a function gives other elements than when the state was saved"


def first_alike(attempts: Attempts, read: Callable[[Position], Reader], warn: Warn) -> Chunks:
    """A cursor from the first of the positions that is not refused."""
    for number, (position, loss) in enumerate(attempts.options, 1):
        with read(position) as reader:
            yield from reader.fill()
            if number < len(attempts.options) and is_refusal(reader.peek()):
                continue
            if number > 1 and not is_refusal(reader.peek(), CheckpointError):
                warn(attempts.topic, passed_over(_CAUSE, loss, False))
            while (yield from reader.fill()):
                yield reader.take(reader.available)
            return


def chosen_in_lanes(
    lanes: Mapping[int, Attempts], read: Callable[[int, Position], Reader], at_once: int, warn: Warn
) -> Reading[dict[int, Position] | None]:
    """The position of each lane. None if one has failed, whose failure it has then given.

    All are tried before any gives an element, so that one warning has the whole loss, and so that no
    later state holds a replay that differs. Each lane decides alone, and so alike on any rank.
    """
    waiting, chosen = deque((lane, 0) for lane in lanes), dict[int, int]()
    trying: dict[tuple[int, int], Reader] = {}
    try:
        while waiting or trying:
            while waiting and len(trying) < at_once:
                lane, number = waiting.popleft()
                chosen[lane] = number
                if any(replays_in(position := lanes[lane].options[number][0])):
                    trying[lane, number] = read(lane, position)
            pauses = {attempt: reader.poll() for attempt, reader in trying.items()}
            for lane, number in (attempt for attempt, pause in pauses.items() if pause is None):
                with trying.pop((lane, number)) as reader:
                    first = reader.peek()
                if is_refusal(first) and number + 1 < len(lanes[lane].options):
                    waiting.append((lane, number + 1))
                elif first.fatal_row() == 0:
                    yield first.slice(0, 1)
                    return None
            yield Pause.WAITING if set(pauses.values()) == {Pause.WAITING} else Pause.BUSY
    finally:
        for reader in trying.values():
            reader.close()
    options = {lane: lanes[lane].options[number] for lane, number in chosen.items()}
    if any(chosen.values()):
        loss = total(loss for _, loss in options.values())
        warn(next(iter(lanes.values())).topic, passed_over(_CAUSE, loss, True))
    return {lane: position for lane, (position, _) in options.items()}
