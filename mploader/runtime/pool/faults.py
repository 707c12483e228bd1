"""Deciding whether a worker's death was bad luck or the fault of an element, and saying so.

A split whose worker dies is simply opened again. If that worker dies too, the split goes on with
one element to a reply, so that everything before the culprit is delivered. Only repeated deaths at
the same element, with no progress between them, become an error.
"""

import re
import signal

from mploader.errors import WorkerCrashed, WorkerTimeout, not_unpickled
from mploader.graph import Failure
from mploader.graph.failure import RaisedAt, Severity
from mploader.graph.measuring.heartbeat import Activity
from mploader.runtime.task import Task
from mploader.terminal import printable_lines
from mploader_workers.protocol import Died
from mploader_workers.serialization.job import NotUnpickled

_DEATHS = 3
# SIGKILL and SIGTERM mostly come from outside, where they have nothing to do with the element.
_DEATHS_FROM_OUTSIDE = 8
_DEATHS_ANYWHERE = 100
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
    return printable_lines("\n".join(lines[: ours + 1])) or "No Python stack could be recorded."


def judge_start(death: Died, index: int, tries: int) -> None:
    """Raises unless another try at starting this worker may succeed."""
    if death.error is not None:
        serialized, trace = death.error
        try:
            error = serialized.open()
        except Exception:  # It does not unpickle here, so its traceback is reported in its stead.
            error = None
        if isinstance(error, NotUnpickled):
            part, reason = error.args
            raise not_unpickled(part or "the pipeline", reason) from RaisedAt(
                printable_lines(trace)
            )
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            raise WorkerCrashed(
                f"worker {index} could not start: {trace.splitlines()[-1]}"
            ) from RaisedAt(printable_lines(trace))
        raise Failure(error, where=f"while worker {index} was starting", trace=trace).exception()
    if tries >= (_STARTS_FROM_OUTSIDE if _from_outside(death) else _DEATHS):
        raise WorkerCrashed(
            f"worker {index} could not start: {tries} times in a row it {cause(death)}. Check "
            f"worker_init, and what importing your modules does.\n{stack(death.stack)}"
        )


def judge_crash(task: Task, activity: Activity, death: Died) -> Failure | None:
    """The failure with which a split ends, or None if it should be tried again."""
    where = activity.op, activity.element
    here, in_all = task.note_death(where)
    is_again, task.last_crash = task.last_crash == where, where
    limit = _DEATHS_FROM_OUTSIDE if _from_outside(death) else _DEATHS
    if not (task.goes_one_at_a_time and (here >= limit or in_all >= _DEATHS_ANYWHERE)):
        if in_all > 1 or is_again:
            task.go_one_at_a_time()
        return None
    message = f"a worker {cause(death)} {activity}, on each of {in_all} tries."
    if death.status == -signal.SIGKILL and not death.reason:
        guess = "" if death.out_of_memory else " That usually means that it ran out of memory."
        message += f"{guess} Use fewer workers or a smaller `memory`, or leave the element out."
    return Failure(WorkerCrashed(f"{message}\n{stack(death.stack)}"), Severity.FATAL)


def judge_timeout(
    task: Task, activity: Activity, timeout: float | None, dump: str
) -> Failure | None:
    if not task.goes_one_at_a_time:
        task.go_one_at_a_time()
        return None
    message = f"a worker spent more than {timeout:g} s {activity}.\n{stack(dump)}"
    return Failure(WorkerTimeout(message), Severity.FATAL)
