"""`mploader trace`: the origins of what every rank of a job read in some steps.

Ranks that run the same lanes form a group, and without lanes all ranks do. A group's stream is read
once, as by a single rank, and dealt out in rounds. So no work is repeated, and only the lanes of one
group are open in a process at a time.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import click

from mploader.checkpoint.fields import LANE_KEY, SavedState
from mploader.cli.output import progress_bar
from mploader.cli.state_files import JobState
from mploader.dataset.dataset import Dataset
from mploader.distributed.group import UNKNOWN_SIZE
from mploader.distributed.rank_pipeline import RankPipeline
from mploader.errors import CheckpointError
from mploader.graph import Position
from mploader.graph.lineage import Origin
from mploader.graph.node import Node
from mploader.plan.rank_sharding import Share, lanes_of, own_lanes
from mploader.runtime.pool.starting import Settings
from mploader.runtime.session import Session

_INDEXED_AT_ONCE = 8
Render = Callable[[Origin], Any]


class Element(NamedTuple):
    step: int
    """How many steps come between the state and this one."""
    epoch: int
    rank: int
    origins: list[Any]
    """As they were rendered."""
    is_filler: bool = False


class Trace(NamedTuple):
    world_size: int
    seed: int
    notes: list[str]
    """What the reader must know, lest the answer be taken for another."""
    elements: list[Element]


class _Part(NamedTuple):
    """What one group gave in an epoch."""

    passed: int
    traced: list[list[Any]]


@dataclasses.dataclass(frozen=True)
class _Job:
    """All that a process needs to trace any group."""

    given: Node
    settings: Settings
    groups: int
    render: Render
    state: SavedState | None

    def pipeline(self, group: int) -> tuple[RankPipeline, int, Position]:
        """With the state's epoch and position. The data has been compared, so it is not hashed."""
        share = Share(group, self.groups, "keep")
        own = RankPipeline(self.given, self.settings.seed, share, None, content_hashes=())
        if (state := self.state) is None:
            return own, 0, None
        lanes = {key: state.lanes[key] for key in _lane_keys(state, share) if key in state.lanes}
        state = SavedState(state.shared, state.fields._replace(content_hashes=None), lanes)
        return own.resumed(state, self.settings.on_change)

    def part(self, epoch: int, skip: int, count: int, workers: int | None, group: int) -> _Part:
        with self.settings.access.in_use():
            pipeline, saved_epoch, position = self.pipeline(int(group))
        if saved_epoch > epoch:  # Its lanes had ended, and those of other ranks had not.
            return _Part(0, [])
        with closing(Session(pipeline, workers if skip else 0, self.settings)) as session:
            session.epochs.resume(epoch, position if epoch == saved_epoch else None)
            # Of endless lanes, `trace` runs only those that the steps come from.
            lanes = lanes_of(pipeline.whole)
            if lanes and lanes.input.never_ends and (traced := self._traced(session, count, skip)):
                return _Part(skip, traced)
            passed = session.skip(skip)
            return _Part(passed, self._traced(session, count, 0) if passed == skip else [])

    def _traced(self, session: Session, count: int, skip: int) -> list[list[Any]]:
        """The decoded images of all ranks might not fit in memory, but a stream is dear to reopen."""
        size = _INDEXED_AT_ONCE if session.pipeline.whole.indexed else count
        return [
            list(map(self.render, origins))
            for start in range(0, count, size)
            for origins in session.trace(min(size, count - start), skip + start)
        ]


def _lane_keys(state: SavedState, share: Share) -> list[str]:
    return [f"{LANE_KEY}{lane}" for lane in own_lanes(state.shared.get("lanes", 0), share)]


def _world_size(given: int | None, saved: JobState | None, own: int, notes: list[str]) -> int:
    """`own` is the target's. A 1 there tells nothing, since it may be the default of a variable."""
    recorded = None if saved is None else saved.world_size
    if given is not None:
        if recorded not in (None, given):
            notes.append(
                f"The state was saved at world size {recorded}. These are the steps of a job that "
                f"resumes it at world size {given}."
            )
        return given
    if recorded is not None and own not in (1, recorded):
        raise click.UsageError(
            f"the state was saved at world size {recorded}, and TARGET has world_size={own}; pass "
            "--world-size with that of the job that took the step"
        )
    if recorded is None and own == 1 and (saved is not None or own is UNKNOWN_SIZE):
        cause = "TARGET is distributed" if saved is None else "this state does not hold its job's"
        raise click.UsageError(
            f"a step depends on the world size, and {cause}; pass --world-size with the number of "
            "data-parallel ranks"
        )
    if saved is not None and recorded and saved.state.fields.world_size is None:
        notes.append(
            "The world size is the number of states. If ranks shared data, pass --world-size."
        )
    return recorded or own


def trace(
    target: Session,
    is_dataset: bool,
    saved: JobState | None,
    world_size: int | None,
    steps: range,
    render: Render,
) -> Trace:
    """With `is_dataset`, the target was no `Loader`, and so does not tell the job's arguments."""
    notes, own, settings = list[str](), target.pipeline, target.settings
    size = _world_size(world_size, saved, own.share.world_size, notes)
    state = None if saved is None else saved.state
    if state is not None and (seed := int(state.seed)) != settings.seed:
        if not is_dataset:
            notes.append(f"The state's seed={seed} is used, and not TARGET's seed={settings.seed}.")
        settings = dataclasses.replace(settings, seed=seed)
    if state is not None:
        with _advising(), settings.access.in_use():
            own = own.at_commits(state.fields.commits)
    lanes = lanes_of(own.whole)
    job = _Job(own.given, settings, math.gcd(lanes.count if lanes else 1, size), render, state)
    groups, epoch = list(range(job.groups)), target.epochs.next[0]
    if state is not None:
        with _advising():
            groups, epoch = _checked(job, state, own, size)
        if settings.on_change == "continue":
            notes.append(
                'TARGET has on_change="continue". If it was edited after the state was saved, these '
                "are the steps of a job that resumes with the edit, and not of the first one."
            )
    if len(groups) < job.groups:
        notes.append(
            f"The state has the lanes of only {len(groups) * size // job.groups:,} of the {size:,} "
            "ranks. To list the others, give a list of all ranks' states."
            + " Their lanes may have ended the epoch sooner."
            * (not own.whole.never_ends)
        )
    is_unknown = is_dataset or (saved is not None and saved.is_prepared)
    remainder = own.share.remainder or (None if is_unknown else "drop")
    run = _Run(job, groups, size, remainder, target.engine.size.choice, target.engine.size.cores)
    with _advising():  # An edited function shows only when a buffer is replayed.
        elements = list(run.elements(epoch, steps))
    if later := [each.epoch for each in elements if each.epoch > epoch]:
        notes.append(f"Epoch {epoch} ends on the way, so the steps go on into epoch {later[-1]}.")
    return Trace(size, settings.seed, notes, elements)


@contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}\nThat advice is for a resume. To see what a job read, TARGET must be its "
            "pipeline as it was then."
        ) from None


def _checked(job: _Job, state: SavedState, own: RankPipeline, size: int) -> tuple[list[int], int]:
    """The groups whose lanes the state has, and its epoch. Raises unless it is the target's."""
    shares = [Share(group, job.groups, "keep") for group in range(job.groups)]
    held = [share for share in shares if state.lanes.keys() >= set(_lane_keys(state, share))]
    if not held and lanes_of(own.whole) is not None:
        raise click.UsageError(
            f"the state has only {len(state.lanes):,} of the {state.shared['lanes']:,} lanes, and not "
            f"all of any rank's at world size {size}; give a list of all ranks' states"
        )
    share, seed = (held or shares)[0], job.settings.seed
    with job.settings.access.in_use():
        first = RankPipeline(own.given, seed, share, None, content_hashes=own.content_hashes)
        epoch = first.resumed(state, job.settings.on_change)[1]
    return [share.rank for share in held], epoch


@dataclasses.dataclass(frozen=True)
class _Run:
    job: _Job
    groups: list[int]
    world_size: int
    remainder: str | None
    """None if it is not known."""
    workers: int | None
    cores: float

    @property
    def _round(self) -> int:
        """How many ranks a group has."""
        return self.world_size // self.job.groups

    def elements(self, epoch: int, steps: range) -> Iterator[Element]:
        """Goes from epoch to epoch, as a training loop does, unless a whole one is empty."""
        start, is_whole = 0, self.job.state is None
        while start < steps.stop:
            skip, stop = max(0, steps.start - start), steps.stop - start
            parts = self._parts(epoch, skip * self._round, (stop - skip) * self._round)
            length = self._length(epoch, [part.passed + len(part.traced) for part in parts], stop)
            for step in range(skip, length):
                for place in range(self._round):
                    index = (step - skip) * self._round + place
                    for group, (_, traced) in zip(self.groups, parts, strict=True):
                        where = start + step, epoch, group + place * self.job.groups
                        if index < len(traced):
                            yield Element(*where, traced[index])
                        elif self.remainder == "pad":
                            yield Element(*where, [], is_filler=True)
            if is_whole and not length:
                return
            start, epoch, is_whole = start + length, epoch + 1, True

    def _length(self, epoch: int, counts: list[int], most: int) -> int:
        """The steps that are left of the epoch, up to `most`, given each group's elements."""
        shortest, longest = min(counts) // self._round, -(-max(counts) // self._round)
        if shortest < most and len(self.groups) < self.job.groups:
            raise click.UsageError(
                f"epoch {epoch} ends on the way, at a step that depends on all ranks; give a list "
                "of all ranks' states"
            )
        if shortest < longest and self.remainder is None:
            raise click.UsageError(
                f"epoch {epoch} ends on the way, with a round in which some ranks have no element, "
                "so the steps depend on the job's remainder; name a Loader that has its remainder="
            )
        return shortest if self.remainder == "drop" else longest

    def _parts(self, epoch: int, skip: int, count: int) -> list[_Part]:
        """A single group has the workers to itself. Several are shared out between them."""
        job, workers = self.job, math.ceil(self.cores) if self.workers is None else self.workers
        if len(self.groups) == 1 or not workers or (not skip and len(self.groups) <= workers):
            return [job.part(epoch, skip, count, self.workers, group) for group in self.groups]
        part_of = partial(job.part, epoch, skip, count, 0)
        each = Dataset.from_source(self.groups).map(part_of, name="mploader trace")
        pipeline, parts = RankPipeline(each._node, 0, Share(), None), []
        settings = dataclasses.replace(job.settings, timeout=None)
        session = Session(pipeline, min(workers, len(self.groups)), settings)
        with closing(session), progress_bar(len(self.groups)) as update:
            for part in session:
                parts.append(part)
                update(len(parts))
        return parts
