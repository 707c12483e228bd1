"""The template: a process with one thread that imports what the job needs, then forks workers.

It is their parent, so it is the one that learns how they ended. It leads their process group, and
takes the whole group along when its own parent has gone.
"""

import faulthandler
import gc
import importlib
import math
import os
import select
import signal
import socket
import tempfile
import time
import traceback
from contextlib import suppress
from functools import partial
from typing import IO, Any, NoReturn

from mploader_workers import system
from mploader_workers.processes import worker
from mploader_workers.processes.membership import Inheritance, run_as_child
from mploader_workers.processes.shared_job import load_shared_job
from mploader_workers.protocol import HEARTBEAT_BYTES
from mploader_workers.transport.link import Link
from mploader_workers.transport.memory import Mapping

_PARENT_CHECK_SECONDS = 0.2
_TRACE_SECONDS = 0.05
_TRACE_SIGNAL = signal.SIGUSR2
_STACK_BYTES = 1 << 14


def main(control: int, parent: int, load: worker.Load | None = None) -> NoReturn:
    """`load` is given if the job was inherited by a fork; otherwise it comes in a message."""
    try:
        _Template(Link(socket.socket(fileno=control)), parent, load).serve()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _end_group() -> NoReturn:
    worker.flush_output()
    os.killpg(0, signal.SIGKILL)
    raise AssertionError


class _Template:
    def __init__(self, link: Link, parent: int, load: worker.Load | None) -> None:
        self._link = link
        self._load, self._parent = load, parent
        self._deadlines: dict[int, float] = {}
        self._pending: list[tuple[Any, list[int]]] = []
        self._children: dict[int, tuple[int, IO[bytes]]] = {}
        self._wakeup = os.pipe()
        for fd in self._wakeup:
            os.set_blocking(fd, False)
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # The socket's end is not enough: a process that the user forked may hold it open.
        signal.signal(signal.SIGALRM, lambda *_: os.getppid() == parent or _end_group())
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.setitimer(signal.ITIMER_REAL, _PARENT_CHECK_SECONDS, _PARENT_CHECK_SECONDS)

    def serve(self) -> None:
        link = self._link
        poller = select.poll()
        poller.register(link, select.POLLIN)
        poller.register(self._wakeup[0], select.POLLIN)
        while not link.ended:
            poller.poll(10 if link.backlog else None)
            link.flush()
            with suppress(BlockingIOError):
                os.read(self._wakeup[0], 4096)
            self._pending = link.receive()
            while self._pending:
                (verb, *arguments), fds = self._pending.pop(0)
                getattr(self, f"_{verb}")(*arguments, *fds)
            self._reap()
        self._quit()

    def _quit(self) -> None:
        while self._deadlines:
            time.sleep(0.001)
            self._reap()
        for pid, _ in self._children.values():
            os.kill(pid, signal.SIGKILL)
        for pid, _ in self._children.values():
            os.waitpid(pid, 0)
        _end_group()

    def _prepare(
        self, inheritance: Inheritance, modules: list[str], sizes: list[int], shared_job: int
    ) -> None:
        inheritance.adopt()
        self._load = partial(load_shared_job, shared_job, sizes)
        for name in modules:
            with suppress(Exception):  # The worker will meet the error again, and report it.
                importlib.import_module(name)

    def _spawn(self, number: int, index: int, sock: int, heartbeat: int) -> None:
        template = os.getpid()
        stack = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        gc.freeze()
        worker.flush_output()
        try:
            pid = os.fork()
        except OSError as error:
            stack.close()
            self._link.send(("died", number, 1, f"fork failed: {error}"))
        else:
            if pid == 0:
                self._become_worker(template, index, sock, heartbeat, stack)
            self._children[number] = pid, stack
        os.close(sock)
        os.close(heartbeat)

    def _become_worker(
        self, template: int, index: int, sock: int, heartbeat: int, stack: IO[bytes]
    ) -> NoReturn:
        status = 1

        def work() -> None:
            nonlocal status
            try:
                faulthandler.enable(stack)
                faulthandler.register(_TRACE_SIGNAL, stack)
                system.keep_freed_memory()
                memory = Mapping(heartbeat, HEARTBEAT_BYTES).bytes()
                os.close(heartbeat)
                assert self._load is not None
                worker.serve(link, self._load, index, memory)
                status = 0
            except BaseException:
                stack.write(traceback.format_exc().encode(errors="replace"))

        try:
            system.die_with_parent()
            if os.getppid() == template:
                self._close_own_files()
                link = Link(socket.socket(fileno=sock))  # Its end would have this process killed.
                run_as_child(work, index, self._parent)
        finally:
            worker.flush_output()
            os._exit(status)

    def _close_own_files(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        self._link.close()
        for fd in [*self._wakeup, *(fd for _, fds in self._pending for fd in fds)]:
            os.close(fd)
        for _, stack in self._children.values():
            stack.close()

    def _kill(self, number: int) -> None:
        if number in self._children:
            os.kill(self._children[number][0], signal.SIGKILL)

    def _retire(self, number: int, seconds: float) -> None:
        if number in self._children:
            self._deadlines[number] = time.monotonic() + seconds

    def _trace(self, number: int) -> None:
        stack = ""
        if number in self._children:
            pid, file = self._children[number]
            os.kill(pid, _TRACE_SIGNAL)
            time.sleep(_TRACE_SECONDS)
            stack = _take_text(file)
        self._link.send(("traced", number, stack))

    def _reap(self) -> None:
        for number, (pid, file) in list(self._children.items()):
            done, status = os.waitpid(pid, os.WNOHANG)
            if not done and time.monotonic() >= self._deadlines.get(number, math.inf):
                self._kill(number)
            elif done:
                del self._children[number]
                self._deadlines.pop(number, None)
                with file:
                    code = os.waitstatus_to_exitcode(status)
                    self._link.send(("died", number, code, _take_text(file)))


def _take_text(file: Any) -> str:
    """What a worker has written to the file that it shares with us, which is emptied."""
    text = os.pread(file.fileno(), _STACK_BYTES, 0).decode(errors="replace")
    file.seek(0)
    file.truncate()
    return text
