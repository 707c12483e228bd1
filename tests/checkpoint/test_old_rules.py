"""How a run comes to go by an earlier format's rules, and stays with them.

The rule here is made up, so that its effect is plain. `tests/compatibility/` pins the real ones.
"""

import json
from itertools import islice

import pytest

from mploader import CheckpointError, Dataset, Loader, merge_states
from mploader.plan.rank_sharding import Share
from mploader.runtime.session import Session
from support import by_old_rules, fields_of, script, through_json
from support.ranks import start_ranks
from support.states import lengthen_old_ranges

NEW, OLD = 5, 9


@pytest.fixture(autouse=True)
def made_up_rule(monkeypatch):
    lengthen_old_ranges(monkeypatch, NEW, OLD)


BUILDS = {
    "indexed": lambda n: Dataset.range(n).shuffle().batch(2).map(sum),
    "lanes": lambda n: Dataset.range(n).filter(bool).shuffle(3).lanes(2),
    "choices": lambda n: Dataset.choose_from_datasets(
        [Dataset.range(99)], Dataset.range(n).map(lambda _: 0)
    ),
    "inner": lambda n: Dataset.range(2).interleave(
        lambda _: Dataset.range(1).flat_map(lambda _: Dataset.range(n).shuffle())
    ),
    "cache": lambda n: Dataset.range(n).cache().shuffle(3),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", BUILDS)
def test_the_rules_are_those_of_the_latest_state(name, workers):
    old = Loader(BUILDS[name](OLD), 0)
    expected = [list(old), list(old)]
    with Loader(BUILDS[name](NEW), workers, start_method="fork") as loader:
        new_state, new_epoch = loader.state_dict(), list(loader)
        loader.set_epoch(0)
        assert list(islice(by_old_rules(loader), 2)) == expected[0][:2]
        state = through_json(loader.state_dict())
        assert (state["format"], fields_of(state)["rules"]) == (3, 2)
        loader.load_state_dict(new_state)
        assert list(loader) == new_epoch
        loader.load_state_dict(state)
        assert [list(loader), list(loader)] == [expected[0][2:], expected[1]]
        assert loader.workers == workers


def test_lengths_and_shares_follow_the_rules_and_a_refused_state_changes_nothing():
    loader = Loader(Dataset.range(NEW), 0)
    with pytest.raises(CheckpointError, match="seed=1"):
        loader.load_state_dict(by_old_rules(Loader(Dataset.range(NEW), 0, seed=1)).state_dict())
    assert (len(loader), len(by_old_rules(loader))) == (NEW, OLD)
    assert list(Session.of(loader).for_rank(Share(0, 2, "keep"), None, None)) == [0, 2, 4, 6, 8]


def test_a_cache_on_disk_keeps_the_two_orders_apart(tmp_path):
    dataset = Dataset.range(1).flat_map(lambda _: Dataset.range(NEW)).cache(tmp_path)
    for _ in range(2):
        assert list(Loader(dataset, 0)) == list(range(NEW))
        assert list(by_old_rules(Loader(dataset, 0))) == list(range(OLD))


def test_merged_states_keep_the_rules_and_must_agree_on_them():
    dataset = Dataset.range(8).filter(bool).lanes(2)
    ranks = [Loader(dataset, 0, rank=rank, world_size=2) for rank in range(2)]
    new, old = [each.state_dict() for each in ranks], [by_old_rules(r).state_dict() for r in ranks]
    assert fields_of(merge_states(old))["rules"] == 2
    with pytest.raises(CheckpointError, match="by whose rules"):
        merge_states([old[0], new[1]])
    with pytest.raises(CheckpointError, match="lane 1 is not its own"):
        Loader(dataset, 0).load_state_dict(new[1] | old[0])  # As torch would put them together.


JOB = """
    import json, sys
    import torch.distributed as dist
    from mploader import Dataset, Error, Loader

    dist.init_process_group("gloo")
    rank, (old, new, at_start) = dist.get_rank(), json.loads(sys.argv[1])
    dataset = Dataset.range(40).filter(bool).repeat().lanes(2)

    def refusals(state, peeks=False):
        loader, found = Loader(dataset, 0, distributed=True), [None] * 2
        if peeks:
            next(iter(loader))
        loader.set_epoch(1)
        if state is not None:
            loader.load_state_dict(state)
        try:
            next(iter(loader))
            refused = False
        except Error as error:
            refused = "rules of checkpoint format" in str(error)
        dist.all_gather_object(found, refused)
        return sum(found), loader

    count, loader = refusals(old, peeks=rank == 0)
    assert count == 0 and json.loads(loader.state_dict(gather=True)["position"])["rules"] == 2
    assert refusals([at_start, None][rank])[0] == 1
    assert refusals([old, new][rank])[0] == 1
    dist.destroy_process_group()
    print("done")
"""


def test_ranks_that_disagree_on_the_rules_are_refused(tmp_path):
    dataset = Dataset.range(40).filter(bool).repeat().lanes(2)
    loaders = [by_old_rules(Loader(dataset, 0)), Loader(dataset, 0)]
    for loader in loaders:
        loader.set_epoch(1)
    at_start = loaders[0].state_dict()
    for loader in loaders:
        list(islice(loader, 4))
    states = [*(loader.state_dict() for loader in loaders), at_start]
    for output, errors in start_ranks(2, script(tmp_path, JOB), json.dumps(states)):
        assert output == "done\n", errors
