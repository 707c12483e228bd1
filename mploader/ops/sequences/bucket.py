"""`bucket_by_sequence_length`."""

from functools import partial
from typing import Any

from mploader import arguments
from mploader.checkpoint.position_shapes import COUNT
from mploader.data.columns.form import Form
from mploader.data.columns.padding import Padding, padding_of
from mploader.data.columns.types import Column
from mploader.errors import ElementError
from mploader.graph import Context, Position
from mploader.graph.node import SpecOf
from mploader.ops.batch import as_list, padded_spec, stack_counting
from mploader.ops.sequences.gathering import Done, Gathering
from mploader.ops.sequences.sizes_and_groups import Labelling


class AssignBucket(Labelling):
    kind = "bucket_by_sequence_length"
    shown = ("boundaries",)

    boundaries: tuple[float, ...]
    bounded: bool

    def label_of(self, *element: Any) -> int:
        length = self.size_of(element)
        bucket = sum(length >= boundary for boundary in self.boundaries)
        if self.bounded and bucket == len(self.boundaries):
            raise ElementError(
                f"pad_to_bucket_boundary needs lengths below the last boundary, not {length}"
            )
        return bucket


class Bucket(Gathering):
    """It saves `Done` as a list, with a number for each bucket and then one for failures."""

    kind = "bucket batches"
    called = AssignBucket.kind
    shown = ("sizes", "paddings", "drop_remainder")

    sizes: tuple[int, ...]
    paddings: tuple[Padding | None, ...]
    form: Form

    def spec(self, of: SpecOf) -> Any:
        padding = self.paddings[0] and self.paddings[0]._replace(default=None)
        return padded_spec(self.input.input, of, None, padding)

    def position_shape(self, position: Position) -> Any:
        return [self.input, COUNT, [COUNT] * (len(self.sizes) + 1)]

    @property
    def most_waiting(self) -> int:
        return sum(self.sizes)

    def size_of(self, label: int) -> int:
        return self.sizes[label]

    def combine(self, context: Context, label: int, column: Column) -> Any:
        return stack_counting(self, context, self.paddings[label], self.form, column)

    def saver(self) -> Any:
        return partial(_as_list, len(self.sizes))

    def loaded(self, saved: list[int]) -> Done:
        return dict(enumerate(saved[:-1])) | {None: saved[-1]}

    def still_needed(self, done: Done, read: int) -> Done:
        return done


def _as_list(buckets: int, done: Done) -> list[int]:
    return [done.get(label, 0) for label in (*range(buckets), None)]


class BucketGroups(Bucket):
    """Batches as lists of elements, for the user's own `collate`."""

    kind = "bucket groups"

    def spec(self, of: SpecOf) -> Any:
        return None

    def combine(self, context: Context, label: int, column: Column) -> Any:
        return as_list(column)


def bucket_paddings(
    boundaries: tuple[float, ...], bounded: bool, shapes: Any, values: Any, broadcast: bool
) -> tuple[Padding, ...]:
    """One for each bucket. If `bounded`, each but the last pads to the longest that it can hold."""
    widths = [
        arguments.integer("a boundary to pad to", boundary) - 1 if bounded else None
        for boundary in boundaries
    ]
    return tuple(padding_of(shapes, values, broadcast, width) for width in [*widths, None])
