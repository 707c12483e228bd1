"""Workers that die or hang, and parents that do."""

import ctypes
import itertools
import os
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from mploader import Dataset, Loader, WorkerCrashed, WorkerTimeout
from mploader.runtime.delivery.iterator import Delivery
from mploader.runtime.pool import watchdog
from support import eventually, is_running, plain, python, read, script, soak, start_python


def test_two_hundred_kills_change_no_byte(caplog):
    with Loader(soak.pipeline(), 0) as serial:
        known = soak.digest(serial)
    saboteur = soak.Saboteur(1, lambda: loader.stats().elements)
    with Loader(soak.pipeline(), 3) as loader:
        held = list(loader)
        saboteur.start()
        try:
            while saboteur.killed < 200 or not saboteur.faults["template"]:
                loader.set_epoch(0)
                assert soak.digest(list(loader)) == known
        finally:
            saboteur.done.set()
            saboteur.join()
        assert len(loader.worker_pids) == 3
        restarts = loader.stats().restarts
    assert restarts > 100
    assert caplog.text.count("replacing it") >= restarts
    assert soak.digest(held) == known


def once(marker):
    """True for the first process that asks."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def test_deaths_in_the_middle_of_a_write_and_of_start_up(tmp_path):
    class Fuse:
        def __reduce__(self):
            if once(tmp_path / "write"):
                os.kill(os.getpid(), signal.SIGKILL)
            return int, (5,)

    def start(index):
        if once(tmp_path / "start"):
            os.kill(os.getpid(), signal.SIGKILL)

    dataset = Dataset.range(9).map(lambda x: (np.full(99_999, x), Fuse() if x == 5 else x))
    with Loader(dataset, 1, worker_init=start) as loader:
        assert [(array.mean(), x) for array, x in loader] == [(x, x) for x in range(9)]
        assert loader.stats().restarts == 2


def test_a_generator_and_a_scan_survive_their_worker(tmp_path):
    def risky(name, x):
        if x == 9000 and once(tmp_path / name):
            os._exit(1)
        return x

    numbers = Dataset.from_generator(lambda: (risky("generator", x) for x in range(10_000)))
    sums = numbers.scan(0, lambda total, x: (total + risky("scan", x), total))
    assert read(sums, 2) == [x * (x - 1) // 2 for x in range(10_000)]


@pytest.mark.parametrize(
    ("start", "kind", "text"),
    [
        (lambda _: open("/no/such/file"), FileNotFoundError, "/no/such/file"),  # noqa: SIM115
        (
            lambda _: os._exit(3),
            WorkerCrashed,
            "could not start: 3 times in a row it exited with code 3",
        ),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), WorkerCrashed, "could not start.*SIGKILL"),
    ],
)
def test_a_worker_that_can_never_start(start, kind, text):
    with pytest.raises(kind, match=text):
        read(Dataset.range(9).map(int), 2, worker_init=start)


def segfault():
    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("die", "text"),
    [
        (segfault, r"(?s)SIGSEGV in decode, at source element 700.*in segfault"),
        (os.abort, r"(?s)SIGABRT in decode, at source element 700.*in fragile"),
        (lambda: os._exit(9), "exited with code 9 in decode, at source element 700"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL .*element 700.*out of memory"),
    ],
)
def test_an_element_that_always_crashes_is_found(die, text, calls):
    def fragile(x):
        if x == 700:
            calls(x)
            die()
        return x

    got = []
    dataset = Dataset.range(2000).map(fragile, name="decode").filter(bool).ignore_errors()
    with Loader(dataset, 2) as loader:
        elements = iter(loader)
        with pytest.raises(WorkerCrashed, match=text):
            got.extend(elements)
        pytest.raises(WorkerCrashed, next, elements)
    assert got == list(range(1, 700))
    assert len(calls.values) <= 10


@pytest.mark.parametrize(("error", "timeout"), [(WorkerCrashed, None), (WorkerTimeout, 1)])
def test_the_next_epoch_does_not_start_early_after_a_fatal_error(error, timeout, calls):
    def fragile(x):
        if calls(x) == 5:
            time.sleep(600 if timeout else 0)
            os._exit(9)
        return x

    got = []
    with Loader(Dataset.range(6).map(fragile), 1, timeout=timeout) as loader:
        pytest.raises(error, got.extend, loader)
        assert got == [0, 1, 2, 3, 4] and loader.worker_pids
        so_far = calls.values
        time.sleep(0.5)
        assert calls.values == so_far
        assert list(itertools.islice(loader, 5)) == got


def test_a_crash_that_is_never_reached_does_no_harm():
    dataset = Dataset.range(99).map(lambda x: segfault() if x == 7 else x).filter(bool).take(5)
    assert plain(read(dataset, 2)) == [1, 2, 3, 4, 5]


def stuck_at(element, seconds=600):
    def wait_for_ever(x):
        if x == element:
            ctypes.PyDLL(None).sleep(seconds)  # Native, and holding the GIL.
        return x

    return wait_for_ever


def test_a_stuck_element_times_out():
    got = []
    pattern = r"(?s)1 s in map\(wait_for_ever\), at source element 300.*in wait_for_ever"
    dataset = Dataset.range(999).map(stuck_at(300)).batch(7)
    with Loader(dataset, 2, timeout=1) as loader, pytest.raises(WorkerTimeout, match=pattern):
        got.extend(loader)
    assert len(got) == 300 // 7


def test_the_timeout_is_for_one_element_and_not_for_a_batch_or_the_consumer():
    with Loader(Dataset.from_tensors(1).repeat(60).sleep(50_000).batch(30), 1, timeout=1) as loader:
        for _ in loader:
            time.sleep(0.6)
        assert loader.stats().restarts == 0


def test_a_stall_without_a_timeout_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "STALL_WARNING_SECONDS", 0.5)
    nap = lambda x: time.sleep(2 * (x == 3)) or x
    assert read(Dataset.range(5).map(nap, name="napper"), 1) == list(range(5))
    assert "Worker 0" in caplog.text and "in napper, at source element 3" in caplog.text
    assert "in <lambda>" in caplog.text


def test_a_worker_stuck_on_an_abandoned_epoch_is_replaced(tmp_path):
    stuck = stuck_at(1)
    dataset = Dataset.range(9).map(lambda x: stuck(x) if x == 1 and once(tmp_path / "m") else x)
    with Loader(dataset, 1) as loader:
        next(iter(loader))
        eventually((tmp_path / "m").exists)
        assert list(loader) == list(range(9))


BUSY = """
    import ctypes, os, signal, subprocess, sys, time
    from mploader import Dataset, Loader

    def native(x):
        if x >= 2:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            helper = subprocess.Popen(["sleep", "600"])
            print("busy", flush=True)
            ctypes.PyDLL(None).sleep(600)
        return x

    loader = Loader(Dataset.range(9).sleep(20_000).map(native), 2, start_method=sys.argv[1])
    loader.worker_pids
    elements = iter(loader)
"""


def busy_family(tmp_path, method, rest):
    parent = start_python(script(tmp_path, BUSY + rest), method, start_new_session=True)
    assert parent.stdout.readline().startswith("busy")
    return parent, [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_nothing_outlives_a_parent_that_is_killed(tmp_path, method):
    before = set(Path("/dev/shm").glob("*mploader*"))
    parent, family = busy_family(tmp_path, method, "    list(elements)")
    assert len(family) >= 4
    parent.kill()
    eventually(lambda: not any(map(is_running, family)), 2)
    parent.communicate()
    assert set(Path("/dev/shm").glob("*mploader*")) == before


def test_workers_end_even_if_a_fork_of_the_killed_parent_holds_their_sockets(tmp_path):
    rest = (
        "    if not os.fork():\n        sys.stdin.read()\n        os._exit(0)\n    list(elements)"
    )
    parent, _ = busy_family(tmp_path, "forkserver", rest)
    (template,) = [child for child in psutil.Process(parent.pid).children() if child.children()]
    family = [template.pid, *(child.pid for child in template.children(recursive=True))]
    parent.kill()
    eventually(lambda: not any(map(is_running, family)), 2)
    parent.communicate()


def test_ctrl_c_prints_one_traceback(tmp_path):
    parent, family = busy_family(tmp_path, "forkserver", "    list(elements)")
    os.killpg(parent.pid, signal.SIGINT)
    _, errors = parent.communicate(timeout=20)
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    eventually(lambda: not any(map(is_running, family)), 2)


def test_close_returns_although_workers_ignore_sigterm(tmp_path):
    rest = "    input()\n    loader.close()\n    print('closed', flush=True)\n    input()"
    parent, family = busy_family(tmp_path, "forkserver", rest)
    print(file=parent.stdin, flush=True)
    while parent.stdout.readline() != "closed\n":
        assert parent.poll() is None
    eventually(lambda: not any(map(is_running, family)), 2)
    assert parent.communicate("\n")[1] == ""


@pytest.mark.parametrize("workers", [0, 2])
def test_an_interrupted_iterator_can_go_on(workers):
    def interrupt(*_):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGUSR1, interrupt)
    me, marker = os.getpid(), []
    poke = lambda x: x == 5 and not marker and (marker.append(1) or os.kill(me, signal.SIGUSR1))
    got = []
    try:
        with Loader(Dataset.range(9).sleep(50_000).map(lambda x: poke(x) or x), workers) as loader:
            elements = iter(loader)
            pytest.raises(KeyboardInterrupt, got.extend, elements)
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            assert got + list(elements) == list(range(9))
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_an_interrupt_with_a_portion_in_hand_loses_nothing(monkeypatch):
    accept, calls = Delivery._accept, itertools.count()

    def interrupted(self, portion):
        if next(calls) == 2:
            raise KeyboardInterrupt
        accept(self, portion)

    monkeypatch.setattr(Delivery, "_accept", interrupted)
    with Loader(Dataset.range(999).map(int), 2) as loader:
        elements, got = iter(loader), []
        pytest.raises(KeyboardInterrupt, got.extend, elements)
        assert got + list(elements) == list(range(999))


@pytest.mark.parametrize("more", [[], ["--remote"]])
def test_the_soak_script(more, effort):
    output = python(soak.__file__, "--seconds", 2 * effort, *more).stdout
    assert "epochs with the right digest" in output


def test_progress_towards_a_crashing_element_does_not_add_tries(calls):
    """Each new worker gives the slow elements of a turn or two before it comes to that one."""

    def fragile(x):
        if x == 3000:
            calls(x)
            os.abort()
        time.sleep(0.004 * (2900 < x < 3000))
        return x

    with pytest.raises(WorkerCrashed, match="element 3000"):
        read(Dataset.range(4000).map(fragile), 2)
    assert len(calls.values) <= 2 + 3  # Two to go one at a time, and three to be sure.
