"""The methods that make a new `Dataset` from the one that they are called on."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from typing_extensions import Self

from mploader import arguments
from mploader.data.columns.padding import padding_of
from mploader.data.columns.ragged_stack import Form
from mploader.data.elements.copying import own
from mploader.dataset.checks import nodes_of
from mploader.graph.node import INFINITE, MAX_LENGTH, UNKNOWN, Pipeline
from mploader.io.remote.file_system import Options
from mploader.ops.batch import Batch, ListBatch, PaddedBatch, RaggedBatch
from mploader.ops.batched import BatchedFilter, BatchedMap, form_for
from mploader.ops.concatenate import Concatenate
from mploader.ops.filter import Filter
from mploader.ops.flat_map import FlatMap
from mploader.ops.ignore_errors import IgnoreErrors, ReplaceErrors
from mploader.ops.interleave import Interleave, InterleaveCalls
from mploader.ops.map import Map, RandomMap
from mploader.ops.rebatch import CyclingBatch
from mploader.ops.repeat import Repeat
from mploader.ops.scan import Scan, ScanSteps
from mploader.ops.sequences.bucket import AssignBucket, Bucket, BucketGroups
from mploader.ops.sequences.by_key import AssignKey, KeyGroups, reduce_group
from mploader.ops.sequences.by_size import BatchBySize, Measure
from mploader.ops.sequences.overflow import OVERFLOWS
from mploader.ops.sequences.pack import MODES, pack
from mploader.ops.sequences.separators import Separator
from mploader.ops.sequences.windowed import LONGEST_WINDOW
from mploader.ops.shuffle.blocks import shuffle_blocks
from mploader.ops.shuffle.buffer import BufferShuffle
from mploader.ops.shuffle.full import Shuffle
from mploader.ops.sleep import Sleep
from mploader.ops.slice import Shard, Skip, Take, check_skip
from mploader.ops.split import split
from mploader.ops.take_while import TakeWhile
from mploader.ops.threaded import (
    ASYNC_AT_ONCE,
    MOST_THREADS,
    ThreadedMap,
    ThreadedRandomMap,
)
from mploader.ops.unbatch import Unbatch
from mploader.ops.unique import Unique, UniqueKeys
from mploader.ops.weighted_sample import WeightedSample
from mploader.ops.window import Window, as_datasets
from mploader.ops.zip import Zip
from mploader.order.constants import DEFAULT_CYCLE_LENGTH
from mploader.plan.lane_sharding import generator_warning, in_lanes
from mploader.plan.nodes.lanes import MOST_LANES
from mploader.plan.record_indexing import with_record_indexes
from mploader.sources.memory.range import Range
from mploader.store.disk_cache import FileCache
from mploader.store.format.folder import Folder
from mploader.store.memory_cache import Cache

AUTOTUNE = -1
"""Accepted wherever tf.data accepts it. mploader always tunes itself."""

Function = Callable[..., Any]

_LONGEST_CYCLE = 1 << 16


class Transformations(Pipeline):
    # Changing elements

    def map(
        self,
        fn: Function,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        *,
        seed_globals: bool = False,
        batched: bool = False,
        dense: Any = (),
        threads: int | None = None,
        ignore_draws: bool = False,
        name: str | None = None,
    ) -> Self:
        """What `fn` returns for each element. A tuple is passed as separate arguments.

        What `fn` draws from `random`, `numpy.random`, torch or a generator that it holds is seeded
        for each element. A function that seldom draws may be called again when it first does, which
        `seed_globals` prevents. An array that `fn` returns and still holds is copied.

        With `batched`, `fn` gets a run of rows of any length, as `ragged_batch` would give it, and
        returns as many. For a function that mostly waits, each worker keeps `threads` calls going
        at once; for an `async def`, 64 by default. In these cases a draw is an error, unless
        `ignore_draws` says that it does not affect the results.

        >>> list(Dataset.from_source([("a", 2), ("b", 3)]).map(lambda text, n: text * n))
        ['aa', 'bbb']
        """
        fn = arguments.function("fn", fn, may_be_async=True)
        if count := _threads(fn, threads):
            if seed_globals:
                raise ValueError(
                    "calls that run at once share the global generators, so seed_globals cannot be "
                    "used with threads or async def; use random_map"
                )
            if self._form(batched, dense):
                raise ValueError(
                    "batched=True makes one call at a time, so it takes no threads or async def"
                )
            return self._then(
                ThreadedMap, name, fn=fn, threads=count, ignore_draws=bool(ignore_draws)
            )
        if form := self._form(batched, dense):
            if seed_globals:
                raise ValueError(
                    "seed_globals seeds one element at a time, so it cannot be batched"
                )
            return self._then(BatchedMap, name, fn=fn, form=form, ignore_draws=bool(ignore_draws))
        return self._then(Map, name, fn=fn, seed_globals=bool(seed_globals))

    def random_map(
        self,
        fn: Function,
        seed: int | None = None,
        name: str | None = None,
        *,
        threads: int | None = None,
        ignore_draws: bool = False,
    ) -> Self:
        """`map`, with a `numpy.random.Generator` of the element's own as the last argument.

        `threads` and `ignore_draws` are as for `map`; draws from this generator are always allowed.

        >>> noisy = Dataset.range(3).random_map(lambda x, rng: x + rng.random())
        >>> list(noisy) == list(noisy)
        True
        """
        fn, seed = arguments.function("fn", fn, may_be_async=True), arguments.seed(seed)
        if count := _threads(fn, threads):
            return self._then(
                ThreadedRandomMap,
                name,
                fn=fn,
                seed=seed,
                threads=count,
                ignore_draws=bool(ignore_draws),
            )
        return self._then(RandomMap, name, fn=fn, seed=seed)

    def scan(self, initial_state: Any, scan_func: Function, name: str | None = None) -> Self:
        """`map` with a state: `scan_func(state, element)` returns `(state, output)`.

        Each call waits for the last, so keep costly work in a `map` before or after it.

        >>> print(*Dataset.range(1, 5).scan(0, lambda total, x: (total + x, total + x)))
        1 3 6 10
        """
        steps = ScanSteps(fn=arguments.function("scan_func", scan_func), name=name)
        return self._then(Scan, None, kernel=steps, initial=own(initial_state))

    def enumerate(self, start: int = 0, name: str | None = None) -> Self:
        """Pairs of a running number and the element.

        >>> list(Dataset.from_source("ab").enumerate(1).map("{}{}".format))
        ['1a', '2b']
        """
        numbers = Range(start=arguments.integer("start", start), count=INFINITE, name="numbers")
        return type(self)(
            Zip(inputs=(numbers, self._node), structure=(0, 1), lead=1, name=name or "enumerate")
        )

    def flat_map(self, map_func: Function, name: str | None = None) -> Self:
        """The elements of the Dataset or iterable that `map_func` returns for each element.

        >>> list(Dataset.from_source(["a b", "", "c"]).flat_map(str.split))
        ['a', 'b', 'c']
        """
        return self._then(FlatMap, name, fn=arguments.function("map_func", map_func))

    def interleave(
        self,
        map_func: Function,
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Self:
        """`flat_map`, taking `block_length` (1) elements in turn from `cycle_length` (16) results.

        >>> print(*Dataset.from_source(["abc", "XY", "12"]).interleave(list, cycle_length=2))
        a X b Y c 1 2
        """
        cycle = DEFAULT_CYCLE_LENGTH if cycle_length in (None, AUTOTUNE) else cycle_length
        calls = InterleaveCalls(fn=arguments.function("map_func", map_func), name=name)
        cycle = arguments.integer("cycle_length", cycle, least=1, most=_LONGEST_CYCLE)
        block = arguments.integer("block_length", 1 if block_length is None else block_length, 1)
        return self._then(Interleave, None, kernel=calls, cycle_length=cycle, block_length=block)

    def unbatch(self, name: str | None = None) -> Self:
        """The slices of each element along its first axis.

        >>> print(*Dataset.range(5).batch(2).unbatch())
        0 1 2 3 4
        """
        return self._then(Unbatch, name)

    # Selecting

    def filter(
        self,
        predicate: Function,
        name: str | None = None,
        *,
        batched: bool = False,
        dense: Any = (),
        ignore_draws: bool = False,
    ) -> Self:
        """The elements for which `predicate` is true. With `batched`, it returns a mask.

        `batched`, `dense` and `ignore_draws` are as for `map`.

        >>> print(*Dataset.range(7).filter(lambda x: x % 3 == 0))
        0 3 6
        """
        fn = arguments.function("predicate", predicate)
        if form := self._form(batched, dense):
            return self._then(
                BatchedFilter, name, fn=fn, form=form, ignore_draws=bool(ignore_draws)
            )
        return self._then(Filter, name, fn=fn)

    def ignore_errors(
        self,
        limit: int | None = None,
        name: str | None = None,
        *,
        replace: bool = False,
        whole_batches: bool = False,
    ) -> Self:
        """Drops, counts and logs the elements that failed in earlier ops, up to `limit` an epoch.

        With `replace`, another element takes the failed one's place, so an indexed dataset keeps
        its length. Put it before `batch`: a failure that would cost a whole batch is raised, unless
        `whole_batches` allows that. Lost connections, timeouts and records over a size limit are
        always raised.

        >>> list(Dataset.from_source(["1", "x", "3"]).map(int).ignore_errors(limit=5))
        [1, 3]
        """
        if replace and limit is not None:
            raise ValueError("replace=True takes no limit: no rank would see all of the failures")
        if replace:
            return type(self)(
                ReplaceErrors(
                    inputs=(with_record_indexes(self._node),),
                    whole_batches=bool(whole_batches),
                    name=name,
                )
            )
        most = None if limit is None else arguments.integer("limit", limit, least=0)
        return self._then(IgnoreErrors, name, limit=most, whole_batches=bool(whole_batches))

    def unique(self, name: str | None = None, *, key: Function | None = None) -> Self:
        """Each integer or string the first time that it comes. All are kept in memory.

        With `key`, it is what that returns for an element that must be new.
        A resume reads the epoch again from its start, to learn which have come.

        >>> print(*Dataset.from_source("abacb").unique())
        a b c
        """
        if callable(name):
            raise TypeError("pass the function as unique(key=...)")
        if key is None:
            return self._then(Unique, name)
        labelled = self._then(UniqueKeys, name, fn=arguments.function("key", key))
        return labelled._then(Unique, name, is_labelled=True)

    def take(self, count: int, name: str | None = None) -> Self:
        """The first `count` elements, or all for -1.

        >>> print(*Dataset.range(9).take(2))
        0 1
        """
        count = arguments.integer("count", count)
        return self._then(Take, name, stop=None if count < 0 else count)

    def take_while(self, predicate: Function, name: str | None = None) -> Self:
        """The elements before the first for which `predicate` is false.

        >>> list(Dataset.from_source([1, 2, 9, 1]).take_while(lambda x: x < 5))
        [1, 2]
        """
        return self._then(TakeWhile, name, fn=arguments.function("predicate", predicate))

    def skip(self, count: int, name: str | None = None, *, allow_reshuffled: bool = False) -> Self:
        """All but the first `count` elements, or none for -1.

        A finite dataset that is reshuffled would lose other elements in each epoch, which is an
        error without `allow_reshuffled`. See `split` and `Loader.skip`.

        >>> print(*Dataset.range(4).skip(2))
        2 3
        """
        count = arguments.integer("count", count)
        if count > 0 and not allow_reshuffled:
            check_skip(self._node)
        return self._then(Skip, name, start=max(0, count), stop=0 if count < 0 else None)

    def shard(self, num_shards: int, index: int, name: str | None = None) -> Self:
        """Every `num_shards`-th element, starting with number `index`.

        >>> print(*Dataset.range(8).shard(3, 1))
        1 4 7
        """
        step = arguments.integer("num_shards", num_shards, least=1)
        return self._then(
            Shard, name, start=arguments.integer("index", index, 0, step - 1), step=step
        )

    def split(self, sizes: Sequence[float], seed: int = 0) -> tuple[Self, ...]:
        """Disjoint indexed datasets, by counts or fractions. Their members depend on `seed` alone.

        >>> [len(part) for part in Dataset.range(10).split([0.8, 0.2])]
        [8, 2]
        """
        parts = split(with_record_indexes(self._node), sizes, arguments.seed(seed) or 0)
        return tuple(map(type(self), parts))

    # Ordering

    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: int | None = None,
        reshuffle_each_iteration: bool = True,
        name: str | None = None,
    ) -> Self:
        """A full permutation of an indexed dataset, in constant memory.

        With `buffer_size`, draws at random from so many elements, which works on a stream too.

        >>> print(*Dataset.range(6).shuffle(seed=1))
        1 5 3 0 2 4
        """
        order: Any = {"seed": arguments.seed(seed), "reshuffle": bool(reshuffle_each_iteration)}
        # tf.data spells a buffer of the whole dataset as its cardinality, even an unknown one.
        if buffer_size is not None:
            size = MAX_LENGTH // 8 if buffer_size == UNKNOWN else buffer_size
            size = min(arguments.integer("buffer_size", size, least=1), MAX_LENGTH // 8)
            return self._then(BufferShuffle, name, size=size, **order)
        return type(self)(Shuffle(inputs=(with_record_indexes(self._node),), name=name, **order))

    def shuffle_blocks(
        self, window: int = 8, seed: int | None = None, name: str | None = None
    ) -> Self:
        """A file source's blocks in random order, with the rows of `window` blocks at a time mixed.

        It must come straight after the source. It needs no scan, and reads each byte once.

        >>> import json
        >>> lines = Dataset.from_text(json.__file__)
        >>> sorted(lines.shuffle_blocks()) == sorted(lines)
        True
        """
        window = arguments.integer("window", window, least=1, most=_LONGEST_CYCLE)
        return type(self)(shuffle_blocks(self._node, window, arguments.seed(seed), name))

    def weighted_sample(
        self,
        weights: Any,
        count: int | None = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> Self:
        """`count` draws with replacement, new in each epoch; by default, as many as it has elements.

        >>> list(Dataset.from_source("abc").weighted_sample([0, 1, 0], 2))
        ['b', 'b']
        """
        node = with_record_indexes(self._node)
        return type(self)(WeightedSample.of(node, weights, count, arguments.seed(seed), name))

    def repeat(self, count: int | None = None, name: str | None = None) -> Self:
        """So many passes, or endless ones for None or -1. Random ops draw anew in each.

        >>> print(*Dataset.range(3).repeat(2))
        0 1 2 0 1 2
        """
        passes = INFINITE if count is None else max(INFINITE, arguments.integer("count", count))
        return type(self)(Repeat.of(self._node, passes, name))

    def concatenate(self, dataset: Self, name: str | None = None) -> Self:
        """This dataset's elements, and then the other's.

        >>> print(*Dataset.range(2).concatenate(Dataset.range(7, 9)))
        0 1 7 8
        """
        return type(self)(Concatenate.of(self._node, nodes_of("concatenate", [dataset])[0], name))

    # Grouping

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

    # How it runs

    def cache(
        self,
        filename: Any = None,
        *,
        key: Any = None,
        name: str | None = None,
        storage_options: Options = None,
    ) -> Self:
        """Keeps the elements in memory, or in the folder `filename`. Ops before it stay at epoch 0.

        A folder is kept between runs, and serves only what this very pipeline would give: an edited
        function, argument or file has the elements made again. A `key`, such as "v2", stands in for
        the functions before the cache. It is needed where they hold something that cannot be hashed.

        >>> once = Dataset.range(3).random_map(lambda x, rng: rng.random()).cache()
        >>> len(set(once.repeat(5)))
        3
        """
        if filename is None or filename == "":  # As tf.data spells it.
            if key is not None:
                raise ValueError(
                    "key is for a cache on disk; give cache a folder, or leave key out"
                )
            return self._then(Cache, name)
        return self._then(FileCache, name, folder=Folder.at(filename, storage_options), key=key)

    def lanes(self, count: int, name: str | None = None) -> Self:
        """Runs `count` copies of all that comes before, each over its own share of every source.

        It takes one element from each in turn. A rank runs only its own lanes, so none repeats
        another's work. Only `map`, `random_map`, `sleep` and `take` may follow.

        >>> print(*Dataset.range(12).filter(lambda x: x != 4).batch(3).lanes(2))
        [0 2 6] [1 3 5] [ 8 10] [ 7  9 11]
        """
        count = arguments.integer("count", count, least=1, most=MOST_LANES)
        node = in_lanes(self._node, count, name)
        if text := generator_warning(node):
            warnings.warn(text, stacklevel=2)
        return type(self)(node)

    def prefetch(self, buffer_size: int | None = AUTOTUNE, name: str | None = None) -> Self:
        """The same dataset: a `Loader` always reads ahead, within its `memory`.

        >>> print(*Dataset.range(2).prefetch(AUTOTUNE))
        0 1
        """
        if buffer_size is not None:
            arguments.integer("buffer_size", buffer_size, least=AUTOTUNE)
        return self

    def sleep(self, microseconds: float, name: str | None = None) -> Self:
        """The same elements, each after a delay.

        >>> print(*Dataset.range(2).sleep(1000))
        0 1
        """
        return self._then(Sleep, name, microseconds=arguments.amount("microseconds", microseconds))

    def apply(self, transformation_func: Callable[[Self], Self]) -> Self:
        """`transformation_func(self)`, so that a function of datasets can stand in a chain.

        >>> print(*Dataset.range(2).apply(lambda dataset: dataset.repeat(2)))
        0 1 0 1
        """
        result = transformation_func(self)
        nodes_of("the function given to apply", [result])
        return result

    def _form(self, batched: bool, dense: Any) -> Form | None:
        if dense and not batched:
            raise ValueError("dense has a meaning only with batched=True")
        return form_for(self._node, dense) if batched else None

    def _collated(self, collate: Function | None, name: str | None) -> Self:
        if collate is None:
            return self
        fn = arguments.function("collate", collate)
        return self._then(Map, name or "collate", fn=fn, seed_globals=False)


def _threads(fn: Function, threads: int | None) -> int | None:
    if threads is None:
        return ASYNC_AT_ONCE if arguments.is_async(fn) else None
    return arguments.integer("threads", threads, least=1, most=MOST_THREADS)
