"""A run stays at the commit at which it began, on all ranks and through resumes."""

import json
from itertools import chain, islice
from types import SimpleNamespace

import pytest

from mploader import CheckpointError, Dataset, Error, Loader, merge_states
from mploader.checkpoint.trainer_states import take_rules
from mploader.distributed import rank_pipeline
from mploader.plan.rank_sharding import Share
from support import plain, python, script, through_json
from support.hub import jsonl, parquet
from support.ranks import on_rank

JOB = """
    import json, multiprocessing, sys
    from itertools import islice
    import aiohttp, huggingface_hub.hf_api, huggingface_hub.hf_file_system  # Once for all ranks.
    from mploader import Dataset, Loader

    def run(rank, state):
        rows = Dataset.from_hub("job/shards").shuffle_blocks(2).lanes(16)
        options = {"rank": rank, "world_size": 8, "remainder": "keep", "start_method": "fork"}
        with Loader(rows, int(rank == 0), **options) as loader:
            if state:
                loader.load_state_dict(state)
            numbers = [row["n"] for row in islice(loader, None if state else 101)]
            return numbers, loader.state_dict()

    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(8, multiprocessing.get_context("fork")) as ranks:
        print(json.dumps(list(ranks.map(run, range(8), [json.load(sys.stdin)] * 8))))
"""


def shards(count, first=0, rows=2):
    numbers = (range(first + rows * n, first + rows * (n + 1)) for n in range(count))
    return {f"data/{n:04}.jsonl": jsonl({"n": k} for k in own) for n, own in enumerate(numbers)}


def tables(count, first=0, **more):
    numbers = (range(first + 9 * n, first + 9 * (n + 1)) for n in range(count))
    return {
        f"data/{n}.parquet": parquet({"n": own, **more}, row_group_size=4)
        for n, own in enumerate(numbers)
    }


def test_eight_ranks_read_a_thousand_files_and_resume_after_a_new_commit(hub, tmp_path):
    def job(state):
        return json.loads(python(script(tmp_path, JOB), input=json.dumps(state)).stdout)

    commit, hub.page = hub.commit("job/shards", shards(1000)), 100
    hub.limit("api", after=4)
    hub.limit("resolvers", after=200)
    before = job(None)
    hub.commit("job/shards", shards(3, first=9000, rows=5) | {"data/0999.jsonl": None})
    hub.signature += 1
    after = job(merge_states(state for _, state in before))
    # Each commit has ten or eleven pages, and one was refused at first.
    assert hub.calls["api"] <= 24 and hub.calls["limited"] >= 2
    ranks = [first + rest for (first, _), (rest, _) in zip(before, after)]
    assert sorted(chain(*ranks)) == list(range(2000))
    whole = Dataset.from_hub("job/shards", revision=commit).shuffle_blocks(2).lanes(16)
    assert [row["n"] for row, _ in on_rank(whole, 5, 8)[0]] == ranks[5]


def mixed(text, table):
    inputs = [each.shuffle_blocks().repeat() for each in (text(), table())]
    return Dataset.sample_from_datasets(inputs).batch(2).lanes(2).take(30)


PIPELINES = {
    "stream": lambda text, table: text().shuffle(5).repeat(2),
    "indexed": lambda text, table: text().shuffle().batch(2).lanes(2),
    "batches": lambda text, table: table().shuffle_blocks().map(dict, batched=True),
    "by size": lambda text, table: table().batch_by_size(lambda row: 1, 2, window=4),
    "mixture": mixed,
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_resume_goes_on_at_the_commit_of_its_state(name, hub):
    text, table = (f"{kind}/{name.replace(' ', '-')}" for kind in ("text", "table"))

    def loader(workers=0):
        sources = (lambda repo=repo: Dataset.from_hub(repo) for repo in (text, table))
        return Loader(PIPELINES[name](*sources), workers, start_method="fork")

    hub.commit(text, shards(9))
    hub.commit(table, tables(3))
    with loader() as first:
        steps = iter(first)
        list(islice(steps, 3))
        state, traced, rest = through_json(first.state_dict()), first.trace(), plain(list(steps))
        next_epoch = plain(list(first))
    hub.commit(text, shards(20, first=100, rows=3))
    hub.commit(table, tables(5, first=100, added=["x"] * 9))
    with loader(workers=int(name == "mixture")) as resumed:
        # torch.distributed.checkpoint loads the keys of a fresh loader's state.
        assert resumed.state_dict().keys() == state.keys()
        resumed.load_state_dict(state)
        assert resumed.trace() == traced and resumed.state_dict() == state
        assert plain(list(resumed)) == rest and plain(list(resumed)) == next_epoch


def test_trace_and_trainers_go_by_the_commit_of_the_state(hub, tmp_path):
    commit = hub.commit("commits/traced", shards(4))
    state = on_rank(Dataset.from_hub("commits/traced"), 0, 1, limit=3)[1]
    (tmp_path / "state.json").write_text(json.dumps(state))
    hub.commit("commits/traced", shards(9, first=100))
    with Loader(Dataset.from_hub("commits/traced").shuffle(), 0) as loader:
        take_rules(loader, state)
        assert len(loader) == 8
    script(
        tmp_path, "import mploader; rows = mploader.Dataset.from_hub('commits/traced')", "job.py"
    )
    arguments = "-m", "mploader", "trace", "job.py:rows", "--state", "state.json", "--json"
    output = python(*arguments, cwd=tmp_path).stdout
    assert f"@{commit}/data/0001.jsonl" in output and "103" not in output.replace(commit, "")


@pytest.mark.parametrize("cause", ["split", "format", "squashed"])
def test_where_a_run_cannot_be_moved_the_advice_resumes_it(cause, hub):
    def build(revision=None):
        rows = Dataset.from_hub(repo, revision=revision)
        return rows.split([0.8, 0.2])[0] if cause == "split" else rows

    commit = hub.commit(repo := f"commits/{cause}", shards(9))
    steps, state = on_rank(build(), 0, 1)[0], on_rank(build(), 0, 1, limit=3)[1]
    changes = {"split": shards(12), "format": dict.fromkeys(shards(9)) | tables(1), "squashed": {}}
    hub.commit(repo, changes[cause])
    if cause == "squashed":
        del hub.commits[repo, commit]
    with pytest.raises(CheckpointError, match='revision="') as refusal:
        on_rank(build(), 0, 1, state=state)
    advised = str(refusal.value).split('"')[-2]
    assert on_rank(build(advised), 0, 1, state=state)[0] == steps[3:]


def test_ranks_at_different_commits_are_refused(hub, monkeypatch):
    said, datasets = {}, []
    for first in (10, 50):  # Their files have the same sizes.
        hub.commit("commits/raced", shards(4, first))
        datasets.append(Dataset.from_hub("commits/raced").lanes(2))

    def start(rank):
        monkeypatch.setattr(rank_pipeline, "_starts", rank_pipeline.Counter())
        group = SimpleNamespace(rank=rank, size=2, members=(0, 1), first_said=said.setdefault)
        node = datasets[rank]._node.input
        rank_pipeline.RankPipeline(node, 0, Share(rank, 2), group).check_order(False)

    start(0)
    with pytest.raises(Error, match=r"rank 1 has found commits/raced.* at commit.*revision="):
        start(1)
    with pytest.raises(CheckpointError, match="different commits"):
        merge_states(on_rank(each, rank, 2, limit=1)[1] for rank, each in enumerate(datasets))
