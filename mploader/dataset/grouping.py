"""The methods of `Dataset` that put several elements together."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from typing_extensions import Self

from mploader import arguments
from mploader.data.columns.padding import padding_of
from mploader.graph.node import Pipeline
from mploader.ops.batch import Batch, ListBatch, PaddedBatch, RaggedBatch
from mploader.ops.batched import form_for
from mploader.ops.flat_map import FlatMap
from mploader.ops.map import Map
from mploader.ops.rebatch import CyclingBatch
from mploader.ops.sequences.bucket import AssignBucket, Bucket, BucketGroups
from mploader.ops.sequences.by_key import AssignKey, KeyGroups, reduce_group
from mploader.ops.sequences.by_size import BatchBySize, Measure
from mploader.ops.sequences.overflow import OVERFLOWS
from mploader.ops.sequences.pack import MODES, pack
from mploader.ops.sequences.separators import Separator
from mploader.ops.sequences.windowed import LONGEST_WINDOW
from mploader.ops.unbatch import Unbatch
from mploader.ops.window import Window, as_datasets

Function = Callable[..., Any]


class Grouping(Pipeline):
    def _collated(self, collate: Function | None, name: str | None) -> Self:
        if collate is None:
            return self
        fn = arguments.function("collate", collate)
        return self._then(Map, name or "collate", fn=fn, seed_globals=False)

    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        *,
        collate: Callable[[list[Any]], Any] | None = None,
        name: str | None = None,
    ) -> Self:
        """Stacks numbers and arrays, field by field. Other values go into an array of objects.

        Any mapping counts as a dict, and no integer is rounded. With `collate`, a batch is instead
        what that returns for the list of its elements.

        >>> list(Dataset.from_source([(1, "a"), (2, "b")]).batch(2))
        [(array([1, 2]), array(['a', 'b'], dtype=object))]
        """
        size = arguments.integer("batch_size", batch_size, least=1)
        op, own_name = (Batch, name) if collate is None else (ListBatch, None)
        batches = self._then(op, own_name, size=size, drop_remainder=bool(drop_remainder))
        return batches._collated(collate, name)

    def ragged_batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        *,
        dense: Any = (),
        name: str | None = None,
    ) -> Self:
        """`batch`, with a `Ragged` for each field of arrays or lists.

        A field is stacked instead if its source fixes its shape, or if `dense` names it or is True.
        Lists of uneven lists give a `Ragged` whose values are a `Ragged`.

        >>> list(Dataset.from_source([[1], [2, 3]]).ragged_batch(2))
        [Ragged(values=array([1, 2, 3]), offsets=array([0, 1, 3]))]
        """
        size, form = (
            arguments.integer("batch_size", batch_size, least=1),
            form_for(self._node, dense),
        )
        return self._then(
            RaggedBatch, name, size=size, drop_remainder=bool(drop_remainder), form=form
        )

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
        name: str | None = None,
        *,
        broadcast: bool = False,
    ) -> Self:
        """`batch`, with each axis padded to its size in `padded_shapes`, or else to the longest.

        That and `padding_values` may name only some of a dict's keys. Unless they are named there,
        labels are padded with -100, and masks, weights, positions and type ids with 0. `broadcast`
        says that a single token id is meant for all other fields, and not only for those of tokens.

        >>> list(Dataset.from_source([[1], [2, 3]]).padded_batch(2, padding_values=-1))
        [array([[ 1, -1],
               [ 2,  3]])]
        """
        size = arguments.integer("batch_size", batch_size, least=1)
        padding, drop = padding_of(padded_shapes, padding_values, broadcast), bool(drop_remainder)
        return self._then(PaddedBatch, name, size=size, drop_remainder=drop, padding=padding)

    def bucket_by_sequence_length(
        self,
        element_length_func: Function,
        bucket_boundaries: Sequence[float],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
        name: str | None = None,
        *,
        collate: Callable[[list[Any]], Any] | None = None,
        broadcast: bool = False,
    ) -> Self:
        """Padded batches of elements of similar length. A boundary is the first length of a bucket.

        `padding_values` and `broadcast` are as in `padded_batch`. With `collate`, a batch is
        instead what that returns for the list of its elements.

        >>> rows = Dataset.from_source([[1], [2, 2, 2], [3, 3], [4, 4, 4, 4]])
        >>> [batch.tolist() for batch in rows.bucket_by_sequence_length(len, [3], [2, 2])]
        [[[1, 0], [3, 3]], [[2, 2, 2, 0], [4, 4, 4, 4]]]
        """
        boundaries = tuple(arguments.number("a boundary", value) for value in bucket_boundaries)
        sizes = tuple(
            arguments.integer("a batch size", size, least=1) for size in bucket_batch_sizes
        )
        if list(boundaries) != sorted(set(boundaries)) or len(sizes) != len(boundaries) + 1:
            raise ValueError(
                "bucket_boundaries must rise, and be one fewer than bucket_batch_sizes"
            )
        bounded = bool(pad_to_bucket_boundary) and not no_padding
        if collate is not None and (
            bounded or padded_shapes is not None or padding_values is not None
        ):
            raise ValueError("with collate nothing is padded, so leave out the padding arguments")
        widths = [
            arguments.integer("a boundary to pad to", boundary) - 1 if bounded else None
            for boundary in boundaries
        ] + [None]
        paddings = [
            None if no_padding else padding_of(padded_shapes, padding_values, broadcast, w)
            for w in widths
        ]
        fn = arguments.function("element_length_func", element_length_func)
        pairs = self._then(AssignBucket, name, fn=fn, boundaries=boundaries, bounded=bounded)
        op, drop = Bucket if collate is None else BucketGroups, bool(drop_remainder)
        batches = pairs._then(op, None, sizes=sizes, paddings=tuple(paddings), drop_remainder=drop)
        return batches._collated(collate, None)

    def batch_by_size(
        self,
        size_func: Function,
        max_total: float,
        *,
        window: int = 1024,
        collate: Callable[[list[Any]], Any] | None = None,
        padding_values: Any = None,
        broadcast: bool = False,
        name: str | None = None,
    ) -> Self:
        """Batches of similar size, whose count times their largest size is at most `max_total`.

        `window` elements at a time are sorted by size, and their batches come in random order.
        Unless `collate` is given, they are padded as `padded_batch` does, by `padding_values` and
        `broadcast`.

        >>> rows = Dataset.from_source([[1], [2, 2, 2], [3, 3]])
        >>> sorted(batch.tolist() for batch in rows.batch_by_size(len, 4))
        [[[1, 0], [3, 3]], [[2, 2, 2]]]
        """
        most = arguments.number("max_total", max_total)
        if most <= 0:
            raise ValueError(f"max_total must be above 0, not {most}")
        if collate is not None and padding_values is not None:
            raise ValueError("with collate nothing is padded, so leave out padding_values")
        window = arguments.integer("window", window, least=1, most=LONGEST_WINDOW)
        padding = padding_of(None, padding_values, broadcast) if collate is None else None
        pairs = self._then(Measure, name, fn=arguments.function("size_func", size_func), most=most)
        batches = pairs._then(BatchBySize, None, most=most, window=window, padding=padding)
        return batches._collated(collate, None)

    def pack(
        self,
        length: int,
        name: str | None = None,
        *,
        mode: str = "next_fit",
        separator: Any = None,
        padding_values: Any = 0,
        window: int = 1024,
        overflow: str | None = None,
        broadcast: bool = False,
    ) -> Self:
        """Sequences laid into rows of `length`, each followed by `separator` if that is given.

        A row is a dict of `tokens`, `segment_ids` (from 1; 0 is padding) and `positions`. From
        dicts of sequences, each field `x` gets `x_segment_ids` and `x_positions`.

        "next_fit" keeps the order, and "best_fit" places `window` sequences at a time. Both cut
        only a sequence that is longer than a row. "concatenate" cuts wherever a row is full.

        `overflow` is "split", "truncate", "drop" or "error", for a sequence longer than a row. By
        default plain text is split, and masked labels or fields of unequal length are an error.

        Labels, masks, weights, positions and type ids get the separator and the padding that suit
        them, and a dict settles any other field. `broadcast` says that a single token id is meant
        for all those others.

        >>> for key, row in next(iter(Dataset.from_source([[7, 8], [9]]).pack(4))).items():
        ...     print(key, row)
        tokens [7 8 9 0]
        segment_ids [1 1 2 0]
        positions [0 1 0 0]
        """
        rows = pack(
            self._node,
            arguments.integer("length", length, least=1),
            arguments.one_of("mode", mode, MODES),
            Separator.of(separator, bool(broadcast)),
            arguments.number_by_key("padding_values", padding_values),
            arguments.integer("window", window, least=1, most=LONGEST_WINDOW),
            None if overflow is None else arguments.one_of("overflow", overflow, OVERFLOWS),
            name,
        )
        return type(self)(rows)

    def rebatch(
        self, batch_size: int | Sequence[int], drop_remainder: bool = False, name: str | None = None
    ) -> Self:
        """`unbatch` and then `batch`. Several sizes are used in turn.

        >>> print(*Dataset.range(6).batch(4).rebatch([1, 2]))
        [0] [1 2] [3] [4 5]
        """
        rows = self._then(Unbatch, None)
        if not isinstance(batch_size, Iterable):
            size, drop = arguments.integer("batch_size", batch_size, least=1), bool(drop_remainder)
            if isinstance(before := self._node, RaggedBatch):
                return rows._then(
                    RaggedBatch, name or "rebatch", size=size, drop_remainder=drop, form=before.form
                )
            return rows.batch(size, drop, name=name or "rebatch")
        if not (sizes := tuple(arguments.integer("a batch size", n, least=1) for n in batch_size)):
            raise ValueError("rebatch needs at least one batch size")
        return rows._then(CyclingBatch, name, sizes=sizes, drop_remainder=bool(drop_remainder))

    def window(
        self,
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Self:
        """Datasets of `size` elements, `stride` apart. One starts every `shift` (`size`) elements.

        A window of tuples or dicts is a tuple or dict of datasets.

        >>> windows = Dataset.range(4).window(3, shift=1, drop_remainder=True)
        >>> print(*windows.flat_map(lambda window: window.batch(3)))
        [0 1 2] [1 2 3]
        """
        size = arguments.integer("size", size, least=1, most=LONGEST_WINDOW)
        lists = self._then(
            Window,
            name,
            size=size,
            shift=arguments.integer("shift", size if shift is None else shift, 1, LONGEST_WINDOW),
            stride=arguments.integer("stride", stride, least=1, most=LONGEST_WINDOW // size),
            drop_remainder=bool(drop_remainder),
        )
        fn = partial(as_datasets, type(self))
        return lists._then(Map, "windows as datasets", fn=fn, seed_globals=False)

    def group_by_window(
        self,
        key_func: Function,
        reduce_func: Function,
        window_size: int | None = None,
        window_size_func: Function | None = None,
        name: str | None = None,
    ) -> Self:
        """What `reduce_func(key, dataset)` gives for each `window_size` elements of one key.

        Keys are integers or strings. Groups that are not full at the end come in the keys' order.

        >>> pairs = Dataset.range(5).group_by_window(lambda x: x % 2, lambda _, d: d.batch(2), 2)
        >>> print(*pairs)
        [0 2] [1 3] [4]
        """
        if (window_size is None) == (window_size_func is None):
            raise ValueError("group_by_window needs either window_size or window_size_func")
        size: int | Function = (
            arguments.integer("window_size", window_size, least=1)
            if window_size_func is None
            else arguments.function("window_size_func", window_size_func)
        )
        pairs = self._then(AssignKey, name, fn=arguments.function("key_func", key_func), size=size)
        fn = partial(reduce_group, type(self), arguments.function("reduce_func", reduce_func))
        return pairs._then(KeyGroups, None)._then(FlatMap, "reduce_func", fn=fn)
