"""The weight schedules in a state, and whether a pipeline's own differ only where they may."""

from functools import cached_property
from itertools import zip_longest
from typing import Any

from mploader.checkpoint.fingerprint import InnerIdentity, check_content_hashes
from mploader.checkpoint.position_shapes import COUNT, anything, fits, list_of
from mploader.errors import CheckpointError
from mploader.graph.node import Node, early_children, walk
from mploader.ops.mix.choices import WeightedChoices
from mploader.ops.mix.mixture import EndlessMix, FiniteMix, Mix, StreamMix, mix_of
from mploader.terminal import printable

_KINDS = {
    EndlessMix: "indexed and endless",
    FiniteMix: "indexed, and not all endless",
    StreamMix: "not all indexed",
}


class Schedule:
    """It is saved as `[kind of mixture, later phases, fingerprint and content hash of each late input]`."""

    def __init__(self, mix: Mix, choices: WeightedChoices) -> None:
        self.mix, self._choices = mix, choices

    @cached_property
    def _late(self) -> list[InnerIdentity]:
        return list(map(InnerIdentity.of, self.mix.inputs[len(self.mix.inputs) - self.mix.late :]))

    @property
    def changes(self) -> bool:
        return bool(self._choices.later)

    def saved(self) -> list[Any]:
        return [_KINDS[type(self.mix)], self._choices.later, self._late]

    def first_difference(self, kind: str | None, phases: list[Any], late: list[Any]) -> int | None:
        """The first draw at which it is not the saved one."""
        if (kind or _KINDS[self._early_kind()]) != _KINDS[type(self.mix)]:
            raise self._other_kind()
        same = len(self._choices.weights)
        for now, then in zip(self._late, late, strict=False):
            if not _is_same(now, then):
                break
            same += 1
        for phase, old in zip_longest(self._choices.later, phases):
            if phase is None or [phase.first, list(phase.weights)] != old or len(old[1]) > same:
                return int(min(each[0] for each in (phase, old) if each is not None))
        return None

    def _early_kind(self) -> type[Mix]:
        """That of the same mixture without its late inputs."""
        early = early_children(self.mix)[1 if isinstance(self.mix, StreamMix) else 2 :]
        if not self.mix.late:
            return type(self.mix)
        return type(mix_of(early, self._choices, False, None))

    def _other_kind(self) -> CheckpointError:
        return CheckpointError(
            f"the datasets of {printable(self.mix.label)} are now {_KINDS[type(self.mix)]}, which "
            "they were not, so the state's position has no meaning. Make a dataset that you append "
            "like the others: shuffle() indexes a file source, and repeat() makes it endless"
        )


def _is_same(now: InnerIdentity, then: Any) -> bool:
    try:
        check_content_hashes(now.content_hashes, then[1])
    except CheckpointError:
        return False
    return bool(now.fingerprint == then[0])


def schedules_of(root: Node) -> list[Schedule]:
    """One for each weighted mixture that is read from the start, even if its weights never change."""
    mixes = [node for node in walk(root, early_children) if isinstance(node, Mix)]
    pairs = [(mix, mix.inputs[not isinstance(mix, StreamMix)]) for mix in mixes]
    return [
        Schedule(mix, choices) for mix, choices in pairs if isinstance(choices, WeightedChoices)
    ]


def first_differences(schedules: list[Schedule], saved: Any) -> list[tuple[Mix, int]]:
    """`saved` is None for a state in which no weight changes."""
    if saved is None:
        saved = [[None, [], []]] * len(schedules)
    shape = [anything, list_of([COUNT, list_of(anything)]), list_of([anything] * 2)]
    if not fits(saved, [shape] * len(schedules)):
        raise CheckpointError("the state is damaged: its schedules are not those of its mixtures")
    firsts = [
        (each.mix, each.first_difference(*then))
        for each, then in zip(schedules, saved, strict=True)
    ]
    return [(mix, first) for mix, first in firsts if first is not None]
