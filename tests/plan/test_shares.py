"""One global order, shared out among any number of ranks."""

import json
import random
import re
import tracemalloc
import warnings
from itertools import islice

import pytest

from mploader import Dataset, Loader
from support import exact, model, plain, read, script, through_json
from support.battery import OPS, random_pipeline
from support.ranks import on_rank, torchrun


@pytest.mark.parametrize("stream", [False, True])
def test_101_rows_on_4_ranks(stream):
    dataset = Dataset.range(101).filter(lambda _: True) if stream else Dataset.range(101)
    for remainder, stop in [("keep", 101), ("drop", 100)]:
        for rank in range(4):
            with Loader(dataset, 1, rank=rank, world_size=4, remainder=remainder) as loader:
                assert list(loader) == list(range(rank, stop, 4))
                assert stream or len(loader) == len(range(rank, stop, 4))


@pytest.mark.seeds(40)
def test_any_rank_s_state_resumes_at_another_world_size(seed):
    rng = random.Random(seed)
    dataset, _, names = random_pipeline(rng)
    whole, before, after = list(dataset), rng.randint(2, 4), rng.randint(1, 5)
    rank, steps = rng.randrange(before), rng.randint(0, len(whole) // before)
    with Loader(
        dataset,
        rng.choice([0, 2]),
        rank=rank,
        world_size=before,
        remainder="drop",
        start_method="fork",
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
        lambda d, f: d.filter(lambda _: True).map(f).batch(1).batch(1, collate=list),
        lambda d, f: d.filter(lambda _: True).map(f).padded_batch(1).repeat().take(30),
        lambda d, f: d.map(f).ignore_errors(replace=True),
        lambda d, f: d.filter(lambda _: True).map(f).enumerate().map(lambda i, x: x),
    ],
)
def test_a_rank_runs_only_its_own_elements(then, calls):
    read(then(Dataset.range(30), calls), 0, rank=1, world_size=3)
    assert calls.values == list(range(1, 30, 3))


@pytest.mark.seeds(60)
def test_every_remainder_matches_the_model_and_resumes(seed, erratic_sizes):
    rng = random.Random(seed)
    dataset, _, names = random_pipeline(rng)
    for name in rng.choices(
        ["random_map", "batch", "collate", "repeat", "take", "zip"], k=seed % 5
    ):
        dataset = OPS[name](rng)[0](dataset)
    whole, size = plain(list(dataset)), rng.choice([2, 3, 7, 50])
    for remainder in ["drop", "keep", "pad"]:
        rank, workers = rng.randrange(size), rng.choice([0, 0, 2])
        expected = model.rank_share(whole, rank, size, remainder)
        assert on_rank(dataset, rank, size, remainder, workers)[0] == expected, names
        step = rng.choice([max(0, len(expected) - 1), rng.randint(0, len(expected))])
        _, state = on_rank(dataset, rank, size, remainder, limit=step)
        assert on_rank(dataset, rank, size, remainder, workers, state)[0] == expected[step:]


@pytest.mark.parametrize("workers", [0, 1])
def test_padding_is_a_copy_of_what_the_consumer_has_changed(workers):
    with Loader(
        Dataset.range(101).batch(8), workers, rank=3, world_size=4, remainder="pad"
    ) as loader:
        firsts = []
        for batch in loader:
            firsts.append((int(batch[0]), loader.padding))
            batch[:] = -1
        assert firsts == [(24, False), (56, False), (88, False), (88, True)]
        assert len(loader) == 4


def test_an_error_under_a_batch_names_its_op_and_file_on_the_rank_that_has_it(tmp_path):
    (tmp_path / "a.txt").write_text("1\n2\n3\n"), (tmp_path / "b.txt").write_text("x\n5\n6\n7\n8\n")
    dataset = Dataset.from_text(tmp_path / "*.txt").map(int).batch(2)
    assert plain(read(dataset, 1, rank=0, world_size=2)) == [[1, 2], [5, 6]]
    with pytest.raises(ValueError) as caught:
        read(dataset, 1, rank=1, world_size=2)
    assert f"in map(int), at {tmp_path}/b.txt, line 1" in caught.value.__notes__[0]


def test_a_rank_holds_one_element_of_a_round():
    dataset = Dataset.range(10**6).flat_map(lambda _: [bytearray(1 << 20)]).shuffle(1)
    tracemalloc.start()
    try:
        assert len(read(dataset, 0, limit=2, rank=1, world_size=200)) == 2
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("then", "said"),
    [
        (lambda d: d.map(int).batch(2), None),
        (lambda d: d.filter(bool).batch(2).lanes(16), None),
        (lambda d: d.map(int).ignore_errors(replace=True), None),
        (
            lambda d: d.filter(bool).map(int).batch(2),
            r"runs filter\(bool\) on .* 8 times.*lanes\(8\)",
        ),
        (lambda d: d.map(int).ignore_errors(), r"map\(int\).*replace=True"),
        (lambda d: d.filter(bool).lanes(12), r"2 times.*lanes\(8\) or lanes\(16\)"),
    ],
)
def test_repeated_work_is_named_once_with_its_factor_and_remedy(then, said):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with Loader(then(Dataset.range(99)), 0, world_size=8, remainder="keep") as loader:
            assert list(loader) and list(loader)
    assert [bool(re.search(said or "", str(each.message))) for each in caught] == [True] * bool(
        said
    )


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
    with Loader(lines.filter(lambda x: x % 3).batch(4), 1, distributed=True, remainder="drop") as loader:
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


def test_under_torchrun_and_resumed_on_more_ranks(tmp_path):
    for number, count in enumerate([7, 120, 33]):
        (tmp_path / f"{number}.txt").write_text(
            "\n".join(str(1000 * number + i) for i in range(count))
        )
    lines = Dataset.list_files(tmp_path / "*.txt").interleave(Dataset.from_text).map(int)
    whole = [batch.tolist() for batch in lines.filter(lambda x: x % 3).batch(4)]
    for size, rest in [(2, whole), (3, whole[10:])]:
        torchrun(size, script(tmp_path, TRAINER), cwd=tmp_path)
        for rank in range(size):
            steps = json.loads((tmp_path / f"rank{rank}").read_text())
            assert steps == rest[rank::size][: len(rest) // size]
