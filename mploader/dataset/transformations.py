"""The fluent interface. Each method checks its arguments and builds one node."""

from __future__ import annotations

import builtins
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from mploader import arguments
from mploader.data.columns.ragged_stack import Form
from mploader.data.elements.copying import own
from mploader.data.elements.structure import leaves, map_leaves
from mploader.dataset.constructors import FileSources
from mploader.dataset.grouping import Grouping
from mploader.dataset.storing import Storing
from mploader.dataset.tfdata_advice import TfDataAdvice
from mploader.graph.node import INFINITE, MAX_LENGTH, UNKNOWN, Node, is_endless, walk
from mploader.io.remote.file_system import Options
from mploader.ops.batched import BatchedFilter, BatchedMap, form_for
from mploader.ops.concatenate import Concatenate
from mploader.ops.filter import Filter
from mploader.ops.flat_map import FlatMap
from mploader.ops.ignore_errors import IgnoreErrors, ReplaceErrors
from mploader.ops.interleave import Interleave, InterleaveCalls
from mploader.ops.map import Map, RandomMap
from mploader.ops.mix.mixture import mix_of
from mploader.ops.mix.schedule import scheduled
from mploader.ops.repeat import Repeat
from mploader.ops.scan import Scan, ScanSteps
from mploader.ops.shuffle.blocks import shuffle_blocks
from mploader.ops.shuffle.buffer import BufferShuffle
from mploader.ops.shuffle.full import Shuffle
from mploader.ops.sleep import Sleep
from mploader.ops.slice import Shard, Skip, Take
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
from mploader.ops.zip import Zip
from mploader.plan.explain import explain
from mploader.plan.lane_sharding import check_after_lanes, generator_warning, in_lanes
from mploader.plan.nodes.lanes import MOST_LANES
from mploader.plan.outline import outline_html
from mploader.plan.record_indexing import known_length, length_of, with_record_indexes
from mploader.plan.reshuffling import check_skip
from mploader.runtime.delivery import inline
from mploader.sources.list_files import list_files
from mploader.sources.memory.from_generator import FromGenerator
from mploader.sources.memory.from_source import FromSource
from mploader.sources.memory.from_tensors import FromTensors, FromTensorSlices
from mploader.sources.memory.range import Range
from mploader.terminal import printable

AUTOTUNE = -1
"""Accepted wherever tf.data accepts it. mploader always tunes itself."""

Function = Callable[..., Any]

# tf.data takes the number of cores, which would make the order depend on the machine.
_DEFAULT_CYCLE_LENGTH = 16
_LONGEST_CYCLE = 1 << 16


class Dataset(FileSources, Grouping, Storing, TfDataAdvice):
    """An immutable description of a sequence of elements.

    Iterating it runs it in this process. A `Loader` runs it on workers, with the same result.
    Every op takes a `name` for errors and profiles. `num_parallel_calls` and `deterministic` are
    accepted where tf.data has them, and have no effect.

    >>> for batch in Dataset.range(5).map(lambda x: x * x).batch(3):
    ...     print(batch)
    [0 1 4]
    [ 9 16]
    """

    def __init__(self, node: Node) -> None:
        if isinstance(node, Node):
            check_after_lanes(node)
        super().__init__(node)

    def _form(self, batched: bool, dense: Any) -> Form | None:
        if dense and not batched:
            raise ValueError("dense has a meaning only with batched=True")
        return form_for(self._node, dense) if batched else None

    # Sources

    @staticmethod
    def range(*args: int, output_type: Any = np.int64, name: str | None = None) -> Dataset:
        """The numbers of Python's `range`, as NumPy scalars.

        >>> print(*Dataset.range(10, 0, -3))
        10 7 4 1
        """
        span = builtins.range(*(arguments.integer("a bound of range", arg) for arg in args))
        dtype = np.dtype(output_type)
        return Dataset(
            Range(start=span.start, step=span.step, count=len(span), dtype=dtype, name=name)
        )

    @staticmethod
    def from_tensors(tensors: Any, name: str | None = None) -> Dataset:
        """One element. Lists of numbers become arrays.

        >>> list(Dataset.from_tensors({"x": [1, 2]}))
        [{'x': array([1, 2])}]
        """
        return Dataset(FromTensors.of(tensors, name))

    @staticmethod
    def from_tensor_slices(tensors: Any, name: str | None = None) -> Dataset:
        """The slices of arrays, tensors or lists along their first axis. Arrays are not copied.

        >>> list(Dataset.from_tensor_slices(([[1, 2], [3, 4]], ["a", "b"])))
        [(array([1, 2]), 'a'), (array([3, 4]), 'b')]
        """
        return Dataset(FromTensorSlices.of(tensors, name))

    @staticmethod
    def from_source(obj: Any, *, seed_globals: bool = False, name: str | None = None) -> Dataset:
        """The items of anything with `__len__` and `__getitem__`, such as a torch dataset.

        Its reads are seeded and copied as the calls of `map` are. `__getitems__` is used if there
        is one, unless it draws from a generator or `seed_globals` is set.

        >>> list(Dataset.from_source("abc"))
        ['a', 'b', 'c']
        """
        return Dataset(FromSource.of(obj, bool(seed_globals), name))

    @staticmethod
    def from_generator(
        factory: Callable[..., Any],
        *,
        args: Sequence[Any] = (),
        output_signature: Any = None,
        name: str | None = None,
    ) -> Dataset:
        """The items of the iterable that `factory(*args)` returns, once per epoch, in one worker.

        A resume, or the death of that worker, calls it again and skips what was delivered, so it
        must give the same items each time. What it draws from `random`, `numpy.random` or torch is
        seeded for the epoch. A factory that hands back a spent generator is an error.
        `output_signature` is accepted and not used.

        >>> list(Dataset.from_generator(lambda: (c * 2 for c in "ab")))
        ['aa', 'bb']
        """
        if isinstance(factory, Iterator):
            raise TypeError("from_generator needs the function, not the generator that it returned")
        fn = arguments.function("factory", factory)
        return Dataset.range(1, name="one call")._then(FromGenerator, name, fn=fn, args=tuple(args))

    @staticmethod
    def list_files(
        patterns: Any,
        shuffle: bool = False,
        seed: int | None = None,
        name: str | None = None,
        *,
        storage_options: Options = None,
    ) -> Dataset:
        """The sorted paths of the files that match one glob or several. No match is an error.

        >>> import json, os
        >>> files = Dataset.list_files(os.path.dirname(json.__file__) + "/*coder.py")
        >>> list(files.map(os.path.basename))
        ['decoder.py', 'encoder.py']
        """
        paths = Dataset(list_files(patterns, storage_options, name or "list_files"))
        return paths.shuffle(seed=seed) if shuffle else paths

    # Combining

    @staticmethod
    def zip(*args: Any, datasets: Any = None, name: str | None = None) -> Dataset:
        """Elements in the structure in which the datasets are given, until the shortest ends.

        >>> letters = Dataset.from_source("ab")
        >>> list(Dataset.zip({"one": letters, "two": letters.repeat()}))
        [{'one': 'a', 'two': 'a'}, {'one': 'b', 'two': 'b'}]
        """
        if bool(args) == (datasets is not None):
            raise TypeError("zip takes datasets either as arguments or as datasets=")
        structure = datasets if not args else args[0] if len(args) == 1 else args
        nodes = _nodes("zip", [leaf for _, leaf in leaves(structure)])
        return Dataset(Zip(inputs=nodes, structure=map_leaves(bool, structure), name=name))

    @staticmethod
    def choose_from_datasets(
        datasets: Sequence[Dataset],
        choice_dataset: Dataset,
        stop_on_empty_dataset: bool = True,
        name: str | None = None,
    ) -> Dataset:
        """For each choice i, the next element of `datasets[i]`.

        Choosing a dataset that has run out ends the result or, if not `stop_on_empty_dataset`,
        uses the choice up and gives nothing.

        >>> words = [Dataset.from_source("ab"), Dataset.from_source("WXYZ")]
        >>> print(*Dataset.choose_from_datasets(words, Dataset.range(2).repeat()))
        a W b X
        """
        nodes = _nodes("choose_from_datasets", datasets)
        (choices,) = _nodes("choice_dataset", [choice_dataset])
        return Dataset(mix_of(nodes, choices, bool(stop_on_empty_dataset), name))

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence[Dataset],
        weights: Sequence[float] | Mapping[int, Sequence[float]] | None = None,
        seed: int | None = None,
        stop_on_empty_dataset: bool = False,
        name: str | None = None,
    ) -> Dataset:
        """A random mix in proportion to `weights`. A dataset of weight 0 is never read.

        `weights` may be a schedule, `{first draw: weights}`. A resume may change it, and append
        datasets, from any draw that the state has not reached.

        >>> both = [Dataset.from_tensors("a").repeat(), Dataset.from_tensors("b").repeat()]
        >>> list(Dataset.sample_from_datasets(both, [3, 1]).take(4096)).count("b")
        1024
        """
        nodes = _nodes("sample_from_datasets", datasets)
        if isinstance(weights, Dataset):
            raise TypeError("weights must be numbers, or a schedule: {first draw: weights}")
        given = [1.0] * len(nodes) if weights is None else weights
        used, choices = scheduled(nodes, given, arguments.seed(seed))
        return Dataset(
            mix_of(used, choices, bool(stop_on_empty_dataset), name or "sample_from_datasets")
        )

    def concatenate(self, dataset: Dataset, name: str | None = None) -> Dataset:
        """This dataset's elements, and then the other's.

        >>> print(*Dataset.range(2).concatenate(Dataset.range(7, 9)))
        0 1 7 8
        """
        return Dataset(Concatenate.of(self._node, _nodes("concatenate", [dataset])[0], name))

    def interleave(
        self,
        map_func: Function,
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Dataset:
        """`flat_map`, taking `block_length` (1) elements in turn from `cycle_length` (16) results.

        >>> print(*Dataset.from_source(["abc", "XY", "12"]).interleave(list, cycle_length=2))
        a X b Y c 1 2
        """
        cycle = _DEFAULT_CYCLE_LENGTH if cycle_length in (None, AUTOTUNE) else cycle_length
        calls = InterleaveCalls(fn=arguments.function("map_func", map_func), name=name)
        cycle = arguments.integer("cycle_length", cycle, least=1, most=_LONGEST_CYCLE)
        block = arguments.integer("block_length", 1 if block_length is None else block_length, 1)
        return self._then(Interleave, None, kernel=calls, cycle_length=cycle, block_length=block)

    # Per element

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
    ) -> Dataset:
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
    ) -> Dataset:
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

    def filter(
        self,
        predicate: Function,
        name: str | None = None,
        *,
        batched: bool = False,
        dense: Any = (),
        ignore_draws: bool = False,
    ) -> Dataset:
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

    def flat_map(self, map_func: Function, name: str | None = None) -> Dataset:
        """The elements of the Dataset or iterable that `map_func` returns for each element.

        >>> list(Dataset.from_source(["a b", "", "c"]).flat_map(str.split))
        ['a', 'b', 'c']
        """
        return self._then(FlatMap, name, fn=arguments.function("map_func", map_func))

    def unbatch(self, name: str | None = None) -> Dataset:
        """The slices of each element along its first axis.

        >>> print(*Dataset.range(5).batch(2).unbatch())
        0 1 2 3 4
        """
        return self._then(Unbatch, name)

    def sleep(self, microseconds: float, name: str | None = None) -> Dataset:
        """The same elements, each after a delay.

        >>> print(*Dataset.range(2).sleep(1000))
        0 1
        """
        return self._then(Sleep, name, microseconds=arguments.amount("microseconds", microseconds))

    def ignore_errors(
        self,
        limit: int | None = None,
        name: str | None = None,
        *,
        replace: bool = False,
        whole_batches: bool = False,
    ) -> Dataset:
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
            return Dataset(
                ReplaceErrors(
                    inputs=(with_record_indexes(self._node),),
                    whole_batches=bool(whole_batches),
                    name=name,
                )
            )
        most = None if limit is None else arguments.integer("limit", limit, least=0)
        return self._then(IgnoreErrors, name, limit=most, whole_batches=bool(whole_batches))

    # Order

    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: int | None = None,
        reshuffle_each_iteration: bool = True,
        name: str | None = None,
    ) -> Dataset:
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
        return Dataset(Shuffle(inputs=(with_record_indexes(self._node),), name=name, **order))

    def shuffle_blocks(
        self, window: int = 8, seed: int | None = None, name: str | None = None
    ) -> Dataset:
        """A file source's blocks in random order, with the rows of `window` blocks at a time mixed.

        It must come straight after the source. It needs no scan, and reads each byte once.

        >>> import json
        >>> lines = Dataset.from_text(json.__file__)
        >>> sorted(lines.shuffle_blocks()) == sorted(lines)
        True
        """
        window = arguments.integer("window", window, least=1, most=_LONGEST_CYCLE)
        return Dataset(shuffle_blocks(self._node, window, arguments.seed(seed), name))

    def repeat(self, count: int | None = None, name: str | None = None) -> Dataset:
        """So many passes, or endless ones for None or -1. Random ops draw anew in each.

        >>> print(*Dataset.range(3).repeat(2))
        0 1 2 0 1 2
        """
        passes = INFINITE if count is None else max(INFINITE, arguments.integer("count", count))
        return Dataset(Repeat.of(self._node, passes, name))

    def take(self, count: int, name: str | None = None) -> Dataset:
        """The first `count` elements, or all for -1.

        >>> print(*Dataset.range(9).take(2))
        0 1
        """
        count = arguments.integer("count", count)
        return self._then(Take, name, stop=None if count < 0 else count)

    def skip(
        self, count: int, name: str | None = None, *, allow_reshuffled: bool = False
    ) -> Dataset:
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

    def split(self, sizes: Sequence[float], seed: int = 0) -> tuple[Dataset, ...]:
        """Disjoint indexed datasets, by counts or fractions. Their members depend on `seed` alone.

        >>> [len(part) for part in Dataset.range(10).split([0.8, 0.2])]
        [8, 2]
        """
        parts = split(with_record_indexes(self._node), sizes, arguments.seed(seed) or 0)
        return tuple(map(Dataset, parts))

    def weighted_sample(
        self,
        weights: Any,
        count: int | None = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> Dataset:
        """`count` draws with replacement, new in each epoch; by default, as many as it has elements.

        >>> list(Dataset.from_source("abc").weighted_sample([0, 1, 0], 2))
        ['b', 'b']
        """
        node = with_record_indexes(self._node)
        return Dataset(WeightedSample.of(node, weights, count, arguments.seed(seed), name))

    def shard(self, num_shards: int, index: int, name: str | None = None) -> Dataset:
        """Every `num_shards`-th element, starting with number `index`.

        >>> print(*Dataset.range(8).shard(3, 1))
        1 4 7
        """
        step = arguments.integer("num_shards", num_shards, least=1)
        return self._then(
            Shard, name, start=arguments.integer("index", index, 0, step - 1), step=step
        )

    def take_while(self, predicate: Function, name: str | None = None) -> Dataset:
        """The elements before the first for which `predicate` is false.

        >>> list(Dataset.from_source([1, 2, 9, 1]).take_while(lambda x: x < 5))
        [1, 2]
        """
        return self._then(TakeWhile, name, fn=arguments.function("predicate", predicate))

    def unique(self, name: str | None = None, *, key: Function | None = None) -> Dataset:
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

    def enumerate(self, start: int = 0, name: str | None = None) -> Dataset:
        """Pairs of a running number and the element.

        >>> list(Dataset.from_source("ab").enumerate(1).map("{}{}".format))
        ['1a', '2b']
        """
        numbers = Range(start=arguments.integer("start", start), count=INFINITE, name="numbers")
        return Dataset(
            Zip(inputs=(numbers, self._node), structure=(0, 1), lead=1, name=name or "enumerate")
        )

    def scan(self, initial_state: Any, scan_func: Function, name: str | None = None) -> Dataset:
        """`map` with a state: `scan_func(state, element)` returns `(state, output)`.

        Each call waits for the last, so keep costly work in a `map` before or after it.

        >>> print(*Dataset.range(1, 5).scan(0, lambda total, x: (total + x, total + x)))
        1 3 6 10
        """
        steps = ScanSteps(fn=arguments.function("scan_func", scan_func), name=name)
        return self._then(Scan, None, kernel=steps, initial=own(initial_state))

    # Other

    def lanes(self, count: int, name: str | None = None) -> Dataset:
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
        return Dataset(node)

    def prefetch(self, buffer_size: int | None = AUTOTUNE, name: str | None = None) -> Dataset:
        """The same dataset: a `Loader` always reads ahead, within its `memory`.

        >>> print(*Dataset.range(2).prefetch(AUTOTUNE))
        0 1
        """
        if buffer_size is not None:
            arguments.integer("buffer_size", buffer_size, least=AUTOTUNE)
        return self

    def explain(self) -> str:
        """Which ops a `Loader` runs in workers, where it cuts splits, and what it replicates.

        >>> print(Dataset.range(100).filter(bool).batch(8).explain())
                     -- splits: index ranges of range (100 in all)
        workers      range  start=0, step=1, count=100
        workers      filter(bool)
                     -- back in order
        coordinator  batch  size=8
        """
        return explain(self._node)

    def apply(self, transformation_func: Callable[[Dataset], Dataset]) -> Dataset:
        """`transformation_func(self)`, so that a function of datasets can stand in a chain.

        >>> print(*Dataset.range(2).apply(lambda dataset: dataset.repeat(2)))
        0 1 0 1
        """
        result = transformation_func(self)
        _nodes("the function given to apply", [result])
        return result

    def reduce(self, initial_state: Any, reduce_func: Function, name: str | None = None) -> Any:
        """The last state, where each element makes it `reduce_func(state, element)`.

        >>> print(Dataset.range(5).reduce(0, lambda total, x: total + x))
        10
        """
        fn = arguments.function("reduce_func", reduce_func)
        if is_endless(self._node):
            raise ValueError("reduce would never end, since the dataset is endless; use take first")
        return functools.reduce(fn, self, initial_state)

    def get_single_element(self, name: str | None = None) -> Any:
        """The element of a dataset that has exactly one.

        >>> Dataset.range(3).batch(3).get_single_element()
        array([0, 1, 2])
        """
        if len(found := list(islice(self, 2))) != 1:
            has = "more than one; use take(1) first" if found else "none"
            raise ValueError(f"get_single_element needs one element, and the dataset has {has}")
        return found[0]

    def as_numpy_iterator(self) -> Iterator[Any]:
        """`iter(self)`, since the elements are NumPy's already.

        >>> print(*Dataset.range(2).as_numpy_iterator())
        0 1
        """
        return iter(self)

    @cached_property
    def element_spec(self) -> Any:
        """The elements' structure, with the `shape` and `dtype` of each leaf.

        After a user's function it is that of the first element, which is made for the purpose.

        >>> Dataset.range(9).batch(4).element_spec
        Spec(shape=(None,), dtype=int64)
        """
        return inline.element_spec(self._node)

    def cardinality(self) -> int:
        """The number of elements: -1 if endless, -2 if that takes running the pipeline.

        >>> Dataset.range(9).batch(4).cardinality()
        3
        """
        return length_of(self._node)

    def __len__(self) -> int:
        return known_length(self._node)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return inline.iterate(self._node)

    def __getitem__(self, index: int) -> Any:
        node = with_record_indexes(self._node)
        if not node.indexed:
            raise TypeError("this dataset is a stream, and has no indices; use skip and take")
        count = MAX_LENGTH if node.cardinality == INFINITE else node.cardinality
        index = arguments.integer("a dataset's index", index)
        if not (0 if node.cardinality == INFINITE else -count) <= index < count:
            raise IndexError(f"index {index} is out of range")
        return inline.element_at(node, index % count)

    def __deepcopy__(self, memo: dict[int, Any]) -> Dataset:
        return self

    def _repr_html_(self) -> str:
        return outline_html(self._node)

    def __repr__(self) -> str:
        return f"<Dataset: {' > '.join(printable(node.label) for node in walk(self._node))}>"


def sleep(microseconds: float) -> Callable[[Dataset], Dataset]:
    """`Dataset.sleep` as a transformation for `apply`.

    >>> print(*Dataset.range(2).apply(sleep(1000)))
    0 1
    """
    arguments.amount("microseconds", microseconds)
    return lambda dataset: dataset.sleep(microseconds)


def _threads(fn: Function, threads: int | None) -> int | None:
    if threads is None:
        return ASYNC_AT_ONCE if arguments.is_async(fn) else None
    return arguments.integer("threads", threads, least=1, most=MOST_THREADS)


def _nodes(what: str, datasets: Any) -> tuple[Node, ...]:
    if isinstance(datasets, Dataset):
        raise TypeError(f"{what} needs a list of datasets, not one Dataset")
    datasets = list(datasets)
    if not datasets:
        raise ValueError(f"{what} needs at least one dataset")
    for dataset in datasets:
        if not isinstance(dataset, Dataset):
            hint = "; group datasets in a tuple or a dict" if what == "zip" else ""
            raise TypeError(f"{what}: expected a Dataset, not {type(dataset).__name__}{hint}")
    return tuple(dataset._node for dataset in datasets)
