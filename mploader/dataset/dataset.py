"""The class `Dataset`, with the methods that run or describe one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from mploader import arguments
from mploader.checkpoint.old.rules import by_rules, rules_without_state
from mploader.dataset.constructors import Constructors
from mploader.dataset.tfdata_advice import TfDataAdvice
from mploader.dataset.transformations import Function
from mploader.functions.awaiting import awaited
from mploader.graph.node import Node, is_endless, walk
from mploader.io.remote.file_system import Options
from mploader.plan.explain import explain, outline_html
from mploader.plan.lane_sharding import check_after_lanes
from mploader.plan.record_indexing import known_length, length_of, with_record_indexes
from mploader.runtime.delivery import inline
from mploader.store.format.folder import Folder
from mploader.terminal import printable

COMPRESSIONS = ("zstd", "lz4")
ON_CHANGE = ("refuse", "continue")


class Dataset(Constructors, TfDataAdvice):
    """A description of a sequence of elements: a source, followed by a chain of ops.

    Start with a source, such as `Dataset.from_jsonl`, and do not call the class itself. A dataset
    never changes: each op, such as `map` or `batch`, returns a new one.

    A `Loader` runs a dataset on worker processes. You can also iterate over the dataset itself,
    which runs it in this process, and gives the same elements as epoch 0 of a loader with seed 0.

    An *indexed* dataset can make any element on demand, so it supports `dataset[i]` and a full
    `shuffle()`. Any other dataset is a *stream*. `len(dataset)` raises `TypeError` if the dataset
    is endless, or if only running it would tell its length.

    Examples:
        >>> batches = Dataset.range(5).map(lambda x: x * x).batch(3)
        >>> for batch in batches:
        ...     print(batch)
        [0 1 4]
        [ 9 16]
        >>> len(batches), batches[-1]
        (2, array([ 9, 16]))
    """

    def __init__(self, node: Node) -> None:
        if isinstance(node, Node):
            check_after_lanes(node)
        super().__init__(node)

    @property
    def _to_run(self) -> Node:
        return by_rules(rules_without_state(self._node), self._node)

    def save(
        self,
        path: Any,
        *,
        workers: int | str | None = None,
        backend: str = "local",
        compression: str | None = None,
        storage_options: Options = None,
        on_change: str = "refuse",
    ) -> None:
        """Writes the elements into a folder, so that `Dataset.load` can read them in any order.

        Use it to run costly preprocessing only once. The dataset must be finite, and the elements
        are those of epoch 0. If a save is interrupted, call it again to finish it. The folder holds
        Arrow files and a manifest, so this needs the extra `parquet`.

        Args:
            path: A new or empty folder, or that of an unfinished save, as a path or a URL.
            workers: The number of worker processes, 0 to run in this process, or "auto". None reads
                the variable `MPLOADER_WORKERS`, and means "auto" if that is not set.
            backend: "local", or "ray" for workers anywhere in a Ray cluster.
            compression: "zstd", "lz4" or None.
            storage_options: For URLs: options for fsspec's file system, such as credentials or an
                endpoint.
            on_change: What to do if the unfinished save was begun with other functions, arguments
                or data. "refuse" raises an error, and "continue" finishes it anyway.

        Raises:
            StoreExists: If the folder holds a finished store or other files. Nothing is
                overwritten.

        Examples:
            >>> Dataset.from_source(["a", "bc"]).map(len).save("lengths", workers=0)
            >>> print(*Dataset.load("lengths"))
            1 2
        """
        # Workers import this module, and have no use for the coordinator.
        from mploader.runtime.pool.autoscaler import chosen_workers
        from mploader.runtime.pool.starting import Settings
        from mploader.store.save import save

        if compression is not None:
            compression = arguments.one_of("compression", compression, COMPRESSIONS)
        settings = Settings(backend=arguments.one_of("backend", backend, ["local", "ray"]))
        arguments.one_of("on_change", on_change, ON_CHANGE)
        folder = Folder.at(path, storage_options)
        save(self._to_run, folder, chosen_workers(workers), settings, compression, on_change)

    def explain(self) -> str:
        """Returns a text that shows where a `Loader` would run each op.

        An op runs either in the workers or in the coordinator, which is your own process. The text
        also shows how the work is divided between the workers. Each op appears as the call that
        added it, with large values shortened and credentials hidden.

        Examples:
            >>> print(Dataset.range(100).filter(bool).batch(8).explain())
                         -- splits: index ranges of range (100 in all)
            workers      range(100)
            workers      filter(bool)
                         -- back in order
            coordinator  batch(8)
        """
        return explain(self._node)

    def reduce(self, initial_state: Any, reduce_func: Function, name: str | None = None) -> Any:
        """Folds all elements into one value, like `functools.reduce`, and returns that value.

        It runs the dataset in this process. An endless dataset is an error.

        Args:
            initial_state: The value before the first element.
            reduce_func: Takes `(value, element)`, and returns the next value.
            name: Accepted for code written for tf.data, and ignored.

        Examples:
            >>> print(Dataset.range(5).reduce(0, lambda total, x: total + x))
            10
        """
        fn = arguments.function("reduce_func", reduce_func)
        if is_endless(self._node):
            raise ValueError("reduce would never end, since the dataset is endless; use take first")
        return awaited(functools.reduce(fn, self, initial_state))

    def get_single_element(self, name: str | None = None) -> Any:
        """Returns the only element of the dataset. Any other number of elements is an error.

        Args:
            name: Accepted for code written for tf.data, and ignored.

        Examples:
            >>> Dataset.range(3).batch(3).get_single_element()
            array([0, 1, 2])
        """
        if len(found := list(islice(self, 2))) != 1:
            has = "more than one; use take(1) first" if found else "none"
            raise ValueError(f"get_single_element needs one element, and the dataset has {has}")
        return found[0]

    def as_numpy_iterator(self) -> Iterator[Any]:
        """Returns `iter(self)`. It exists so that code written for tf.data runs.

        Examples:
            >>> print(*Dataset.range(2).as_numpy_iterator())
            0 1
        """
        return iter(self)

    @cached_property
    def element_spec(self) -> Any:
        """The structure of an element, with the `shape` and `dtype` of each array or value in it.

        An axis whose size varies is None. If the pipeline calls a function of yours, the first
        element is made in this process, and the spec describes that element.

        Examples:
            >>> Dataset.range(9).batch(4).element_spec
            Spec(shape=(None,), dtype=int64)
        """
        return inline.element_spec(self._node)

    def cardinality(self) -> int:
        """Returns the number of elements: -1 if endless, and -2 if only running it would tell.

        Examples:
            >>> Dataset.range(9).batch(4).cardinality()
            3
        """
        return length_of(self._to_run)

    def __len__(self) -> int:
        """The number of elements. It is a `TypeError` if that is unknown or endless."""
        return known_length(self._to_run)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """Runs epoch 0 with seed 0, in this process."""
        return inline.iterate(self._to_run)

    def __getitem__(self, index: int) -> Any:
        """One element of an indexed dataset. A negative index counts from the end."""
        return inline.element_at(with_record_indexes(self._to_run), index)

    def __deepcopy__(self, memo: dict[int, Any]) -> Dataset:
        return self

    def _repr_html_(self) -> str:
        return outline_html(self._node)

    def __repr__(self) -> str:
        return f"<Dataset: {' > '.join(printable(node.label) for node in walk(self._node))}>"


def sleep(microseconds: float) -> Callable[[Dataset], Dataset]:
    """Returns `Dataset.sleep` in the form that `Dataset.apply` takes, as tf.data has it.

    Args:
        microseconds: The delay, which must be finite and not negative.

    Examples:
        >>> import mploader
        >>> print(*Dataset.range(2).apply(mploader.sleep(1000)))
        0 1
    """
    arguments.amount("microseconds", microseconds)
    return lambda dataset: dataset.sleep(microseconds)
