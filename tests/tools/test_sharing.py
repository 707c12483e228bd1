"""One iterator, drawn from by several processes."""

import json
import os
import random
import signal
import threading

import numpy as np
import psutil
import pytest

import mploader
from mploader import Dataset, Loader
from mploader_workers.transport.memory import Mapping
from support import eventually, plain, python, script, start_python

CONSUMER = """
import sys, mploader, numpy
elements = mploader.connect(sys.argv[1])
kept = []
for line in sys.stdin:
    kept.append(elements.reset() if line == "reset\\n" else next(elements, -1))
    print(0 if kept[-1] is None else numpy.ravel(kept[-1])[0], flush=True)
"""


def ask(consumer, verb="next"):
    print(verb, file=consumer.stdin, flush=True)
    return json.loads(consumer.stdout.readline())


def nested():
    rows = Dataset.from_tensor_slices([[1, 2], [3, 4], [5, 6]])
    return rows.flat_map(
        lambda row: Dataset.from_tensor_slices(row).flat_map(
            lambda y: Dataset.from_tensors([y]).repeat(y)
        )
    )


def test_processes_that_take_turns_see_the_serial_sequence():
    rng, serial = random.Random(0), [row[0] for row in plain(list(nested()))]
    with Loader(nested(), 2) as loader:
        loader.share("turns")
        with start_python("-c", CONSUMER, "turns") as a, start_python("-c", CONSUMER, "turns") as b:
            for _ in range(3):
                assert [ask(rng.choice([a, b])) for _ in serial] == serial
                assert [ask(a), ask(b), ask(a)] == [-1] * 3
                ask(rng.choice([a, b]), "reset")


@pytest.mark.parametrize("workers", [0, 2])
def test_consumers_that_race_get_each_element_once(workers):
    shares = [[] for _ in range(4)]
    with Loader(Dataset.range(2000).map(int), workers) as loader:
        loader.share("race")
        threads = [
            threading.Thread(target=share.extend, args=[mploader.connect("race")])
            for share in shares
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert all(share == sorted(share) for share in shares)
    assert sorted(x for share in shares for x in share) == list(range(2000))


def test_a_killed_consumer_stalls_nobody_and_pins_nothing():
    def shared_bytes():
        return sum(part.rss for part in psutil.Process().memory_maps() if "memfd" in part.path)

    with Loader(Dataset.range(200).map(lambda i: np.full(1 << 17, i)), 0) as loader:
        loader.share("big")
        before = shared_bytes()
        with start_python("-c", CONSUMER, "big") as victim:
            assert [ask(victim) for _ in range(50)] == list(range(50))
            assert shared_bytes() > before + 40e6
            victim.kill()
        eventually(lambda: shared_bytes() <= before)
        with mploader.connect("big") as elements:
            rest = list(elements)
    assert Mapping.containing(rest[0].ctypes.data) and rest[0].flags.writeable
    assert [(row.min(), row.max()) for row in rest] == [(i, i) for i in range(50, 200)]


def test_errors_reach_one_consumer_with_their_type():
    with Loader(Dataset.range(3).map(lambda x: 2 // (int(x) - 1)), 1) as loader:
        loader.share("errors")
        elements = mploader.connect("errors")
        assert next(elements) == -2
        pytest.raises(ZeroDivisionError, next, elements)
        assert list(elements) == [2]
    with pytest.raises(mploader.Error, match="closed"):
        next(elements)


def test_names_that_are_unknown_or_taken():
    name = "../any text at all " * 20
    with pytest.raises(mploader.Error, match="no loader of yours is shared as"):
        mploader.connect(name)
    for _ in range(2):
        with Loader(nested(), 0) as first, Loader(nested(), 0) as second:
            first.share(name)
            with pytest.raises(mploader.Error, match="is taken"):
                second.share(name)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_serve_and_its_death(tmp_path, ending):
    path = script(tmp_path, "from mploader import Dataset\nnumbers = Dataset.range(9).map(int)")
    with start_python(
        "-m", "mploader", "serve", f"{path}:numbers", "--name=served", "--workers=1"
    ) as server:
        assert "Serving" in server.stdout.readline()
        elements = mploader.connect("served")
        assert next(elements) == 0
        server.send_signal(ending)
        assert server.communicate()[1] == ""
    with pytest.raises(mploader.Error, match="its process has died"):
        next(elements)
    with pytest.raises(mploader.Error, match="no loader"):
        mploader.connect("served")


@pytest.mark.skipif(os.getuid() != 0, reason="needs the right to act as another user")
def test_another_user_cannot_connect():
    source = "import os\nfrom mploader import connect\nos.setuid(65534)\nconnect('mine')"
    with Loader(nested(), 0) as loader:
        loader.share("mine")
        assert "must be a folder of your own" in python("-c", source, check=False).stderr
