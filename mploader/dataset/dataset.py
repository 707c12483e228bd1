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
    """An immutable description of a sequence of elements.

    Iterating it runs it in this process. A `Loader` runs it on workers, with the same result.
    Each method that transforms it returns a new one.

    >>> for batch in Dataset.range(5).map(lambda x: x * x).batch(3):
    ...     print(batch)
    [0 1 4]
    [ 9 16]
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
        """Writes the elements of epoch 0 into a folder, as Arrow files and a manifest, for `load`.

        Called again after a kill, it goes on. The dataset must be finite.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Dataset.from_source(["a", "bc"]).map(len).save(folder, workers=0)
        ...     print(*Dataset.load(folder))
        1 2

        Args:
            path: A new or empty folder, as a path or a URL. A finished store is never overwritten.
            workers: A count, 0 to run in this process, or "auto". None reads `MPLOADER_WORKERS`, and
                means "auto" if that is not set.
            backend: "local", or "ray" for workers anywhere in a Ray cluster.
            compression: "zstd", "lz4" or None.
            storage_options: Passed to fsspec, for URLs.
            on_change: "refuse" does not finish a store that another function, argument or data began.
                "continue" does.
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
        """Which ops a `Loader` runs in workers, where it cuts splits, and what it replicates.

        >>> print(Dataset.range(100).filter(bool).batch(8).explain())
                     -- splits: index ranges of range (100 in all)
        workers      range  start=0, step=1, count=100
        workers      filter(bool)
                     -- back in order
        coordinator  batch  size=8
        """
        return explain(self._node)

    def reduce(self, initial_state: Any, reduce_func: Function, name: str | None = None) -> Any:
        """The last state, from a run in this process. An endless dataset is an error.

        >>> print(Dataset.range(5).reduce(0, lambda total, x: total + x))
        10

        Args:
            initial_state: The state before the first element.
            reduce_func: Takes `(state, element)`, and returns the next state.
            name: Accepted as in tf.data, and without effect.
        """
        fn = arguments.function("reduce_func", reduce_func)
        if is_endless(self._node):
            raise ValueError("reduce would never end, since the dataset is endless; use take first")
        return functools.reduce(fn, self, initial_state)

    def get_single_element(self, name: str | None = None) -> Any:
        """The element of a dataset that has exactly one. Any other number is an error.

        >>> Dataset.range(3).batch(3).get_single_element()
        array([0, 1, 2])

        Args:
            name: Accepted as in tf.data, and without effect.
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
    """`Dataset.sleep` as a transformation for `apply`.

    >>> print(*Dataset.range(2).apply(sleep(1000)))
    0 1

    Args:
        microseconds: The delay, which must be finite and not negative.
    """
    arguments.amount("microseconds", microseconds)
    return lambda dataset: dataset.sleep(microseconds)
