"""`stats().mixtures`: what each input of each weighted mixture has given in this run.

The figures of an epoch follow from the consumer's position. So they cost nothing until they are asked
for, leave out what has been read ahead, and are the same after a resume.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from mploader.checkpoint.replay.attempts import Attempts
from mploader.checkpoint.replay.record import emptied
from mploader.graph import Context, Position, positions
from mploader.graph.context import Execution
from mploader.graph.lane import ONLY_LANE, Lane
from mploader.graph.node import Node, early_children, walk
from mploader.graph.numbering import number_ops
from mploader.graph.positions import LazyPosition
from mploader.ops.mix.mixture import Mix
from mploader.ops.slice import Slice
from mploader.plan.nodes.remainder import FillerPosition
from mploader.plan.rank_sharding import Share, lanes_of, own_lanes
from mploader.tools.profiling.progress import Progress

Table = Sequence[Sequence[Sequence[float]]]
"""For each mixture and each of its inputs: elements, size and passes."""


class MixtureTotals:
    """For one rank's lanes. `earlier` has those of the epochs before the latest, by lane."""

    def __init__(self, whole: Node, seed: int, share: Share, earlier: Mapping[int, Table]) -> None:
        self._whole, self._seed, self._lanes = whole, seed, lanes_of(whole)
        self._own = [ONLY_LANE]
        if self._lanes is not None:
            self._own = [Lane(n, self._lanes.count) for n in own_lanes(self._lanes.count, share)]
        # Those in datasets that are appended at a resume come last, so that they move no others.
        nodes = [*walk(whole, early_children), *walk(whole)]
        self._mixes = {n.identity: n for n in nodes if isinstance(n, Mix) and n.weights is not None}
        self._is_cut = any(n.has_lanes and isinstance(n, Slice) for n in nodes) and bool(
            self._lanes
        )
        """Whether a `take` may end an epoch before its lanes do."""
        self._ops = number_ops(whole) if self._mixes else {}
        # Without lanes, all ranks' states must be equal, and they may have left an epoch unequally.
        self._is_saved = self._lanes is not None or share.world_size == 1
        self._latest: tuple[Mapping[int, Table], int, LazyPosition, Callable[[], bool]]
        self._latest = earlier, 0, positions.lazy(None), bool
        """One value, since `top` reads it from another thread."""

    def follow(
        self, epoch: int, start: Position, now: LazyPosition, has_ended: Callable[[], bool] = bool
    ) -> None:
        """A run from `start`, which goes on from the latest unless it is an epoch's beginning."""
        if self._mixes:
            earlier = self._so_far() if start is None else self._latest[0]
            self._latest = earlier, epoch, now, has_ended

    def saved(self, with_latest: bool) -> Mapping[int, Table]:
        """What a state must hold beside its position."""
        if not (self._mixes and self._is_saved):
            return {}
        tables = self._so_far() if with_latest else self._latest[0]
        return {
            n: table for n, table in tables.items() if any(r[0] for rows in table for r in rows)
        }

    def _so_far(self) -> dict[int, Table]:
        earlier, epoch, now, has_ended = self._latest
        is_over, position = has_ended() and not self._is_cut, now()
        position = position.position if isinstance(position, FillerPosition) else position
        context, tables = Context.of_epoch(self._seed, epoch, self._ops, Execution()), {}
        for lane in self._own:
            body, own = self._whole, position
            if self._lanes is not None:
                mark = position and (position.marks or {}).get(lane.number)
                body, own = self._lanes.input, mark and mark.position
            own = emptied(own.resolve() if type(own) is Attempts else own, [], 0)
            progress = Progress(body, own, context.in_lane(lane), is_over)
            tables[lane.number] = self._table(progress, earlier.get(lane.number, ()))
        return tables

    def _table(self, root: Progress, earlier: Table) -> Table:
        found = {key: [[0.0] * 3] * len(mix.datasets) for key, mix in self._mixes.items()}
        for key, rows in zip(found, earlier, strict=False):
            found[key] = _added(found[key], rows)
        left = [root] if root.position else []
        while left:
            progress = left.pop()
            inputs = progress.inputs()
            if (key := progress.node.identity) in found:
                pairs = zip(progress.given(), inputs, strict=True)
                found[key] = _added(found[key], [[*given, each.passes()] for given, each in pairs])
            left += (each for each in inputs if each.position)
        return list(found.values())

    def figures(self) -> list[dict[str, Any]]:
        tables, figures = self._so_far().values() if self._mixes else (), []
        for number, mix in enumerate(self._mixes.values()):
            assert mix.weights is not None
            rows = [[0.0] * 3] * len(mix.datasets)
            for table in tables:
                rows = _added(rows, table[number])
            total = sum(size for _, size, _ in rows)
            for name, index in mix.weights.titles:
                elements, size, passes = (0.0, 0.0, 0.0) if index is None else rows[index]
                figures.append(
                    {
                        "name": name,
                        "elements": round(elements),
                        "size": round(size) if size in (elements, round(size)) else size,
                        "share": size / total if total else 0.0,
                        "passes": passes / len(self._own),
                    }
                )
        return figures


def _added(rows: list[list[float]], more: Sequence[Sequence[float]]) -> list[list[float]]:
    """A state from another schedule may have more or fewer inputs."""
    pairs = zip_longest(rows, more[: len(rows)], fillvalue=(0.0,) * 3)
    return [[a + b for a, b in zip(*pair, strict=True)] for pair in pairs]
