"""A loader inside a distributed job must be told its rank, unless something else shares the data out."""

import json

import pytest
from torch.utils import data

import mploader.torch
from mploader import Dataset, Error, Loader
from support import python, read, script
from support.ranks import start_ranks

NUMBERS = Dataset.range(8)
ASKS = "not told its rank.* 4 processes.*distributed=True.*world_size=1"


@pytest.fixture
def in_a_job(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")


@pytest.mark.parametrize(
    ("rank", "size"),
    [
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ],
)
def test_under_a_launcher_iter_raises_and_its_advice_works(rank, size, monkeypatch):
    loader = Loader(NUMBERS, 0)
    monkeypatch.setenv(rank, "1")
    monkeypatch.setenv(size, "4")
    for use in [iter, iter, lambda loader: loader.skip(1)]:
        with pytest.raises(Error, match=ASKS):
            use(loader)
    assert read(NUMBERS, 0, distributed=True) == [1, 5]
    assert read(NUMBERS, 0, world_size=1) == list(range(8))


def test_a_job_of_one_process_needs_nothing(monkeypatch):
    for name, value in {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}.items():
        monkeypatch.setenv(name, value)
    assert len(read(NUMBERS, 0)) == 8
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "SLURM_STEP_NUM_TASKS": "4"}.items():
        monkeypatch.setenv(name, value)
    assert len(read(NUMBERS, 0)) == 8


def test_a_pipeline_that_shards_by_rank_needs_nothing(in_a_job):
    assert read(NUMBERS.shard(4, 1).map(int), 0) == [1, 5]
    assert read(NUMBERS.shard(2, 0), 0) == [0, 2, 4, 6]
    for other in [NUMBERS.shard(4, 0), NUMBERS.shard(10, 1), NUMBERS.shard(1, 0)]:
        with pytest.raises(Error, match=ASKS):
            read(other, 0)


def total(_):
    with Loader(NUMBERS, 0) as inner:
        return int(sum(inner))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_inside_another_needs_nothing(workers, in_a_job):
    assert read(NUMBERS.map(total), workers, distributed=True, start_method="fork") == [28, 28]
    for kind in [mploader.torch.DataLoader, data.DataLoader][: 1 + workers]:
        assert list(kind([0], collate_fn=total, num_workers=workers)) == [28]


def test_what_reads_a_whole_dataset_by_design_needs_nothing(in_a_job, tmp_path):
    NUMBERS.save(tmp_path / "store", workers=1)
    assert list(Dataset.load(tmp_path / "store")) == list(NUMBERS)
    with Loader(NUMBERS, 0) as loader:
        loader.share("whole")
        with mploader.connect("whole") as shared:
            assert list(shared) == list(range(8))
    path = script(
        tmp_path, "import mploader\nloader = mploader.Loader(mploader.Dataset.range(8), 0)"
    )
    result = python("-m", "mploader", "run", f"{path}:loader", "--json")
    assert json.loads(result.stdout)["elements"] == 8


JOB = """
    import json, os, sys
    from mploader import Dataset, Error, Loader

    rank, size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
    if sys.argv[1] == "jax":
        import jax
        jax.distributed.initialize(f"127.0.0.1:{os.environ['MASTER_PORT']}", size, rank)
    else:
        import torch.distributed as dist
        dist.init_process_group("gloo", rank=rank, world_size=size)

    def outcome(dataset, **options):
        try:
            return [int(x) for x in Loader(dataset, 0, **options)]
        except Error as error:
            return str(error)

    numbers = Dataset.range(4)
    found = [outcome(numbers), outcome(numbers, world_size=1), outcome(numbers, distributed=True)]
    found.append(outcome(numbers.shuffle(), distributed=True, seed=5))
    found.append(outcome(numbers.shuffle().map(int), distributed=True, seed=rank))
    found.append(outcome(numbers.shuffle(2, seed=rank).map(int).map(int), distributed=True))
    found.append(outcome(numbers.random_map(lambda x, rng: x), distributed=True, seed=rank))
    found.append(outcome(numbers.shard(size, rank), distributed=True))
    Loader(numbers.filter(bool).lanes(2), 0, distributed=True).state_dict(gather=True)  # A barrier.
    print(json.dumps(found))
"""


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_framework_tells_of_the_job_and_of_seeds_that_differ(framework, tmp_path):
    ranks = []
    for output, errors in start_ranks(2, script(tmp_path, JOB), framework):
        assert output.rstrip().endswith("]"), errors
        ranks.append(json.loads(output.splitlines()[-1]))
    unsaid, alone, shared, one_seed, own_seeds, own_op_seeds, no_shuffle, twice = zip(*ranks)
    assert sum("pass world_size=1 instead" in each for each in twice) == 1
    assert all("distributed=True" in text and "world_size=1" in text for text in unsaid)
    assert alone == ([0, 1, 2, 3],) * 2 and shared == no_shuffle == ([0, 2], [1, 3])
    assert sorted(one_seed[0] + one_seed[1]) == [0, 1, 2, 3]
    for outcomes in (own_seeds, own_op_seeds):
        assert sum("Give all ranks the same seeds" in each for each in outcomes) == 1
