"""When the key of a cache on disk is taken, and for how long it holds.

With workers, it is taken when they get their copy of the pipeline, and it holds as long as they last.
Without, the functions see every change at once, so it is taken in each epoch and then guarded.
"""

from dataclasses import field

from mploader.graph.node import Identity, Node, walk
from mploader.graph.numbering import Ops
from mploader.store.keys.bounded_hash import ChangeWatch, held_by
from mploader.store.keys.content_key import content_key, op_keys, unkeyed_nodes
from mploader.store.memory_cache import Cache, Caching


class KeyedCache(Caching):
    earlier_keys: dict[str, str] = field(default_factory=dict)
    """A function that counts its calls, or remembers results, has another key after it has run.
    This leads from that key to the one under which its elements are kept."""

    def current_key(self, ops: Ops) -> str:
        key = content_key(self, ops)
        for node in walk(self.input):
            if isinstance(
                node, Cache
            ):  # Or it would pass old elements off as those of the new key.
                node.prefixes.keep_if_made_by(op_keys(node, ops))
        return self.earlier_keys.get(key, key)


def cache_keys(root: Node, ops: Ops) -> dict[Identity, str]:
    return {n.identity: n.current_key(ops) for n in walk(root) if isinstance(n, KeyedCache)}


class Guard:
    """Tells what the functions before a cache do to their own values from what others do to them."""

    def __init__(self, cache: KeyedCache, ops: Ops) -> None:
        self.key = cache.current_key(ops)
        self._cache, self._ops, self._watch = cache, ops, ChangeWatch()
        self._expected: list[str] | None = self._digest()
        self._keeps_state: bool | None = None
        """If the first calls change nothing, the later ones are spared the checks around them."""

    def _digest(self) -> list[str]:
        return self._watch.digest(map(held_by, unkeyed_nodes(self._cache)))

    def holds(self) -> bool:
        if self._expected is not None and self._expected != self._digest():
            self._expected = None
        return self._expected is not None

    def before_calls(self) -> None:
        if self._keeps_state is not False:
            self.holds()

    def after_calls(self) -> None:
        if self._keeps_state is not False and self._expected is not None:
            before, self._expected = self._expected, self._digest()
            self._keeps_state = self._keeps_state or before != self._expected

    def finish(self) -> None:
        if self._keeps_state and self.holds():
            self._cache.earlier_keys[content_key(self._cache, self._ops)] = self.key
