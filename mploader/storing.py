"""The methods of `Dataset` that keep elements."""

from typing import Any

from typing_extensions import Self

from mploader import arguments
from mploader.graph.node import Pipeline
from mploader.ops.cache import Cache
from mploader.ops.cache_files import FileCache
from mploader.sources.formats.store.folder import Folder
from mploader.sources.formats.store.source import load
from mploader.sources.remote.file_system import Options

COMPRESSIONS = ("zstd", "lz4")


class Storing(Pipeline):
    def save(
        self,
        path: Any,
        *,
        workers: int | str | None = None,
        backend: str = "local",
        compression: str | None = None,
        storage_options: Options = None,
    ) -> None:
        """Writes the elements of epoch 0 into a folder, as Arrow files and a manifest.

        Called again after a kill, it goes on. It never overwrites a finished store. `workers` and
        `backend` are as for a `Loader`, and `compression` is "zstd" or "lz4".

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Dataset.from_source(["a", "bc"]).map(len).save(folder, workers=0)
        ...     print(*Dataset.load(folder))
        1 2
        """
        # Workers import this module, and have no use for the coordinator.
        from mploader.coordinator.autoscaler import chosen_workers
        from mploader.coordinator.pools import Settings
        from mploader.ranks.store_writing import save

        if compression is not None:
            compression = arguments.one_of("compression", compression, COMPRESSIONS)
        settings = Settings(backend=arguments.one_of("backend", backend, ["local", "ray"]))
        save(
            self._node,
            Folder.at(path, storage_options),
            chosen_workers(workers),
            settings,
            compression,
        )

    @classmethod
    def load(cls, path: Any, *, storage_options: Options = None, name: str | None = None) -> Self:
        """The elements that `save` wrote, with their own types. It is indexed."""
        return cls(load(Folder.at(path, storage_options), name))

    def cache(
        self, filename: Any = None, *, name: str | None = None, storage_options: Options = None
    ) -> Self:
        """Keeps the elements in memory, or in the folder `filename`. Ops before it stay at epoch 0.

        A folder is kept between runs. It cannot tell that a function has changed: delete it then.

        >>> once = Dataset.range(3).random_map(lambda x, rng: rng.random()).cache()
        >>> len(set(once.repeat(5)))
        3
        """
        if filename is None or filename == "":  # As tf.data spells it.
            return self._then(Cache, name)
        return type(self)(FileCache.of(self._node, Folder.at(filename, storage_options), name))
