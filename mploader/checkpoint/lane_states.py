"""The states of a pipeline with lanes.

`torch.distributed.checkpoint` takes a key that several ranks have from any of them, and loads only
the keys that a fresh loader's state has. So each of a rank's lanes has a key, whose value is one
string, and all other keys are equal on every rank. That string is JSON, a space and a checksum.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mploader.checkpoint.envelope import seal
from mploader.checkpoint.fields import LANE_KEY, LaneFields, SavedState, lane_value, read_state
from mploader.checkpoint.fingerprint import ContentHash
from mploader.checkpoint.position_shapes import COUNT, fits
from mploader.checkpoint.replay.attempts import Attempts
from mploader.checkpoint.states import Checkpoints, Start, Tolerance
from mploader.errors import CheckpointError
from mploader.graph import Position
from mploader.graph.lane import Lane, LaneMark, LanesPosition
from mploader.graph.node import Node
from mploader.plan.nodes.lanes import Lanes
from mploader.plan.rank_sharding import Share, own_lanes

_MOST_NAMED = 4


def _epoch_of(entries: Collection[LaneFields]) -> int:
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
    """For the rank that runs its `share` of `lanes`."""

    def __init__(
        self,
        root: Node,
        seed: int,
        rules: int,
        share: Share,
        content_hashes: Sequence[ContentHash],
        lanes: Lanes,
    ) -> None:
        super().__init__(root, seed, rules, share, content_hashes)
        self._lanes, self._own = lanes, own_lanes(lanes.count, share)

    @property
    def _body(self) -> Node:
        return self._lanes.input

    def is_inside(self, position: Position) -> bool:
        return bool((self._unwrap(position).position or LanesPosition()).taken)

    def save(self, epoch: int, position: Position, mixed: Mapping[int, Any] = {}) -> dict[str, Any]:
        now, earlier = self._unwrap(position)
        marks, taken, _ = now or LanesPosition()
        state = self._seal(None, (), lanes=self._lanes.count)
        for lane in self._own:
            mark, key = (marks or {}).get(lane, LaneMark()), f"{LANE_KEY}{lane}"
            before = [each.marks[lane] for each in earlier]
            moved = [
                [old.elements, old.position] for old in before if old.elements != mark.elements
            ]
            may_differ = type(mark.position) is Attempts
            fields = LaneFields(
                epoch,
                mark.elements,
                mark.position,
                taken,
                mark.ended,
                moved,
                may_differ,
                mixed.get(lane),
            )
            state[key] = lane_value(state, self._rules, key, fields)
        return state

    def mixed_in(self, state: SavedState) -> dict[int, Any]:
        keys = {lane: f"{LANE_KEY}{lane}" for lane in self._own}
        return {n: state.lane(key).mixed or () for n, key in keys.items() if key in state.lanes}

    def _others(self) -> Iterator[Lane]:
        count = self._lanes.count
        return (Lane(number, count) for number in range(count) if number not in self._own)

    def load(self, state: SavedState, tolerance: Tolerance) -> tuple[int, Position]:
        if (count := state.shared.get("lanes", self._lanes.count)) != self._lanes.count:
            raise CheckpointError(
                f"the state is from a different pipeline: it has lanes({count}), and "
                f"this one has lanes({self._lanes.count}). The count cannot change at a resume."
            )
        checked = self._check(state, tolerance)
        lanes = [Lane(number, self._lanes.count) for number in self._own]
        if checked.translation is not None and not state.lanes:  # Its dataset was indexed.
            epoch, shared = state.shared["epoch"], Start(state.fields.position, False)
            others = ((lane, shared) for lane in self._others())
            starts = self._starts(checked, epoch, dict.fromkeys(lanes, shared), others)
            marks = {lane.number: LaneMark(0, start) for lane, start in starts.items()}
            return epoch, self._wrap(LanesPosition(marks), [])
        if missing := [lane for lane in self._own if f"{LANE_KEY}{lane}" not in state.lanes]:
            raise _lacking(
                self._lanes.count,
                missing,
                ", which this rank needs. Each rank saves only its own: use state_dict(gather=True), "
                "mploader.merge_states on the states of all ranks, or torch.distributed.checkpoint",
            )
        entries = {key: state.lane(key) for key in state.lanes}
        epoch = _epoch_of(entries.values())
        own = {lane: entries[f"{LANE_KEY}{lane.number}"] for lane in lanes}
        saved = {lane: Start(each.position, each.may_differ) for lane, each in own.items()}
        others = (
            (lane, Start(each.position, each.may_differ))
            for lane in self._others()
            if (each := entries.get(f"{LANE_KEY}{lane.number}")) is not None
        )
        starts = self._starts(checked, epoch, saved, others)
        marks, before = {}, {}
        for (lane, *_), entry, start in zip(lanes, own.values(), starts.values(), strict=True):
            marks[lane] = LaneMark(entry.elements, start, entry.ended or entry.epoch > epoch)
            for old in entry.earlier if checked.translation is None else ():
                if not fits(old, [COUNT, self._lanes.input]):
                    raise CheckpointError(f"the state is damaged: lane {lane} has a wrong position")
                before[lane] = LaneMark(*old)
        taken = max(entry.taken for entry in entries.values())
        earlier = [LanesPosition(marks | before, 0, taken)] if before else []
        return epoch, self._wrap(LanesPosition(marks, taken, taken), earlier)


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Combines the states of all ranks into one, from which any number of ranks can resume.

    You need it for a pipeline with `lanes`, where each rank's state covers only its own lanes.

    Args:
        states: The `state_dict()` of every rank, all saved at the same step, in any order.

    Raises:
        CheckpointError: If lanes are missing, or the states come from different steps or pipelines.

    Examples:
        >>> from mploader import merge_states
        >>> dataset = Dataset.range(9).filter(bool).lanes(2)
        >>> ranks = [Loader(dataset, workers=0, rank=rank, world_size=2) for rank in range(2)]
        >>> print(*(next(iter(loader)) for loader in ranks))
        2 1
        >>> alone = Loader(dataset, workers=0)
        >>> alone.load_state_dict(merge_states(loader.state_dict() for loader in ranks))
        >>> print(*alone)
        4 3 6 5 8 7
    """
    if isinstance(states, Mapping):
        raise TypeError("merge_states needs a list of states, not one state")
    parts = list(map(read_state, states))
    if not parts:
        raise ValueError("merge_states needs at least one state")
    if len({(part.shared["format"], part.fields.rules) for part in parts}) > 1:
        raise CheckpointError(
            "the states differ in their formats, or in the format by whose rules they run; resume "
            "all ranks from one checkpoint, and save them at one step"
        )
    if any(part.fields.commits != parts[0].fields.commits for part in parts):
        raise CheckpointError(
            "the ranks have read different commits of a dataset on the Hub, so their shares do not "
            "fit together. Start again, and give from_hub one commit as its revision"
        )
    if len({(str(part.fingerprint), str(part.seed), bool(part.lanes)) for part in parts}) > 1:
        raise CheckpointError("the states are from different pipelines, files or seeds")
    if not parts[0].lanes:
        # Without lanes, any rank's state is the whole, unless that rank has run out before the others.
        return _sealed(min(parts, key=lambda part: part.shared["epoch"]))
    found = [(key, value, part.lane(key)) for part in parts for key, value in part.lanes.items()]
    epoch = _epoch_of([entry for _, _, entry in found])
    if len({entry.taken for _, _, entry in found if entry.epoch == epoch}) > 1:
        raise CheckpointError("the states are from different steps; save all ranks at one step")
    # Where ranks share a lane, one that is still in the epoch knows where the lane stands.
    values = {key: value for key, value, _ in sorted(found, key=lambda item: -item[2].epoch)}
    keys = [f"{LANE_KEY}{lane}" for lane in range(parts[0].shared["lanes"])]
    if missing := [lane for lane, key in enumerate(keys) if key not in values]:
        raise _lacking(len(keys), missing, "; merge_states needs the states of all ranks")
    return _sealed(parts[0]) | {key: values[key] for key in keys}


def _sealed(state: SavedState) -> dict[str, Any]:
    return seal(state.shared, state.shared["format"])
