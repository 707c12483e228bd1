"""What the workers were given when they started, and whether the program has changed it since."""

from typing import Any

from mploader.graph.node import Identity, Node, walk
from mploader.graph.numbering import Ops
from mploader.runtime.module_variables import ModuleVariables
from mploader.runtime.pool.starting import Settings
from mploader.runtime.worker_program import Program
from mploader.store.cache_keys import cache_keys
from mploader.store.keys.watch import Watch, held_by
from mploader.store.memory_cache import set_cache_keys


class SentValues:
    def __init__(self, root: Node, settings: Settings, ops: Ops) -> None:
        self._root, self._settings, self._ops = root, settings, ops
        self._watch, self._variables = Watch(), ModuleVariables()
        self._digests: list[str] = []
        self._keys: dict[Identity, str] = {}

    def _held(self) -> list[Any]:
        if not self._settings.follows_changes:
            return []
        return [*map(held_by, walk(self._root)), self._settings.worker_init]

    def program(self) -> Program:
        """For workers that start now."""
        settings, self._keys = self._settings, cache_keys(self._root, self._ops)
        set_cache_keys(self._root, self._ops, self._keys)
        held = [] if settings.start_method == "fork" else self._held()
        variables = self._variables.used_by(held, Program.reduce)
        return Program(self._root, settings.worker_init, settings.access, self._keys, variables)

    def note_sent(self) -> None:
        """After the pickling, in which an object may change itself."""
        self._digests = self._watch.digest(self._held())

    def note_no_workers(self) -> None:
        set_cache_keys(self._root, self._ops, {})

    def have_changed(self) -> bool:
        return (
            self._watch.digest(self._held()) != self._digests
            or cache_keys(self._root, self._ops) != self._keys
        )
