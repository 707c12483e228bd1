"""One rank's part of a dataset: what it runs, what it saves, and what it owes the other ranks."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from mploader.checkpoint.commits import at_commits, commits_of, with_other_datasets
from mploader.checkpoint.envelope import FORMAT, short_hash
from mploader.checkpoint.fields import SavedState
from mploader.checkpoint.fingerprint import (
    ContentHash,
    PipelineIdentity,
    ValueHash,
    content_hashes_of,
    fingerprint_of,
    with_files_of,
)
from mploader.checkpoint.lane_states import LaneCheckpoints, merge_states
from mploader.checkpoint.old.rules import by_rules
from mploader.checkpoint.replay.sources import Places, places_in, read_sources, with_places
from mploader.checkpoint.states import Checkpoints, Tolerance
from mploader.distributed.agreement import Agreement
from mploader.distributed.group import Group, is_in_a_worker
from mploader.errors import CheckpointError, Error
from mploader.graph import Position
from mploader.graph.node import Node, walk
from mploader.order.keys import key_of_epoch
from mploader.plan.nodes.lane_steps import AgreedSteps
from mploader.plan.nodes.remainder import FillerPosition, short_round
from mploader.plan.rank_sharding import Share, for_rank, lanes_of, may_drop, own_lanes
from mploader.plan.record_indexing import make_scans
from mploader.runtime.delivery.iterator import ConsumerCounters

_compared: set[str] = set()
_starts: Counter[str] = Counter()


class RankPipeline:
    """`given` is the user's dataset, `whole` is that by the `rules`, and `root` is this rank's part."""

    def __init__(
        self,
        given: Node,
        seed: int,
        share: Share,
        group: Group | None,
        rules: int = FORMAT,
        content_hashes: Sequence[ContentHash] | None = None,
        places: Places | None = None,
    ) -> None:
        self.commits, self._has_compared_commits = commits_of(given), False
        given = at_commits(given, self.commits)  # A branch may move between two calls of from_hub.
        self.given, self.share, self._seed, self._group = given, share, seed, group
        self.rules, self.has_compared_rules = rules, False
        self._by_own_places = by_rules(rules, given)
        self.whole = whole = with_places(self._by_own_places, places)
        make_scans(whole)
        # Now, so that what the program does to its lists as it runs does not count as a change.
        self.content_hashes = content_hashes_of(given) if content_hashes is None else content_hashes
        if content_hashes or (content_hashes is None and self._by_own_places is not given):
            self.content_hashes = with_files_of(self._by_own_places, self.content_hashes)
        self._lanes = lanes_of(whole)
        self._agreement = None
        if self._lanes is not None and group is not None:
            self._agreement = Agreement(group, share.fills)
        self.root = for_rank(whole, share, self._agreement)
        if self._agreement is not None and any(isinstance(n, AgreedSteps) for n in walk(self.root)):
            self._agreement.open(
                "/".join([fingerprint_of(whole), str(rules), *self.commits.values()])
            )

    def by_rules(self, rules: int, places: Places | None = None) -> RankPipeline:
        """With `places`, its shuffles and mixtures draw as those of a pipeline with other ops did."""
        if rules == self.rules:
            whole = with_places(self._by_own_places, places)
            if whole is self.whole or places_in(whole) == places_in(self.whole):
                return self
        return RankPipeline(
            self.given, self._seed, self.share, self._group, rules, self.content_hashes, places
        )

    def at_commits(self, commits: Mapping[str, str]) -> RankPipeline:
        """With its datasets from the Hub as they were at those."""
        if (given := at_commits(self.given, commits)) is self.given:
            return self
        hashes = None if self.content_hashes else ()
        return RankPipeline(given, self._seed, self.share, self._group, self.rules, hashes)

    def resumed(self, state: SavedState, on_change: str) -> tuple[RankPipeline, int, Position]:
        """The pipeline that goes on from a state, with the epoch and the position in that."""
        if (moved := self.at_commits(state.fields.commits)) is not self:
            return moved.resumed(state, on_change)
        fields, continues = state.fields, on_change == "continue"
        places = None if (sources := read_sources(fields.sources)) is None else sources.places
        own = self.by_rules(fields.rules, places if fields.keeps_places else None)
        try:
            tolerance = Tolerance.FUNCTIONS if continues else Tolerance.NOTHING
            return own, *own.checkpoints.load(state, tolerance)
        except CheckpointError as error:
            if not continues:
                raise with_other_datasets(error, self.given, fields.commits) from error.__cause__
        # Whatever other ops do not explain is refused again.
        own = (self if self.rules == fields.rules else own).by_rules(fields.rules, places)
        return own, *own.checkpoints.load(state, Tolerance.OPS)

    @cached_property
    def checkpoints(self) -> Checkpoints:
        common = self.whole, self._seed, self.rules, self.share, self.content_hashes
        if self._lanes is None:
            return Checkpoints(*common)
        return LaneCheckpoints(*common, self._lanes)

    def gathered(self, state: dict[str, Any]) -> dict[str, Any]:
        """The whole state, given this rank's. If that is not the whole, all ranks must call this."""
        if self._lanes is None or own_lanes(self._lanes.count, self.share).step == 1:
            return state
        if self._group is None:
            raise Error(
                "gather=True needs distributed=True, with torch.distributed or jax.distributed "
                "initialized; or collect the ranks' states yourself, and call mploader.merge_states"
            )
        return merge_states(self._group.gather(state, "to call state_dict(gather=True)"))

    def _check_commits(self, group: Group, has_resumed: bool) -> None:
        """Only a first start is compared, and one after a resume only with others of its kind."""
        if not self.commits or group.size == 1 or self._has_compared_commits or is_in_a_worker():
            return
        name = short_hash([group.members, list(self.commits), has_resumed])
        firsts = group.first_said(
            f"commits/{name}/{_starts[name]}", " ".join(self.commits.values())
        )
        for (dataset, own), first in zip(self.commits.items(), firsts.split(), strict=True):
            if own != first:
                raise Error(
                    f"rank {group.rank} has found {dataset} at commit {own}, and another rank at "
                    f"{first}, so they would repeat some elements and miss others. Start the job "
                    f'again, or give from_hub one commit, as in revision="{first}".'
                )
        _starts[name] += 1
        self._has_compared_commits = True

    def check_order(self, has_resumed: bool) -> None:
        if self._group is not None:
            self._check_commits(self._group, has_resumed)
            check_same_order(self._group, self.given, self._seed, self.content_hashes)

    def check_rules(self, epoch: int, position: Position) -> None:
        """Raises if another rank has started here by other rules. Only a first start is compared.

        A start inside an epoch is not compared with one at its beginning, since a rank may look at
        a first batch on its own before all load a state.
        """
        group = self._group
        if group is None or group.size == 1 or self.has_compared_rules or is_in_a_worker():
            return
        is_inside = self.checkpoints.is_inside(position)
        name = short_hash([group.members, fingerprint_of(self.given), self._seed, epoch, is_inside])
        first = group.first_said(f"rules/{name}/{_starts[name]}", str(self.rules))
        if first != str(self.rules):
            raise Error(
                f"rank {group.rank} runs by the rules of checkpoint format {self.rules}, and another "
                f"rank by those of format {first}. They would share out different orders, and so "
                "repeat some elements and miss others. Load the same checkpoint on all ranks."
            )
        _starts[name] += 1
        self.has_compared_rules = True

    def check_remainder(self, position: Position) -> None:
        """Raises before an epoch whose last round is known to be refused. Else that round does."""
        size, count = self.share.world_size, self.whole.cardinality
        if count <= 0 or not (position is None or (self.whole.indexed and type(position) is int)):
            return
        left = max(0, count - (position or 0)) % size
        if left and may_drop(self.whole, self.share).refuses(count < size):
            raise short_round(left, size, count < size)

    def jump(self, position: Position, steps: int) -> tuple[Position, int]:
        """For an indexed dataset: the position so many steps on, and how many the epoch has of them."""
        has_fillers = self.share.fills
        start = position.position if has_fillers and position else position
        passed = (self.root.input if has_fillers else self.root).indices(start or 0)[:steps]
        if not passed:
            return position, 0
        after = passed[-1] + passed.step
        return FillerPosition(after, (passed[-1],)) if has_fillers else after, len(passed)

    def set_consumer(self, consumer: ConsumerCounters) -> None:
        """By this, a wait for other ranks can tell whether it is holding the training loop up."""
        if self._agreement is not None:
            self._agreement.consumer = consumer

    def watch(self, iterator: object, epoch: int) -> None:
        """Lets the other ranks go on without this one, should it drop `iterator` halfway."""
        if self._agreement is not None:
            weakref.finalize(iterator, self._agreement.start_reading(key_of_epoch(epoch)))

    def close(self) -> None:
        if self._agreement is not None:
            self._agreement.close()


def check_same_order(
    group: Group, root: Node, seed: int, content_hashes: Sequence[ContentHash]
) -> None:
    """Raises on a rank whose order differs from that of the first rank to come here. None waits.

    Ranks share out one order, so all of them must make it from the same pipeline, data and seeds.
    Only a process's first loader with these ops is compared. Later ones may have a seed for each
    epoch, and the ranks need not make equally many of them.
    """
    nodes = list(walk(root))
    name = short_hash([group.members, *(node.kind for node in nodes)])
    if group.size == 1 or name in _compared or is_in_a_worker():
        return
    if own := [getattr(node, "seed", None) for node in nodes if node.draws_order]:
        said = f"seed={seed}" + "".join(f" and an op's seed={s}" for s in own if s is not None)
        if (first := group.first_said(f"seeds/{name}", said)) != said:
            raise Error(
                f"rank {group.rank} has {said}, and another rank has {first}. They would share out "
                "different orders, and so repeat some elements and miss others. Give all ranks the "
                "same seeds: each gets its own elements, and each element its own random draws."
            )
    identity = PipelineIdentity(root)
    said = f"{identity.fingerprint} {identity.outline}"
    if (first := group.first_said(f"pipelines/{name}", said)) != said:
        raise Error(
            f"rank {group.rank} has the pipeline {identity.outline}, and another rank has "
            f"{first.partition(' ')[2]}. Each would take only its share of its own, and miss the "
            "rest. With distributed=, give all ranks the whole dataset. If you divide it yourself, "
            "with shard or by files, pass world_size=1 instead."
        )
    held = [each for each in content_hashes if isinstance(each, ValueHash)]
    firsts = group.first_said(f"data/{name}", ",".join(held)).split(",") if held else []
    for now, first in zip(held, firsts, strict=False):
        if difference := now.difference(first):
            raise Error(
                f"rank {group.rank} has other data than another rank, so they would repeat some "
                f"elements and miss others: {difference}. If each rank is meant to have its own "
                "data, pass world_size=1 instead of distributed=."
            )
    _compared.add(name)
