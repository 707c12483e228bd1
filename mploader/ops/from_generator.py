"""`from_generator`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mploader.ops.flat_map import FlatMap


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FromGenerator(FlatMap):
    """A `flat_map` over a single element, so one worker runs it, and it resumes by skipping."""

    kind = "from_generator"
    numbers_items = True
    may_run_early = False  # A factory may well have effects, such as draining a queue.

    args: tuple[Any, ...] = ()

    def call(self, element: Any) -> Any:
        return self.fn(*self.args)
