"""`mploader trace`. What ranks really deliver is the measure of what it says."""

import io
import json
import shutil
import sys
import types
import warnings
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import click
import numpy as np
import pytest
import torch
from PIL import Image
from torch.distributed import checkpoint

from cli import spike_scenario
from cli.spike_scenario import SAVED_AT, STEPS
from mploader import CheckpointError, Dataset, Loader, merge_states
from mploader.cli import main
from mploader.torch import DataLoader
from support import by_old_rules, python
from support.ranks import start_ranks
from support.server import Server

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:.*times the work")
PLANTED = "Zq#Xv!Kj%Wy&Bf@Gp$Hm*Nc+Rd=Ls?Ut~Vb^Jx|Qz<Yk>Fw"


@pytest.fixture
def trace(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, on a target and a state that are objects."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("MPLOADER_WORKERS", "0")

    @contextmanager
    def json_output(_):  # The real one redirects the process's output for good.
        yield lambda document: print(json.dumps(document, allow_nan=False))

    monkeypatch.setattr(main, "json_output", json_output)

    def run(target, *arguments, state=None):
        monkeypatch.setitem(sys.modules, "job", types.SimpleNamespace(target=target))
        if not isinstance(state, (str, type(None))):
            Path("state.json").write_text(json.dumps(state))
            state = "state.json"
        flags = [*arguments, *["--state", state] * bool(state)]
        capsys.readouterr()
        main.cli.main(["trace", "job:target", *map(str, flags)], standalone_mode=False)
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run


def values(result):
    """By step and rank. None stands for padding."""
    return {
        (each["skip"], each["rank"]): None
        if each["padding"]
        else sorted(origin["value"] for origin in each["origins"])
        for each in result["elements"]
    }


def ranks_of(dataset, size, steps=0, **options):
    ranks = [Loader(dataset, 0, rank=rank, world_size=size, **options) for rank in range(size)]
    for loader in ranks:
        list(islice(loader, steps))
    return ranks


def delivered(ranks, steps, states=None):
    """As `values`, by a training loop that goes from epoch to epoch."""
    for loader, state in zip(ranks, states or [loader.state_dict() for loader in ranks]):
        loader.load_state_dict(state)
    found, start = {}, 0
    while start < steps.stop:
        epochs = [
            [None if each.padding else sorted(x.tolist()) for x in islice(each, steps.stop - start)]
            for each in ranks
        ]
        for rank, own in enumerate(epochs):
            found |= {(n, rank): batch for n, batch in enumerate(own, start) if n in steps}
        start += max(map(len, epochs))
    return found


def stream(count=200):
    return Dataset.range(count).filter(lambda x: x % 7).shuffle(6)


def endless(lanes):
    return stream(400).repeat().batch(3).lanes(lanes)


@pytest.mark.parametrize(
    ("dataset", "size", "remainder"),
    [
        (Dataset.range(100).shuffle().batch(3), 4, None),
        (Dataset.range(100).batch(3), 4, "pad"),
        (stream(90).batch(2), 4, "drop"),
        (stream(90).batch(2), 4, "keep"),
        (stream().batch(3).lanes(4), 2, "keep"),
        (stream().batch(3).lanes(4), 6, "keep"),
        (endless(8), 4, None),
        (endless(4), 6, None),
        (endless(4).take(41), 2, "drop"),
    ],
)
def test_each_rank_gets_its_own_records_also_in_later_epochs(trace, dataset, size, remainder):
    ranks = ranks_of(dataset, size, 3, seed=5, remainder=remainder)
    states, target = [loader.state_dict() for loader in ranks], Loader(dataset, remainder=remainder)
    expected = delivered(ranks, range(60))
    for state, steps in [(states, range(2, 30)), (merge_states(states), range(57, 59))]:
        result = trace(target, "--json", "--skip", steps.start, "--steps", len(steps), state=state)
        assert list(values(result).items()) == sorted(
            e for e in expected.items() if e[0][0] in steps
        )
        assert (result["world_size"], result["seed"]) == (size, 5)
        assert "seed=5" in result["notes"][0]


def test_a_job_that_resumed_on_other_ranks(trace):
    state = merge_states(loader.state_dict() for loader in ranks_of(endless(8), 2, 3))
    result = trace(endless(8), "--json", "--skip=4", "--world-size=4", state=state)
    assert values(result) == delivered(ranks_of(endless(8), 4), range(4, 5), [state] * 4)
    assert "saved at world size 2" in result["notes"][0]


def test_only_the_lanes_of_the_step_and_of_the_state_s_ranks_are_run(trace, calls):
    def build(note):
        return Dataset.range(8000).filter(note).repeat().batch(3).lanes(8)

    ranks = ranks_of(build(lambda _: True), 2, 4)
    result = trace(
        build(lambda x: calls(x) is not None), "--json", "--skip=6", state=ranks[1].state_dict()
    )
    assert values(result) == {(6, 1): delivered(ranks, range(6, 7))[6, 1]}
    assert "only 1 of the 2 ranks" in result["notes"][0]
    assert {value % 8 for value in calls.values} == {5}


def test_a_checkpoint_of_1024_ranks_on_workers(trace):
    dataset = Dataset.range(9000).filter(lambda x: x % 7).repeat().batch(2).lanes(128)
    whole = Loader(dataset, 0)
    state = whole.state_dict()
    checkpoint.save({"dataloader": state}, checkpoint_id="folder")
    target = Loader(dataset, 2, start_method="fork")
    result = trace(target, "--json", "--skip=1", "--world-size=1024", state="folder")
    own = [batch.tolist() for batch in islice(whole, 1024, 2048)]
    assert values(result) == {(1, rank): each for rank, each in enumerate(own)}


def test_states_of_an_earlier_format_and_of_trainers(trace):
    old = Path(__file__).parents[1] / "compatibility" / "checkpoints" / "indexed"
    with pytest.raises(click.UsageError, match="pass --world-size"):
        trace(endless(4), state=str(old))
    ranks = ranks_of(endless(4), 2)
    states = []
    for loader in ranks:
        loader.load_state_dict = lambda state, own=loader.load_state_dict: own(
            states.append(state) or state
        )
        by_old_rules(loader)
    first, second = states
    expected = delivered(ranks, range(2, 3), [first, second])
    prepared = {"format": 3, "epoch": 0, "stage": "inside"}
    for state in [
        [first, second],
        {"step": 0, "data": [first, second]},
        prepared | {"format": 1, "ranks": [first, second]},
        prepared | {"ranks": json.dumps([{"batches": each} for each in (first, second)])},
    ]:
        assert values(trace(endless(4), "--json", "--skip=2", state=state)) == expected
    with pytest.raises(click.UsageError, match="pass --world-size"):
        trace(endless(4), state=[first, first, second, second])


def test_a_folder_s_states_are_found_by_their_keys_and_no_tensor_is_read(trace):
    train, other = ranks_of(endless(4), 1, 3)[0], Loader(Dataset.range(9), 0)
    model = {"weight": torch.ones(1 << 18)}
    writer = checkpoint.FileSystemWriter("two", single_file_per_rank=False)
    state = {"model": model, "app": {"train.data": train.state_dict()}, "valid": other}
    checkpoint.save(state, storage_writer=writer)
    max(Path("two").glob("*.distcp"), key=lambda path: path.stat().st_size).unlink()
    with pytest.raises(click.UsageError, match=r"2 loaders' states.*'two:app.train.data'"):
        trace(endless(4), state="two")
    result = trace(endless(4), "--json", state="two:app.train.data")
    assert values(result) == delivered([train], range(1))
    for path in Path("two").glob("*.distcp"):
        path.unlink()
    with pytest.raises(CheckpointError, match="cannot read the checkpoint two"):
        trace(endless(4), state="two:valid")
    checkpoint.save({"model": model, "step": 3}, checkpoint_id="none")
    with pytest.raises(click.UsageError, match="holds no loader's state"):
        trace(endless(4), state="none")


def test_what_would_be_a_guess_is_refused(trace):
    indexed, finite = Dataset.range(10), stream().batch(3).lanes(4)
    early, late = (ranks_of(indexed, 2, steps)[0].state_dict() for steps in (1, 2))
    own = ranks_of(finite, 2, 1, remainder="keep")[0].state_dict()
    Path("model.pt").write_bytes(b"\x80\x02")
    for target, flags, state, advice in [
        (lambda: Loader(indexed, distributed=True), [], None, "pass --world-size"),
        (Loader(indexed, world_size=5), [], early, "world size 2, and TARGET has world_size=5"),
        (indexed, [], [early, late], "different steps"),
        (indexed, ["--world-size=4", "--skip=2"], None, "has its remainder="),
        (Dataset.range(11), [], early, "(?s)different pipeline.*as it was then"),
        (finite, ["--skip=99"], own, "depends on all ranks"),
        (finite, ["--world-size=1"], own, "only 2 of the 4 lanes"),
        (indexed, [], early | {"epoch": 1}, "damaged"),
        (indexed, [], DataLoader(range(3)).state_dict(), "call its trace"),
        (indexed, [], "model.pt", "as JSON"),
        (indexed, [], ".", "no .metadata"),
        (indexed, [], "nowhere", "no file or folder"),
    ]:
        with pytest.raises((click.UsageError, CheckpointError), match=advice):
            trace(target, *flags, state=state)
    assert "The dataset is empty" in trace(Dataset.range(0), "--skip=3")


def test_text_stays_text_and_urls_keep_their_secrets(trace, tmp_path):
    text = "[bold]<script>\x1b[2J https://me:hunter2@host/a?token=hunter2\n" + "long " * 999 + "end"
    (tmp_path / "a.jsonl").write_text(json.dumps({"<b>": 1, "text": text}) + "\n")
    Image.new("RGB", (900, 600)).save(file := io.BytesIO(), "jpeg")
    row = {"jpg": file.getvalue(), "chw": np.zeros((3, 8, 8), "f4"), "cut": file.getvalue()[:40]}
    row |= {"chat": [{"role": "user", "content": b"hello"}], "ids": np.array([1, np.nan])}
    with Server(tmp_path) as server:
        documents = Dataset.from_jsonl(f"{server.url}/a.jsonl?sig=hunter2", name="<i>\x1b")
        dataset = Dataset.zip(documents, Dataset.from_source([row]))
        table, result = trace(dataset, "--html=page.html"), trace(dataset, "--json")
    page, (document, picture) = Path("page.html").read_text(), result["elements"][0]["origins"]
    assert not any(
        "hunter2" in each or "\x1b" in each for each in (table, page, json.dumps(result))
    )
    assert "a.jsonl?sig=***       0  text: [bold]<script>\\x1b[2J https://***@host" in table
    assert "&lt;script&gt;" in page and not any(tag in page for tag in ("<script", "<i>", "<b><"))
    assert "long " * 999 + "end" in page and document["value"]["text"].endswith("long end")
    assert (page.count("<img"), page.count("cannot be shown"), page.count(">hello<")) == (2, 1, 1)
    assert picture["value"]["chat"] == [{"role": "user", "content": "hello"}]
    assert picture["value"]["ids"] == [1, "nan"]


def test_a_planted_document_is_found_from_a_checkpoint_and_a_step_and_cured(tmp_path, monkeypatch):
    (tmp_path / "web").mkdir()
    for shard in range(4):
        rows = [
            {"id": 1000 * shard + n, "text": "the cat sat on a mat " * (1 + n % 2)}
            for n in range(160)
        ]
        if shard == 2:
            rows[123]["text"] = PLANTED
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (tmp_path / "web" / f"{shard}.jsonl").write_text(lines)
    monkeypatch.chdir(tmp_path)
    outputs = start_ranks(2, Path(shutil.copy(spike_scenario.__file__, tmp_path / "train.py")))
    assert Path("rank-0.json").exists(), outputs
    logs = [json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(2)]
    losses = np.mean([[loss for loss, _ in log] for log in logs], axis=0)
    skip = int(losses[SAVED_AT:].argmax())

    # The target asks for a GPU and for other ranks, and this machine need have neither.
    command = ["trace", "train.py:loader", "--state=checkpoint", f"--skip={skip}"]
    table = python("-m", "mploader", *command).stdout
    ((rank, _, file, record, *_),) = [
        line.split() for line in table.splitlines() if PLANTED in line
    ]
    assert (file, record) == ("web/2.jsonl", "123")
    found = json.loads(Path(file).read_text().splitlines()[int(record)])
    assert found["text"] == PLANTED

    def has_it(batches):
        return any(PLANTED.encode() in bytes(row) for batch in batches for row in batch)

    def rest(loader, count):
        return [batch["tokens"].tolist() for batch in islice(loader, count)]

    assert has_it([logs[int(rank)][SAVED_AT + skip][1]])
    for rank, log in enumerate(logs):
        share, first_run = {"rank": rank, "world_size": 2}, [batch for _, batch in log[SAVED_AT:]]
        loader = spike_scenario.loader("cpu", **share)
        checkpoint.load(
            state := {"train": {"data": loader.state_dict()}}, checkpoint_id="checkpoint"
        )
        loader.load_state_dict(saved := state["train"]["data"])
        steps = iter(loader)
        before = rest(steps, skip)
        loader.skip(1)
        del first_run[skip]
        assert before + rest(steps, STEPS - SAVED_AT - skip - 1) == first_run
        assert not has_it(first_run)

        blocking = spike_scenario.loader("cpu", found["id"], on_change="continue", **share)
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("always")
            blocking.load_state_dict(saved)
            later = rest(blocking, 3 * STEPS)
        assert len(later) == 3 * STEPS and not has_it(later)
