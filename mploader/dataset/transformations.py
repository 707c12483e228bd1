"""The methods that make a new `Dataset` from the one that they are called on."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from typing_extensions import Self

from mploader import arguments
from mploader.data.columns.form import Form
from mploader.data.columns.padding import padding_of
from mploader.data.elements.copying import own
from mploader.graph.node import INFINITE, Node, Pipeline
from mploader.io.remote.file_system import Options
from mploader.ops.batch import Batch, ListBatch, PaddedBatch, RaggedBatch, form_of_nulls
from mploader.ops.batched import BatchedFilter, BatchedMap, form_for
from mploader.ops.concatenate import Concatenate
from mploader.ops.filter import Filter
from mploader.ops.flat_map import FlatMap
from mploader.ops.ignore_errors import IgnoreErrors, ReplaceErrors
from mploader.ops.interleave import Interleave, InterleaveCalls
from mploader.ops.map import Map, RandomMap
from mploader.ops.rebatch import CyclingBatch, rebatched
from mploader.ops.repeat import Repeat
from mploader.ops.scan import Scan, ScanSteps
from mploader.ops.sequences.bucket import AssignBucket, Bucket, BucketGroups, bucket_paddings
from mploader.ops.sequences.by_key import AssignKey, KeyGroups, reduce_group
from mploader.ops.sequences.by_size import MOST_BALANCED, BatchBySize, FilledBatches, Measure
from mploader.ops.sequences.pack import MODES, pack
from mploader.ops.sequences.pieces import OVERFLOWS
from mploader.ops.sequences.separators import Separator
from mploader.ops.sequences.windowed import LONGEST_WINDOW
from mploader.ops.shuffle.blocks import shuffle_blocks
from mploader.ops.shuffle.buffer import BufferShuffle, slot_count
from mploader.ops.shuffle.full import Shuffle
from mploader.ops.sleep import Sleep
from mploader.ops.slice import Shard, Skip, Take, check_skip
from mploader.ops.split import split
from mploader.ops.take_while import TakeWhile
from mploader.ops.threaded import ThreadedMap, ThreadedRandomMap, calls_at_once
from mploader.ops.unbatch import Unbatch
from mploader.ops.unique import Unique, UniqueKeys
from mploader.ops.weighted_sample import WeightedSample
from mploader.ops.window import Window, as_datasets
from mploader.ops.zip import enumerated
from mploader.order.constants import DEFAULT_CYCLE_LENGTH
from mploader.plan.lane_sharding import generator_warning, in_lanes
from mploader.plan.nodes.lanes import MOST_LANES
from mploader.plan.record_indexing import with_record_indexes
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
        for each element. An array that `fn` returns and still holds is copied.

        >>> list(Dataset.from_source([("a", 2), ("b", 3)]).map(lambda text, n: text * n))
        ['aa', 'bbb']

        Args:
            fn: A function or an `async def`.
            num_parallel_calls, deterministic: Accepted as in tf.data, and without effect.
            seed_globals: A function that seldom draws may be called again when it first does. This
                prevents that, by seeding for every call. It excludes `batched`, `threads` and `async
                def`.
            batched: Whether `fn` gets a run of rows of any length, as `ragged_batch` would give it,
                and returns as many. It excludes `threads` and `async def`.
            dense: With `batched`, the names of the fields to stack and not make ragged, or True for
                all.
            threads: For a function that mostly waits: how many calls each worker keeps going at once,
                from 1 to 16,384. None means 64 for an `async def`, and else no threads.
            ignore_draws: With `batched`, `threads` or `async def`, a draw is an error, unless this
                says that it does not affect the results.
            name: Shown in errors and profiles.
        """
        fn = arguments.function("fn", fn, may_be_async=True)
        count, form = calls_at_once(fn, threads), self._form(batched, dense)
        if count and seed_globals:
            raise ValueError(
                "calls that run at once share the global generators, so seed_globals cannot be "
                "used with threads or async def; use random_map"
            )
        if count and form:
            raise ValueError(
                "batched=True makes one call at a time, so it takes no threads or async def"
            )
        if form and seed_globals:
            raise ValueError("seed_globals seeds one element at a time, so it cannot be batched")
        ignore_draws = bool(ignore_draws)
        if count:
            return self._then(ThreadedMap, name, fn=fn, threads=count, ignore_draws=ignore_draws)
        if form:
            return self._then(BatchedMap, name, fn=fn, form=form, ignore_draws=ignore_draws)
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

        >>> noisy = Dataset.range(3).random_map(lambda x, rng: x + rng.random())
        >>> list(noisy) == list(noisy)
        True

        Args:
            fn: A function or an `async def`.
            seed: An integer of at most 64 bits, mixed with the loader's seed. With None, the op's
                place among the random ops stands in for it.
            name: Shown in errors and profiles.
            threads: For a function that mostly waits: how many calls each worker keeps going at once,
                from 1 to 16,384. None means 64 for an `async def`, and else no threads.
            ignore_draws: With `threads` or `async def`, a draw from any other generator is an error,
                unless this says that it does not affect the results.
        """
        fn, seed = arguments.function("fn", fn, may_be_async=True), arguments.seed(seed)
        if count := calls_at_once(fn, threads):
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
        """`map` with a state. Each call waits for the last, so keep costly work in a `map`.

        >>> print(*Dataset.range(1, 5).scan(0, lambda total, x: (total + x, total + x)))
        1 3 6 10

        Args:
            initial_state: The state at the start of each epoch. It is copied.
            scan_func: Takes `(state, element)`, and returns `(state, output)`.
            name: Shown in errors and profiles.
        """
        steps = ScanSteps(fn=arguments.function("scan_func", scan_func), name=name)
        return self._then(Scan, None, kernel=steps, initial=own(initial_state))

    def enumerate(self, start: int = 0, name: str | None = None) -> Self:
        """Pairs of a running number and the element.

        >>> list(Dataset.from_source("ab").enumerate(1).map("{}{}".format))
        ['1a', '2b']

        Args:
            start: The first number.
            name: Shown in errors and profiles.
        """
        start = arguments.integer("start", start)
        return type(self)(enumerated(self._node, start, name or "enumerate"))

    def flat_map(self, map_func: Function, name: str | None = None) -> Self:
        """The elements of what `map_func` returns for each element, one result after another.

        >>> list(Dataset.from_source(["a b", "", "c"]).flat_map(str.split))
        ['a', 'b', 'c']

        Args:
            map_func: Returns a `Dataset` or any iterable. A tuple is passed as separate arguments.
            name: Shown in errors and profiles.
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
        """`flat_map`, taking elements from several results in rotation.

        >>> print(*Dataset.from_source(["abc", "XY", "12"]).interleave(list, cycle_length=2))
        a X b Y c 1 2

        Args:
            map_func: Returns a `Dataset` or any iterable. A tuple is passed as separate arguments.
            cycle_length: How many results are open at once, from 1 to 65,536. None or `AUTOTUNE`
                means 16.
            block_length: How many elements to take from one before the next, at least 1. None means
                1.
            num_parallel_calls, deterministic: Accepted as in tf.data, and without effect.
            name: Shown in errors and profiles.
        """
        cycle = DEFAULT_CYCLE_LENGTH if cycle_length in (None, AUTOTUNE) else cycle_length
        calls = InterleaveCalls(fn=arguments.function("map_func", map_func), name=name)
        cycle = arguments.integer("cycle_length", cycle, least=1, most=_LONGEST_CYCLE)
        block = arguments.integer("block_length", 1 if block_length is None else block_length, 1)
        return self._then(Interleave, None, kernel=calls, cycle_length=cycle, block_length=block)

    def unbatch(self, name: str | None = None) -> Self:
        """The slices of each element along its first axis, which all its fields must have alike.

        >>> print(*Dataset.range(5).batch(2).unbatch())
        0 1 2 3 4

        Args:
            name: Shown in errors and profiles.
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
        """The elements for which `predicate` is true.

        >>> print(*Dataset.range(7).filter(lambda x: x % 3 == 0))
        0 3 6

        Args:
            predicate: Takes an element, or a tuple's items as separate arguments.
            name: Shown in errors and profiles.
            batched: Whether it instead gets a run of rows of any length, as `ragged_batch` would give
                it, and returns a mask.
            dense: With `batched`, the names of the fields to stack and not make ragged, or True for
                all.
            ignore_draws: With `batched`, a draw from a random generator is an error, unless this says
                that it does not affect the results.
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
        too_large: bool = False,
    ) -> Self:
        """Drops, counts and logs the elements that failed in earlier ops. Put it before `batch`.

        Lost connections and timeouts are always raised.

        >>> list(Dataset.from_source(["1", "x", "3"]).map(int).ignore_errors(limit=5))
        [1, 3]

        Args:
            limit: How many to drop in an epoch, from 0; the next is raised. None means no limit.
            name: Shown in errors and profiles.
            replace: Whether another element stands in for the failed one, so that a finite, indexed
                dataset keeps its length. It takes no `limit`.
            whole_batches: A failure that would cost a whole batch is raised, unless this allows it.
            too_large: So is a record over `max_record_bytes` or an image over Pillow's limit, unless
                this allows it.
        """
        if replace and limit is not None:
            raise ValueError("replace=True takes no limit: no rank would see all of the failures")
        allowed: Any = {"whole_batches": bool(whole_batches), "too_large": bool(too_large)}
        if replace:
            inputs = (with_record_indexes(self._node),)
            return type(self)(ReplaceErrors(inputs=inputs, name=name, **allowed))
        most = None if limit is None else arguments.integer("limit", limit, least=0)
        return self._then(IgnoreErrors, name, limit=most, **allowed)

    def unique(self, name: str | None = None, *, key: Function | None = None) -> Self:
        """Each integer or string the first time that it comes. All are kept in memory.

        A resume reads the epoch again from its start, to learn which have come.

        >>> print(*Dataset.from_source("abacb").unique())
        a b c

        Args:
            name: Shown in errors and profiles.
            key: For other elements: a function that returns the integer or string that must be new.
        """
        if callable(name):
            raise TypeError("pass the function as unique(key=...)")
        if key is None:
            return self._then(Unique, name)
        labelled = self._then(UniqueKeys, name, fn=arguments.function("key", key))
        return labelled._then(Unique, name, is_labelled=True)

    def take(self, count: int, name: str | None = None) -> Self:
        """The first elements.

        >>> print(*Dataset.range(9).take(2))
        0 1

        Args:
            count: At most how many; -1 means all.
            name: Shown in errors and profiles.
        """
        count = arguments.integer("count", count)
        return self._then(Take, name, stop=None if count < 0 else count)

    def take_while(self, predicate: Function, name: str | None = None) -> Self:
        """The elements before the first for which `predicate` is false.

        >>> list(Dataset.from_source([1, 2, 9, 1]).take_while(lambda x: x < 5))
        [1, 2]

        Args:
            predicate: Takes an element, or a tuple's items as separate arguments.
            name: Shown in errors and profiles.
        """
        return self._then(TakeWhile, name, fn=arguments.function("predicate", predicate))

    def skip(self, count: int, name: str | None = None, *, allow_reshuffled: bool = False) -> Self:
        """All but the first elements. To pass over steps only once, use `Loader.skip`.

        >>> print(*Dataset.range(4).skip(2))
        2 3

        Args:
            count: How many to leave out; -1 means all.
            name: Shown in errors and profiles.
            allow_reshuffled: A finite dataset that is reshuffled would lose other elements in each
                epoch, which is an error without this. For a validation set, use `split`.
        """
        count = arguments.integer("count", count)
        if count > 0 and not allow_reshuffled:
            check_skip(self._node)
        return self._then(Skip, name, start=max(0, count), stop=0 if count < 0 else None)

    def shard(self, num_shards: int, index: int, name: str | None = None) -> Self:
        """Every so many elements. To divide a dataset between ranks, use `Loader(distributed=True)`.

        >>> print(*Dataset.range(8).shard(3, 1))
        1 4 7

        Args:
            num_shards: The step from one to the next, at least 1.
            index: The number of the first, from 0 to `num_shards - 1`.
            name: Shown in errors and profiles.
        """
        step = arguments.integer("num_shards", num_shards, least=1)
        start = arguments.integer("index", index, least=0, most=step - 1)
        return self._then(Shard, name, start=start, step=step)

    def split(
        self, sizes: Sequence[float], seed: int = 0, *, key: Callable[..., Any] | None = None
    ) -> tuple[Self, ...]:
        """Disjoint random parts of an indexed dataset, which must not be shuffled, mixed or repeated.

        A hash of each sample's identity decides its part, so adding samples moves few others. Samples
        of equal identity stay together, and fractions then come as near as that allows.

        >>> [len(part) for part in Dataset.range(10).split([0.8, 0.2])]
        [8, 2]
        >>> scans = Dataset.from_source([("ann", 1), ("bo", 2), ("ann", 3), ("bo", 4)])
        >>> sorted(sorted(part) for part in scans.split([0.5, 0.5], key=lambda patient, _: patient))
        [[('ann', 1), ('ann', 3)], [('bo', 2), ('bo', 4)]]

        Args:
            sizes: Counts that add up to the length, or fractions that add up to 1.
            seed: An integer of at most 64 bits. Another one gives other members.
            key: Gives an element's identity: text, a number, or a tuple of those. It is called at
                once on every element, as `map` would call it. With None, the identity is the
                sample's path or text in its source, or else its index. A path that you return
                counts whole, so leave out the folder in which the data lies.
        """
        key = None if key is None else arguments.function("key", key, may_be_async=True)
        whole = type(self)(with_record_indexes(self._node))
        keys: Any = None if key is None else whole.map(key, name="the key of split")
        return tuple(map(type(self), split(whole._node, sizes, arguments.seed(seed) or 0, keys)))

    # Ordering

    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: int | None = None,
        reshuffle_each_iteration: bool = True,
        name: str | None = None,
    ) -> Self:
        """The elements in random order.

        >>> print(*Dataset.range(6).shuffle(seed=1))
        1 5 3 0 2 4

        Args:
            buffer_size: None gives a full permutation of an indexed dataset, in constant memory. A
                count of at least 1 draws from a buffer of so many elements, which works on a stream
                too.
            seed: An integer of at most 64 bits, mixed with the loader's seed. With None, the op's
                place among the random ops stands in for it.
            reshuffle_each_iteration: Whether each epoch, and each pass of `repeat`, has a new order.
            name: Shown in errors and profiles.
        """
        order: Any = {"seed": arguments.seed(seed), "reshuffle": bool(reshuffle_each_iteration)}
        if buffer_size is not None:
            return self._then(BufferShuffle, name, size=slot_count(buffer_size), **order)
        return type(self)(Shuffle(inputs=(with_record_indexes(self._node),), name=name, **order))

    def shuffle_blocks(
        self, window: int = 8, seed: int | None = None, name: str | None = None
    ) -> Self:
        """A file source's blocks in random order, with the rows of several blocks mixed.

        It must come straight after the source. It needs no scan, and reads each byte once.

        >>> import json
        >>> lines = Dataset.from_text(json.__file__)
        >>> sorted(lines.shuffle_blocks()) == sorted(lines)
        True

        Args:
            window: How many blocks are mixed at a time, from 1 to 65,536.
            seed: An integer of at most 64 bits, mixed with the loader's seed. With None, the op's
                place among the random ops stands in for it.
            name: Shown in errors and profiles.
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
        """Draws with replacement, new in each epoch, from an indexed dataset in a fixed order.

        >>> list(Dataset.from_source("abc").weighted_sample([0, 1, 0], 2))
        ['b', 'b']

        Args:
            weights: One for each element: finite, not negative, and not all 0.
            count: How many draws, from 0. None means as many as there are elements.
            seed: An integer of at most 64 bits, mixed with the loader's seed. With None, the op's
                place among the random ops stands in for it.
            name: Shown in errors and profiles.
        """
        node = with_record_indexes(self._node)
        return type(self)(WeightedSample.of(node, weights, count, arguments.seed(seed), name))

    def repeat(self, count: int | None = None, name: str | None = None) -> Self:
        """Several passes over the dataset. Random ops draw anew in each.

        >>> print(*Dataset.range(3).repeat(2))
        0 1 2 0 1 2

        Args:
            count: How many. None or -1 makes them endless.
            name: Shown in errors and profiles.
        """
        passes = INFINITE if count is None else max(INFINITE, arguments.integer("count", count))
        return type(self)(Repeat.of(self._node, passes, name))

    def concatenate(self, dataset: Self, name: str | None = None) -> Self:
        """This dataset's elements, and then the other's.

        >>> print(*Dataset.range(2).concatenate(Dataset.range(7, 9)))
        0 1 7 8

        Args:
            dataset: The other.
            name: Shown in errors and profiles.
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

        Any mapping counts as a dict, and no integer is rounded. Unequal shapes are an error.

        >>> list(Dataset.from_source([(1, "a"), (2, "b")]).batch(2))
        [(array([1, 2]), array(['a', 'b'], dtype=object))]

        Args:
            batch_size: The elements in a batch, at least 1.
            drop_remainder: Whether to leave out the last batch if it is short.
            num_parallel_calls, deterministic: Accepted as in tf.data, and without effect.
            collate: A function that makes the batch instead, from the list of its elements.
            name: Shown in errors and profiles.
        """
        size = arguments.integer("batch_size", batch_size, least=1)
        op, own_name = (Batch, name) if collate is None else (ListBatch, None)
        form, drop = form_of_nulls(self._node), bool(drop_remainder)
        batches = self._then(op, own_name, size=size, drop_remainder=drop, form=form)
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

        Lists of uneven lists give a `Ragged` whose values are a `Ragged`.

        >>> list(Dataset.from_source([[1], [2, 3]]).ragged_batch(2))
        [Ragged(values=array([1, 2, 3]), offsets=array([0, 1, 3]))]

        Args:
            batch_size: The elements in a batch, at least 1.
            drop_remainder: Whether to leave out the last batch if it is short.
            dense: The names of the fields to stack instead, or True for all. A field whose source
                fixes its shape is stacked anyway.
            name: Shown in errors and profiles.
        """
        size = arguments.integer("batch_size", batch_size, least=1)
        form, drop = form_for(self._node, dense), bool(drop_remainder)
        return self._then(RaggedBatch, name, size=size, drop_remainder=drop, form=form)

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
        """`batch`, with every axis padded. Nothing is ever cut off.

        >>> list(Dataset.from_source([[1], [2, 3]]).padded_batch(2, padding_values=-1))
        [array([[ 1, -1],
               [ 2,  3]])]

        Args:
            batch_size: The elements in a batch, at least 1.
            padded_shapes: The size of each axis, in the elements' structure. An axis of None, or a
                field that a dict leaves out, is padded to the longest in the batch.
            padding_values: A single value, or a dict of them for some fields. Unless a dict names
                them, labels are padded with -100, and masks, weights, positions and type ids with 0.
            drop_remainder: Whether to leave out the last batch if it is short.
            name: Shown in errors and profiles.
            broadcast: Says that a single token id is meant for fields of unknown role too.
        """
        size = arguments.integer("batch_size", batch_size, least=1)
        padding, drop = padding_of(padded_shapes, padding_values, broadcast), bool(drop_remainder)
        form = form_of_nulls(self._node)
        return self._then(
            PaddedBatch, name, size=size, drop_remainder=drop, padding=padding, form=form
        )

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
        """Padded batches of elements of similar length.

        >>> rows = Dataset.from_source([[1], [2, 2, 2], [3, 3], [4, 4, 4, 4]])
        >>> [batch.tolist() for batch in rows.bucket_by_sequence_length(len, [3], [2, 2])]
        [[[1, 0], [3, 3]], [[2, 2, 2, 0], [4, 4, 4, 4]]]

        Args:
            element_length_func: Returns an element's length, which may be a float.
            bucket_boundaries: The first length of each bucket but the first. They must rise.
            bucket_batch_sizes: One for each bucket, and so one more than the boundaries; each at
                least 1.
            padded_shapes: The size of each axis, as in `padded_batch`.
            padding_values: A single value, or a dict of them for some fields. Unless a dict names
                them, labels are padded with -100, and masks, weights, positions and type ids with 0.
            pad_to_bucket_boundary: Whether to pad to the longest that the bucket allows. The
                boundaries must then be integers, and all lengths below the last.
            no_padding: Whether to stack as `batch` does instead.
            drop_remainder: Whether to leave out each bucket's last batch if it is short.
            name: Shown in errors and profiles.
            collate: A function that makes the batch instead, from the list of its elements. It
                excludes the arguments for padding.
            broadcast: Says that a single token id is meant for fields of unknown role too.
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
        padded = bucket_paddings(boundaries, bounded, padded_shapes, padding_values, broadcast)
        paddings = (None,) * len(sizes) if no_padding else padded
        fn = arguments.function("element_length_func", element_length_func)
        pairs = self._then(AssignBucket, name, fn=fn, boundaries=boundaries, bounded=bounded)
        op, drop = Bucket if collate is None else BucketGroups, bool(drop_remainder)
        form = form_of_nulls(self._node)
        batches = pairs._then(
            op, None, sizes=sizes, paddings=paddings, drop_remainder=drop, form=form
        )
        return batches._collated(collate, None)

    def batch_by_size(
        self,
        size_func: Function,
        max_total: float,
        *,
        padded: bool = True,
        max_count: int | None = None,
        balance: int = 1,
        window: int = 1024,
        collate: Callable[[list[Any]], Any] | None = None,
        padding_values: Any = None,
        broadcast: bool = False,
        name: str | None = None,
    ) -> Self:
        """Batches of a given total size: padded ones of similar elements, or lists of whole ones.

        >>> rows = Dataset.from_source([[1], [2, 2, 2], [3, 3]])
        >>> sorted(batch.tolist() for batch in rows.batch_by_size(len, 4))
        [[[1, 0], [3, 3]], [[2, 2, 2]]]
        >>> sorted(rows.batch_by_size(len, 4, padded=False))
        [[[1], [2, 2, 2]], [[3, 3]]]

        Args:
            size_func: Returns an element's size: a number from 0 to `max_total`.
            max_total: The most that a batch's size may be. It must be above 0.
            padded: Whether a batch's size is its count times its largest size. If not, it is the sum
                of its sizes, and a batch is the list of its elements, which may be of any kind.
            max_count: The most elements in a batch, at least 1. None is no limit.
            balance: How many batches in a row make a step, such as one for each rank, from 1 to
                65,536. Those of a step have about the same sizes, also under `lanes`.
            window: How many elements are sorted by size at a time, from 1 to 16,777,216. Their
                batches come in random order. With `balance`, it is so many for each batch of a step,
                and 8 times that under lanes.
            collate: A function that makes the batch instead, from the list of its elements. It
                excludes `padding_values`.
            padding_values: A single value, or a dict of them for some fields. Unless a dict names
                them, labels are padded with -100, and masks, weights, positions and type ids with 0.
            broadcast: Says that a single token id is meant for fields of unknown role too.
            name: Shown in errors and profiles.
        """
        most = arguments.number("max_total", max_total)
        if most <= 0:
            raise ValueError(f"max_total must be above 0, not {most}")
        if collate is not None and padding_values is not None:
            raise ValueError("with collate nothing is padded, so leave out padding_values")
        if not padded and padding_values is not None:
            raise ValueError("with padded=False nothing is padded, so leave out padding_values")
        if max_count is not None:
            max_count = arguments.integer("max_count", max_count, least=1)
        balance = arguments.integer("balance", balance, least=1, most=MOST_BALANCED)
        pads = padded and collate is None
        options: dict[str, Any] = {
            "most": most,
            "window": arguments.integer("window", window, least=1, most=LONGEST_WINDOW),
            "padding": padding_of(None, padding_values, broadcast) if pads else None,
            "form": form_of_nulls(self._node),
        }
        pairs = self._then(Measure, name, fn=arguments.function("size_func", size_func), most=most)
        if padded and max_count is None and balance == 1:
            return pairs._then(BatchBySize, None, **options)._collated(collate, None)
        options |= {"padded": bool(padded), "max_count": max_count, "balance": balance}
        return pairs._then(FilledBatches, None, **options)._collated(collate, None)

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
        max_segments: int | None = None,
        broadcast: bool = False,
    ) -> Self:
        """Sequences laid into rows of equal length.

        A row is a dict of `tokens`, `segment_ids` (from 1; 0 is padding) and `positions`. From
        dicts of sequences, each field `x` gets `x_segment_ids` and `x_positions`. Labels, masks,
        weights, positions and type ids get the separator and the padding that suit them.

        >>> for key, row in next(iter(Dataset.from_source([[7, 8], [9]]).pack(4))).items():
        ...     print(key, row)
        tokens [7 8 9 0]
        segment_ids [1 1 2 0]
        positions [0 1 0 0]

        Args:
            length: That of a row, at least 1.
            name: Shown in errors and profiles.
            mode: "next_fit" keeps the order, and "best_fit" leaves less padding. Both cut only a
                sequence that is longer than a row. "concatenate" cuts wherever a row is full.
            separator: A token to append to each sequence, or a dict of them by field. None appends
                none.
            padding_values: The number that fills the rest of a row, or a dict of them by field.
            window: How many sequences "best_fit" arranges at a time, from 1 to 16,777,216.
            overflow: "split", "truncate", "drop" or "error", for a sequence longer than a row. With
                None, plain text is split, and masked labels or fields of unequal length are an error.
            max_segments: The most sequences, or parts of them, in a row; at least 1. A row that has
                so many is padded from there. None is no limit.
            broadcast: Says that a single token id is meant for fields of unknown role too.
        """
        if max_segments is not None:
            max_segments = arguments.integer("max_segments", max_segments, least=1)
        rows = pack(
            self._node,
            arguments.integer("length", length, least=1),
            arguments.one_of("mode", mode, MODES),
            Separator.of(separator, bool(broadcast)),
            arguments.number_by_key("padding_values", padding_values),
            arguments.integer("window", window, least=1, most=LONGEST_WINDOW),
            None if overflow is None else arguments.one_of("overflow", overflow, OVERFLOWS),
            max_segments,
            name,
        )
        return type(self)(rows)

    def rebatch(
        self, batch_size: int | Sequence[int], drop_remainder: bool = False, name: str | None = None
    ) -> Self:
        """`unbatch` and then `batch`.

        >>> print(*Dataset.range(6).batch(4).rebatch([1, 2]))
        [0] [1 2] [3] [4 5]

        Args:
            batch_size: At least 1. The sizes in a list are used in rotation.
            drop_remainder: Whether to leave out the last batch if it is short.
            name: Shown in errors and profiles.
        """
        rows = self._then(Unbatch, None)
        if not isinstance(batch_size, Iterable):
            size, drop = arguments.integer("batch_size", batch_size, least=1), bool(drop_remainder)
            return type(self)(rebatched(self._node, rows._node, size, drop, name or "rebatch"))
        if not (sizes := tuple(arguments.integer("a batch size", n, least=1) for n in batch_size)):
            raise ValueError("rebatch needs at least one batch size")
        form, drop = form_of_nulls(rows._node), bool(drop_remainder)
        return rows._then(CyclingBatch, name, sizes=sizes, drop_remainder=drop, form=form)

    def window(
        self,
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Self:
        """Datasets of neighbouring elements. A window of tuples or dicts is a tuple or dict of datasets.

        >>> windows = Dataset.range(4).window(3, shift=1, drop_remainder=True)
        >>> print(*windows.flat_map(lambda window: window.batch(3)))
        [0 1 2] [1 2 3]

        Args:
            size: The elements in a window, at least 1.
            shift: The elements from one window's start to the next, from 1 to 16,777,216. None means
                `size`.
            stride: The step between a window's elements, at least 1. `size * stride` is at most
                16,777,216.
            drop_remainder: Whether to leave out the last windows, which are short.
            name: Shown in errors and profiles.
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
        """What `reduce_func` gives for each group of elements with the same key.

        Groups that are not full at the end come in the keys' order.

        >>> pairs = Dataset.range(5).group_by_window(lambda x: x % 2, lambda _, d: d.batch(2), 2)
        >>> print(*pairs)
        [0 2] [1 3] [4]

        Args:
            key_func: Returns an element's key: an integer or a string.
            reduce_func: Takes `(key, dataset of the group)`, and returns a `Dataset`.
            window_size: The elements in a group, at least 1.
            window_size_func: Returns that number for a key. Give either this or `window_size`.
            name: Shown in errors and profiles.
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
        """Keeps the elements, so that later epochs need not make them. Ops before it stay at epoch 0.

        >>> once = Dataset.range(3).random_map(lambda x, rng: rng.random()).cache()
        >>> len(set(once.repeat(5)))
        3

        Args:
            filename: None or "" keeps them in memory, outside a loader's budget. A folder, as a path
                or a URL, is kept between runs, and serves only what this very pipeline would give: an
                edited function, argument or file has the elements made again.
            key: For a folder: a value such as "v2" that stands in for the functions before the cache.
                It is needed where they hold something that cannot be hashed.
            name: Shown in errors and profiles.
            storage_options: Passed to fsspec, for URLs.
        """
        if filename is None or filename == "":  # As tf.data spells it.
            if key is not None:
                raise ValueError(
                    "key is for a cache on disk; give cache a folder, or leave key out"
                )
            return self._then(Cache, name)
        return self._then(FileCache, name, folder=Folder.at(filename, storage_options), key=key)

    def lanes(self, count: int, name: str | None = None, *, allow_uneven: bool = False) -> Self:
        """Runs copies of all that comes before, each over an equal share of every source.

        It takes one element from each in rotation. A rank runs only its own lanes, so none repeats
        another's work. Only `map`, `random_map`, `sleep` and `take` may follow.

        >>> print(*Dataset.range(12).filter(lambda x: x != 4).batch(3).lanes(2))
        [0 2 6] [1 3 5] [ 8 10] [ 7  9 11]

        Args:
            count: How many copies, from 1 to 65,536. It cannot change at a resume.
            name: Shown in errors and profiles.
            allow_uneven: A `flat_map` or `interleave` that is repeated needs 128 inputs a lane, or
                lanes with short inputs would repeat them early. This allows as few as one.
        """
        count = arguments.integer("count", count, least=1, most=MOST_LANES)
        node = in_lanes(self._node, count, name, allow_uneven)
        if text := generator_warning(node):
            warnings.warn(text, stacklevel=2)
        return type(self)(node)

    def prefetch(self, buffer_size: int | None = AUTOTUNE, name: str | None = None) -> Self:
        """The same dataset: a `Loader` always reads ahead, within its `memory`.

        >>> print(*Dataset.range(2).prefetch(AUTOTUNE))
        0 1

        Args:
            buffer_size, name: Accepted as in tf.data, and without effect. The size is None, or at
                least -1.
        """
        if buffer_size is not None:
            arguments.integer("buffer_size", buffer_size, least=AUTOTUNE)
        return self

    def sleep(self, microseconds: float, name: str | None = None) -> Self:
        """The same elements, each after a delay.

        >>> print(*Dataset.range(2).sleep(1000))
        0 1

        Args:
            microseconds: The delay, which must be finite and not negative.
            name: Shown in errors and profiles.
        """
        return self._then(Sleep, name, microseconds=arguments.amount("microseconds", microseconds))

    def apply(self, transformation_func: Callable[[Self], Self]) -> Self:
        """`transformation_func(self)`, so that a function of datasets can stand in a chain.

        >>> print(*Dataset.range(2).apply(lambda dataset: dataset.repeat(2)))
        0 1 0 1

        Args:
            transformation_func: Takes a `Dataset`, and must return one.
        """
        result: Self = arguments.function("transformation_func", transformation_func)(self)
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


def nodes_of(what: str, datasets: Any) -> tuple[Node, ...]:
    """Checks an argument that is a list of datasets."""
    if isinstance(datasets, Pipeline):
        raise TypeError(f"{what} needs a list of datasets, not one Dataset")
    datasets = list(datasets)
    if not datasets:
        raise ValueError(f"{what} needs at least one dataset")
    for dataset in datasets:
        if not isinstance(dataset, Pipeline):
            hint = "; group datasets in a tuple or a dict" if what == "zip" else ""
            raise TypeError(f"{what}: expected a Dataset, not {type(dataset).__name__}{hint}")
    return tuple(dataset._node for dataset in datasets)
