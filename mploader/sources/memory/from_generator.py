"""`from_generator`."""

import weakref
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from mploader.checkpoint.replay.record import GENERATOR
from mploader.data.elements.sharing import has_other_holders
from mploader.errors import FunctionError
from mploader.functions.collector import iterate
from mploader.functions.expansion import Expansion
from mploader.graph.node import Identity, LaneSharder, Node, Pipeline, Traits


@dataclass
class _LastCall:
    kept_iterator: Any = None
    """What it returned, if the user's code kept that too."""
    gave_items: bool = False


_last_calls = weakref.WeakKeyDictionary[Identity, _LastCall]()


class FromGenerator(Expansion):
    """A `flat_map` over a single element, so one worker runs it, and it resumes by skipping."""

    kind = "from_generator"
    numbers_items, replay_kind = True, GENERATOR
    # A factory may well have effects, such as draining a queue.
    traits = Traits(expands=True, unbounded=True, may_run_early=False)

    args: tuple[Any, ...] = ()

    def in_lanes(self, lanes: LaneSharder) -> Node:
        return lanes.rows(self)

    def call(self, element: Any) -> Any:
        result = self.fn(*self.args)
        if type(result) in (list, tuple) or isinstance(result, Pipeline):
            return result
        last, items = _last_calls.setdefault(self.identity, _LastCall()), [iterate(result)]
        may_rewind = hasattr(result, "seek")
        del result
        if items[0] is last.kept_iterator and not may_rewind:
            raise self._spent("returned the same iterator as before")
        last.kept_iterator = items[0] if has_other_holders(items) else None
        first = list(islice(items[0], 1))
        if last.gave_items and not first:
            raise self._spent("gave items before, and gives none now")
        last.gave_items = bool(first)
        return chain(first, items[0])

    def _spent(self, sign: str) -> FunctionError:
        return FunctionError(
            f"the factory of {self.label} {sign}, so its generator is spent. The factory is called "
            "for each pass, and must make a new generator each time."
        )
