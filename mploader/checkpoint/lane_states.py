"""The states of a pipeline with lanes.

`torch.distributed.checkpoint` takes a key that several ranks have from any of them, and loads only
the keys that a fresh loader's state has. So each of a rank's lanes has a key, whose value is one
string, and all other keys are equal on every rank. That string is JSON, a space and a checksum.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from mploader.checkpoint.envelope import as_json, seal, short_hash
from mploader.checkpoint.position_shapes import COUNT, anything, fits, list_of
from mploader.checkpoint.states import LANE_KEY, Checkpoints, check_fits, split_lanes
from mploader.errors import CheckpointError
from mploader.graph import Position
from mploader.graph.lane import Lane, LaneMark, LanesPosition
from mploader.graph.node import Node
from mploader.plan.nodes.lanes import Lanes
from mploader.terminal import printable

_MOST_NAMED = 4
_ENTRY_SHAPE = [COUNT, COUNT, anything, COUNT, anything, list_of(anything)]


class _Entry(NamedTuple):
    epoch: int
    elements: int
    position: Position
    taken: int
    """As in `LanesPosition`, when its rank saved it."""
    ended: bool
    earlier: list[Position]
    """With `remainder="pad"`: its position before the rank's latest element, if that came from it."""


def _checksum(fields: Mapping[str, Any], key: str, text: str) -> str:
    return short_hash([fields["fingerprint"], fields["seed"], key, text])


def _read(fields: Mapping[str, Any], key: str, value: Any) -> _Entry:
    text, _, checksum = str(value).rpartition(" ")
    if checksum == _checksum(fields, key, text):
        with suppress(ValueError):
            if fits(parts := json.loads(text), _ENTRY_SHAPE):
                return _Entry(*parts)
    raise CheckpointError(f"the state is damaged: the entry of {printable(key)} is not its own")


def _epoch_of(entries: Collection[_Entry]) -> int:
    """A rank that has seen the end of an epoch stands at the start of the next."""
    epoch = min(entry.epoch for entry in entries)
    if any(entry.epoch > epoch + 1 or (entry.epoch > epoch and entry.taken) for entry in entries):
        raise CheckpointError("the lanes' states are from different epochs; save all at one step")
    return epoch


def _lacking(count: int, missing: list[int], advice: str) -> CheckpointError:
    named = ", ".join(map(str, missing[:_MOST_NAMED])) + ", ..." * (len(missing) > _MOST_NAMED)
    return CheckpointError(
        f"the state lacks {len(missing):,} of the {count:,} lanes ({named}){advice}"
    )


class LaneCheckpoints(Checkpoints):
    """For the rank that runs the lanes `own` of `lanes`."""

    def __init__(self, root: Node, seed: int, fills: bool, lanes: Lanes, own: range) -> None:
        super().__init__(root, seed, fills)
        self._lanes, self._own = lanes, own

    def save(self, epoch: int, position: Position) -> dict[str, Any]:
        now, earlier = self._unwrap(position)
        marks, taken, _ = now or LanesPosition()
        state = self._seal(None, (), lanes=self._lanes.count)
        for lane in self._own:
            mark, key = (marks or {}).get(lane, LaneMark()), f"{LANE_KEY}{lane}"
            before = [each.marks[lane] for each in earlier]
            moved = [
                [old.elements, old.position] for old in before if old.elements != mark.elements
            ]
            text = as_json(_Entry(epoch, mark.elements, mark.position, taken, mark.ended, moved))
            state[key] = f"{text} {_checksum(state, key, text)}"
        return state

    def load(self, state: Any) -> tuple[int, Position]:
        fields, values = split_lanes(state)
        if fields.get("lanes", self._lanes.count) != self._lanes.count:
            raise CheckpointError(
                f"the state is from a different pipeline: it has lanes({printable(fields['lanes'])}), and "
                f"this one has lanes({self._lanes.count}). The count cannot change at a resume."
            )
        differences = self._check(fields).differences
        if missing := [lane for lane in self._own if f"{LANE_KEY}{lane}" not in values]:
            raise _lacking(
                self._lanes.count,
                missing,
                ", which this rank needs. Each rank saves only its own: use state_dict(gather=True), "
                "mploader.merge_states on the states of all ranks, or torch.distributed.checkpoint",
            )
        entries = {key: _read(fields, key, value) for key, value in values.items()}
        epoch = _epoch_of(entries.values())
        marks, before = {}, {}
        for lane in self._own:
            entry = entries[f"{LANE_KEY}{lane}"]
            check_fits(self._lanes.input, entry.position, differences)
            marks[lane] = LaneMark(
                entry.elements, entry.position, entry.ended or entry.epoch > epoch
            )
            for old in entry.earlier:
                if not fits(old, [COUNT, self._lanes.input]):
                    raise CheckpointError(f"the state is damaged: lane {lane} has a wrong position")
                before[lane] = LaneMark(*old)
        at = {Lane(lane, self._lanes.count): mark.position for lane, mark in marks.items()}
        self._check_unreached(differences, epoch, self._lanes.input, at)
        taken = max(entry.taken for entry in entries.values())
        earlier = [LanesPosition(marks | before, 0, taken)] if before else []
        return epoch, self._wrap(LanesPosition(marks, taken, taken), earlier)


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The whole state, from those that all ranks saved at one step. It resumes at any world size.

    >>> from mploader import Dataset, Loader
    >>> dataset = Dataset.range(9).filter(bool).lanes(2)
    >>> ranks = [Loader(dataset, 0, rank=rank, world_size=2) for rank in range(2)]
    >>> print(*(next(iter(loader)) for loader in ranks))
    2 1
    >>> alone = Loader(dataset, 0)
    >>> alone.load_state_dict(merge_states(loader.state_dict() for loader in ranks))
    >>> print(*alone)
    4 3 6 5 8 7
    """
    if isinstance(states, Mapping):
        raise TypeError("merge_states needs a list of states, not one state")
    parts = [split_lanes(state) for state in states]
    if not parts:
        raise ValueError("merge_states needs at least one state")
    if len({(fields["fingerprint"], str(fields["seed"])) for fields, _ in parts}) > 1:
        raise CheckpointError("the states are from different pipelines, files or seeds")
    if not parts[0][1]:
        # Without lanes, any rank's state is the whole, unless that rank has run out before the others.
        return _sealed(min((fields for fields, _ in parts), key=lambda fields: fields["epoch"]))
    fields = parts[0][0]
    found = [
        (key, value, _read(fields, key, value)) for _, own in parts for key, value in own.items()
    ]
    epoch = _epoch_of([entry for _, _, entry in found])
    if len({entry.taken for _, _, entry in found if entry.epoch == epoch}) > 1:
        raise CheckpointError("the states are from different steps; save all ranks at one step")
    # Where ranks share a lane, one that is still in the epoch knows where the lane stands.
    values = {key: value for key, value, _ in sorted(found, key=lambda item: -item[2].epoch)}
    keys = [f"{LANE_KEY}{lane}" for lane in range(fields["lanes"])]
    if missing := [lane for lane, key in enumerate(keys) if key not in values]:
        raise _lacking(len(keys), missing, "; merge_states needs the states of all ranks")
    return _sealed(fields) | {key: values[key] for key in keys}


def _sealed(fields: dict[str, Any]) -> dict[str, Any]:
    return seal(fields, fields["format"])
