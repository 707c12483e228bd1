"""A batch of a stream in two halves, so that a rank can pick its own batches between them."""

from functools import cached_property
from typing import Any

import numpy as np

from mploader.data.columns.convert import to_columns
from mploader.data.columns.copying import own_objects
from mploader.data.columns.types import Rows
from mploader.graph import Chunk, Context, lineage, positions
from mploader.graph.chunk import join
from mploader.graph.cursor import only
from mploader.graph.kernel import Chain, Elementwise
from mploader.graph.node import Traits, is_costly, rows_at_once
from mploader.graph.origins import Locations, locations_of, remember_locations
from mploader.ops.batch import Batch, Counts, batch_of, each_count


class _Bundled:
    """The elements of one batch, before the maps that stood under it."""

    __slots__ = ("chunk", "locations")

    def __init__(self, chunk: Chunk, locations: Locations | None = None) -> None:
        self.chunk, self.locations = chunk, locations or {}

    def __sizeof__(self) -> int:
        return self.chunk.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        chunk = self.chunk.holding(own_objects(to_columns(self.chunk.column), only_repeated=True))
        return _Bundled, (chunk, locations_of(chunk.origins))


class Bundle(Batch):
    """Cuts where the batch would, with its keys, positions and failures, but does no work."""

    kind = "bundle"

    @property
    def traits(self) -> Traits:
        return Traits(granule=self.size)

    def group(self, chunk: Chunk, counts: Counts, context: Context) -> Chunk:
        counts = each_count(counts, len(chunk))
        ends = np.cumsum(counts)
        firsts = ends - counts
        counted = chunk.at(positions.counted(0))
        bundles = [
            batch_of(self, context, part, None) if part.failures() else _Bundled(part)
            for part in map(counted.slice, firsts.tolist(), ends.tolist())
        ]
        located = positions.spanning(chunk.positions, firsts, ends - 1)
        made = Chunk.of(Rows(bundles), chunk.labels.take(firsts), located, chunk.failed)
        return lineage.of_groups(self, context, made, chunk, counts)


class Unbundle(Elementwise):
    """Runs `maps` on the elements of each bundle, and then `batch`, for which it stands."""

    kind = "unbundle"
    maps: tuple[Elementwise, ...]
    batch: Batch

    @property
    def traits(self) -> Traits:
        at_once = -(-2 * max(map(rows_at_once, self.maps), default=0) // self.batch.size)
        return Traits(
            costly=any(map(is_costly, self.maps)),
            helper=(None, *self.maps)[-1],
            at_once=max(1, at_once),
        )

    @cached_property
    def label(self) -> str:
        return self.batch.label

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        bundles = chunk.without_failures().column.rows()
        if not bundles:
            return chunk
        for bundle in bundles:
            remember_locations(bundle.locations)
        source = only(join([bundle.chunk for bundle in bundles]))
        cursor = Chain().open(self.maps, source, context, [None] * len(self.maps))
        elements = join([item for item in cursor if isinstance(item, Chunk)])
        batches = self.batch.group(elements, np.array([len(b.chunk) for b in bundles]), context)
        if not (failures := chunk.failures()):
            return chunk.holding(batches.column, batches.failed)
        rows = list(batches.column.rows())
        for row, failure in failures.items():
            rows.insert(row, failure)
        return chunk.holding(Rows(rows), failed=True)
