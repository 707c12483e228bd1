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
from mploader.plan.written_calls import noting_calls
from mploader.store.disk_cache import FileCache
from mploader.store.format.folder import Folder
from mploader.store.memory_cache import Cache

AUTOTUNE = -1
"""Accepted wherever tf.data accepts it, so that code written for tf.data runs. It tunes nothing."""

Function = Callable[..., Any]

_LONGEST_CYCLE = 1 << 16


@noting_calls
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
        """Replaces each element with what `fn` returns for it.

        Under a `Loader`, the calls run on all workers, and the results keep their order. Random
        numbers that `fn` draws from `random`, `numpy.random`, torch or a generator object that it
        holds are seeded for each element. If `fn` returns an array that it still holds, such as a
        buffer that it reuses, the array is copied.

        Args:
            fn: A function, or an `async def` function, that takes an element. A tuple is unpacked
                into separate arguments.
            num_parallel_calls: Accepted for code written for tf.data, and ignored.
            deterministic: Accepted for code written for tf.data, and ignored.
            seed_globals: Whether to seed the global random generators before every call. Otherwise
                they are seeded only once `fn` has drawn from them, and the latest calls then run
                again. It cannot be combined with `batched`, `threads` or an `async def` function.
            batched: Whether `fn` takes many elements in one call, for vectorised code. It then gets
                any number of them, batched as by `ragged_batch`, and must return a batch with as
                many rows. It cannot be combined with `threads` or an `async def` function.
            dense: With `batched`: the names of the fields to pass as stacked arrays and not as
                `Ragged`, or True for all fields.
            threads: How many calls each worker runs at once, from 1 to 16,384. Use it for a
                function that mostly waits, such as a download. None means 64 for an `async def`
                function, and otherwise one call at a time.
            ignore_draws: With `batched`, `threads` or an `async def` function, random numbers
                cannot be seeded for each element, so drawing one is an error. Pass True if the
                draws do not affect the results, as with a client's random delay between retries.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> list(Dataset.from_source([("a", 2), ("b", 3)]).map(lambda text, n: text * n))
            ['aa', 'bbb']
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
        """Like `map`, but also passes `fn` a random generator that is seeded for the element.

        The generator is a `numpy.random.Generator`. Its numbers are new in each epoch, and the same
        at any number of workers and after a resume.

        Args:
            fn: A function, or an `async def` function, that takes `(element, rng)`. A tuple is
                unpacked into separate arguments before `rng`.
            seed: This op's own seed, of at most 64 bits, which is combined with the loader's seed.
                With None, each random op of the pipeline gets a different one.
            name: A label for this op in error messages and profiles.
            threads: How many calls each worker runs at once, from 1 to 16,384. Use it for a
                function that mostly waits, such as a download. None means 64 for an `async def`
                function, and otherwise one call at a time.
            ignore_draws: With `threads` or an `async def` function, drawing from any generator but
                `rng` is an error. Pass True if those draws do not affect the results.

        Examples:
            >>> noisy = Dataset.range(3).random_map(lambda x, rng: x + rng.random())
            >>> list(noisy) == list(noisy)
            True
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
        """Like `map`, but carries a value from each element to the next, such as a running total.

        Each call waits for the one before it, so put costly work in a separate `map`.

        Args:
            initial_state: The carried value at the start of each epoch. It is copied.
            scan_func: Takes `(state, element)`, and returns `(next_state, output)`. The outputs are
                the new elements.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> print(*Dataset.range(1, 5).scan(0, lambda total, x: (total + x, total + x)))
            1 3 6 10
        """
        steps = ScanSteps(fn=arguments.function("scan_func", scan_func), name=name)
        return self._then(Scan, None, kernel=steps, initial=own(initial_state))

    def enumerate(self, start: int = 0, name: str | None = None) -> Self:
        """Replaces each element with the pair `(number, element)`, like Python's `enumerate`.

        Args:
            start: The number of the first element.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> list(Dataset.from_source("ab").enumerate(1).map("{}{}".format))
            ['1a', '2b']
        """
        start = arguments.integer("start", start)
        return type(self)(enumerated(self._node, start, name or "enumerate"))

    def flat_map(self, map_func: Function, name: str | None = None) -> Self:
        """Expands each element into any number of elements, and gives them all in order.

        Args:
            map_func: Takes an element, and returns a `Dataset` or any iterable. A tuple is unpacked
                into separate arguments.
            name: A label for this op in error messages and profiles.

        Examples:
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
        """Like `flat_map`, but reads several expansions at once, and takes from each in turn.

        When one expansion runs out, that of the next input element takes its place.

        Args:
            map_func: Takes an element, and returns a `Dataset` or any iterable. A tuple is unpacked
                into separate arguments.
            cycle_length: How many expansions are open at once, from 1 to 65,536. None or `AUTOTUNE`
                means 16.
            block_length: How many elements to take from one expansion before moving to the next, at
                least 1. None means 1.
            num_parallel_calls: Accepted for code written for tf.data, and ignored.
            deterministic: Accepted for code written for tf.data, and ignored.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> print(*Dataset.from_source(["abc", "XY", "12"]).interleave(list, cycle_length=2))
            a X b Y c 1 2
        """
        cycle = DEFAULT_CYCLE_LENGTH if cycle_length in (None, AUTOTUNE) else cycle_length
        calls = InterleaveCalls(fn=arguments.function("map_func", map_func), name=name)
        cycle = arguments.integer("cycle_length", cycle, least=1, most=_LONGEST_CYCLE)
        block = arguments.integer("block_length", 1 if block_length is None else block_length, 1)
        return self._then(Interleave, None, kernel=calls, cycle_length=cycle, block_length=block)

    def unbatch(self, name: str | None = None) -> Self:
        """Splits each element along its first axis, which undoes `batch`.

        All fields of an element must have the same length on that axis.

        Args:
            name: A label for this op in error messages and profiles.

        Examples:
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
        """Keeps the elements for which `predicate` is true. The result is a stream.

        Args:
            predicate: Takes an element, and returns true or false. A tuple is unpacked into
                separate arguments.
            name: A label for this op in error messages and profiles.
            batched: Whether `predicate` takes many elements in one call, for vectorised code. It
                then gets any number of them, batched as by `ragged_batch`, and must return a truth
                value for each.
            dense: With `batched`: the names of the fields to pass as stacked arrays and not as
                `Ragged`, or True for all fields.
            ignore_draws: With `batched`, random numbers cannot be seeded for each element, so
                drawing one is an error. Pass True if the draws do not affect the results.

        Examples:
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
        too_large: bool = False,
    ) -> Self:
        """Skips the elements that failed in an earlier op, and counts and logs them.

        Put it before `batch`, so that a failure costs only one element. It skips only failures that
        the data causes: lost connections, timeouts and worker crashes are still raised.

        Args:
            limit: The most elements to skip in an epoch. The next failure is raised. None means no
                limit.
            name: A label for this op in error messages and profiles.
            replace: Whether to give another element of the dataset in place of a failed one. The
                dataset must be finite and indexed, and then stays so, with the same length. It
                cannot be combined with `limit`.
            whole_batches: A failure is raised if skipping it would lose a whole batch. True skips
                the batch.
            too_large: A record over `max_record_bytes`, or an image over Pillow's size limit, is
                raised, since it is not damaged. True skips it.

        Examples:
            >>> list(Dataset.from_source(["1", "x", "3"]).map(int).ignore_errors(limit=5))
            [1, 3]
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
        """Drops each element that is equal to an earlier one.

        The elements must be integers or strings, unless you pass `key`. Every distinct value is
        kept in memory, and a resume reads the epoch again from its start to collect them.

        Args:
            name: A label for this op in error messages and profiles.
            key: A function that returns the integer or string by which elements are compared.

        Examples:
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
        """Keeps only the first `count` elements.

        Args:
            count: The most elements to keep. -1 means all.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> print(*Dataset.range(9).take(2))
            0 1
        """
        count = arguments.integer("count", count)
        return self._then(Take, name, stop=None if count < 0 else count)

    def take_while(self, predicate: Function, name: str | None = None) -> Self:
        """Ends the dataset before the first element for which `predicate` is false.

        Args:
            predicate: Takes an element, and returns true or false. A tuple is unpacked into
                separate arguments.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> list(Dataset.from_source([1, 2, 9, 1]).take_while(lambda x: x < 5))
            [1, 2]
        """
        return self._then(TakeWhile, name, fn=arguments.function("predicate", predicate))

    def skip(self, count: int, name: str | None = None, *, allow_reshuffled: bool = False) -> Self:
        """Leaves out the first `count` elements, in every epoch.

        To pass over some steps only once, use `Loader.skip`. To set a validation set apart, use
        `split`.

        Args:
            count: How many elements to leave out. -1 means all.
            name: A label for this op in error messages and profiles.
            allow_reshuffled: If the dataset is finite and has a new order in each epoch, other
                elements would be left out each time, so `skip` raises an error. True allows it.

        Examples:
            >>> print(*Dataset.range(4).skip(2))
            2 3
        """
        count = arguments.integer("count", count)
        if count > 0 and not allow_reshuffled:
            check_skip(self._node)
        return self._then(Skip, name, start=max(0, count), stop=0 if count < 0 else None)

    def shard(self, num_shards: int, index: int, name: str | None = None) -> Self:
        """Keeps one element in every `num_shards`, starting with the one at `index`.

        To divide a dataset between the ranks of a job, use `Loader(distributed=True)` instead.

        Args:
            num_shards: The number of shards, at least 1.
            index: Which shard to keep, from 0 to `num_shards - 1`.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> print(*Dataset.range(8).shard(3, 1))
            1 4 7
        """
        step = arguments.integer("num_shards", num_shards, least=1)
        start = arguments.integer("index", index, least=0, most=step - 1)
        return self._then(Shard, name, start=start, step=step)

    def split(
        self, sizes: Sequence[float], seed: int = 0, *, key: Callable[..., Any] | None = None
    ) -> tuple[Self, ...]:
        """Divides a dataset at random into parts that do not overlap, such as train and validation.

        The dataset must be indexed, and not yet shuffled, mixed or repeated. A hash of each
        sample's identity decides its part, so when you add samples later, few of the others change
        parts. Samples with the same identity stay together, and the parts then come as near to the
        fractions as that allows.

        Args:
            sizes: The size of each part: counts that add up to the dataset's length, or fractions
                that add up to 1.
            seed: An integer of at most 64 bits. Another seed gives another division.
            key: A function that returns an element's identity: text, a number, or a tuple of those.
                `split` calls it on every element before it returns. With None, the identity is the
                sample's path or text in its source, or else its index. If you return a path, leave
                out the folder that holds the data, or moving the data would change the parts.

        Returns:
            A tuple with a dataset for each of `sizes`.

        Examples:
            >>> [len(part) for part in Dataset.range(10).split([0.8, 0.2])]
            [8, 2]

            With `key`, all scans of a patient fall into the same part:

            >>> scans = Dataset.from_source([("ann", 1), ("bo", 2), ("ann", 3), ("bo", 4)])
            >>> parts = scans.split([0.5, 0.5], key=lambda patient, _: patient)
            >>> sorted(sorted(part) for part in parts)
            [[('ann', 1), ('ann', 3)], [('bo', 2), ('bo', 4)]]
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
        """Puts the elements in random order.

        With no `buffer_size`, it permutes the whole of an indexed dataset, in constant memory.
        Uncompressed text, JSONL, CSV, TFRecord and tar files are scanned once to allow that. To
        shuffle a stream, pass a `buffer_size`, or use `shuffle_blocks` on its files.

        Args:
            buffer_size: How many elements to hold in a buffer, from which each next element is
                drawn; at least 1. None shuffles the whole dataset.
            seed: This op's own seed, of at most 64 bits, which is combined with the loader's seed.
                With None, each random op of the pipeline gets a different one.
            reshuffle_each_iteration: Whether each epoch, and each pass of `repeat`, has a new
                order.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> print(*Dataset.range(6).shuffle(seed=1))
            1 5 3 0 2 4
        """
        order: Any = {"seed": arguments.seed(seed), "reshuffle": bool(reshuffle_each_iteration)}
        if buffer_size is not None:
            return self._then(BufferShuffle, name, size=slot_count(buffer_size), **order)
        return type(self)(Shuffle(inputs=(with_record_indexes(self._node),), name=name, **order))

    def shuffle_blocks(
        self, window: int = 8, seed: int | None = None, name: str | None = None
    ) -> Self:
        """Shuffles files that are too large to scan, by reading their blocks in random order.

        A block is a piece that can be read alone: 2 MiB of a plain text file, a row group of a
        Parquet file, or a whole compressed file or tar shard. The records of several blocks are
        mixed at a time, and each byte is read once. Call it straight after a file source.

        Args:
            window: How many blocks are mixed at a time, from 1 to 65,536.
            seed: This op's own seed, of at most 64 bits, which is combined with the loader's seed.
                With None, each random op of the pipeline gets a different one.
            name: A label for this op in error messages and profiles.

        Examples:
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
        """Draws elements at random with replacement, as for balancing classes.

        The dataset must be indexed, and not yet shuffled. Each epoch has new draws.

        Args:
            weights: A number for each element, in proportion to its chance of being drawn. They
                must be finite, not negative, and not all 0.
            count: The number of draws in an epoch. None means as many as there are elements.
            seed: This op's own seed, of at most 64 bits, which is combined with the loader's seed.
                With None, each random op of the pipeline gets a different one.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> list(Dataset.from_source("abc").weighted_sample([0, 1, 0], 2))
            ['b', 'b']
        """
        node = with_record_indexes(self._node)
        return type(self)(WeightedSample.of(node, weights, count, arguments.seed(seed), name))

    def repeat(self, count: int | None = None, name: str | None = None) -> Self:
        """Goes through the dataset several times, or without end.

        Shuffles and other random ops before it draw anew in each pass.

        Args:
            count: The number of passes. None or -1 repeats without end.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> print(*Dataset.range(3).repeat(2))
            0 1 2 0 1 2
        """
        passes = INFINITE if count is None else max(INFINITE, arguments.integer("count", count))
        return type(self)(Repeat.of(self._node, passes, name))

    def concatenate(self, dataset: Self, name: str | None = None) -> Self:
        """Gives the elements of this dataset, and then those of another.

        Args:
            dataset: The dataset that comes second.
            name: A label for this op in error messages and profiles.

        Examples:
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
        """Groups consecutive elements into batches.

        Numbers and arrays are stacked along a new first axis, and other values go into an array of
        objects. Tuples, dicts and other mappings are batched field by field. Where types are mixed,
        the batch gets one that holds every integer exactly. Unequal shapes are an error: use
        `padded_batch` or `ragged_batch` for those.

        Args:
            batch_size: The number of elements in a batch, at least 1.
            drop_remainder: Whether to leave out the last batch if it is not full.
            num_parallel_calls: Accepted for code written for tf.data, and ignored.
            deterministic: Accepted for code written for tf.data, and ignored.
            collate: A function that takes the list of a batch's elements and returns the batch, in
                place of the stacking.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> list(Dataset.from_source([(1, "a"), (2, "b")]).batch(2))
            [(array([1, 2]), array(['a', 'b'], dtype=object))]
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
        """Like `batch`, but joins sequences of different lengths into a `Ragged`, with no padding.

        Each field of arrays or lists becomes a `Ragged`. Lists of uneven lists give a `Ragged`
        whose values are a `Ragged` too.

        Args:
            batch_size: The number of elements in a batch, at least 1.
            drop_remainder: Whether to leave out the last batch if it is not full.
            dense: The names of the fields to stack as `batch` does, or True for all fields. A field
                whose shape is fixed by its source is always stacked.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> list(Dataset.from_source([[1], [2, 3]]).ragged_batch(2))
            [Ragged(values=array([1, 2, 3]), offsets=array([0, 1, 3]))]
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
        """Like `batch`, but first pads arrays and lists to the same shape. It never truncates.

        Args:
            batch_size: The number of elements in a batch, at least 1.
            padded_shapes: The shape to pad to, or a tuple or dict with a shape for each field. An
                axis of None is padded to the longest in the batch, and so are all axes of a field
                that the dict leaves out. None does that everywhere.
            padding_values: The value to pad with, or a dict from field names to values. The default
                is 0, or empty text. Fields that the dict does not name are recognised by their
                names: labels are padded with -100, and masks, weights, positions and type ids with
                0.
            drop_remainder: Whether to leave out the last batch if it is not full.
            name: A label for this op in error messages and profiles.
            broadcast: A single positive padding value looks like a token id. If an element has a
                field of tokens, and another field whose name does not show what it holds, such a
                value is refused as ambiguous. True uses it for both fields.

        Examples:
            >>> list(Dataset.from_source([[1], [2, 3]]).padded_batch(2, padding_values=-1))
            [array([[ 1, -1],
                   [ 2,  3]])]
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
        """Makes padded batches of elements of similar length, to waste less on padding.

        Each element goes into the bucket for its length, and a bucket gives a batch whenever it is
        full. In the example, lengths below 3 go into the first bucket.

        Args:
            element_length_func: Returns an element's length, which may be a float.
            bucket_boundaries: The lengths at which a new bucket begins, in rising order.
            bucket_batch_sizes: The batch size of each bucket, at least 1. There is one more bucket
                than there are boundaries.
            padded_shapes: The shape to pad to, as in `padded_batch`.
            padding_values: The value to pad with, or a dict from field names to values. The default
                is 0, or empty text. Fields that the dict does not name are recognised by their
                names: labels are padded with -100, and masks, weights, positions and type ids with
                0.
            pad_to_bucket_boundary: Whether to pad to the greatest length that the bucket allows,
                and not only to the longest element of the batch. The boundaries must then be
                integers, and every length must be below the last boundary.
            no_padding: Whether to stack the elements without padding, as `batch` does.
            drop_remainder: Whether to leave out each bucket's last batch if it is not full.
            name: A label for this op in error messages and profiles.
            collate: A function that takes the list of a batch's elements and returns the batch. It
                cannot be combined with the arguments for padding.
            broadcast: A single positive padding value looks like a token id. If an element has a
                field of tokens, and another field whose name does not show what it holds, such a
                value is refused as ambiguous. True uses it for both fields.

        Examples:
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
        padded = bucket_paddings(boundaries, bounded, padded_shapes, padding_values, broadcast)
        paddings = (None,) * len(sizes) if no_padding else padded
        fn = arguments.function("element_length_func", element_length_func)
        pairs = self._then(AssignBucket, name, fn=fn, boundaries=boundaries, bounded=bounded)
        op, drop = Bucket if collate is None else BucketGroups, bool(drop_remainder)
        form = form_of_nulls(self._node)
        batches = pairs._then(
            op, None, part_of=name, sizes=sizes, paddings=paddings, drop_remainder=drop, form=form
        )
        return batches._collated(collate, part_of=name)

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
        """Makes batches up to a total size, such as tokens or seconds, and not of a fixed count.

        It sorts a window of elements by size, divides them into batches, and gives those in random
        order.

        Args:
            size_func: Returns an element's size: a number from 0 to `max_total`.
            max_total: The greatest size of a batch, above 0.
            padded: With True, the elements are padded to the largest, so a batch's size is its
                count times its largest element's size. With False, a batch is a list of elements of
                any kind, and its size is the sum of theirs.
            max_count: The most elements in a batch, at least 1. None means no limit.
            balance: The number of consecutive batches that make one training step, such as the
                number of ranks, from 1 to 65,536. The batches of a step get about the same size,
                also under `lanes`, so that no rank waits long for another.
            window: How many elements are sorted at a time, from 1 to 16,777,216. With `balance`,
                the window has this many for each batch of a step, and 8 times as many under
                `lanes`.
            collate: A function that takes the list of a batch's elements and returns the batch. It
                cannot be combined with `padding_values`.
            padding_values: The value to pad with, or a dict from field names to values. The default
                is 0, or empty text. Fields that the dict does not name are recognised by their
                names: labels are padded with -100, and masks, weights, positions and type ids with
                0.
            broadcast: A single positive padding value looks like a token id. If an element has a
                field of tokens, and another field whose name does not show what it holds, such a
                value is refused as ambiguous. True uses it for both fields.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> rows = Dataset.from_source([[1], [2, 2, 2], [3, 3]])
            >>> sorted(batch.tolist() for batch in rows.batch_by_size(len, 4))
            [[[1, 0], [3, 3]], [[2, 2, 2]]]
            >>> sorted(rows.batch_by_size(len, 4, padded=False))
            [[[1], [2, 2, 2]], [[3, 3]]]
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
            "part_of": name,
            "most": most,
            "window": arguments.integer("window", window, least=1, most=LONGEST_WINDOW),
            "padding": padding_of(None, padding_values, broadcast) if pads else None,
            "form": form_of_nulls(self._node),
        }
        pairs = self._then(Measure, name, fn=arguments.function("size_func", size_func), most=most)
        if padded and max_count is None and balance == 1:
            return pairs._then(BatchBySize, None, **options)._collated(collate, part_of=name)
        options |= {"padded": bool(padded), "max_count": max_count, "balance": balance}
        return pairs._then(FilledBatches, None, **options)._collated(collate, part_of=name)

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
        """Packs sequences of tokens into rows of a fixed length, for training a language model.

        Each row is a dict of three arrays. `tokens` holds the sequences, one after another.
        `segment_ids` numbers the sequences from 1, and is 0 in the padding. `positions` counts from
        0 within each sequence.

        If the elements are dicts of sequences, each field `x` is packed, and gets its own
        `x_segment_ids` and `x_positions`. Fields of labels, masks, weights, positions and type ids
        are recognised by their names, and get a separator and padding that suit them, such as the
        padding -100 for labels.

        Args:
            length: The number of tokens in a row, at least 1.
            name: A label for this op in error messages and profiles.
            mode: How rows are filled. "next_fit" keeps the order, and starts a new row when a
                sequence does not fit. "best_fit" reorders sequences to leave less padding. Both cut
                only a sequence that is longer than a row. "concatenate" cuts wherever a row is
                full.
            separator: A token to append to each sequence, or a dict from field names to tokens.
                None appends nothing.
            padding_values: The number that fills the rest of a row, or a dict from field names to
                numbers.
            window: How many sequences "best_fit" arranges at a time, from 1 to 16,777,216.
            overflow: What to do with a sequence that is longer than a row: "split", "truncate",
                "drop" or "error". None splits plain text, but raises an error for a sequence with
                masked labels or with fields of unequal length.
            max_segments: The most sequences, or parts of sequences, in a row; at least 1. A row
                that has reached this number is padded to its end. None means no limit.
            broadcast: A single `separator` or positive padding value looks like a token id. If an
                element has a field of tokens, and another field whose name does not show what it
                holds, such a value is refused as ambiguous. True uses it for both fields.

        Examples:
            >>> for key, row in next(iter(Dataset.from_source([[7, 8], [9]]).pack(4))).items():
            ...     print(key, row)
            tokens [7 8 9 0]
            segment_ids [1 1 2 0]
            positions [0 1 0 0]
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
        """Regroups batches into batches of another size, like `unbatch` followed by `batch`.

        Args:
            batch_size: The new size, at least 1. Or a list of sizes, which are used in turn.
            drop_remainder: Whether to leave out the last batch if it is not full.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> print(*Dataset.range(6).batch(4).rebatch([1, 2]))
            [0] [1 2] [3] [4 5]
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
        """Gives sliding windows of neighbouring elements, each as a small `Dataset`.

        If the elements are tuples or dicts, a window is a tuple or dict with a dataset for each
        field. To turn windows into arrays, batch them in a `flat_map`, as the example does.

        Args:
            size: The number of elements in a window, at least 1.
            shift: The number of elements from the start of one window to the start of the next,
                from 1 to 16,777,216. None means `size`.
            stride: The step between the elements within a window, at least 1. `size * stride` may
                be at most 16,777,216.
            drop_remainder: Whether to leave out the last windows, which are not full.
            name: A label for this op in error messages and profiles.

        Examples:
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
        """Collects elements with the same key into groups, and passes each full group to a function.

        When the input ends, the groups that are not full follow, in the order of their keys.

        Args:
            key_func: Returns an element's key: an integer or a string.
            reduce_func: Takes a key and a `Dataset` of the group's elements. It returns a
                `Dataset`, whose elements go into the result.
            window_size: The number of elements in a full group, at least 1.
            window_size_func: Takes a key, and returns that number. Pass either this or
                `window_size`.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> numbers = Dataset.range(5)
            >>> print(*numbers.group_by_window(lambda x: x % 2, lambda key, group: group.batch(2), 2))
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
        groups = pairs._then(KeyGroups, None, part_of=name)
        return groups._then(FlatMap, "reduce_func", part_of=name, fn=fn)

    # How it runs

    def cache(
        self,
        filename: Any = None,
        *,
        key: Any = None,
        name: str | None = None,
        storage_options: Options = None,
    ) -> Self:
        """Keeps the elements in memory or on disk, so that later epochs need not make them again.

        Every epoch gets the elements of epoch 0, so put shuffles and random augmentation after the
        cache.

        Args:
            filename: A folder, as a path or a URL, in which the elements are kept between runs. If
                a function, an argument or a file before the cache has changed, they are made again.
                None or "" keeps them in memory, where they do not count towards the loader's
                `memory`.
            key: For a cache in a folder: a version such as "v2", which is used in place of a hash
                of the functions before the cache. Change it when you change them. It is needed if
                they hold something that cannot be hashed.
            name: A label for this op in error messages and profiles.
            storage_options: For URLs: options for fsspec's file system, such as credentials or an
                endpoint.

        Examples:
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

    def lanes(self, count: int, name: str | None = None, *, allow_uneven: bool = False) -> Self:
        """Divides a stream into `count` lanes, so that ranks can share its work.

        A lane is a copy of all the earlier ops, which reads an equal share of every source. The
        result takes one element from each lane in turn. Each rank runs only its own lanes, and the
        order does not depend on the number of ranks, so a job can resume on more or fewer. Only
        `map`, `random_map`, `sleep` and `take` may follow.

        Args:
            count: The number of lanes, from 1 to 65,536. It cannot change at a resume, so choose a
                multiple of every number of ranks that you may use.
            name: A label for this op in error messages and profiles.
            allow_uneven: A repeated `flat_map` or `interleave` needs at least 128 inputs for each
                lane, since a lane whose inputs expand to less would repeat them sooner than the
                others. True allows as few as one.

        Examples:
            Lane 0 reads the even numbers, and lane 1 the odd ones:

            >>> print(*Dataset.range(12).filter(lambda x: x != 4).batch(3).lanes(2))
            [0 2 6] [1 3 5] [ 8 10] [ 7  9 11]
        """
        count = arguments.integer("count", count, least=1, most=MOST_LANES)
        node = in_lanes(self._node, count, name, allow_uneven)
        if text := generator_warning(node):
            warnings.warn(text, stacklevel=4)
        return type(self)(node)

    def prefetch(self, buffer_size: int | None = AUTOTUNE, name: str | None = None) -> Self:
        """Returns the dataset unchanged, since a `Loader` always reads ahead.

        It exists so that code written for tf.data runs.

        Args:
            buffer_size: Ignored. It must be None, or at least -1.
            name: Ignored.

        Examples:
            >>> print(*Dataset.range(2).prefetch(8))
            0 1
        """
        if buffer_size is not None:
            arguments.integer("buffer_size", buffer_size, least=AUTOTUNE)
        return self

    def sleep(self, microseconds: float, name: str | None = None) -> Self:
        """Waits before each element, to imitate a slow step in a test or a benchmark.

        Args:
            microseconds: The delay, which must be finite and not negative.
            name: A label for this op in error messages and profiles.

        Examples:
            >>> print(*Dataset.range(2).sleep(1000))
            0 1
        """
        return self._then(Sleep, name, microseconds=arguments.amount("microseconds", microseconds))

    def apply(self, transformation_func: Callable[[Self], Self]) -> Self:
        """Returns `transformation_func(self)`, so that your own helpers fit into a chain of ops.

        Args:
            transformation_func: Takes a `Dataset`, and must return one.

        Examples:
            >>> print(*Dataset.range(2).apply(lambda dataset: dataset.repeat(2)))
            0 1 0 1
        """
        result: Self = arguments.function("transformation_func", transformation_func)(self)
        nodes_of("the function given to apply", [result])
        return result

    def _form(self, batched: bool, dense: Any) -> Form | None:
        if dense and not batched:
            raise ValueError("dense has a meaning only with batched=True")
        return form_for(self._node, dense) if batched else None

    def _collated(
        self, collate: Function | None, name: str | None = None, part_of: str | None = None
    ) -> Self:
        if collate is None:
            return self
        fn = arguments.function("collate", collate)
        return self._then(Map, name or "collate", part_of=part_of, fn=fn, seed_globals=False)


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
