"""A split as the coordinator tracks it, from its first turn to its last reply."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mploader.graph.kernel import peel
from mploader.graph.measuring.chunk_sizing import CHUNK_ELEMENTS, ChunkSizer
from mploader.graph.positions import LazyPosition
from mploader.runtime.worker_program import Reply, Split

_UNSEEN_REPLY_BYTES = 32 << 20
_TURNS_ONE_AT_A_TIME = 4 * CHUNK_ELEMENTS


@dataclass(eq=False)
class Stage:
    """One exchange of the plan. Its tasks share a window and a part of the memory budget."""

    expands: Sequence[bool] = ()
    """For each of its kernels, whether it has an inner position."""
    runs_once: bool = False
    """Whether opening one of its splits again would call a generator a second time."""
    on_demand: bool = False
    """Whether its tasks are lanes: long-lived, shared out evenly, and idle until they are asked."""
    in_order: bool = False
    """Whether each of its tasks is read to its end before the next, as opposed to side by side."""
    has_threads: bool = False
    """Whether a task's work goes on between its turns. Two then share a worker, to keep its threads busy."""
    least_seconds: float = 0.0
    """How long a split may take, even if turns are shorter."""
    holds_blocks: bool = False
    """Whether an open task takes so much memory that a worker should have only one."""
    sizer: ChunkSizer = field(default_factory=ChunkSizer)
    reply_bytes: int = _UNSEEN_REPLY_BYTES

    # The rest is the scheduler's account of it.
    window: int = 0
    """How many turns may be under way or unread. It widens when it is what keeps workers idle."""
    turns: int = 0
    unread: int = 0
    held_bytes: int = 0
    unstarted: int = 0
    awaited: int = 0
    waited: float = 0.0
    """For how long some task of it has been awaited."""
    tasks: int = 0

    def note_reply(self, size: int) -> None:
        unseen = self.reply_bytes == _UNSEEN_REPLY_BYTES
        self.reply_bytes = size if unseen else max(size, self.reply_bytes * 3 // 4)

    def forget_costs(self) -> None:
        self.sizer = ChunkSizer()


@dataclass(eq=False)
class Task:
    """A split of `rows` rows, and how far it has come."""

    stage: Stage
    split: Split
    rows: int = 1
    input_bytes: int = 0
    home: int | None = None
    """The index of the only worker that may run it."""
    number: int = field(default_factory=itertools.count(1).__next__)
    _seconds: float = 0.0
    _bytes: int = 0
    _latest: LazyPosition | None = None
    _deaths: list[object] = field(default_factory=list)
    last_crash: object = None
    """The op and element at which a worker last died on it. Progress does not clear that."""

    # The rest is the scheduler's account of it.
    results: deque[tuple[Any, int]] = field(default_factory=deque)
    worker: int | None = None
    turns: int = 0
    streaming: bool = False
    finished: bool = False
    awaited: bool = False
    awaited_since: int = 0
    """Its number in the order in which tasks came to be awaited."""
    in_use: bool = False
    """Whether its results are being read, as opposed to made for later."""
    straggled_seconds: float = 0.0
    """How long the consumer has waited for it while other workers had nothing to do."""

    @property
    def ahead(self) -> int:
        return self.turns + len(self.results)

    def remainder(self) -> Split:
        """The split from after the last element received, for whichever worker opens it next."""
        if self._latest is not None:
            start, inners = peel(self.stage.expands, self._latest())
            self.split, self._latest = self.split._replace(start=start, inners=inners), None
        return self.split

    def note_reply(self, reply: Reply, size: int, seconds: float) -> bool:
        """Returns whether that was its last."""
        split = self.split
        self._seconds += seconds
        self._bytes += size
        if split.single_turns:
            self.split = split._replace(single_turns=split.single_turns - 1)
        if len(reply.chunk):
            self._latest = reply.chunk.end()
            self._deaths.clear()
        if last := reply.finished or reply.is_fatal:
            most = max(split.turn_seconds, self.stage.least_seconds)
            nbytes = max(self._bytes, self.input_bytes)
            self.stage.sizer.record(self.rows, self._seconds, nbytes, split.wanted_bytes, most)
        return last

    def note_death(self, where: object) -> tuple[int, int]:
        """How many workers have died on it since it last made progress: `where`, and in all."""
        self._deaths.append(where)
        return self._deaths.count(where), len(self._deaths)

    @property
    def goes_one_at_a_time(self) -> bool:
        return self.split.single_turns > 0

    def go_one_at_a_time(self) -> None:
        self.split = self.split._replace(single_turns=_TURNS_ONE_AT_A_TIME)
