"""The states of a `Loader` or a drop-in `DataLoader`, as trainers need them: for all ranks at once."""

from collections.abc import Sequence
from typing import Any

from mploader.checkpoint.fields import read_state
from mploader.checkpoint.lane_states import merge_states
from mploader.loader import Loader
from mploader.runtime.delivery.epochs import Moment
from mploader.runtime.session import Session
from mploader.torch import DataLoader
from mploader.torch.group import TorchGroup, rank_and_size

State = dict[str, Any]


def state_at(loader: Loader | DataLoader[Any], moment: Moment) -> State:
    if isinstance(loader, Loader):
        return Session.of(loader).state_at(moment)
    return loader._state_at(moment)  # The drop-in may add no public name to torch's.


def take_rules(loader: object, state: State) -> None:
    """Trainers ask for a loader's length before they load its state, whose rules and commits decide it."""
    if isinstance(loader, Loader):
        fields = read_state(state).fields
        Session.of(loader).go_by(fields.rules, fields.commits)


def from_all_ranks(own: Any) -> list[Any]:
    """A collective call."""
    if rank_and_size()[1] == 1:
        return [own]
    return TorchGroup(True).gather(own, "to save the loader's state")


def own_state(states: Sequence[State]) -> State:
    """Of those of all ranks, which may have been more or fewer. The drop-in's have no fingerprint."""
    rank, size = rank_and_size()
    if len(states) == size:
        return states[rank]
    return merge_states(states) if "fingerprint" in states[0] else states[0]
