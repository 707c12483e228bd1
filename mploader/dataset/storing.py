"""The methods of `Dataset` that keep elements."""

from typing import Any

from typing_extensions import Self

from mploader import arguments
from mploader.graph.node import Pipeline
from mploader.io.remote.file_system import Options
from mploader.store.disk_cache import FileCache
from mploader.store.format.folder import Folder
from mploader.store.load import load
from mploader.store.memory_cache import Cache

COMPRESSIONS = ("zstd", "lz4")
ON_CHANGE = ("refuse", "continue")


class Storing(Pipeline):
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
        """Writes the elements of epoch 0 into a folder, as Arrow files and a manifest.

        Called again after a kill, it goes on. If a function, an argument or the data has changed
        meanwhile, it refuses, unless `on_change` is "continue". It never overwrites a finished store.
        `workers` and `backend` are as for a `Loader`, and `compression` is "zstd" or "lz4".

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Dataset.from_source(["a", "bc"]).map(len).save(folder, workers=0)
        ...     print(*Dataset.load(folder))
        1 2
        """
        # Workers import this module, and have no use for the coordinator.
        from mploader.runtime.pool.autoscaler import chosen_workers
        from mploader.runtime.pool.starting import Settings
        from mploader.store.save import save

        if compression is not None:
            compression = arguments.one_of("compression", compression, COMPRESSIONS)
        settings = Settings(backend=arguments.one_of("backend", backend, ["local", "ray"]))
        save(
            self._node,
            Folder.at(path, storage_options),
            chosen_workers(workers),
            settings,
            compression,
            arguments.one_of("on_change", on_change, ON_CHANGE),
        )

    @classmethod
    def load(
        cls,
        path: Any,
        *,
        storage_options: Options = None,
        name: str | None = None,
        stand_ins: bool = False,
    ) -> Self:
        """The elements that `save` wrote, with their own types. It is indexed.

        Their named tuples and dataclasses must be defined or imported first. With `stand_ins`, one
        that is not gives way to a class with the same name and fields.
        """
        return cls(load(Folder.at(path, storage_options), name, stand_ins))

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
