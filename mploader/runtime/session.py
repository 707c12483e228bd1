"""What a `Loader` does, for our own commands and trainers as well as for that class."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

from mploader.checkpoint.fields import read_state
from mploader.checkpoint.old.rules import note_resume, rules_without_state
from mploader.distributed.group import Group, check_not_in_a_job, is_in_a_worker
from mploader.distributed.rank_pipeline import RankPipeline
from mploader.graph import Position, positions
from mploader.graph.lineage import Origin
from mploader.plan.rank_sharding import Share, lanes_of
from mploader.runtime.delivery.epochs import Epochs, Moment
from mploader.runtime.delivery.iterator import Delivery, Elements
from mploader.runtime.delivery.output import Output
from mploader.runtime.engine import Engine
from mploader.runtime.interrupts import interrupts_deferred
from mploader.runtime.pool.starting import Settings
from mploader.runtime.skipping import StreamSkip
from mploader.runtime.tracing import trace
from mploader.tools.profiling.mixtures import MixtureTotals
from mploader.tools.sharing import control
from mploader.tools.sharing.shared_loader import Server


class _Loader(Protocol):
    _session: Session


def _figures_of(totals: weakref.ref[MixtureTotals]) -> list[dict[str, Any]]:
    return [] if (own := totals()) is None else own.figures()


class Session:
    """One rank's epochs, one at a time. Its workers end when it is closed or dropped.

    `pipeline` says what this rank runs, `engine` runs it, and `epochs` knows how far it has come.
    """

    def __init__(self, pipeline: RankPipeline, workers: int | None, settings: Settings) -> None:
        self.pipeline, self.settings, self.epochs = pipeline, settings, Epochs()
        self.engine = Engine(pipeline.root, workers, settings)
        self.engine.on_close.append(pipeline.close)
        self.knows_rank = True
        """If it was told no rank, it refuses to run inside a distributed job."""
        self._has_resumed = False
        self._delivery: Delivery | None = None
        self._iterator: weakref.ref[Elements] | None = None
        self._lock = threading.RLock()
        self._close_engine = weakref.finalize(self, self.engine.close)
        self._count_mixtures({})

    def _count_mixtures(self, earlier: Mapping[int, Any]) -> None:
        own = self.pipeline
        self._mixtures = MixtureTotals(own.whole, self.settings.seed, own.share, earlier)
        self.engine.mixtures = partial(_figures_of, weakref.ref(self._mixtures))

    @staticmethod
    def of(loader: _Loader) -> Session:
        return loader._session

    def for_rank(self, share: Share, group: Group | None, output: Output | None) -> Session:
        """One like this, at the start of its next epoch, for another share."""
        own = self.pipeline
        pipeline = RankPipeline(
            own.given, self.settings.seed, share, group, own.rules, own.content_hashes
        )
        settings = dataclasses.replace(self.settings, output=output)
        other = Session(pipeline, self.engine.size.choice, settings)
        other.set_epoch(self.epochs.next[0])
        return other

    def for_first_rank(self, world_size: int) -> Session:
        """Rank 0 of so many, with no others to agree with."""
        has_lanes = lanes_of(self.pipeline.whole) is not None
        remainder = "keep" if has_lanes else self.pipeline.share.remainder or "drop"
        return self.for_rank(Share(0, world_size, remainder), None, self.settings.output)

    def __iter__(self) -> Elements:
        self._check_rank()
        return self._start_epoch()

    def serve(self, name: str) -> None:
        with interrupts_deferred():
            self.engine.on_close.append(Server(name, self._start_epoch).close)

    def _check_rank(self) -> None:
        if not self.knows_rank:
            check_not_in_a_job(self.pipeline.whole)
        self.pipeline.check_order(self._has_resumed)

    def follow_resumed_splits(self) -> None:
        """A validation loader has no state, and must hold out what the training run does."""
        rules = rules_without_state(self.pipeline.given)
        if rules < self.pipeline.rules and not self._has_resumed:
            self.go_by(rules)

    def _checked_next(self) -> tuple[int, Position]:
        self.follow_resumed_splits()
        epoch, position = self.epochs.next
        self.pipeline.check_rules(epoch, position)
        self.pipeline.check_remainder(position)
        return epoch, position

    def _start_epoch(self) -> Elements:
        with self._lock:
            epoch, _ = self._checked_next()
            if self.epochs.has_started_early:
                self.engine.begin_epoch()
            elements = Elements(self.epochs.start(self._deliver), self)
            self.pipeline.watch(elements, epoch)
            self._iterator = weakref.ref(elements)
            return elements

    def _deliver(self, epoch: int, position: Position, starts: bool = True) -> Delivery:
        self._end_epoch()
        self.pipeline.set_consumer(self.engine.consumer)
        delivery = self._delivery = self.engine.deliver(epoch, position, starts)
        self._mixtures.follow(epoch, position, delivery.position, lambda: delivery.finished)
        control.announce(self.engine)
        return delivery

    def _end_epoch(self, reason: str | None = None) -> None:
        """Has its iterators raise an error with `reason`, or else find the end."""
        if self._delivery is not None:
            self._delivery.end(reason)

    def set_epoch(self, epoch: int) -> None:
        with self._lock:
            self.epochs.choose(epoch)

    def skip(self, steps: int) -> int:
        """Returns how many the epoch had of them."""
        with self._lock:
            is_held = self._iterator is not None and self._iterator() is not None
            delivery = self.epochs.open if is_held else None
            is_indexed = self.pipeline.whole.indexed
            if delivery is None:
                self._check_rank()
                epoch, position = self._checked_next()
                if is_indexed:
                    return self._jump_in_next(epoch, position, steps)
                delivery = self.epochs.start_early(partial(self._deliver, starts=False))
                self.pipeline.watch(delivery, epoch)
        left = steps
        if steps and is_indexed:
            left -= delivery.jump(partial(self.pipeline.jump, steps=steps))
        is_shown = self.pipeline.share.rank == 0 and not is_in_a_worker()
        with StreamSkip(left, self.engine, is_shown) as skip:
            delivery.skip(skip)  # All that is left of an indexed pipeline is to find its end.
        return steps - skip.left

    def _jump_in_next(self, epoch: int, position: Position, steps: int) -> int:
        self._end_epoch()
        after, count = self.pipeline.jump(position, steps)
        self.epochs.resume(epoch, after)
        self._mixtures.follow(epoch, position, positions.lazy(after))
        return count

    def trace(self, steps: int, skip: int = 0) -> list[list[Origin]]:
        """For the steps that follow its state, but for the first `skip` of them. It waits for no rank."""
        with self._lock:
            if not self.knows_rank:
                check_not_in_a_job(self.pipeline.whole)
            self.follow_resumed_splits()
            pipeline, (epoch, position) = self.pipeline, self.epochs.at(Moment.NOW)
        if skip and pipeline.whole.indexed:
            position, skip = pipeline.jump(position, skip)[0], 0
        return trace(pipeline.root, self.settings, epoch, position, range(skip, skip + steps))

    def state_at(self, moment: Moment) -> dict[str, Any]:
        with self._lock, self.settings.access.in_use():
            epoch, position = self.epochs.at(moment)
            mixed = self._mixtures.saved(position is None and moment is not Moment.BEFORE_LATEST)
            return self.pipeline.checkpoints.save(epoch, position, mixed)

    def load_state(self, state: Mapping[str, Any]) -> None:
        """From here on, the run goes by the state's rules. One that is refused changes nothing."""
        with self._lock, self.settings.access.in_use():
            saved = read_state(state)
            pipeline, epoch, position = self.pipeline.resumed(saved, self.settings.on_change)
            self._resume(pipeline, epoch, position, pipeline.checkpoints.mixed_in(saved))

    def go_by(self, rules: int, commits: Mapping[str, str] = {}) -> None:
        """For trainers, which ask for a length before they load the state that has these."""
        with self._lock, self.settings.access.in_use():
            moved = self.pipeline.at_commits(commits)
            if rules != moved.rules or moved is not self.pipeline:
                self._resume(moved.by_rules(rules), self.epochs.next[0], None, {})

    def _resume(
        self, pipeline: RankPipeline, epoch: int, position: Position, mixed: Mapping[int, Any]
    ) -> None:
        self._has_resumed = True
        note_resume(pipeline.rules, pipeline.given)
        self.epochs.resume(epoch, position)
        self._end_epoch("the loader has loaded a state since this iterator was made")
        pipeline.has_compared_rules = False
        if pipeline is not self.pipeline:
            self.engine.replace_root(pipeline.root)
            self.engine.on_close.append(pipeline.close)
            self.pipeline.close()
            self.pipeline = pipeline
        self._count_mixtures(mixed)
        self._mixtures.follow(epoch, position, positions.lazy(position))

    def close(self) -> None:
        self._end_epoch("the loader is closed")
        self._close_engine()
