"""The two ways to start a template."""

import gc
import os
import signal
import socket
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from typing import Protocol

import psutil

from mploader_workers.processes import template, worker
from mploader_workers.processes.membership import Inheritance, grace_seconds
from mploader_workers.processes.open_files import open_again, open_files
from mploader_workers.processes.shared_job import SharedJob
from mploader_workers.protocol import Job
from mploader_workers.serialization import pickling
from mploader_workers.serialization.job import pickle_job
from mploader_workers.transport.link import Link

# A worker is one compute thread, and has no business with the GPU.
WORKER_ENVIRONMENT = {
    **dict.fromkeys(
        ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS"], "1"
    ),
    **dict.fromkeys(["VECLIB_MAXIMUM_THREADS", "RAYON_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"], "1"),
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
}
# A copy too large for a core's own cache is mostly on its way to another process. Having glibc write
# it past the cache saves reading the destination first. The user's own setting comes later, and wins.
_STREAMING_COPIES = "glibc.cpu.x86_non_temporal_threshold=0x80000"
_BOOTSTRAP = (
    "import sys; _, control, parent, *sys.path[:] = sys.argv; del sys.argv[1:]; "
    "from mploader_workers.processes.template import main; main(int(control), int(parent))"
)
_GRACE_SECONDS = 0.5


def hash_seed() -> dict[str, str]:
    """For new interpreters, so that `hash()` of text and the order of sets are alike in all."""
    chosen = os.environ.get("PYTHONHASHSEED", "")
    return {"PYTHONHASHSEED": chosen if chosen.isdigit() else "0"}


class Template:
    """A running template, seen from its parent."""

    def __init__(self, sock: socket.socket, pid: int, process: object = None) -> None:
        self.link = Link(sock)
        self.pid = pid
        self._process = process

    def has_ended(self) -> bool:
        """Leaves it a zombie, so that its process group's number is not used again yet."""
        try:
            return bool(psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return True

    def close(self, *, gently: bool) -> int:
        """Ends it and its process group, and returns its exit status.

        `gently` lets it collect its workers first, which would otherwise be left to init.
        """
        deadline = time.monotonic() + (_GRACE_SECONDS + grace_seconds() if gently else 0)
        self.link.send(("quit",))
        while not self.link.ended and (left := deadline - time.monotonic()) > 0:
            self.link.wait(left)
            self.link.receive()
        self.link.close()
        for kill in (os.killpg, os.kill):
            with suppress(ProcessLookupError, PermissionError):
                kill(self.pid, signal.SIGKILL)
        if isinstance(self._process, subprocess.Popen):
            return self._process.wait()
        with suppress(ChildProcessError):
            return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return -signal.SIGKILL


class Launcher(Protocol):
    known: frozenset[str]

    def launch(self) -> Template: ...

    def close(self) -> None: ...


class CleanLauncher:
    """Starts a new interpreter, which never runs the user's script, and sends it the job."""

    def __init__(self, job: Job) -> None:
        pickled = pickle_job(job, job.reduce)
        self.known = pickled.known
        self._modules = [type(job).__module__, *pickled.modules]
        self._shared_job = SharedJob(pickled)
        self._descriptors = pickled.descriptors
        self._inheritance = Inheritance.of_this_process()
        self._directory = os.getcwd()
        self._path = [entry for entry in sys.path if isinstance(entry, str)]
        tunables = ":".join(filter(None, [_STREAMING_COPIES, os.environ.get("GLIBC_TUNABLES")]))
        self._environment = os.environ | WORKER_ENVIRONMENT | hash_seed()
        self._environment["GLIBC_TUNABLES"] = tunables

    def launch(self) -> Template:
        ours, theirs = socket.socketpair()
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        arguments = [str(theirs.fileno()), str(os.getpid()), *self._path]
        inherited = [
            theirs.fileno(),
            *self._descriptors,
            *filter(None, [self._inheritance.tracker]),
        ]
        with theirs:
            process = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOTSTRAP, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=inherited,
                cwd=self._directory,
                env=self._environment,
                start_new_session=True,  # Ctrl-C is for the parent alone.
            )
        started = Template(ours, process.pid, process)
        message = ("prepare", self._inheritance, self._modules, self._shared_job.sizes)
        started.link.send(message, [os.dup(self._shared_job.fd)])
        return started

    def close(self) -> None:
        self._shared_job.close()


class ForkLauncher:
    """Forks this process, so that the job need not be pickled."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.known = frozenset(map(pickling.share_class, _unimportable_classes()))
        # The first fork is made by the user's thread, which is sure to hold no lock by chance.
        self._first: Template | None = self._fork()

    def launch(self) -> Template:
        first, self._first = self._first, None
        return first or self._fork()

    def _fork(self) -> Template:
        ours, theirs = socket.socketpair()
        parent, files = os.getpid(), open_files()

        def load() -> tuple[Job, frozenset[str]]:
            open_again(files)
            return self._job, self.known

        worker.flush_output()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # The user asked for a fork.
            pid = os.fork()
        if pid:
            theirs.close()
            return Template(ours, pid)
        try:
            gc.freeze()  # The parent's garbage may have finalizers that are the parent's to run.
            os.setsid()
            ours.close()
            _forget_parent()
            template.main(theirs.detach(), parent, load)
        finally:
            os._exit(1)

    def close(self) -> None:
        if self._first is not None:
            self._first.close(gently=False)


def _forget_parent() -> None:
    import threadpoolctl

    os.environ.update(WORKER_ENVIRONMENT)
    threadpoolctl.threadpool_limits(1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)


def _unimportable_classes() -> list[type]:
    seen: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.pop())
        for cls in subclasses:
            if id(cls) not in seen:
                seen[id(cls)] = cls
                pending.append(cls)
    return [
        cls
        for cls in seen.values()
        if vars(cls).get("__module__") == "__main__" or "<locals>" in cls.__qualname__
    ]
