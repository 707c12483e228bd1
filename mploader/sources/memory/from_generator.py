"""`from_generator`."""

from typing import Any

from mploader.graph.expansion import Expansion
from mploader.graph.node import Traits


class FromGenerator(Expansion):
    """A `flat_map` over a single element, so one worker runs it, and it resumes by skipping."""

    kind = "from_generator"
    numbers_items = True
    # A factory may well have effects, such as draining a queue.
    traits = Traits(expands=True, unbounded=True, may_run_early=False)

    args: tuple[Any, ...] = ()

    def call(self, element: Any) -> Any:
        return self.fn(*self.args)
