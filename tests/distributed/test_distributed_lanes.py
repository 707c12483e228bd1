"""Lanes in real jobs, under torch.distributed and JAX."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from support import script
from support.ranks import start_ranks, torchrun

PRETRAINING = """
    import json, os, signal, sys, zlib
    import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from mploader import Dataset, Loader

    def tokenize(row, rng, rank=os.environ["RANK"], run=os.environ["WORLD_SIZE"]):
        with open(f"tokenised-{run}-{rank}", "a") as log:
            print(rng.integers(1 << 62), file=log)  # Stands for the document in this pass.
        return [zlib.crc32(word.encode()) % 99 + 1 for word in row["text"].split()]

    web = Dataset.from_jsonl("*.jsonl.zst").shuffle_blocks().repeat()
    code = Dataset.from_parquet("*.parquet").shuffle_blocks().repeat()
    mixture = Dataset.sample_from_datasets([web, code], [0.7, 0.3])
    rows = mixture.filter(lambda row: "0" not in row["text"][-1]).random_map(tokenize).pack(32)
    batches = rows.batch(2).lanes(8).take(int(sys.argv[2]))

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(100, 100))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    size, rank = dist.get_world_size(), dist.get_rank()
    with Loader(batches, 1, distributed=True, output="torch") as loader:
        job = {"model": model.module, "loader": loader}
        if os.path.exists("checkpoint"):
            dcp.load(job, checkpoint_id="checkpoint")
        seen = []
        for step, batch in enumerate(loader, 1):
            logits = model(batch["tokens"][:, :-1]).transpose(1, 2)
            torch.nn.functional.cross_entropy(logits, batch["tokens"][:, 1:]).backward()
            optimizer.step(), optimizer.zero_grad()
            seen.append(batch["tokens"].tolist())
            if step == int(sys.argv[1]):
                dcp.save(job, checkpoint_id="checkpoint")
                json.dump(seen, open(f"seen-{size}-{rank}", "w"))
                json.dump(loader.state_dict(gather=True), open(f"state-{size}-{rank}", "w"))
            if step == int(sys.argv[1]) + 2 and rank == size - 1:
                os.kill(os.getpid(), signal.SIGKILL)
    json.dump(seen, open(f"seen-{size}-{rank}", "w"))
"""


def test_pretraining_is_killed_and_resumes_at_4_then_2_then_1_ranks(tmp_path):
    rng = random.Random(0)
    text = lambda: " ".join(str(rng.randrange(999)) for _ in range(rng.randint(1, 40)))
    for shard in range(10):
        lines = "".join(json.dumps({"text": text()}) + "\n" for _ in range(12))
        (tmp_path / f"{shard}.jsonl.zst").write_bytes(zstandard.compress(lines.encode()))
    pq.write_table(pa.table({"text": [text() for _ in range(60)]}), tmp_path / "a.parquet", 20)
    path, got = script(tmp_path, PRETRAINING), []
    load = lambda name: json.loads((tmp_path / name).read_text())
    torchrun(1, path, 999, 120, cwd=tmp_path)
    unbroken = load("seen-1-0")
    for size, saved_at in [(4, 9), (2, 13), (1, 999)]:
        result = torchrun(size, path, saved_at, 120, cwd=tmp_path, check=False)
        assert ("SIGKILL" in result.stderr) == (size > 1), result.stderr
        got += [
            batch
            for step in zip(*(load(f"seen-{size}-{r}") for r in range(size)))
            for batch in step
        ]
        counts = [
            set((tmp_path / f"tokenised-{size}-{r}").read_text().split()) for r in range(size)
        ]
        assert all(counts) and sum(map(len, counts)) == len(set().union(*counts))
    assert got == unbroken and len(got) == 120
    assert load("state-4-0") == load("state-4-3") and "lane 7" in load("state-4-0")


SCENARIOS = """
    import json, os, sys, time, warnings
    from itertools import islice
    from mploader import Dataset, Error, Loader

    rank, size, found = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), {}
    if sys.argv[1] == "jax":
        import jax
        jax.distributed.initialize(f"127.0.0.1:{os.environ['MASTER_PORT']}", size, rank)
    else:
        import torch.distributed as dist
        dist.init_process_group("gloo")

    # Lanes 0 to 5 have 30, 20, 5, 30, 20 and 5 elements.
    uneven = Dataset.range(180).filter(lambda x: x // 6 < [30, 20, 5][x % 3]).map(int).lanes(6)
    steps = lambda loader, limit=None: [[x, loader.padding] for x in islice(loader, limit)]
    for remainder in ["drop", "pad", "keep"]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with Loader(uneven, rank % 2, distributed=True, remainder=remainder) as loader:
                epochs = [steps(loader), steps(loader)]
                loader.set_epoch(1)  # The ranks know where this one ends before they have read it.
                epochs.append(steps(loader))
                first = steps(loader, 14 if remainder == "pad" else 7)
                state = loader.state_dict(gather=True)
            with Loader(uneven, 1, distributed=True, remainder=remainder) as loader:
                loader.load_state_dict(state)
                elements = iter(loader)
                first.append([next(elements), loader.padding])
                loader.resize(0)
                epochs.append(first + [[x, loader.padding] for x in elements])
        found[remainder] = epochs, sum("lanes" in str(each.message) for each in caught)

    # With no choice of remainder. Rank 0 has one element more than the others, or none more.
    kept = lambda numbers: numbers.filter(lambda _: True).map(int).lanes(6)
    for name, dataset in {
        "even": kept(Dataset.range(30)),
        "one over": kept(Dataset.range(31)),
        "one over, shuffled": kept(Dataset.range(31).shuffle()),
        "too few, shuffled": kept(Dataset.range(2).shuffle()),
        "uneven, shuffled": Dataset.range(180).filter(lambda x: x % 3 or x < 90).shuffle(9).lanes(6),
    }.items():
        with Loader(dataset, rank % 2, distributed=True) as loader:
            try:
                found[name] = [len(list(loader)), len(list(loader))]
            except Error as error:
                found[name] = str(error)

    long = Dataset.range(6000).filter(lambda _: True).sleep(100).lanes(6)
    def attempt(name, leave):
        with Loader(long, 1, distributed=True, memory="10kB") as loader:
            count = 0
            try:
                for _ in loader:
                    count += 1
                    if count == 5 and rank == size - 1:
                        break
            except Error as error:
                count = str(error)
            found[name] = count
            leave()

    attempt("closes", lambda: None)
    if sys.argv[1] == "torch":
        attempt("breaks", dist.barrier)
        pair = dist.new_group([0, 1])
        if rank < 2:
            with Loader(Dataset.range(9).filter(bool).map(int).lanes(2), 0, distributed=pair) as loader:
                found["group"] = list(loader)
        attempt("dies", lambda: rank == size - 1 and (print(json.dumps(found), flush=True), os._exit(0)))
    print(json.dumps(found))
"""


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_finite_lanes_end_together_whatever_a_rank_does(framework, tmp_path):
    outputs = start_ranks(3, script(tmp_path, SCENARIOS), framework)
    for rank, (output, errors) in enumerate(outputs):
        assert output.rstrip().endswith("}") and "terminate" not in errors, errors
        found = json.loads(output.splitlines()[-1])
        own = [[x, False] for x in range(rank, 6 * [30, 20, 5][rank], 3)]
        assert found["keep"] == [[own] * 4, 0]
        assert found["drop"] == [[own[:10]] * 4, 0]
        assert found["pad"] == [[own + [[own[-1][0], True]] * (60 - len(own))] * 4, 0]
        assert found["even"] == found["one over, shuffled"] == [10, 10]
        for name in ["one over", "too few, shuffled", "uneven, shuffled"]:
            assert "lanes are uneven" in found[name] and 'remainder="pad"' in found[name]
        if rank < 2:
            assert "has closed its loader" in found["closes"]
        if rank < 2 and framework == "torch":
            assert found["breaks"] == 2000
            assert found["group"] == [[2, 4, 6, 8], [1, 3, 5, 7]][rank]
            assert "cannot agree" in found["dies"]
