"""The commands, as a user types them."""

import json
import os
import stat
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mploader import Dataset
from support import eventually, python, script, start_python
from support.server import Server

PIPELINES = """
    import os, time
    from mploader import Dataset, Loader
    print("a stray print")
    NAME = "[bold]<script>x</script>\\x1b[2J"

    def spin(x):
        end = time.process_time() + 0.003
        while time.process_time() < end:
            pass
        return x

    def nap(x):
        time.sleep(float(os.environ.get("NAP", 0.005)))
        return x

    def slow_down(index):
        os.environ["NAP"] = "0.02" if index == 1 else "0.005"

    finite = Dataset.range(200).shuffle().map(lambda x: print(x) or x, name=NAME).batch(10)
    waiting = Dataset.range(9).repeat().map(int).map(nap, name=NAME).batch(2)
    spinning = Dataset.range(99).map(spin).map(int)
    lopsided = lambda: Loader(Dataset.range(999).map(nap), worker_init=slow_down)
    broken = Dataset.range(3).map(lambda x: 1 / int(x))
    empty = Dataset.range(0)
    number = 5
    stream = Dataset.range(64).filter(lambda x: x % 9).batch(2)
    in_lanes = stream.lanes(8)
    cheap = Dataset.range(9999).filter(lambda x: x % 9 or str(x), name="odd").batch(64)
    padded = Dataset.range(999).map(lambda x: [1] * (1 + x % 50)).padded_batch(50)

    def large():
        import numpy as np
        image = np.ones(1 << 22, np.uint8)
        return Dataset.range(999).map(lambda _: image)

    def buffered():
        return Dataset.range(10**9).filter(lambda x: x >= 0, batched=True).shuffle(9999).batch(999)

    def remote():
        return Dataset.from_text(os.environ["URL"]).shuffle().batch(4)

    def dropin():
        from mploader.torch import DataLoader
        return DataLoader(range(50), 5, shuffle=True, collate_fn=nap)
"""


@pytest.fixture
def mploader(tmp_path):
    script(tmp_path, PIPELINES, "job.py")
    return lambda *arguments, **options: python(
        "-m", "mploader", *arguments, cwd=tmp_path, **options
    )


def test_demo(mploader):
    lines = mploader("demo").stdout.splitlines()
    assert lines[-1] == "The digest is the same with and without workers."
    assert max(map(len, lines)) <= 80


def test_world_size_runs_and_explains_the_first_rank(mploader):
    explained = mploader("explain", "job.py:stream", "--world-size", 4).stdout
    assert "4 times the work" in explained and ".lanes(4)" in explained
    explained = mploader("explain", "job.py:in_lanes", "--world-size", 4).stdout
    assert "2 of 8 on this rank" in explained and "times the work" not in explained
    for name, steps in [("stream", 7), ("in_lanes", 8)]:
        ran = mploader("run", f"job.py:{name}", "--world-size=4", "--workers=1", "--json").stdout
        assert json.loads(ran)["elements"] == steps


def test_run_prints_one_json_document_with_a_digest_that_ignores_the_count(mploader):
    one, three = (
        json.loads(mploader("run", "job.py:finite", "--workers", n, "--epochs=2", "--json").stdout)
        for n in (0, 3)
    )
    assert one["digest"] == three["digest"]
    assert three["elements"] == sum(worker["elements"] for worker in three["workers"]) == 40
    assert len({worker["pid"] for worker in three["workers"]}) == 3
    assert all(0 <= worker["busy_fraction"] <= 1 for worker in three["workers"])
    assert json.loads(mploader("run", "job:waiting", "--limit=5", "--json").stdout)["elements"] == 5


@pytest.mark.parametrize(
    "command", [["run", "--limit=9"], ["explain"], ["profile", "--workers=0,2", "--seconds=0.2"]]
)
def test_names_stay_text_in_the_terminal(mploader, command):
    output = mploader(*command, "job.py:waiting").stdout
    assert "[bold]<script>x</script>\\x1b[2J" in output and "\x1b" not in output
    assert max(map(len, output.splitlines())) <= 80


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["run", "nope.py:x"], "no file nope.py"),
        (["run", "nope:x"], "no module nope"),
        (["run", "job.py"], "job.py:dataset"),
        (["run", "job.py:nope"], "try job.py:finite"),
        (["run", "job.py:number"], "name a Dataset"),
        (["run", "job.py:nap"], "without arguments"),
        (["run", "nope.jsonl"], "no file matches"),
        (["run", "nope.xyz"], "ending in .txt"),
        (["run", "job.py:finite", "--workers", "-1"], "from 0 to 1024"),
        (["run", "job.py:finite", "--wrokers", "1"], "--workers"),
        (["profile", "job.py:finite", "--workers", "1,x"], "from 0 to 1024"),
        (["profile", "job.py:finite", "--step-ms", "-1"], "not negative"),
        (["profile", "job.py:finite", "--html", "no/such/page"], "cannot write"),
        (["profile", "job.py:empty"], "no elements"),
        (["exec", "--workers", "2", "--", "no-such-program"], "cannot run"),
        (["top"], "no loader"),
        (["resize", "1", "2"], "mploader top"),
        (["frobnicate"], "--help"),
    ],
)
def test_a_mistake_gets_one_line(mploader, arguments, advice):
    result = mploader(*arguments, check=False)
    assert result.returncode and len(result.stderr.splitlines()) == 1
    assert advice in result.stderr


def test_an_error_in_the_user_s_code_gets_its_traceback(mploader, tmp_path):
    script(tmp_path, "import nothing_by_this_name", "bad.py")
    for target, text in [
        ("job.py:broken", "1 / int(x)"),
        ("bad.py:x", "import nothing"),
        ("bad:x", "import nothing"),
    ]:
        result = mploader("run", target, "--workers=1", check=False)
        assert result.returncode and "Traceback" in result.stderr and text in result.stderr


def test_exec_sets_the_count_and_passes_on_the_rest(mploader):
    result = mploader(
        "exec",
        "--workers=3",
        "--",
        "sh",
        "-c",
        'echo "$MPLOADER_WORKERS $0"; exit 7',
        "$HOME --x",
        check=False,
    )
    assert (result.stdout, result.returncode) == ("3 $HOME --x\n", 7)


def profile(mploader, name, *more):
    return json.loads(
        mploader("profile", f"job.py:{name}", "--json", "--seconds=0.7", *more).stdout
    )


def test_profile_finds_a_planted_delay_and_writes_its_files(mploader, tmp_path):
    result = profile(mploader, "waiting", "--workers=0,1,4", "--html=page", "--trace=trace")
    assert result["bottleneck"].startswith("[bold]")
    assert (result["bound_by"], result["recommended_workers"], len(result["runs"])) == (
        "waiting",
        4,
        3,
    )
    page = (tmp_path / "page").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "http" not in page
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert len({event["tid"] for event in events if event["ph"] == "X" and event["pid"] == 3}) == 5


def test_profile_tells_a_slow_worker_and_a_slow_consumer(mploader):
    assert [
        each["index"] for each in profile(mploader, "lopsided", "--workers=3")["slow_workers"]
    ] == [1]
    result = profile(mploader, "waiting", "--workers=0,1,2", "--step-ms=50")
    assert (result["bound_by"], result["bottleneck"][:6]) == ("consumer", "[bold]")
    assert profile(mploader, "spinning", "--workers=1")["bottleneck"] == "map(spin)"


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("cheap", ["odd is called for each row", "batched=True", "On 8 ranks", "lanes(8)"]),
        ("buffered", ["shuffle() without a size straight after range", "its own shuffle buffer"]),
        ("padded", ["padded_batch gives is padding", "batch_by_size", "batches a second"]),
        ("waiting", ["threads=64", "ms a sample"]),
        ("large", ["Sending results takes", "elements a second"]),
        ("dropin", ["DataLoader(range)", "ms a batch", "Bound by waiting"]),
    ],
)
def test_profile_names_the_cure(mploader, name, phrases):
    verdict = " ".join(profile(mploader, name, "--workers=0,1")["verdict"])
    assert [phrase for phrase in phrases if phrase not in verdict] == [], verdict


def test_profile_names_slow_remote_reads(mploader, tmp_path, monkeypatch):
    (tmp_path / "lines.txt").write_text(("x" * 99_999 + "\n") * 300)
    with Server(tmp_path, 0.25) as server:
        monkeypatch.setenv("URL", f"{server.url}/lines.txt")
        verdict = " ".join(profile(mploader, "remote", "--workers=1", "--seconds=1")["verdict"])
    assert "Remote reads bring" in verdict and "cache_dir" in verdict, verdict


def test_profile_tells_busy_cores_from_waiting(mploader):
    cores = os.sched_getaffinity(0)
    spin = "import os; os.sched_setaffinity(0, [{}])\nwhile True: pass"
    hogs = [start_python("-c", spin.format(core)) for core in sorted(cores)[:2] * 2]
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        result = profile(mploader, "spinning", "--workers=0,2")
    finally:
        os.sched_setaffinity(0, cores)
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert result["bound_by"] == "cpu" and "other processes hold the cores" in result["verdict"][0]


JOB = """
    import sys
    from pathlib import Path
    from mploader import Dataset, Loader
    from mploader.cli.run import digest_of

    dataset = Dataset.range(3000).shuffle().filter(lambda x: x % 3)
    dataset = dataset.random_map(lambda x, rng: rng.random()).batch(4)
    with Loader(dataset, 1, name="train") as loader:
        batches, got = iter(loader), []
        for stage in range(3):
            got += [next(batches) for _ in range(100)]
            print(len(loader.worker_pids), flush=True)
            while not Path(f"go{stage}").exists():
                sum(range(10**5))
        print(digest_of(got + list(batches)) == digest_of(list(dataset)))
"""


def test_watching_and_resizing_a_busy_job(mploader, tmp_path):
    with start_python(script(tmp_path, JOB), cwd=tmp_path) as job:
        for stage, (count, then) in enumerate([(1, 4), (4, 2), (2, 0)]):
            assert job.stdout.readline() == f"{count}\n"
            assert f"pid {job.pid}, train: {count} worker" in mploader("top").stdout
            mploader("resize", job.pid, then)
            (tmp_path / f"go{stage}").touch()
        assert job.communicate() == ("True\n", "")


def test_the_folder_is_private_and_stale_entries_go(mploader, tmp_path):
    folder = Path(os.environ["MPLOADER_RUNTIME_DIR"])
    with start_python(script(tmp_path, JOB), cwd=tmp_path) as job:
        eventually((folder / f"job-{job.pid}").exists)
        job.kill()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert mploader("top", check=False).returncode
    assert not (folder / f"job-{job.pid}").exists()
    (tmp_path / "open").mkdir(0o755)
    result = mploader(
        "top", check=False, env=os.environ | {"MPLOADER_RUNTIME_DIR": str(tmp_path / "open")}
    )
    assert "mode 700" in result.stderr


def test_the_url_of_a_folder_is_read_as_the_folder_is(mploader, tmp_path):
    Dataset.from_source([{"saved": 1}]).save(tmp_path / "store", workers=0)
    pq.write_to_dataset(pa.table({"day": [1], "clicks": [2]}), tmp_path / "table", ["day"])
    for name, field in [("store", "saved"), ("table", "clicks")]:
        for target in (name, f"{(tmp_path / name).as_uri()}/"):
            assert field in mploader("show", target).stdout
