"""Watching and resizing the loaders of a running job. Requests and answers are lines of JSON."""

import json
import logging
import os
import socket
import threading
from contextlib import suppress
from typing import Any

from mploader.errors import Error
from mploader.runtime.engine import Engine
from mploader.runtime.interrupts import interrupts_deferred
from mploader.runtime.pool.autoscaler import parse_workers
from mploader.tools.profiling.stats import take_stats
from mploader.tools.sharing import sockets

log = logging.getLogger("mploader")

_LONGEST_REQUEST = 4096
_ANSWER_SECONDS = 20
UNSEEN = ", or it was started with MPLOADER_CONTROL=0"


class _RunningLoaders:
    """This process's running loaders. It listens only while there are some."""

    def __init__(self) -> None:
        self._engines: list[Engine] = []
        self._listener: sockets.Listener | None = None
        self._lock = threading.RLock()

    def add(self, engine: Engine) -> None:
        with self._lock:
            if engine in self._engines or os.environ.get("MPLOADER_CONTROL") == "0":
                return
            self._engines.append(engine)
            engine.on_close.append(lambda: self._remove(engine))
            try:
                if self._listener is None:
                    job_pids()  # Sweeps away what killed jobs have left.
                    with interrupts_deferred():
                        self._listener = sockets.Listener(f"job-{os.getpid()}", self._serve)
            except (OSError, Error) as error:
                log.info("`mploader top` cannot see this process: %s", error)

    def _remove(self, engine: Engine) -> None:
        with self._lock:
            self._engines = [other for other in self._engines if other is not engine]
            if not self._engines and self._listener is not None:
                self._listener.close()
                self._listener = None

    def _serve(self, sock: socket.socket) -> None:
        sock.settimeout(_ANSWER_SECONDS)
        with suppress(OSError), sock, sock.makefile("rb") as lines:
            if line := lines.readline(_LONGEST_REQUEST):
                try:
                    answer: dict[str, Any] = {"loaders": self._answer(json.loads(line))}
                except Exception as error:
                    answer = {"error": str(error)}
                sock.sendall(
                    json.dumps(answer).encode() + b"\n", getattr(socket, "MSG_NOSIGNAL", 0)
                )

    def _answer(self, request: dict[str, Any]) -> list[dict[str, Any]]:
        engines = [e for e in self._engines if request.get("name") in (None, e.settings.name)]
        if "resize" in request:
            for engine in engines:  # All of them, or none.
                engine.check_resizable()
            for engine in engines:
                engine.resize(parse_workers(request["resize"], "the worker count"))
        return [
            take_stats(engine).to_dict() | {"id": id(engine), "auto": engine.size.is_auto}
            for engine in engines
        ]


_running = _RunningLoaders()
os.register_at_fork(after_in_child=_running.__init__)  # type: ignore[misc]
announce = _running.add


def job_pids() -> list[int]:
    return sorted(int(name.removeprefix("job-")) for name in sockets.live_names("job-[0-9]*"))


def ask(pid: int, **request: Any) -> list[dict[str, Any]]:
    """The statistics of a job's loaders, or of those with a `name`, after any `resize`."""
    gone = Error(f"process {pid} has no running loader{UNSEEN}; `mploader top` lists the others")
    try:
        if (sock := sockets.connect(f"job-{pid}")) is None:
            raise gone
        sock.settimeout(_ANSWER_SECONDS)
        with sock, sock.makefile("rb") as lines:
            sock.sendall(json.dumps(request).encode() + b"\n")
            answer = json.loads(lines.readline())
    except TimeoutError:
        raise Error(
            f"process {pid} does not answer; it is stopped, or native code holds its GIL"
        ) from None
    except (OSError, ValueError):
        raise gone from None
    if "error" in answer:
        raise Error(answer["error"])
    loaders: list[dict[str, Any]] = answer["loaders"]
    return loaders
