"""Long pipelines. Each op calls the one before it, so their length counts against the stack."""

import sys

MOST_OPS_IN_A_ROW = 1000
_FIT_ANYWAY = 40
_FRAMES_PER_OP = 12
_FRAMES_FOR_OTHERS = 1000


class _RecursionLimit:
    def __init__(self) -> None:
        self._users = self._ours = 0

    def make_room(self, depth: int) -> None:
        """Raises Python's recursion limit, if so many ops in a row need that."""
        if depth <= _FIT_ANYWAY:
            return
        limit = sys.getrecursionlimit()
        if limit != self._ours:
            self._users = limit
        if depth > (most := max(MOST_OPS_IN_A_ROW, self._users // 2)):
            raise ValueError(
                f"a pipeline may be at most {most:,} ops deep; "
                "join neighbouring maps or filters into one function"
            )
        self._ours = max(limit, _FRAMES_FOR_OTHERS + _FRAMES_PER_OP * depth)
        sys.setrecursionlimit(self._ours)


make_room = _RecursionLimit().make_room
