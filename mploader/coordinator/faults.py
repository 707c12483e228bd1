"""Deciding whether a worker's death was bad luck or the fault of an element, and saying so.

A split whose worker dies is simply opened again. If that worker dies too, the split goes on with
one element to a reply, so that everything before the culprit is delivered. Only repeated deaths at
the same element, with no progress between them, become an error.
"""

from __future__ import annotations

import re
import signal

from mploader.coordinator.work import Work
from mploader.core.errors import WorkerCrashed, WorkerTimeout
from mploader.core.failure import Failure, Origin
from mploader.core.meter import Activity
from mploader.core.pace import CHUNK_ELEMENTS
from mploader_workers.protocol import Died

_CAREFUL_TURNS = 4 * CHUNK_ELEMENTS
_STRIKES = 3
# SIGKILL and SIGTERM mostly come from outside, where they have nothing to do with the element.
_STRIKES_FROM_OUTSIDE = 8
_STRIKES_ANYWHERE = 100
_STARTS_FROM_OUTSIDE = 30
_OUR_FRAME = re.compile(r'File ".*/mploader(_workers)?/[^"]*"')


def _from_outside(death: Died) -> bool:
    return -death.status in (signal.SIGKILL, signal.SIGTERM) and not death.out_of_memory


def cause(death: Died) -> str:
    if death.reason:
        return death.reason
    if death.status >= 0:
        return f"exited with code {death.status}"
    names = {number.value: number.name for number in signal.Signals}
    text = f"was killed by {names.get(-death.status, f'signal {-death.status}')}"
    return f"{text} for lack of memory" if death.out_of_memory else text


def stack(dump: str) -> str:
    """A worker's stack dump, down to where mploader called the user's code."""
    lines = [
        line for line in dump.splitlines() if line and not line.startswith("Extension modules")
    ]
    ours = next((i for i, line in enumerate(lines) if _OUR_FRAME.search(line)), len(lines))
    return "\n".join(lines[: ours + 1]) or "No Python stack could be recorded."


def judge_start(death: Died, index: int, tries: int) -> None:
    """Raises unless another try at starting this worker may succeed."""
    if death.error is not None:
        parcel, trace = death.error
        try:
            error = parcel.open()
        except Exception:
            error = None
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            raise WorkerCrashed(
                f"worker {index} could not start: {trace.splitlines()[-1]}"
            ) from Origin(trace)
        raise Failure(error, f"while worker {index} was starting", trace=trace).exception()
    if tries >= (_STARTS_FROM_OUTSIDE if _from_outside(death) else _STRIKES):
        raise WorkerCrashed(
            f"worker {index} could not start: {tries} times in a row it {cause(death)}. Check "
            f"worker_init, and what importing your modules does.\n{stack(death.stack)}"
        )


def judge_crash(work: Work, activity: Activity, death: Died) -> Failure | None:
    """The failure with which a split ends, or None if it should be tried again."""
    work.strikes.append((activity.op, activity.element))
    strikes = work.strikes.count(work.strikes[-1])
    limit = _STRIKES_FROM_OUTSIDE if _from_outside(death) else _STRIKES
    if not (
        work.split.careful_turns and (strikes >= limit or len(work.strikes) >= _STRIKES_ANYWHERE)
    ):
        if len(work.strikes) > 1:
            _take_care(work)
        return None
    message = f"a worker {cause(death)} {activity}, on each of {len(work.strikes)} tries."
    if death.status == -signal.SIGKILL and not death.reason:
        guess = "" if death.out_of_memory else " That usually means that it ran out of memory."
        message += f"{guess} Use fewer workers or a smaller `memory`, or leave the element out."
    return Failure(WorkerCrashed(f"{message}\n{stack(death.stack)}"), fatal=True)


def judge_timeout(
    work: Work, activity: Activity, timeout: float | None, dump: str
) -> Failure | None:
    if not work.split.careful_turns:
        _take_care(work)
        return None
    message = f"a worker spent more than {timeout:g} s {activity}.\n{stack(dump)}"
    return Failure(WorkerTimeout(message), fatal=True)


def _take_care(work: Work) -> None:
    work.split = work.split._replace(careful_turns=_CAREFUL_TURNS)
