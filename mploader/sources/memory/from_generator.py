"""`from_generator`."""

import weakref
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from mploader.checkpoint.replay.record import GENERATOR
from mploader.data.elements.sharing import has_other_holders
from mploader.errors import CheckpointError, FunctionError
from mploader.functions.collector import iterate
from mploader.functions.expansion import Expansion
from mploader.graph.failure import Failure, Severity
from mploader.graph.node import Identity, LaneSharder, Node, Pipeline, Traits
from mploader.graph.positions import Position


@dataclass
class _LastCall:
    kept_iterator: Any = None
    """What it returned, if the user's code kept that too."""
    gave_items: bool = False


_last_calls = weakref.WeakKeyDictionary[Identity, _LastCall]()


class FromGenerator(Expansion):
    """A `flat_map` over a single element, so one worker runs it, and it resumes by skipping."""

    kind = "from_generator"
    numbers_items = True
    # A factory may well have effects, such as draining a queue.
    traits = Traits(expands=True, unbounded=True, may_run_early=False, runs_once=True)

    args: tuple[Any, ...] = ()
    allow_changed: bool = False

    @property
    def replay_kind(self) -> str | None:
        return None if self.allow_changed else GENERATOR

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

    def _expected(self, inner: Position) -> Any:
        return None if self.allow_changed else super()._expected(inner)

    def _other_items(self) -> Failure:
        return self._changed(
            "other items",
            "To leave some out, filter after it, and not inside it. If it is random by nature, or you "
            "accept that, pass allow_changed=True to from_generator, which then skips by count",
        )

    def _other_dataset(self, how: object) -> Failure:
        return self._changed(f"another dataset ({how})", "Put new ops after it, and not inside it")

    def _changed(self, what: str, advice: str) -> Failure:
        """It is a source, so `on_change="continue"` does not get past this."""
        message = (
            f"the factory of {self.label} gives {what} than when the state was saved, so a resume "
            f"could repeat some items and miss others. Undo the change. {advice}"
        )
        return Failure(CheckpointError(message), Severity.FATAL)

    def _spent(self, sign: str) -> FunctionError:
        return FunctionError(
            f"the factory of {self.label} {sign}, so its generator is spent. The factory is called "
            "for each pass, and must make a new generator each time."
        )
