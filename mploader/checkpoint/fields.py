"""The named fields of a state, and reading them from a state of any format.

The keys of a state cannot change, since `torch.distributed.checkpoint` would then refuse stored ones.
So the fields are JSON inside its strings: `SharedFields` under `position`, and `LaneFields` under each
lane's key. A field is one line here, with the shape that its value must have. It is not written while
it has its default, which is also what states from before the field give.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, NamedTuple, TypeVar, get_type_hints

from mploader.checkpoint.envelope import FORMAT, as_json, short_hash, unseal
from mploader.checkpoint.old import states as old
from mploader.checkpoint.outline import Op, read_outline
from mploader.checkpoint.position_shapes import COUNT, anything, dict_of, fits, is_number, list_of
from mploader.errors import CheckpointError
from mploader.graph.positions import Position
from mploader.terminal import printable

LANE_KEY = "lane "
"""A state with lanes has a key with this prefix for each, and `lanes` in place of `epoch`."""
_KEYS = ("fingerprint", "outline", "seed", "position")
_MIXED = list_of(list_of([is_number] * 3))
_COMMITS = dict_of(lambda text: type(text) is str and re.fullmatch("[0-9a-f]{40}", text))


class SharedFields(NamedTuple):
    """With lanes, they must be equal on all ranks."""

    rules: Annotated[int, range(2, FORMAT + 1)]
    """The format by whose rules the run goes. See `checkpoint/old/rules.py`."""
    position: Annotated[Position, anything] = None
    earlier: Annotated[Sequence[Position], list_of(anything)] = []
    """With `remainder="pad"`: the position before the latest element."""
    content_hashes: Annotated[Any, anything] = None
    """Of the sources' files and data in memory."""
    schedules: Annotated[Any, anything] = None
    """One for each weighted mixture, if any weights change. See `checkpoint/changed_weights.py`."""
    sources: Annotated[Any, anything] = None
    """Where the sources stand in a position. See `checkpoint/replay/sources.py`."""
    keeps_places: Annotated[bool, anything] = False
    """Whether its shuffles go by their places from before a change of ops."""
    may_differ: Annotated[bool, anything] = False
    """Whether `on_change="continue"` has loaded the position, and no step has settled its replays."""
    mixed: Annotated[Any, _MIXED] = None
    """What its mixtures gave in earlier epochs. See `tools/profiling/mixtures.py`."""
    world_size: Annotated[int | None, range(1, 1 << 32)] = None
    """That of the job that saved it, for `mploader trace`. A resume does not go by it."""
    commits: Annotated[Mapping[str, str], _COMMITS] = {}
    """At which its datasets from the Hub are read. See `checkpoint/commits.py`."""


class LaneFields(NamedTuple):
    epoch: Annotated[int, COUNT]
    elements: Annotated[int, COUNT] = 0
    position: Annotated[Position, anything] = None
    taken: Annotated[int, COUNT] = 0
    """As in `LanesPosition`, when its rank saved it."""
    ended: Annotated[bool, anything] = False
    earlier: Annotated[Sequence[Position], list_of(anything)] = []
    """With `remainder="pad"`: its position before the rank's latest element, if that came from it."""
    may_differ: Annotated[bool, anything] = False
    mixed: Annotated[Any, _MIXED] = None
    """Both as in `SharedFields`."""


Fields = TypeVar("Fields", SharedFields, LaneFields)


def written_fields(fields: SharedFields | LaneFields) -> str:
    defaults, items = fields._field_defaults, fields._asdict().items()
    return as_json({k: v for k, v in items if k not in defaults or v != defaults[k]})


_SHAPES = {
    kind: {k: hint.__metadata__[0] for k, hint in get_type_hints(kind, include_extras=True).items()}
    for kind in (SharedFields, LaneFields)
}


def _fields(kind: type[Fields], values: Any) -> Fields | None:
    shapes = _SHAPES[kind]
    is_sound = (
        type(values) is dict
        and shapes.keys() - kind._field_defaults.keys() <= values.keys() <= shapes.keys()
        and all(fits(value, shapes[name]) for name, value in values.items())
    )
    return kind(**values) if is_sound else None


def _parsed(text: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(text)


def lane_value(state: Mapping[str, Any], rules: int, key: str, fields: LaneFields) -> str:
    """Its checksum ties it to its run, since the shared keys may be taken from another rank."""
    text = written_fields(fields)
    return f"{text} {_lane_checksum(state, rules, key, text)}"


def _lane_checksum(state: Mapping[str, Any], rules: int, key: str, text: str) -> str:
    named = [rules] if state["format"] > 2 else []
    return short_hash([state["fingerprint"], state["seed"], key, text, *named])


class SavedState(NamedTuple):
    shared: dict[str, Any]
    """The keys that all ranks have, without the checksum."""
    fields: SharedFields
    lanes: dict[str, Any]
    """The lanes' keys, with their values as they were saved."""

    @property
    def fingerprint(self) -> Any:
        return self.shared["fingerprint"]

    @property
    def seed(self) -> Any:
        return self.shared["seed"]

    def ops(self, now: Sequence[Op]) -> list[Op]:
        """`now` fills in what an old state leaves out."""
        is_old = self.shared["format"] < 3
        return old.ops(self.shared, now) if is_old else read_outline(self.shared["outline"])

    def lane(self, key: str) -> LaneFields:
        text, _, checksum = str(self.lanes[key]).rpartition(" ")
        if checksum == _lane_checksum(self.shared, self.fields.rules, key, text):
            values = old.lane_fields(_parsed(text)) if self.shared["format"] < 3 else _parsed(text)
            if (fields := _fields(LaneFields, values)) is not None:
                return fields
        raise CheckpointError(f"the state is damaged: the entry of {printable(key)} is not its own")


def read_state(state: Any) -> SavedState:
    """Raises unless it is whole, apart from its lanes. It may be of any pipeline."""
    keys = state if isinstance(state, Mapping) else ()
    lanes = {key: state[key] for key in keys if str(key).startswith(LANE_KEY)}
    if lanes:
        state = {key: value for key, value in state.items() if key not in lanes}
    shared = unseal(state, (*_KEYS, "lanes" if lanes else "epoch"))
    values = old.shared_fields(shared) if shared["format"] < 3 else _parsed(shared["position"])
    if (fields := _fields(SharedFields, values)) is None:
        raise CheckpointError("the state is damaged: its position does not have a state's parts")
    if not fits(shared.get("lanes", shared.get("epoch")), COUNT):
        raise CheckpointError(
            "the state is damaged: its epoch or its number of lanes is not a count"
        )
    return SavedState(shared, fields, lanes)
