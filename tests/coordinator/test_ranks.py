"""One global order, shared out among any number of ranks."""

import json
import random
import socket
from itertools import islice

import pytest

from mploader import Dataset, Loader
from support import exact, python, read, script, through_json
from support.battery import random_pipeline


@pytest.mark.parametrize("stream", [False, True])
def test_101_rows_on_4_ranks(stream):
    dataset = Dataset.range(101).filter(lambda _: True) if stream else Dataset.range(101)
    for remainder, stop in [("keep", 101), ("drop", 100)]:
        for rank in range(4):
            with Loader(dataset, 1, rank=rank, world_size=4, remainder=remainder) as loader:
                assert list(loader) == list(range(rank, stop, 4))
                assert stream or len(loader) == len(range(rank, stop, 4))


@pytest.mark.parametrize("seed", range(40))
def test_any_rank_s_state_resumes_at_another_world_size(seed):
    rng = random.Random(seed)
    dataset, _, names = random_pipeline(rng)
    whole, before, after = list(dataset), rng.randint(2, 4), rng.randint(1, 5)
    rank, steps = rng.randrange(before), rng.randint(0, len(whole) // before)
    with Loader(
        dataset, rng.choice([0, 2]), rank=rank, world_size=before, start_method="fork"
    ) as loader:
        assert exact(list(islice(loader, steps))) == exact(whole[rank::before][:steps]), names
        state = through_json(loader.state_dict())
    for rank in range(after):
        with Loader(
            dataset,
            2 * (rank == 0),
            rank=rank,
            world_size=after,
            remainder="keep",
            start_method="fork",
        ) as loader:
            loader.load_state_dict(state)
            assert exact(list(loader)) == exact(whole[steps * before + rank :: after]), names


@pytest.mark.parametrize(
    "then",
    [
        lambda d, f: d.map(f).batch(1),
        lambda d, f: d.filter(lambda _: True).map(f).enumerate().map(lambda i, x: x),
    ],
)
def test_a_rank_runs_only_its_own_elements(then, calls):
    read(then(Dataset.range(30), calls), 0, rank=1, world_size=3)
    assert calls.values == list(range(1, 30, 3))


def test_a_failure_in_the_dropped_remainder_is_not_taken_for_the_end():
    dataset = Dataset.from_generator(lambda: (1 // (4 - i) for i in range(9)))
    for rank in range(2):
        pytest.raises(ZeroDivisionError, read, dataset, 0, rank=rank, world_size=2)


def test_ranks_from_the_environment(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ValueError, match="found no rank"):
        Loader(Dataset.range(6), distributed=True)
    with pytest.raises(ValueError, match="rank must be at most 1"):
        Loader(Dataset.range(6), rank=2, world_size=2)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert read(Dataset.range(6), 0, distributed=True) == [2, 5]


TRAINER = """
    import json, sys
    from pathlib import Path
    import torch
    import torch.distributed as dist
    from mploader import Dataset, Loader

    dist.init_process_group("gloo")
    lines = Dataset.list_files("*.txt").interleave(Dataset.from_text).map(int)
    steps = []
    with Loader(lines.filter(lambda x: x % 3).batch(4), 1, distributed=True) as loader:
        resumed = Path("state").exists()
        if resumed:
            loader.load_state_dict(json.loads(Path("state").read_text()))
        for batch in loader:
            dist.all_reduce(torch.ones(1))
            steps.append(batch.tolist())
            if len(steps) == 5 and dist.get_rank() == 1 and not resumed:
                Path("state").write_text(json.dumps(loader.state_dict()))
    Path(f"rank{dist.get_rank()}").write_text(json.dumps(steps))
    dist.destroy_process_group()
"""


def test_under_torchrun_and_resumed_on_more_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for number, count in enumerate([7, 120, 33]):
        (tmp_path / f"{number}.txt").write_text(
            "\n".join(str(1000 * number + i) for i in range(count))
        )
    lines = Dataset.list_files(tmp_path / "*.txt").interleave(Dataset.from_text).map(int)
    whole = [batch.tolist() for batch in lines.filter(lambda x: x % 3).batch(4)]
    for size, rest in [(2, whole), (3, whole[10:])]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        flags = [f"--nproc-per-node={size}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        python("-m", "torch.distributed.run", *flags, script(tmp_path, TRAINER), cwd=tmp_path)
        for rank in range(size):
            steps = json.loads((tmp_path / f"rank{rank}").read_text())
            assert steps == rest[rank::size][: len(rest) // size]
